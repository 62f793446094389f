//! Repositories that released versions wrote. Every later version must read them, whole.
//!
//! Each folder of `tests/released` has a `plain` and an `encrypted` repository of two shards: a backup,
//! and then saved oplog. From format 2 on, they also have a layer, and enough documents for columns and
//! filters. Never change one. For a new format version, run the slow test below, and copy what it leaves in
//! `target/tmp/released` to a new folder there.

use std::path::{Path, PathBuf};

use bson::oid::ObjectId;
use bson::spec::BinarySubtype;
use bson::{Binary, DateTime, RawArrayBuf, RawDocumentBuf, Timestamp, doc, rawdoc};
use tidemark_model::{Batch, Namespace, OpTime, OplogSpan, Point, Selection};
use tidemark_storage::{OpenOptions, Repository, Wanted};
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

fn reading(id: i32) -> RawDocumentBuf {
    let (sensor, noise) =
        (ObjectId::from_parts(id as u32 / 9, [7; 5], [0, 0, id as u8]), id * id * 31 % 1009);
    let flags: RawArrayBuf = (0..noise % 4).map(|flag| flag == 1).collect();
    rawdoc! {
        "_id": id, "sensor": sensor, "at": DateTime::from_millis(i64::from(id) * 60_000), "flags": flags,
        "value": f64::from(noise) / 100.0, "code": format!("{:06}", noise * id), "unit": if noise % 2 == 0 { "volt" } else { "ampere" },
    }
}

async fn by_id(deployment: &Deployment, namespace: &str) -> Vec<RawDocumentBuf> {
    let mut found = documents(deployment, namespace, None).await;
    found.sort_by_key(|document| document.get_i32("_id").unwrap());
    found
}

fn released(format: u8) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/released/format-{format}"))
}

/// Commands record what they did, so they get a copy.
fn copy_in(folder: &Path, cli: &Cli) {
    for file in crate::files(folder) {
        let copy = cli.repo().join(file.strip_prefix(folder).unwrap());
        std::fs::create_dir_all(copy.parent().unwrap()).unwrap();
        std::fs::copy(file, copy).unwrap();
    }
}

#[tokio::test]
async fn format_1_restores() {
    assert_restores(&released(1), 1).await;
}

#[tokio::test]
async fn format_2_restores() {
    assert_restores(&released(2), 2).await;
}

#[tokio::test]
async fn format_1_goes_on_in_the_newest_format() {
    let (target, cli) = (Deployment::standalone().await, cli());
    copy_in(&released(1).join("plain"), &cli);
    let repository = Repository::open(cli.repo().to_str().unwrap(), &OpenOptions::default()).await.unwrap();
    let plan = repository.timeline().await.unwrap().plan(&Wanted::default(), &Selection::default()).unwrap();
    let manifest = repository.manifest(&plan.base.id).await.unwrap();
    let seconds = plan.point.unwrap().seconds() + 60;
    for set in &manifest.sets {
        // The first shard owns the ids from 20 to 69, and no other set has any of them.
        let items = set.collections.iter().find(|copy| copy.spec.namespace == Namespace::parse("shop.items"));
        let uuid = items.filter(|_| set.name == "shard0").map(|copy| copy.spec.id.unwrap().0);
        let update = |uuid: [u8; 16], turn: u32| {
            let (id, uuid) =
                (20 + turn as i32 % 50, Binary { subtype: BinarySubtype::Uuid, bytes: uuid.into() });
            let ts = Timestamp { time: seconds, increment: turn };
            rawdoc! { "op": "u", "ns": "shop.items", "ui": uuid, "o": { "$v": 2, "diff": { "u": { "state": "newer" } } }, "o2": { "_id": id }, "ts": ts, "t": 1_i64 }
        };
        let entries = uuid
            .into_iter()
            .flat_map(|uuid| (1..=1000).flat_map(move |turn| update(uuid, turn).into_bytes()));
        let (after, last) =
            (plan.span(&set.name).unwrap().last, OpTime { point: Point::new(seconds, 1000), term: 1 });
        let batches = vec![Batch::from_stream(entries.collect::<Vec<_>>()).unwrap()];
        repository
            .append_segment(&manifest.group, &set.name, OplogSpan { after, last, settled: last }, batches)
            .await
            .unwrap();
    }
    let state = |id| {
        if (20..70).contains(&id) {
            "newer"
        } else if id == 80 {
            "changed"
        } else {
            "first"
        }
    };
    let latest: Vec<_> = (10..100).map(|id| item(id, state(id))).collect();
    for then in ["compact", "verify"] {
        target.wipe().await;
        cli.text(&["restore", "--uri", target.uri()]).await;
        assert_eq!(by_id(&target, "shop.items").await, latest);
        cli.text(&[then]).await;
    }
    assert_eq!(cli.backups().await.len(), 2);
}

async fn assert_restores(folder: &Path, format: u8) {
    let target = Deployment::standalone().await;
    let readings = |count| (0..if format == 1 { 0 } else { count }).map(reading).collect::<Vec<_>>();
    for (folder, cli) in repositories(folder) {
        copy_in(&folder, &cli);
        assert_eq!(cli.json(&["verify"]).await["ok"], true);
        let backups = &cli.json(&["list"]).await["backups"];
        let first = &backups[0];
        assert_eq!(backups[1]["parent"] == first["id"], format > 1);
        assert_eq!(first["deployment"], first["source"]);

        target.wipe().await;
        cli.text(&["restore", "--uri", target.uri(), "--backup", &cli.backups().await[0]]).await;
        assert_eq!(
            by_id(&target, "shop.items").await,
            (0..100).map(|id| item(id, "first")).collect::<Vec<_>>()
        );
        assert!(format!("{:?}", definition(&target, "shop.items").await).contains("by state"));
        assert_eq!(by_id(&target, "shop.readings").await, readings(1000));

        target.wipe().await;
        cli.text(&["restore", "--uri", target.uri()]).await;
        let latest = (10..100).map(|id| item(id, if id % 40 == 0 { "changed" } else { "first" }));
        assert_eq!(by_id(&target, "shop.items").await, latest.collect::<Vec<_>>());
        assert_eq!(count(&target, "shop.changed").await, 2);
        assert_eq!(by_id(&target, "shop.readings").await, readings(1500));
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
    cluster.insert("shop.readings", (0..1000).map(reading)).await;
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
    run(&["backup", "--incremental"]).await;
    cluster.insert("shop.readings", (1000..1500).map(reading)).await;
    run(&["follow", "--once"]).await;
    assert_restores(&folder, 2).await;
}
