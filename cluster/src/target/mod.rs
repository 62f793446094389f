//! The writes of a restore, an undo and a rewind. Each waits for a majority and can be repeated after a failure.

mod alter;
mod collation;
mod control;
mod insert;
mod inspect;
mod search;
mod standing;
mod statement;
mod trial;
mod users;
mod write;

use std::time::Instant;

use bson::raw::{CStr, cstr};
use bson::{RawArrayBuf, RawDocumentBuf, rawdoc};
use tidemark_model::{Definition, Error, ErrorKind, Index, Layout, Namespace, Result, Version, raw};

pub use alter::{Alteration, differing_fields, is_modifiable};
pub use control::{Control, Lease};
pub use insert::{Insert, InsertBuilder, Inserted, has_empty_timestamp};
pub use standing::Standing;
pub use statement::{Destination, Edit};
pub use trial::{Refused, Trials, Tried, explain_missing_majority};
pub use users::require_account_rights;
pub use write::{Exchanged, Written};

use crate::{Connection, Rights, code};

const ILLEGAL_OPERATION: i32 = 20;
const INDEX_NOT_FOUND: i32 = 27;
/// NoProgressMade, WriteResultsUnavailable and ConflictingOperationInProgress: a router's ways to
/// say that its shards were busy or changing.
const TEMPORARY_FOR_WRITES: [i32; 3] = [82, 83, 117];
/// The server is out of disk, files, memory or quota, or has had an internal error.
const SERVER_TROUBLE: [i32; 14] =
    [1, 8, 38, 39, 146, 264, 292, 365, 388, 8000, 12501, 14031, 16821, 5_642_403];
const CREATE_TRIES_MAX: usize = 200;
/// An attempt that ran this long before it failed had a working server, so the retry limit is reset.
const HEALTHY_ATTEMPT_SECONDS: u64 = 600;

/// A deployment that is being written to.
#[derive(Clone)]
pub struct Target {
    connection: Connection,
}

impl Target {
    /// Refuses a connection that can never take writes.
    pub async fn new(connection: &Connection) -> Result<Self> {
        let target = Self { connection: connection.clone() };
        let hello = target.read("admin", rawdoc! { "hello": 1 }).await?;
        if !hello.get_bool("isWritablePrimary").unwrap_or(false) {
            return Err(Error::refused(format!(
                "the URI names a member of {} that is not its primary",
                connection.label()
            ))
            .with_hint("name the primary, or list the members and add replicaSet=NAME"));
        }
        Ok(target)
    }

    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// From 8.3 buckets are reached through their time series, which may have no collection for them.
    fn has_raw_access(&self, namespace: &Namespace) -> bool {
        namespace.is_buckets() && self.connection.version() >= Version::new(8, 3, 0)
    }

    /// A command on the stored documents of `namespace`, with the fields of `rest`.
    fn command_on(&self, verb: &CStr, namespace: &Namespace, rest: RawDocumentBuf) -> RawDocumentBuf {
        let mut command = RawDocumentBuf::new();
        if self.has_raw_access(namespace) {
            command.append(verb, namespace.logical().collection());
            command.append(cstr!("rawData"), true);
        } else {
            command.append(verb, namespace.collection());
        }
        rest.iter().flatten().for_each(|(name, value)| command.append(name, value));
        command
    }

    /// Refuses unless the user has `action` on the stored documents of `namespace`.
    pub fn require_on_documents(&self, rights: &Rights, action: &str, namespace: &Namespace) -> Result<()> {
        if !self.has_raw_access(namespace) {
            return rights.require_as_stored(action, namespace);
        }
        [action, "performRawDataOperations"]
            .into_iter()
            .try_for_each(|action| rights.require(action, &namespace.logical()))
    }

    /// Creates the collection or view, with `indexes`. Returns the name of an index that the server
    /// added and the user may not remove.
    pub async fn create(&self, definition: &Definition, indexes: &[&Index]) -> Result<Option<String>> {
        // An index creates a plain collection by itself, which saves a wait for the majority.
        if !definition.is_plain() || indexes.is_empty() {
            let name = definition.namespace.logical();
            let mut backoff = self.connection.backoff();
            let mut is_repeat = false;
            while let Err(error) = self.write_once(name.database(), definition.create_command()?).await {
                // Where `system.js` cannot be dropped, it has only been emptied.
                let may_exist = is_repeat || name.collection() == "system.js";
                if may_exist && error.server_code() == Some(code::NAMESPACE_EXISTS) {
                    break;
                }
                backoff.wait(error).await.map_err(|error| error.context(format!("cannot create {name}")))?;
                is_repeat = true;
            }
        }
        let kept = self.remove_automatic_index(definition).await?;
        self.create_indexes(&definition.namespace, indexes).await?;
        Ok(kept)
    }

