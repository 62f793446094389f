//! `undo` and `rewind` on real servers.

mod access;
mod rewind;
mod sharded;
mod undo;

use bson::{Document, RawDocumentBuf, Timestamp, doc, rawdoc};
use serde_json::Value;
use tidemark_testbed::{Cli, Deployment, Process, documents, format_point};

/// One part of a server, and a repository of only that part, so that cases can share the server.
struct Case<'a> {
    server: &'a Deployment,
    cli: Cli,
    database: &'a str,
}

impl<'a> Case<'a> {
    fn new(server: &'a Deployment, database: &'a str) -> Self {
        Self { server, cli: Cli::new(env!("CARGO_BIN_EXE_tidemark")), database }
    }

    /// Returns the point that the backup is of.
    async fn back_up(&self) -> String {
        let backup = self.cli.json(&["backup", "--uri", self.server.uri(), "--include", self.database]).await;
        backup["point"].as_str().unwrap().into()
    }

    async fn now(&self) -> String {
        format_point(self.server.now().await)
    }

    async fn run(&self, command: Document) -> Document {
        self.server.run(self.database, command).await
    }

    async fn insert(&self, name: &str, documents: impl IntoIterator<Item = RawDocumentBuf>) {
        self.server.insert(&format!("{}.{name}", self.database), documents).await;
    }

    async fn update(&self, name: &str, filter: Document, change: impl Into<bson::Bson>) {
        self.run(doc! { "update": name, "updates": [{ "q": filter, "u": change.into(), "multi": true }] })
            .await;
    }

    /// An insert would store the current time instead.
    async fn set_empty_timestamp(&self, name: &str, filter: Document) {
        let empty = Timestamp { time: 0, increment: 0 };
        self.update(name, filter, vec![doc! { "$set": { "empty": { "$literal": empty } } }]).await;
    }

    async fn delete(&self, name: &str, filter: Document) {
        self.run(doc! { "delete": name, "deletes": [{ "q": filter, "limit": 0 }] }).await;
    }

    async fn index(&self, name: &str, index: Document) {
        self.run(doc! { "createIndexes": name, "indexes": [index] }).await;
    }

    async fn rename(&self, from: &str, to: &str) {
        let [from, to] = [from, to].map(|name| format!("{}.{name}", self.database));
        self.server.admin(doc! { "renameCollection": from, "to": to }).await;
    }

    /// In the order of their bytes.
    async fn held(&self, name: &str) -> Vec<RawDocumentBuf> {
        sorted(documents(self.server, &format!("{}.{name}", self.database), None).await)
    }

    /// The options, indexes and documents of every collection and view.
    async fn contents(&self) -> Vec<(String, String, Vec<RawDocumentBuf>)> {
        let mut all = Vec::new();
        for namespace in tidemark_testbed::namespaces(self.server).await {
            if let Some(name) = namespace.strip_prefix(&format!("{}.", self.database)) {
                let definition = format!("{:?}", tidemark_testbed::definition(self.server, &namespace).await);
                all.push((name.to_owned(), definition, self.held(name).await));
            }
        }
        all
    }

    fn arguments<'b>(&'b self, command: &[&'b str]) -> Vec<&'b str> {
        [command, &["--uri", self.server.uri(), "--yes", "--json"]].concat()
    }

    /// Runs a command on the server, requires `status`, and returns the report or the error.
    async fn report(&self, status: i32, command: &[&str]) -> Value {
        serde_json::from_str(&self.cli.exits(status, &self.arguments(command)).await.stdout).unwrap()
    }

    /// Starts a command, and returns once the server holds back its reply to the first `verb` on `name`.
    async fn start_held(&self, verb: &str, name: &str, command: &[&str]) -> Process {
        let only = doc! { "ns": format!("{}.{name}", self.database), "commands": [verb] };
        let entered = self.server.fail_point(HOLD_REPLIES, "alwaysOn", only).await;
        let process = self.cli.spawn(&self.arguments(command));
        let wait =
            doc! { "waitForFailPoint": HOLD_REPLIES, "timesEntered": entered + 1, "maxTimeMS": 120_000 };
        self.server.admin(wait).await;
        process
    }

    async fn release(&self) {
        self.server.fail_point(HOLD_REPLIES, "off", doc! {}).await;
    }

    async fn modify(&self, name: &str, id: i32, change: Document) {
        self.run(doc! { "findAndModify": name, "query": { "_id": id }, "update": change }).await;
    }
}

const HOLD_REPLIES: &str = "waitAfterCommandFinishesExecution";

fn sorted(mut documents: Vec<RawDocumentBuf>) -> Vec<RawDocumentBuf> {
    documents.sort_by(|a, b| a.as_bytes().cmp(b.as_bytes()));
    documents
}

fn numbered(count: i32) -> impl Iterator<Item = RawDocumentBuf> {
    (0..count).map(|n| rawdoc! { "_id": n, "a": n })
}

fn measurements(seconds: std::ops::Range<i64>) -> impl Iterator<Item = RawDocumentBuf> {
    seconds.map(|n| rawdoc! { "_id": n, "at": bson::DateTime::from_millis(n * 1000), "sensor": n % 3 })
}

#[track_caller]
fn assert_says(value: &Value, parts: &[&str]) {
    let text = value.to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "{parts:?} are not all in {text}");
}
