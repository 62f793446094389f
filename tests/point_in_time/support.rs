use bson::{Document, RawDocumentBuf, Timestamp};
use futures::TryStreamExt;
use serde_json::Value;
use tidemark::{Context, Moment, Namespace, OpenOptions, Repository, State, StateOptions};
use tidemark_testbed::{Cli, Deployment, documents, format_point};

pub fn cli() -> Cli {
    Cli::new(env!("CARGO_BIN_EXE_tidemark"))
}

pub async fn catch_up(cli: &Cli, source: &Deployment) {
    cli.json(&["follow", "--uri", source.uri(), "--once"]).await;
}

/// Empties `target` first.
pub async fn restore(cli: &Cli, target: &Deployment, options: &[&str]) -> Value {
    target.wipe().await;
    cli.json(&[&["restore", "--uri", target.uri()], options].concat()).await
}

pub async fn restore_to(cli: &Cli, target: &Deployment, point: Timestamp, options: &[&str]) {
    let point = format_point(point);
    assert_eq!(restore(cli, target, &[&["--to", &point], options].concat()).await["point"], *point);
}

pub async fn state(cli: &Cli, point: Timestamp) -> State {
    let repository = Repository::open(cli.repo().to_str().unwrap(), &OpenOptions::default()).await.unwrap();
    let mut options = StateOptions::default();
    options.to = Some(Moment::At(point.into()));
    repository.state(&options, &Context::default()).await.unwrap()
}

/// The saved documents of a collection at a point, sorted.
pub async fn saved(cli: &Cli, namespace: &str, point: Timestamp) -> Vec<RawDocumentBuf> {
    let documents = state(cli, point).await.documents(&Namespace::parse(namespace)).unwrap();
    sorted(documents.try_collect().await.unwrap())
}

/// The documents that a server holds now, sorted.
pub async fn held(deployment: &Deployment, namespace: &str) -> Vec<RawDocumentBuf> {
    sorted(documents(deployment, namespace, None).await)
}

fn sorted(mut documents: Vec<RawDocumentBuf>) -> Vec<RawDocumentBuf> {
    documents.sort_by(|a, b| a.as_bytes().cmp(b.as_bytes()));
    documents
}

pub fn collection(deployment: &Deployment, namespace: &str) -> mongodb::Collection<Document> {
    let (database, name) = namespace.split_once('.').unwrap();
    deployment.client().database(database).collection(name)
}

/// The times of the oplog's entries that match `filter`, oldest first.
pub async fn entry_times(source: &Deployment, filter: Document) -> Vec<Timestamp> {
    let entries = collection(source, "local.oplog.rs");
    let entries = entries.find(filter).projection(bson::doc! { "ts": 1 }).await.unwrap();
    entries.map_ok(|entry| entry.get_timestamp("ts").unwrap()).try_collect().await.unwrap()
}
