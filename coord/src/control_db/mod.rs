//! The control collections in MongoDB.
//!
//! Everything is written and read with `majority`. Times come from `$currentDate`, which the
//! server that stores the document fills in; `$$NOW` would be the clock of one mongos or another.

mod protocol;
mod queue;
mod settings;

use std::time::Duration;

use bson::{DateTime, Document, RawDocumentBuf, doc};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tidemark_cluster::target::explain_missing_majority;
use tidemark_cluster::{Connection, Rights, code, server_error};
use tidemark_model::{Error, ErrorKind, Namespace, Result};

pub use self::settings::Registration;

const AGENTS: &str = "agents";
const LOCKS: &str = "locks";
const FOLLOW_LEASES: &str = "follow";
const JOBS: &str = "jobs";
const SCHEDULES: &str = "schedules";
const SETTINGS: &str = "settings";
const COLLECTIONS: [&str; 6] = [AGENTS, LOCKS, FOLLOW_LEASES, JOBS, SCHEDULES, SETTINGS];
const ACTIONS: [&str; 5] = ["find", "insert", "update", "remove", "createIndex"];

const MAJORITY_WAIT_MAX: Duration = Duration::from_secs(10);
const JOB_KEPT_SECONDS: i32 = 30 * 24 * 3600;
const AGENT_KEPT_SECONDS: i32 = 24 * 3600;

#[derive(Clone)]
pub struct ControlDb {
    connection: Connection,
    database: String,
}

#[derive(Deserialize)]
struct WriteReply {
    #[serde(default)]
    n: u64,
    #[serde(default, rename = "writeErrors")]
    errors: Vec<WriteError>,
}

#[derive(Deserialize)]
struct WriteError {
    code: i32,
    errmsg: String,
}

impl ControlDb {
    pub fn new(connection: Connection, database: &str) -> Self {
        Self { connection, database: database.into() }
    }

    /// Creates the collections and their indexes, unless they exist.
    pub async fn prepare(&self) -> Result<()> {
        let unique = doc! { "name": "replset", "key": { "replset": 1 }, "unique": true };
        let indexes = [
            (LOCKS, unique.clone()),
            (FOLLOW_LEASES, unique),
            (JOBS, doc! { "name": "queue", "key": { "state": -1, "run_at": 1 } }),
            (JOBS, doc! { "name": "ended", "key": { "ended": 1 }, "expireAfterSeconds": JOB_KEPT_SECONDS }),
            (AGENTS, doc! { "name": "seen", "key": { "seen": 1 }, "expireAfterSeconds": AGENT_KEPT_SECONDS }),
        ];
        for (collection, index) in indexes {
            let command = doc! { "createIndexes": name(collection), "indexes": [index] };
            self.with_retry(|| self.change(command.clone())).await?;
        }
        Ok(())
    }

    /// The first right on the control collections that the user lacks, found without a write.
    pub async fn missing_right(&self) -> Result<Option<String>> {
        let rights = Rights::of(&self.connection).await?;
        let needed =
            COLLECTIONS.into_iter().flat_map(|collection| ACTIONS.map(|action| (collection, action)));
        let mut refusals = needed.filter_map(|(collection, action)| {
            rights.require(action, &Namespace::new(&self.database, name(collection))).err()
        });
        Ok(refusals.next().map(|refusal| refusal.to_string()))
    }

    /// Retries `attempt` for long enough to outlast an election.
    pub async fn with_retry<T, F: Future<Output = Result<T>>>(
        &self,
        attempt: impl FnMut() -> F,
    ) -> Result<T> {
        match self.connection.backoff().retry(attempt).await {
            Err(error) => Err(Box::pin(explain_missing_majority(&self.connection, error)).await),
            done => done,
        }
    }

    /// Makes a user's change. A write that no majority has acknowledged still takes effect once the members
    /// are back, so a harmless write first checks that there is a majority.
    async fn commit<T, F: Future<Output = Result<T>>>(&self, attempt: impl FnMut() -> F) -> Result<T> {
        self.with_retry(|| self.now()).await?;
        self.with_retry(attempt).await.map_err(|error| match error.kind() {
            ErrorKind::Unavailable => error.context("the change may yet take effect"),
            _ => error,
        })
    }

