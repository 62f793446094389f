//! What the tests of sharded clusters share.

use std::collections::{BTreeMap, BTreeSet};

use bson::{Document, RawDocumentBuf, Timestamp, doc, rawdoc};
use futures::TryStreamExt;
use futures::future::join_all;
use tidemark_history::state::State;
use tidemark_model::{Context, Result, Selection};
use tidemark_storage::{OpenOptions, Repository, Wanted};
use tidemark_testbed::{Cli, Deployment, ReplicaSet, chunks, documents, namespaces, wait_until};

pub fn cli() -> Cli {
    Cli::new(env!("CARGO_BIN_EXE_tidemark"))
}

/// The documents of each collection, sorted. Views and time series are left to whole restores.
#[derive(Clone, Default, PartialEq)]
pub struct Contents(pub BTreeMap<String, Vec<Vec<u8>>>);

impl std::fmt::Debug for Contents {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_map().entries(self.0.iter().map(|(name, documents)| (name, documents.len()))).finish()
    }
}

impl Contents {
    /// What a restore of `include` would write.
    pub async fn saved(cli: &Cli, wanted: Wanted, include: &[&str]) -> Result<Self> {
        let repository = Repository::open(cli.repo().to_str().unwrap(), &OpenOptions::default()).await?;
        let (selection, context) = (Selection::new(include, &[])?, Context::default());
        let (state, mut contents) =
            (State::open(&repository, wanted, &selection, &context).await?, Self::default());
        for (index, collection) in state.collections().iter().enumerate() {
            let spec = &collection.spec;
            if selection.contains(&spec.namespace) && !spec.is_view() && !spec.is_time_series() {
                let (mut batches, mut found) = (state.read(index, context.budget()), Vec::new());
                while let Some(batch) = batches.try_next().await? {
                    found.extend(batch.documents().map(<[u8]>::to_vec));
                }
                contents.add(spec.namespace.to_string(), found);
            }
        }
        Ok(contents)
    }

    pub async fn saved_at(cli: &Cli, at: Timestamp, include: &[&str]) -> Result<Self> {
        Self::saved(cli, Wanted::at(at.into()), include).await
    }

    /// What the router gives for `include`, now or `at` a point.
    pub async fn served(cluster: &Deployment, at: Option<Timestamp>, include: &[&str]) -> Self {
        let (selection, mut contents) = (Selection::new(include, &[]).unwrap(), Self::default());
        for name in namespaces(cluster).await {
            let is_plain = !name.ends_with(".view") && !name.ends_with(".series");
            if is_plain && selection.contains(&name.clone().into()) {
                let found = documents(cluster, &name, at).await;
                contents.add(name, found.into_iter().map(RawDocumentBuf::into_bytes).collect());
            }
        }
        contents
    }

    fn add(&mut self, name: String, mut documents: Vec<Vec<u8>>) {
        documents.sort();
        assert!(self.0.insert(name.clone(), documents).is_none(), "{name} is listed twice");
    }
}

pub async fn find(client: &mongodb::Client, namespace: &str, filter: Document) -> Vec<Document> {
    let (database, name) = namespace.split_once('.').unwrap();
    client.database(database).collection(name).find(filter).await.unwrap().try_collect().await.unwrap()
}

pub fn sets(cluster: &Deployment) -> impl Iterator<Item = &ReplicaSet> {
    cluster.shards().iter().chain([cluster.set()])
}

/// The time of every oplog entry of every set from `from` to `to` that matches `filter`.
pub async fn timestamps(
    cluster: &Deployment,
    from: Timestamp,
    to: Timestamp,
    mut filter: Document,
) -> Vec<Timestamp> {
    filter.insert("ts", doc! { "$gte": from, "$lte": to });
    let mut all = BTreeSet::new();
    for set in sets(cluster) {
        let entries = find(set.client(), "local.oplog.rs", filter.clone()).await;
        all.extend(entries.iter().map(|entry| entry.get_timestamp("ts").unwrap()));
    }
    all.into_iter().collect()
}

pub async fn create_database(cluster: &Deployment, name: &str) {
    cluster.admin(doc! { "enableSharding": name, "primaryShard": cluster.shards()[0].name() }).await;
}

