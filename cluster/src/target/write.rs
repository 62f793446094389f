//! Batched updates and deletes, and the transaction for what no update can do.

use bson::raw::{CStr, cstr};
use bson::{RawArrayBuf, RawDocumentBuf, rawdoc};
use mongodb::options::WriteConcern;
use tidemark_model::{Error, ErrorKind, Result, raw};

use super::insert::{SENDABLE_BYTES_MAX, UNREADABLE_COMMAND};
use super::statement::Destination;
use super::{Target, count_in, is_about_content, majority, mark_passing, write_error};

/// NoSuchTransaction, SnapshotTooOld, SnapshotUnavailable, ShardCannotRefreshDueToLocksHeld and
/// MigrationConflict: the server has aborted the transaction, and another can succeed.
const ABORTED: [i32; 5] = [251, 239, 246, 343, 272];

/// What became of a batch of statements. A majority holds its effect.
#[derive(Debug, Default)]
pub struct Written {
    /// The documents that the last attempt changed or deleted.
    pub count: u64,
    /// The positions of the statements that the server refused, in order.
    pub refused: Vec<(usize, Error)>,
}

/// How an [`exchange`](Target::exchange) ended.
#[derive(Debug)]
pub enum Exchanged {
    Done,
    /// A document had changed, or the outcome is unknown. Read the documents again to find out which.
    Missed,
    /// The new document at this position was refused, and nothing was changed.
    Refused(usize, Error),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verb {
    Update,
    Delete,
}

impl Target {
    /// Whether a command has room for `statement`.
    pub fn can_send(statement: &RawDocumentBuf) -> bool {
        statement.as_bytes().len() <= SENDABLE_BYTES_MAX
    }

    /// Runs statements that do no harm if they run twice. One that is refused stops no others.
    pub async fn update(&self, destination: &Destination, statements: &[RawDocumentBuf]) -> Result<Written> {
        self.send_statements(Verb::Update, destination, statements).await
    }

    /// As [`update`](Self::update).
    pub async fn delete(&self, destination: &Destination, statements: &[RawDocumentBuf]) -> Result<Written> {
        self.send_statements(Verb::Delete, destination, statements).await
    }

    async fn send_statements(
        &self,
        verb: Verb,
        destination: &Destination,
        statements: &[RawDocumentBuf],
    ) -> Result<Written> {
        let is_unreadable =
            |error: &Error| error.server_code().is_some_and(|code| UNREADABLE_COMMAND.contains(&code));
        match self.send_together(verb, destination, statements).await {
            Err(error) if is_unreadable(&error) => {}
            outcome => return outcome,
        }
        let mut all = Written::default();
        for (position, statement) in statements.chunks(1).enumerate() {
            match self.send_together(verb, destination, statement).await {
                Err(error) if is_unreadable(&error) => all.refused.push((position, error)),
                outcome => {
                    let Written { count, refused } = outcome?;
                    all.count += count;
                    all.refused.extend(refused.into_iter().map(|(_, error)| (position, error)));
                }
            }
        }
        Ok(all)
    }

    async fn send_together(
        &self,
        verb: Verb,
        destination: &Destination,
        statements: &[RawDocumentBuf],
    ) -> Result<Written> {
        if statements.is_empty() {
            return Ok(Written::default());
        }
        let send = || async {
            let mut command = self.command_of(verb, destination, statements);
            command.append(cstr!("writeConcern"), majority());
            let reply = self.connection.command(destination.namespace.database(), command).await;
            let reply = reply.map_err(mark_passing)?;
            let count = count_in(&reply, if verb == Verb::Update { "nModified" } else { "n" })?;
            Ok(Written { count, refused: refusals_in(&reply)? })
        };
        self.connection.backoff().retry(send).await
    }