    async fn find<T: DeserializeOwned>(&self, collection: &str, query: Document) -> Result<Vec<T>> {
        let mut command =
            doc! { "find": name(collection), "batchSize": 10_000, "readConcern": { "level": "majority" } };
        command.extend(query);
        let found = self.connection.query(&self.database, command.try_into()?).await;
        let parse = |document: &RawDocumentBuf| {
            bson::deserialize_from_slice(document.as_bytes()).map_err(|error| {
                let id = document.get_str("_id").unwrap_or_default();
                Error::failed(format!(
                    "cannot read {id:?} in {}.{}: {error}",
                    self.database,
                    name(collection)
                ))
                .with_hint("if a newer Tidemark wrote it, upgrade this one; otherwise delete that document")
            })
        };
        found.map_err(|error| self.explain(error))?.iter().map(parse).collect()
    }

    async fn find_by_id<T: DeserializeOwned>(&self, collection: &str, id: &str) -> Result<Option<T>> {
        Ok(self.find(collection, doc! { "filter": { "_id": id } }).await?.pop())
    }

    /// `false` if its key exists.
    async fn insert(&self, collection: &str, document: Document) -> Result<bool> {
        self.apply(doc! { "insert": name(collection), "documents": [document] }).await
    }

    /// `false` if nothing matched, or if what it would insert exists.
    async fn update(
        &self,
        collection: &str,
        filter: Document,
        update: Document,
        upsert: bool,
    ) -> Result<bool> {
        let statement = doc! { "q": filter, "u": update, "upsert": upsert };
        self.apply(doc! { "update": name(collection), "updates": [statement] }).await
    }

    async fn delete(&self, collection: &str, id: &str) -> Result<bool> {
        self.apply(doc! { "delete": name(collection), "deletes": [{ "q": { "_id": id }, "limit": 1 }] }).await
    }

    /// Sets `fields` of the document `id`, and its `seen` to the server's time, which it returns.
    async fn stamp(&self, collection: &str, id: &str, fields: Document) -> Result<DateTime> {
        let update = doc! { "$set": fields, "$currentDate": { "seen": true } };
        let command = doc! {
            "findAndModify": name(collection), "query": { "_id": id }, "update": update, "upsert": true, "new": true,
        };
        Ok(self.change(command).await?.get_document("value")?.get_datetime("seen")?)
    }

    async fn apply(&self, command: Document) -> Result<bool> {
        let reply: WriteReply = bson::deserialize_from_slice(self.change(command).await?.as_bytes())?;
        match reply.errors.first() {
            Some(error) if error.code == code::DUPLICATE_KEY => Ok(false),
            Some(error) => Err(self.explain(server_error(error.code, &error.errmsg))),
            None => Ok(reply.n > 0),
        }
    }

    async fn change(&self, mut command: Document) -> Result<RawDocumentBuf> {
        let wait = MAJORITY_WAIT_MAX.min(self.connection.backoff().limit() / 2);
        command.insert("writeConcern", doc! { "w": "majority", "wtimeout": wait.as_millis().max(1) as i32 });
        self.connection
            .command(&self.database, command.try_into()?)
            .await
            .map_err(|error| self.explain(error))
    }

    fn explain(&self, error: Error) -> Error {
        if error.kind() != ErrorKind::Denied || error.server_code() == Some(code::AUTHENTICATION_FAILED) {
            return error;
        }
        error.with_hint(format!(
            "{}\nor name a database that it may write with --control-db",
            self.how_to_grant()
        ))
    }

    /// The commands that let a user work with the control collections.
    pub fn how_to_grant(&self) -> String {
        format!(
            "give the user its rights on the control collections:\n  \
             admin = db.getSiblingDB(\"admin\")\n  \
             admin.createRole({{ role: \"tidemarkControl\", roles: [], privileges: {COLLECTIONS:?}.map(name => ({{ \
             resource: {{ db: {:?}, collection: {:?} + name }}, \
             actions: {ACTIONS:?} }})) }})\n  \
             admin.grantRolesToUser(\"USER\", [\"tidemarkControl\"])",
            self.database,
            Namespace::CONTROL_PREFIX,
        )
    }
}

fn name(collection: &str) -> String {
    format!("{}{collection}", Namespace::CONTROL_PREFIX)
}
