//! Repositories that released versions wrote. Every later version must read them, whole.
//!
//! Each folder of `tests/released` has a `plain` and an `encrypted` repository of two shards: a backup,
//! and then saved oplog. Never change one. For a new format version, run the slow test below, and copy
//! what it leaves in `target/tmp/released` to a new folder there.

use std::path::{Path, PathBuf};

use bson::{RawDocumentBuf, doc, rawdoc};
use tidemark_testbed::{Cli, Deployment, definition, documents};

use crate::{cli, count};

fn repositories(folder: &Path) -> [(PathBuf, Cli); 2] {
    [
        (folder.join("plain"), cli()),
        (folder.join("encrypted"), cli().env("TIDEMARK_PASSWORD", "a test's password")),
    ]
}

fn item(id: i32, state: &str) -> RawDocumentBuf {
    rawdoc! { "_id": id, "state": state, "text": format!("item {id} ").repeat(20) }
}

async fn items(deployment: &Deployment) -> Vec<RawDocumentBuf> {
    let mut items = documents(deployment, "shop.items", None).await;
    items.sort_by_key(|item| item.get_i32("_id").unwrap());
    items
}

#[tokio::test]
async fn format_1_restores() {
    assert_restores(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released/format-1")).await;
}

async fn assert_restores(folder: &Path) {
    let target = Deployment::standalone().await;
    for (folder, cli) in repositories(folder) {
        // A copy, since commands record what they did.
        for file in crate::files(&folder) {
            let copy = cli.repo().join(file.strip_prefix(&folder).unwrap());
            std::fs::create_dir_all(copy.parent().unwrap()).unwrap();
            std::fs::copy(file, copy).unwrap();
        }
        assert_eq!(cli.json(&["verify"]).await["ok"], true);
        let first = &cli.json(&["list"]).await["backups"][0];
        assert_eq!(first["deployment"], first["source"]);

        target.wipe().await;
        cli.text(&["restore", "--uri", target.uri(), "--backup", &cli.backups().await[0]]).await;
        assert_eq!(items(&target).await, (0..100).map(|id| item(id, "first")).collect::<Vec<_>>());
        assert!(format!("{:?}", definition(&target, "shop.items").await).contains("by state"));

        target.wipe().await;
        cli.text(&["restore", "--uri", target.uri()]).await;
        let latest = (10..100).map(|id| item(id, if id % 40 == 0 { "changed" } else { "first" }));
        assert_eq!(items(&target).await, latest.collect::<Vec<_>>());
        assert_eq!(count(&target, "shop.changed").await, 2);
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn this_version_writes_what_a_release_needs() {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("released");
    if folder.exists() {
        std::fs::remove_dir_all(&folder).unwrap();
    }
    let repositories = repositories(&folder);
    let cluster = Deployment::sharded(2).await;
    let run = async |command: &[&str]| {
        for (folder, cli) in &repositories {
            cli.text(&[command, &["--uri", cluster.uri(), "--repo", folder.to_str().unwrap()]].concat())
                .await;
        }
    };
    let move_chunk = async |id: i32| {
        cluster.admin(doc! { "moveChunk": "shop.items", "find": { "_id": id }, "to": "shard1" }).await
    };
    cluster.admin(doc! { "enableSharding": "shop", "primaryShard": "shard0" }).await;
    cluster.admin(doc! { "shardCollection": "shop.items", "key": { "_id": 1 } }).await;
    cluster
        .run(
            "shop",
            doc! { "createIndexes": "items", "indexes": [{ "name": "by state", "key": { "state": 1 } }] },
        )
        .await;
    cluster.insert("shop.items", (0..100).map(|id| item(id, "first"))).await;
    for middle in [20, 70] {
        cluster.admin(doc! { "split": "shop.items", "middle": { "_id": middle } }).await;
    }
    move_chunk(70).await;
    run(&["backup"]).await;

    move_chunk(0).await;
    let (items, mut session) = (
        cluster.client().database("shop").collection::<()>("items"),
        cluster.client().start_session().await.unwrap(),
    );
    session.start_transaction().await.unwrap();
    for id in [40, 80] {
        items
            .update_one(doc! { "_id": id }, doc! { "$set": { "state": "changed" } })
            .session(&mut session)
            .await
            .unwrap();
    }
    session.commit_transaction().await.unwrap();
    items.delete_many(doc! { "_id": { "$lt": 10 } }).await.unwrap();
    cluster.run("shop", doc! { "create": "changed", "viewOn": "items", "pipeline": [{ "$match": { "state": "changed" } }] }).await;
    run(&["follow", "--once"]).await;
    assert_restores(&folder).await;
}