/// A collection with a hashed `_id`, which is spread without a migration, and `count` documents.
pub async fn create_spread(cluster: &Deployment, namespace: &str, count: i32) {
    cluster.admin(doc! { "shardCollection": namespace, "key": { "_id": "hashed" } }).await;
    let pad = format!("{namespace:.<400}");
    cluster
        .insert(namespace, (0..count).map(|n| rawdoc! { "_id": n, "k": n * 7 % count, "pad": &*pad }))
        .await;
}

pub async fn split(cluster: &Deployment, namespace: &str, middle: Document) {
    cluster.admin(doc! { "split": namespace, "middle": middle }).await;
}

/// Moves the chunk that starts at `min`. Unless `is_tidy`, the donor keeps its copies as orphans.
pub async fn move_chunk(cluster: &Deployment, namespace: &str, min: Document, to: &str, is_tidy: bool) {
    let chunks = chunks(cluster.client(), namespace).await.unwrap();
    let chunk = chunks.iter().find(|chunk| chunk.get_document("min").unwrap() == &min);
    let bounds = [min, chunk.unwrap().get_document("max").unwrap().clone()].to_vec();
    let command = doc! { "moveChunk": namespace, "bounds": bounds, "to": to, "_waitForDelete": is_tidy };
    // The balancer is on, and a shard takes part in one migration at a time.
    let admin = cluster.client().database("admin");
    wait_until(&format!("{command}"), || async { admin.run_command(command.clone()).await.is_ok() }).await;
}

/// The collection's entry in `config.collections`.
pub async fn routing_entry(cluster: &Deployment, namespace: &str) -> Option<Document> {
    find(cluster.client(), "config.collections", doc! { "_id": namespace }).await.pop()
}

pub async fn owners(cluster: &Deployment, namespace: &str) -> BTreeSet<String> {
    let chunks = chunks(cluster.client(), namespace).await.unwrap();
    chunks.iter().map(|chunk| chunk.get_str("shard").unwrap().into()).collect()
}

/// Gives every shard a marked copy of each document that it lacks, behind the router's back.
pub async fn plant_orphans(cluster: &Deployment, namespace: &str) {
    let all = find(cluster.client(), namespace, doc! {}).await;
    let (database, name) = namespace.split_once('.').unwrap();
    for shard in cluster.shards() {
        let own = find(shard.client(), namespace, doc! {}).await;
        let mut foreign = all.clone();
        foreign.retain(|document| own.iter().all(|other| other.get("_id") != document.get("_id")));
        assert!(!own.is_empty() && !foreign.is_empty(), "{namespace} is not spread");
        foreign.iter_mut().for_each(|document| drop(document.insert("orphan", true)));
        shard.client().database(database).collection::<Document>(name).insert_many(foreign).await.unwrap();
    }
}

/// Waits until a backup or a follower reads the oplog of every set.
pub async fn wait_for_tailers(cluster: &Deployment) {
    for set in sets(cluster) {
        let command = doc! { "currentOp": 1, "appName": "tidemark", "ns": "local.oplog.rs", "op": "getmore" };
        let is_tailed = || async {
            let replies = join_all(set.members().iter().map(|member| member.admin(command.clone()))).await;
            replies.iter().any(|reply| !reply.get_array("inprog").unwrap().is_empty())
        };
        wait_until("a reader of the oplog", is_tailed).await;
    }
}

/// Shortens the waits of a resharding, on the servers that have them.
pub async fn hurry_resharding(cluster: &Deployment) {
    let waits = [
        ("reshardingDelayBeforeRemainingOperationTimeQueryMillis", 0),
        ("reshardingMaxDelayBetweenRemainingOperationTimeQueriesMillis", 1000),
        ("reshardingVerificationChangeStreamsEventsBatchTimeLimitSeconds", 1),
    ];
    for set in sets(cluster) {
        let primary = set.primary().await;
        let known = primary.admin(doc! { "getParameter": "*" }).await;
        for (name, value) in waits.into_iter().filter(|(name, _)| known.contains_key(name)) {
            primary.admin(doc! { "setParameter": 1, name: value }).await;
        }
    }
}
