//! Time series onto servers that store them with no collection of buckets, as MongoDB 9.0 does.

use bson::{DateTime, doc, rawdoc};
use tidemark_testbed::{Deployment, chunks, documents};

use crate::*;

async fn measurements(deployment: &Deployment) -> Vec<RawDocumentBuf> {
    let mut all = documents(deployment, "d.s", None).await;
    all.sort_by_key(|measurement| measurement.get_i64("n").unwrap());
    all
}

#[tokio::test]
#[ignore = "slow"]
async fn time_series_restore_onto_viewless_servers_and_back() {
    let viewless = || {
        Deployment::builder()
            .newest_version()
            .parameter("featureFlagCreateViewlessTimeseriesCollections", "true")
    };
    let (old, new) = tokio::join!(Deployment::sharded(2), viewless().sharded(2));
    let options = doc! { "timeField": "at", "metaField": "sensor" };
    old.run("d", doc! { "create": "s", "timeseries": options, "expireAfterSeconds": 1_500_000_000 }).await;
    old.run("d", doc! { "createIndexes": "s", "indexes": [{ "name": "by n", "key": { "n": 1 } }] }).await;
    old.admin(doc! { "shardCollection": "d.s", "key": { "sensor": 1 } }).await;
    old.admin(doc! { "split": "d.system.buckets.s", "middle": { "meta": 2 } }).await;
    let other = if chunks(old.client(), "d.system.buckets.s").await.unwrap()[0].get_str("shard").unwrap()
        == "shard0"
    {
        "shard1"
    } else {
        "shard0"
    };
    old.admin(doc! { "moveChunk": "d.system.buckets.s", "find": { "meta": 2 }, "to": other }).await;
    old.insert(
        "d.s",
        (0..400_i64).map(|n| rawdoc! { "at": DateTime::from_millis(1_700_000_000_000 + n * 1000), "sensor": n % 4, "n": n }),
    )
    .await;
    let (cli, expected) = (cli(), measurements(&old).await);
    cli.json(&["backup", "--uri", old.uri()]).await;

    assert_eq!(cli.json(&["drill", "--uri", new.uri()]).await["ok"], true);
    for flags in [&[][..], &["--drop", "--yes"]] {
        restore(&cli, 0, new.uri(), flags).await;
        assert_eq!(measurements(&new).await, expected);
    }
    assert_eq!(chunks(new.client(), "d.s").await.unwrap().len(), 2);
    delete(&new, "d.s", doc! { "sensor": 3 }).await;
    restore(&cli, 0, new.uri(), &["--only-missing"]).await;
    assert_eq!(measurements(&new).await, expected);

    // A problem after the load leaves the restore to be resumed.
    new.fail_point("failCommand", "alwaysOn", doc! { "failCommands": ["collMod"], "errorCode": 2 }).await;
    restore(&cli, 3, new.uri(), &["--drop", "--yes"]).await;
    new.fail_point("failCommand", "off", doc! {}).await;
    restore(&cli, 0, new.uri(), &["--resume"]).await;

    let back = crate::cli();
    let backup = back.json(&["backup", "--uri", new.uri()]).await;
    back.json(&["export", "--out", "archive"]).await;
    let id = back.json(&["import", "archive"]).await["id"].as_str().unwrap().to_owned();
    for flags in [&["--drop", "--yes"][..], &["--drop", "--yes", "--backup", &id]] {
        restore(&back, 0, old.uri(), flags).await;
        assert_eq!(measurements(&old).await, expected);
    }

    delete(&new, "d.s", doc! { "n": 5 }).await;
    let undelete = ["--deleted-between", backup["point"].as_str().unwrap(), "latest"];
    assert_says(&restore(&back, 4, new.uri(), &undelete).await, &["d.s had buckets rewritten"]);
}

#[tokio::test]
async fn an_index_with_the_name_of_the_automatic_one_keeps_no_measurement_out() {
    let (server, cli) = (Deployment::replica_set(1).await, cli());
    let options = doc! { "timeField": "at", "metaField": "sensor" };
    server.run("d", doc! { "create": "s", "timeseries": options }).await;
    server.run("d", doc! { "dropIndexes": "s", "index": "*" }).await;
    let index = doc! { "name": "sensor_1_at_1", "key": { "sensor": -1 } };
    server.run("d", doc! { "createIndexes": "s", "indexes": [index] }).await;
    server
        .insert("d.s", (0..9_i64).map(|n| rawdoc! { "at": DateTime::now(), "sensor": n % 2, "n": n }))
        .await;
    let expected = measurements(&server).await;
    cli.json(&["backup", "--uri", server.uri()]).await;
    restore(&cli, 0, server.uri(), &["--drop", "--yes"]).await;
    assert_eq!(measurements(&server).await, expected);
    cli.json(&["verify", "--against", server.uri()]).await;
}