    fn command_of(
        &self,
        verb: Verb,
        destination: &Destination,
        statements: &[RawDocumentBuf],
    ) -> RawDocumentBuf {
        let (name, list): (&CStr, &CStr) = match verb {
            Verb::Update => (cstr!("update"), cstr!("updates")),
            Verb::Delete => (cstr!("delete"), cstr!("deletes")),
        };
        let mut command = self.command_on(name, &destination.namespace, rawdoc! { "ordered": false });
        if verb == Verb::Update && destination.bypass_validation {
            command.append(cstr!("bypassDocumentValidation"), true);
        }
        command.append(list, statements.iter().map(|statement| &**statement).collect::<RawArrayBuf>());
        command
    }

    /// In one transaction, deletes the first document of each pair unless it has changed, and then
    /// inserts the second. That moves a document to another shard, and lets documents swap the values
    /// of a unique index.
    pub async fn exchange(&self, destination: &Destination, pairs: &[(&[u8], &[u8])]) -> Result<Exchanged> {
        let deletes: Vec<_> =
            pairs.iter().map(|(live, _)| destination.delete_if_unchanged(live)).collect::<Result<_>>()?;
        let delete = self.command_of(Verb::Delete, destination, &deletes);
        let mut insert = self.begin_insert(&destination.namespace, destination.bypass_validation, 0);
        pairs.iter().for_each(|(_, new)| insert.push(new));
        let insert = insert.finish()?.for_transaction()?;
        // Each command, with the position of the pair that each of its statements is for.
        let all = Vec::from_iter(0..pairs.len());
        let mut commands = vec![(delete, all.clone()), (insert, all)];
        for (position, (_, new)) in pairs.iter().enumerate().filter(|(_, (_, new))| self.insert_alters(new)) {
            let update = self.command_of(Verb::Update, destination, &[destination.replace(new)?]);
            commands.push((update, vec![position]));
        }

        let client = self.connection.client();
        let database = client.database(destination.namespace.database());
        let transaction = async move {
            let mut session = client.start_session().await?;
            session.start_transaction().write_concern(WriteConcern::majority()).await?;
            for (command, positions) in commands {
                let reply = database.run_raw_command(command).session(&mut session).as_raw().await?;
                let has_errors = raw::field(reply.as_bytes(), "writeErrors").is_ok_and(|list| list.is_some());
                if has_errors || count_in(&reply, "n").ok() != Some(positions.len() as u64) {
                    session.abort_transaction().await?;
                    return Ok(Some((reply, positions)));
                }
            }
            session.commit_transaction().await.map(|()| None)
        };
        let outcome = self.connection.in_time(Box::pin(transaction)).await.map_err(mark_passing);
        let exchanged = |aborted: Option<(RawDocumentBuf, Vec<usize>)>| {
            let Some((reply, positions)) = aborted else { return Ok(Exchanged::Done) };
            let Some((statement, error)) = refusals_in(&reply)?.into_iter().next() else {
                return Ok(Exchanged::Missed);
            };
            Ok(Exchanged::Refused(*positions.get(statement).ok_or_else(|| error.clone())?, error))
        };
        match outcome.and_then(exchanged) {
            Ok(exchanged) => Ok(exchanged),
            Err(error) if error.kind() == ErrorKind::Unavailable => Ok(Exchanged::Missed),
            Err(error) if error.server_code().is_some_and(|code| ABORTED.contains(&code)) => {
                Ok(Exchanged::Missed)
            }
            Err(error) => Err(error),
        }
    }
}

/// The per-document errors of a reply. Fails on a write error that was not caused by its document.
fn refusals_in(reply: &RawDocumentBuf) -> Result<Vec<(usize, Error)>> {
    let Some(failures) = raw::field(reply.as_bytes(), "writeErrors")? else { return Ok(Vec::new()) };
    let mut refused = Vec::new();
    for failure in raw::elements(failures.value) {
        let failure = failure?.value;
        let error = write_error(failure)?;
        match raw::field(failure, "index")?.and_then(|index| index.as_integer()) {
            Some(position) if is_about_content(&error) => refused.push((position as usize, error)),
            _ => return Err(error),
        }
    }
    // A router lists its shards' errors in the order of their replies.
    refused.sort_by_key(|(position, _)| *position);
    Ok(refused)
}
