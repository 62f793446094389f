//! Time series as MongoDB 9.0 keeps them, which 8.3 does behind a feature flag.

use bson::{DateTime, Document, doc, rawdoc};
use futures::TryStreamExt;
use tidemark_testbed::{Builder, Cli, Deployment};

use crate::cli;

fn viewless() -> Builder {
    Deployment::builder().newest_version().parameter("featureFlagCreateViewlessTimeseriesCollections", "true")
}

async fn create(source: &Deployment, name: &str) {
    source
        .run("iot", doc! { "create": name, "timeseries": { "timeField": "at", "metaField": "site" } })
        .await;
}

async fn measure(source: &Deployment, name: &str, sites: std::ops::Range<i32>) {
    let at = DateTime::from_millis(1_700_000_000_000);
    source
        .insert(&format!("iot.{name}"), sites.map(|site| rawdoc! { "at": at, "site": site, "n": site }))
        .await;
}

async fn measurements(deployment: &Deployment, name: &str) -> Vec<Document> {
    let series = deployment.client().database("iot").collection::<Document>(name);
    series.find(doc! {}).sort(doc! { "_id": 1 }).await.unwrap().try_collect().await.unwrap()
}

/// The latest state equals `source`, and so does its restore onto a server that keeps buckets.
async fn assert_latest(cli: &Cli, source: &Deployment, target: &Deployment, names: &[&str]) {
    let verified = cli.json(&["verify", "--against", source.uri()]).await;
    assert_eq!(verified["comparison"]["collections"], names.len());
    target.wipe().await;
    cli.text(&["restore", "--uri", target.uri()]).await;
    for name in names {
        let expected = measurements(source, name).await;
        assert!(!expected.is_empty() && measurements(target, name).await == expected, "{name}");
    }
    cli.text(&["verify", "--against", target.uri()]).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn viewless_time_series_are_followed_through_changes_and_upgrades() {
    let (source, target) =
        tokio::join!(viewless().auth().replica_set(1), Deployment::builder().newest_version().standalone());
    create(&source, "old").await;
    measure(&source, "old", 0..3000).await;
    let saver = source.create_user("saver", "secret", &["backup"]).await;
    for consistency in ["none", "snapshot"] {
        let cli = cli();
        // The limit makes the parts small, so that there are several.
        cli.text(&["backup", "--uri", &saver, "--consistency", consistency, "--limit-rate", "512KiB"]).await;
        assert_latest(&cli, &source, &target, &["old"]).await;
    }
    assert_eq!(cli().json(&["backup", "--uri", &saver, "--exclude", "iot.old"]).await["collections"], 0);

    let cli = cli();
    cli.text(&["backup", "--uri", &saver]).await;
    let follow = ["follow", "--uri", &saver, "--once"];
    for name in ["new", "gone"] {
        create(&source, name).await;
        measure(&source, name, 0..5).await;
    }
    measure(&source, "old", 0..10).await;
    let out = doc! { "$out": { "db": "iot", "coll": "made", "timeseries": { "timeField": "at" } } };
    for command in [
        doc! { "createIndexes": "old", "indexes": [{ "name": "by n", "key": { "n": 1 } }] },
        doc! { "collMod": "new", "timeseries": { "granularity": "hours" } },
        doc! { "delete": "old", "deletes": [{ "q": { "site": 7 }, "limit": 0 }] },
        doc! { "aggregate": "new", "pipeline": [out], "cursor": {} },
        doc! { "drop": "gone" },
    ] {
        source.run("iot", command).await;
    }
    source.admin(doc! { "renameCollection": "iot.old", "to": "iot.moved" }).await;
    let names = ["made", "moved", "new"];
    cli.text(&follow).await;
    assert_latest(&cli, &source, &target, &names).await;
    for version in ["8.0", "8.3"] {
        source.admin(doc! { "setFeatureCompatibilityVersion": version, "confirm": true }).await;
        measure(&source, "moved", 0..20).await;
        cli.text(&follow).await;
        assert_latest(&cli, &source, &target, &names).await;
    }
    measure(&source, "moved", 0..20).await;
    cli.text(&["verify", "--against", &saver, "--at-point"]).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn a_sharded_viewless_time_series_is_copied_without_its_orphans() {
    let (source, target) =
        tokio::join!(viewless().sharded(2), Deployment::builder().newest_version().standalone());
    source.admin(doc! { "enableSharding": "iot", "primaryShard": "shard0" }).await;
    create(&source, "spread").await;
    source.admin(doc! { "shardCollection": "iot.spread", "key": { "site": 1 } }).await;
    measure(&source, "spread", 0..100).await;
    let cli = cli();
    cli.text(&["backup", "--uri", source.uri()]).await;
    let upper = doc! { "moveRange": "iot.spread", "min": { "meta": 50 }, "max": { "meta": bson::Bson::MaxKey }, "toShard": "shard1" };
    source.admin(upper).await;
    measure(&source, "spread", 40..60).await;
    cli.text(&["follow", "--uri", source.uri(), "--once"]).await;
    assert_latest(&cli, &source, &target, &["spread"]).await;
    source
        .admin(doc! { "reshardCollection": "iot.spread", "key": { "site": "hashed" }, "numInitialChunks": 2 })
        .await;
    cli.text(&["follow", "--uri", source.uri(), "--once"]).await;
    assert_latest(&cli, &source, &target, &["spread"]).await;

    let cli = crate::cli();
    cli.text(&["backup", "--uri", source.uri(), "--consistency", "snapshot"]).await;
    assert_latest(&cli, &source, &target, &["spread"]).await;
    let dry_run = cli.text(&["restore", "--uri", target.uri(), "--drop", "--dry-run"]).await;
    assert!(dry_run.contains("the sharding of iot.spread"), "{dry_run}");
}