    /// As [`create`](Self::create), for a name that was dropped. A client that goes on writing makes a
    /// plain collection under it at once, so this drops that and tries again.
    pub async fn create_anew(&self, definition: &Definition, indexes: &[&Index]) -> Result<Option<String>> {
        let name = definition.namespace.logical();
        for _ in 0..CREATE_TRIES_MAX {
            match self.create(definition, indexes).await {
                Err(error) if error.server_code() == Some(code::NAMESPACE_EXISTS) => {}
                outcome => return outcome,
            }
            // Waiting for the majority would give the other client time to create the collection again.
            let drop = rawdoc! { "drop": name.collection(), "writeConcern": { "w": 1 } };
            match self.read(name.database(), drop).await {
                Err(error) if error.server_code() != Some(code::NAMESPACE_NOT_FOUND) => return Err(error),
                _ => {}
            }
        }
        let hint = "stop the clients that write to it, and run the restore again with --resume --drop";
        self.create(definition, indexes).await.map_err(|error| error.with_hint(hint))
    }

    /// From 6.3 a new time series gets an index automatically. Removes it unless `definition` has it too, and
    /// returns its name if the user may not remove it.
    async fn remove_automatic_index(&self, definition: &Definition) -> Result<Option<String>> {
        let has_one = self.connection.version() >= Version::new(6, 3, 0);
        let Some(index) = definition.unwanted_automatic_index().filter(|_| has_one) else { return Ok(None) };
        let name = definition.namespace.logical();
        match self
            .write(name.database(), rawdoc! { "dropIndexes": name.collection(), "index": &*index })
            .await
        {
            // Where the definition has an index of this name, building that shows whether they are the same.
            Err(error) if error.kind() == ErrorKind::Denied => {
                Ok(Some(index).filter(|index| definition.indexes.iter().all(|own| own.name != *index)))
            }
            Err(error) if error.server_code() != Some(INDEX_NOT_FOUND) => Err(error),
            _ => Ok(None),
        }
    }

    /// Builds `indexes` in one scan of the collection.
    pub async fn create_indexes(&self, namespace: &Namespace, indexes: &[&Index]) -> Result<()> {
        for (mut command, names) in self.index_commands(namespace, indexes) {
            // By default a build waits for every member, so it hangs if one is down.
            if self.connection.layout() != Layout::Standalone {
                command.append(cstr!("commitQuorum"), "majority");
            }
            let failure =
                |error: Error| error.context(format!("cannot build {names} on {}", namespace.logical()));
            self.write(namespace.database(), command).await.map_err(failure)?;
        }
        Ok(())
    }

    /// The `createIndexes` commands for `indexes`, each with the names that it builds.
    fn index_commands(&self, namespace: &Namespace, indexes: &[&Index]) -> Vec<(RawDocumentBuf, String)> {
        let mut commands = Vec::new();
        for (name, in_series_fields) in [(namespace.clone(), false), (namespace.logical(), true)] {
            let chosen = || indexes.iter().filter(|index| index.is_in_series_fields == in_series_fields);
            if chosen().next().is_some() {
                let specs: RawArrayBuf = chosen().map(|index| index.spec.clone()).collect();
                let names = chosen().map(|index| &*index.name).collect::<Vec<_>>().join(", ");
                commands.push((
                    self.command_on(cstr!("createIndexes"), &name, rawdoc! { "indexes": specs }),
                    names,
                ));
            }
        }
        commands
    }

    /// Turns on the expiry of a time series or a clustered collection.
    pub async fn set_expiry(&self, namespace: &Namespace, seconds: i64) -> Result<()> {
        let name = namespace.logical();
        let command = rawdoc! { "collMod": name.collection(), "expireAfterSeconds": seconds };
        let failure = |error: Error| error.context(format!("cannot set the expiry of {name}"));
        self.write(name.database(), command).await.map(drop).map_err(failure)
    }

