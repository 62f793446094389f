//! A restore never leaves its target worse, and what it loads stays.

mod belonging;
mod definitions;
mod eviction;
mod masking;
mod memory;
mod parts;
mod problems;
mod series;
mod undelete;
mod users;

use bson::{Document, RawDocumentBuf, doc};
use serde_json::Value;
use tidemark_storage::{Manifest, OpenOptions, Repository};
use tidemark_testbed::{Cli, Deployment};

/// Each has a repository of its own, so cases can share a server.
fn cli() -> Cli {
    Cli::new(env!("CARGO_BIN_EXE_tidemark"))
}

/// Runs `restore --json`, requires `status`, and returns the report or the error.
async fn restore(cli: &Cli, status: i32, uri: &str, flags: &[&str]) -> Value {
    let run = cli.exits(status, &[&["restore", "--json", "--uri", uri], flags].concat()).await;
    serde_json::from_str(&run.stdout).unwrap()
}

#[track_caller]
fn assert_says(value: &Value, parts: &[&str]) {
    let text = value.to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "{parts:?} are not all in {text}");
}

async fn count_where(deployment: &Deployment, namespace: &str, filter: Document) -> u64 {
    let (database, name) = namespace.split_once('.').unwrap();
    deployment.client().database(database).collection::<()>(name).count_documents(filter).await.unwrap()
}

async fn count(deployment: &Deployment, namespace: &str) -> u64 {
    count_where(deployment, namespace, doc! {}).await
}

async fn delete(deployment: &Deployment, namespace: &str, filter: Document) {
    let (database, name) = namespace.split_once('.').unwrap();
    deployment.client().database(database).collection::<()>(name).delete_many(filter).await.unwrap();
}

/// Adds a collection to the folder `dump`, as mongodump would. No server has checked it.
fn dump(cli: &Cli, namespace: &str, metadata: Value, documents: impl IntoIterator<Item = RawDocumentBuf>) {
    let (database, name) = namespace.split_once('.').unwrap();
    let folder = cli.folder().join("dump").join(database);
    std::fs::create_dir_all(&folder).unwrap();
    let bytes: Vec<u8> = documents.into_iter().flat_map(RawDocumentBuf::into_bytes).collect();
    std::fs::write(folder.join(format!("{name}.bson")), bytes).unwrap();
    std::fs::write(folder.join(format!("{name}.metadata.json")), metadata.to_string()).unwrap();
}

/// Imports the folder `dump`, and returns the id of its backup after `change` to what no dump can say.
async fn import_changed(cli: &Cli, change: impl FnOnce(&mut Manifest)) -> String {
    let id = cli.json(&["import", "dump"]).await["id"].as_str().unwrap().to_owned();
    let repository = Repository::open(cli.repo().to_str().unwrap(), &OpenOptions::default()).await.unwrap();
    let mut manifest = repository.manifest(&id.parse().unwrap()).await.unwrap();
    change(&mut manifest);
    std::fs::remove_dir_all(cli.repo().join("catalog")).unwrap();
    repository.publish(&manifest).await.unwrap();
    id
}

fn numbered(count: i32) -> impl Iterator<Item = RawDocumentBuf> {
    (0..count).map(|n| bson::rawdoc! { "_id": n, "a": n })
}

/// `uri` with `database` as its path.
fn with_database(uri: &str, database: &str) -> String {
    uri.replacen("/?", &format!("/{database}?"), 1)
}
