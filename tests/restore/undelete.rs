//! `--deleted-between` and `--only-missing` bring documents back once, or say that they cannot.

use bson::{DateTime, doc, rawdoc};
use tidemark_testbed::{Deployment, documents, format_point};

use crate::*;

#[tokio::test]
async fn what_cannot_come_back_is_refused() {
    let (server, cli) = (Deployment::replica_set(1).await, cli());
    let uri = server.uri();
    let measurements = |range: std::ops::Range<i64>| {
        // A query of MongoDB 5.0 misses the first hour of 1970.
        range.map(|n| rawdoc! { "at": DateTime::from_millis((86_400 + n) * 1000), "n": n })
    };
    server.run("d", doc! { "create": "capped", "capped": true, "size": 100_000, "max": 10 }).await;
    for name in ["growing", "thinned"] {
        server.run("d", doc! { "create": name, "timeseries": { "timeField": "at" } }).await;
        server.insert(&format!("d.{name}"), measurements(0..10)).await;
    }
    for name in ["d.plain", "d.capped", "d.remade"] {
        server.insert(name, numbered(10)).await;
    }
    let backup = cli.json(&["backup", "--uri", uri]).await;
    let [id, point] = ["id", "point"].map(|field| backup[field].as_str().unwrap());
    let missing = ["--backup", id, "--only-missing"];
    server.insert("d.growing", measurements(10..20)).await;
    assert_eq!(restore(&cli, 0, uri, &missing).await["documents"], 0);

    server.insert("d.capped", numbered(12).skip(10)).await;
    server.run("d", doc! { "drop": "remade" }).await;
    server.insert("d.remade", [rawdoc! {}]).await;
    let mut lost = vec!["d.capped", "d.remade"];
    if server.version() >= (7, 0) {
        delete(&server, "d.thinned", doc! { "n": { "$lt": 6 } }).await;
        // Its bucket can now hold more than it did.
        server.insert("d.thinned", measurements(10..30)).await;
        lost.push("d.thinned");
    }
    // Nothing has saved these.
    delete(&server, "d.plain", doc! {}).await;
    let undelete = ["--deleted-between", point, "latest"];
    assert_says(&restore(&cli, 4, uri, &undelete).await, &lost);
    for name in lost.iter().filter(|name| **name != "d.remade") {
        assert_says(&restore(&cli, 4, uri, &[&missing[..], &["--include", name]].concat()).await, &[name]);
    }
    let others: Vec<&str> = lost.iter().flat_map(|name| ["--exclude", name]).chain(undelete).collect();
    assert_eq!(restore(&cli, 0, uri, &others).await["documents"], 10);
    assert_eq!(count(&server, "d.plain").await, 10);

    let grown = documents(&server, "d.growing", None).await;
    for (options, why) in [
        (doc! { "timeField": "at", "metaField": "n" }, "another metaField"),
        (doc! { "timeField": "at", "granularity": "hours" }, "another granularity"),
        (doc! { "timeField": "at" }, "in other buckets"),
    ] {
        server.run("d", doc! { "drop": "growing" }).await;
        server.run("d", doc! { "create": "growing", "timeseries": options }).await;
        server.insert("d.growing", grown.clone()).await;
        assert_says(
            &restore(&cli, 4, uri, &[&missing[..], &["--include", "d.growing"]].concat()).await,
            &[why],
        );
    }
}

#[tokio::test]
async fn no_id_is_added_that_a_shard_holds() {
    let (cluster, cli) = (Deployment::sharded(2).await, cli());
    let uri = cluster.uri();
    cluster.admin(doc! { "enableSharding": "shop", "primaryShard": "shard0" }).await;
    cluster.admin(doc! { "shardCollection": "shop.orders", "key": { "region": 1 } }).await;
    cluster.admin(doc! { "split": "shop.orders", "middle": { "region": 10 } }).await;
    cluster.admin(doc! { "moveChunk": "shop.orders", "find": { "region": 10 }, "to": "shard1" }).await;
    let order = |id: i32, region: i32| rawdoc! { "_id": id, "region": region };
    cluster.insert("shop.orders", [order(1, 1), order(2, 1), order(3, 1), order(4, 20)]).await;
    let index = doc! { "name": "lopsided", "key": { "n": 1 } };
    cluster.run("shop", doc! { "createIndexes": "orders", "indexes": [index] }).await;
    let on_shard = cluster.shards()[1].primary().await.client().database("shop");
    on_shard.run_command(doc! { "dropIndexes": "orders", "index": "lopsided" }).await.unwrap();
    let backup = cli.json(&["backup", "--uri", uri]).await;
    let before = format_point(cluster.now().await);

    let orders = cluster.client().database("shop").collection::<()>("orders");
    for (id, from, to) in [(1, 1, 20), (3, 1, 20), (4, 20, 1)] {
        orders
            .update_one(doc! { "_id": id, "region": from }, doc! { "$set": { "region": to } })
            .await
            .unwrap();
    }
    delete(&cluster, "shop.orders", doc! { "_id": { "$gt": 1 } }).await;
    cluster.insert("shop.orders", [order(2, 20)]).await;
    delete(&cluster, "shop.orders", doc! { "_id": 2 }).await;
    let held = async |name| {
        let mut all = documents(&cluster, name, None).await;
        all.sort_by_key(|order| order.get_i32("_id").unwrap());
        all
    };
    let undelete = ["--deleted-between", &before, "latest"];
    restore(&cli, 0, uri, &undelete).await;
    let expected = [order(1, 20), order(2, 20), order(3, 20), order(4, 1)];
    assert_eq!(held("shop.orders").await, expected);
    let report = restore(&cli, 0, uri, &["--backup", backup["id"].as_str().unwrap(), "--only-missing"]).await;
    assert_eq!((report["already_present"].as_u64(), held("shop.orders").await), (Some(4), expected.to_vec()));
    assert_says(&report["omissions"], &["the index lopsided"]);

    restore(&cli, 0, uri, &["--dry-run", "--rename", "shop.*=copy.*"]).await;
    assert_eq!(count(&cluster, "config.databases").await, 1);
}