    /// Sets the limits of a capped collection. Excess documents are evicted only by the next insert.
    pub async fn set_cap(&self, namespace: &Namespace, bytes: u64, documents: Option<u64>) -> Result<()> {
        let mut command = rawdoc! { "collMod": namespace.collection(), "cappedSize": bytes as i64 };
        if let Some(documents) = documents {
            command.append(cstr!("cappedMax"), documents as i64);
        }
        let failure = |error: Error| error.context(format!("cannot set the cap of {namespace}"));
        self.write(namespace.database(), command).await.map(drop).map_err(failure)
    }

    pub async fn drop_collection(&self, namespace: &Namespace) -> Result<()> {
        let name = namespace.logical();
        let outcome = match self.write(name.database(), rawdoc! { "drop": name.collection() }).await {
            Err(error) if error.server_code() == Some(code::NAMESPACE_NOT_FOUND) => Ok(()),
            Err(error)
                if error.server_code() == Some(ILLEGAL_OPERATION) && name.collection() == "system.js" =>
            {
                let delete = rawdoc! { "delete": "system.js", "deletes": [{ "q": {}, "limit": 0 }] };
                self.write(name.database(), delete).await.map(drop).map_err(|error| {
                    error.with_hint(
                        "this server cannot drop system.js: grant the action remove on it, or --exclude it",
                    )
                })
            }
            outcome => outcome.map(drop),
        };
        outcome.map_err(|error| error.context(format!("cannot drop {name}")))
    }

    async fn read(&self, database: &str, command: RawDocumentBuf) -> Result<RawDocumentBuf> {
        self.connection.backoff().retry(|| self.connection.command(database, command.clone())).await
    }

    /// Runs a command that does no harm if it runs twice. A write error is a failure.
    async fn write(&self, database: &str, command: RawDocumentBuf) -> Result<RawDocumentBuf> {
        let mut backoff = self.connection.backoff();
        loop {
            let started = Instant::now();
            let error = match self.write_once(database, command.clone()).await {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            if started.elapsed().as_secs() >= HEALTHY_ATTEMPT_SECONDS {
                backoff.reset();
            }
            backoff.wait(error).await?;
        }
    }

    async fn write_once(&self, database: &str, mut command: RawDocumentBuf) -> Result<RawDocumentBuf> {
        command.append(cstr!("writeConcern"), majority());
        let mut reply = self.connection.command(database, command.clone()).await;
        if reply.as_ref().is_err_and(|error| error.server_code() == Some(collation::INCOMPATIBLE_VERSION)) {
            reply = self.connection.command(database, collation::without_versions(command.as_bytes())?).await;
        }
        let reply = reply.map_err(mark_passing)?;
        match raw::path(reply.as_bytes(), "writeErrors.0")? {
            Some(failure) => Err(write_error(failure.value)?),
            None => Ok(reply),
        }
    }
}

/// Whether the data or a definition is at fault, so that another try on a healthy server would fail too.
pub fn is_about_content(error: &Error) -> bool {
    match error.kind() {
        ErrorKind::Damaged => true,
        ErrorKind::Failed => error.server_code().is_some_and(|code| !SERVER_TROUBLE.contains(&code)),
        _ => false,
    }
}

fn majority() -> RawDocumentBuf {
    rawdoc! { "w": "majority" }
}

fn mark_passing(error: Error) -> Error {
    match error.server_code() {
        Some(code) if TEMPORARY_FOR_WRITES.contains(&code) => error.with_kind(ErrorKind::Unavailable),
        _ => error,
    }
}

/// Reads an item of `writeErrors`. Its message can quote a document, and so need not be UTF-8.
fn write_error(failure: &[u8]) -> Result<Error> {
    let code = raw::field(failure, "code")?.and_then(|code| code.as_integer()).unwrap_or_default();
    let text =
        raw::field(failure, "errmsg")?.and_then(|text| text.value.get(4..text.value.len().checked_sub(1)?));
    let message: String = String::from_utf8_lossy(text.unwrap_or_default()).chars().take(500).collect();
    Ok(mark_passing(crate::server_error(code as i32, &message)))
}

fn count_in(reply: &RawDocumentBuf, name: &str) -> Result<u64> {
    raw::field(reply.as_bytes(), name)?
        .and_then(|count| count.as_integer())
        .map(|count| count.max(0) as u64)
        .ok_or_else(|| Error::failed(format!("the server's reply lacks the count {name}")))
}
