//! What changed between two points of a cluster: a migration is no change, and a move of one document is one.

use bson::{Document, doc, rawdoc};
use serde_json::{Value, json};
use tidemark_testbed::traffic::{self, Kind};
use tidemark_testbed::{Cli, Deployment, format_point};

use crate::law::{Snapshot, assert_law};
use crate::support::*;

#[tokio::test]
async fn the_changes_lead_from_any_snapshot_to_any_other() {
    let (cluster, cli) = (Deployment::sharded(2).await, cli());
    hurry_resharding(&cluster).await;
    traffic::prepare(&cluster).await;
    create_database(&cluster, "keys").await;
    cluster.admin(doc! { "shardCollection": "keys.items", "key": { "k": 1 } }).await;
    split(&cluster, "keys.items", doc! { "k": 10 }).await;
    move_chunk(&cluster, "keys.items", doc! { "k": 10 }, cluster.shards()[1].name(), true).await;
    let items = [(1, 1), (2, 1), (2, 20), (3, 20), (4, 20)];
    cluster.insert("keys.items", items.map(|(id, k)| rawdoc! { "_id": id, "k": k })).await;
    create_database(&cluster, "ddl").await;
    create_spread(&cluster, "ddl.spread", 50).await;
    cluster.insert("ddl.plain", (0..50).map(|n| rawdoc! { "_id": n })).await;

    under_traffic(&cluster, &cli).await;
    shard_keys(&cluster, &cli).await;
    cluster_wide_ddl(&cluster, &cli).await;
}

async fn save(cluster: &Deployment, cli: &Cli) {
    cli.json(&["follow", "--uri", cluster.uri(), "--once"]).await;
}

async fn set(cluster: &Deployment, namespace: &str, filter: Document, fields: Document) {
    let (database, name) = namespace.split_once('.').unwrap();
    let collection = cluster.client().database(database).collection::<Document>(name);
    assert_eq!(collection.update_one(filter, doc! { "$set": fields }).await.unwrap().modified_count, 1);
}

async fn history(cli: &Cli, namespace: &str, id: &str) -> Value {
    let versions = cli.json(&["history", namespace, "--id", id]).await;
    versions.as_array().unwrap().iter().map(|version| version["document"].clone()).collect()
}

async fn under_traffic(cluster: &Deployment, cli: &Cli) {
    let running = traffic::start(cluster, &[Kind::Transfers, Kind::Edits, Kind::Migrations]);
    cli.json(&["backup", "--uri", cluster.uri()]).await;
    let mut points = Vec::new();
    for _ in 0..3 {
        points.push(cluster.now().await);
        running.advance(1).await;
    }
    running.stop().await;
    save(cluster, cli).await;
    let mut snapshots = Vec::new();
    for point in points {
        snapshots.push(
            Snapshot::at(cluster, &["bank.accounts", "bank.ledger", "app.profiles", "app.archive"], point)
                .await,
        );
    }
    for (one, other) in [(0, 1), (1, 2), (0, 2)] {
        assert!(assert_law(cli, &snapshots[one], &snapshots[other]).await > 0);
    }
}

async fn shard_keys(cluster: &Deployment, cli: &Cli) {
    let before = Snapshot::now(cluster, &["keys.items"]).await;
    let start = format_point(cluster.now().await);
    set(cluster, "keys.items", doc! { "_id": 1, "k": 1 }, doc! { "k": 20 }).await;
    // Both shards hold this `_id`.
    for k in [1, 20] {
        set(cluster, "keys.items", doc! { "_id": 2, "k": k }, doc! { "n": k }).await;
    }
    let delete = doc! { "delete": "items", "deletes": [{ "q": { "_id": 3, "k": 20 }, "limit": 1 }] };
    cluster.run("keys", delete).await;
    let moved = Snapshot::now(cluster, &["keys.items"]).await;
    let middle = format_point(cluster.now().await);
    save(cluster, cli).await;
    assert_eq!(assert_law(cli, &before, &moved).await, 4);
    let changed = &cli.json(&["diff", &start, &middle, "--include", "keys"]).await["collections"][0];
    assert_eq!((&changed["updated"], &changed["fields"]), (&json!(3), &json!({ "n": 2, "k": 1 })));
    assert!(cli.fails(4, &["history", "keys.items", "--id", "2"]).await.contains("2 documents"));

    // One shard gives up its only chunk, and keeps the documents as orphans.
    cluster
        .run("keys", doc! { "delete": "items", "deletes": [{ "q": { "_id": 2, "k": 1 }, "limit": 1 }] })
        .await;
    let single = Snapshot::now(cluster, &["keys.items"]).await;
    move_chunk(cluster, "keys.items", doc! { "k": 10 }, cluster.shards()[0].name(), false).await;
    let migrated = Snapshot::now(cluster, &["keys.items"]).await;
    set(cluster, "keys.items", doc! { "_id": 1, "k": 20 }, doc! { "n": 1 }).await;
    let last = Snapshot::now(cluster, &["keys.items"]).await;
    save(cluster, cli).await;
    assert_eq!(assert_law(cli, &single, &migrated).await, 0);
    assert_eq!(assert_law(cli, &single, &last).await, 1);
    assert_law(cli, &before, &last).await;
    let expected = json!([{ "_id": 1, "k": 1 }, { "_id": 1, "k": 20 }, { "_id": 1, "k": 20, "n": 1 }]);
    assert_eq!(history(cli, "keys.items", "1").await, expected);
}

async fn cluster_wide_ddl(cluster: &Deployment, cli: &Cli) {
    let names = ["ddl.spread", "ddl.renamed", "ddl.plain"];
    let first = Snapshot::now(cluster, &names).await;
    cluster.admin(doc! { "movePrimary": "ddl", "to": cluster.shards()[1].name() }).await;
    cluster.admin(doc! { "reshardCollection": "ddl.spread", "key": { "k": 1 }, "numInitialChunks": 2 }).await;
    set(cluster, "ddl.plain", doc! { "_id": 1 }, doc! { "n": 1 }).await;
    let second = Snapshot::now(cluster, &names).await;
    cluster.admin(doc! { "renameCollection": "ddl.spread", "to": "ddl.renamed" }).await;
    cluster.run("ddl", doc! { "drop": "plain" }).await;
    let third = Snapshot::now(cluster, &names).await;
    save(cluster, cli).await;
    assert_eq!(assert_law(cli, &first, &second).await, 1);
    assert_eq!(assert_law(cli, &second, &third).await, 50);
    assert_law(cli, &first, &third).await;
    assert_eq!(history(cli, "ddl.plain", "1").await, json!([{ "_id": 1 }, { "_id": 1, "n": 1 }, null]));
    assert_eq!(history(cli, "ddl.spread", "1").await.as_array().unwrap().len(), 2);
}
