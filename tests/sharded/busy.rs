//! A cluster with chunks moving and transactions across shards, restored onto every layout.

use bson::{
    Bson, DateTime, Decimal128, Document, RawDocumentBuf, Timestamp, bson, doc, oid::ObjectId, rawdoc,
};
use tidemark_testbed::traffic::{self, Kind};
use tidemark_testbed::{
    Cli, Deployment, Signal, assert_same, assert_same_at, documents, format_point, parse_point,
};

use crate::support::*;

/// All that a snapshot read can judge on every server version.
const JUDGED: [&str; 4] = ["bank", "keys", "app.profiles", "app.archive"];

#[tokio::test]
async fn a_busy_cluster_restores_at_every_point_and_onto_every_layout() {
    let (cluster, cli) = (Deployment::sharded(2).await, cli());
    traffic::prepare(&cluster).await;
    create_every_kind_of_key(&cluster).await;

    let running = traffic::start(&cluster, &[Kind::Transfers, Kind::Edits, Kind::Readings, Kind::Migrations]);
    let backup = cli.json(&["backup", "--uri", cluster.uri(), "--limit-rate", "2MiB"]).await;
    assert_eq!(backup["consistency"], "oplog");
    let mut follower = cli.spawn(&["follow", "--uri", cluster.uri(), "--interval", "1s"]);
    let mut points = vec![parse_point(&backup["point"])];
    let (layered, incremental) = (crate::support::cli(), ["backup", "--incremental", "--uri", cluster.uri()]);
    let mut layers = vec![layered.json(&incremental).await];
    for step in 0..3 {
        // The document leaves its shard, in a transaction of the server's own making.
        let (filter, change) = (doc! { "_id": 100 + step, "k": 1 }, doc! { "$set": { "k": 6 } });
        let ranged = cluster.client().database("keys").collection::<Document>("ranged");
        assert_eq!(ranged.update_one(filter, change).await.unwrap().modified_count, 1);
        running.advance(1).await;
        points.push(cluster.now().await);
        layers.push(layered.json(&incremental).await);
    }
    running.stop().await;
    let end = cluster.now().await;
    tidemark_testbed::wait_until("the follower to catch up", || cli.covers(end)).await;
    follower.signal(Signal::TERM);
    assert_eq!(follower.wait().await.status, Some(0));

    for &point in &points {
        assert_served(&cluster, &cli, point, &JUDGED).await;
    }
    // Migrations may supersede so much that a later one is made whole from the repository.
    assert_eq!(layers[1]["parent"], layers[0]["id"]);
    for layer in &layers[1..] {
        assert_served(&cluster, &layered, parse_point(&layer["point"]), &JUDGED).await;
    }
    transactions_are_whole(&cluster, &cli, points[0], end).await;
    owners_change_at_one_point(&cluster, &cli, points[0], end).await;
    log_shows_what_clients_did(&cli).await;

    let replica_set = Deployment::replica_set(1).await;
    cli.json(&["restore", "--uri", replica_set.uri(), "--to", &format_point(points[1])]).await;
    assert_same_at(&cluster, &replica_set, points[1]).await;
    drop(replica_set);

    // Chunks move after the compacted point, to shards that held their documents only as orphans then.
    cli.json(&["compact", "--to", &format_point(points[2])]).await;
    cli.json(&["delete", backup["id"].as_str().unwrap()]).await;
    assert_served(&cluster, &cli, points[2], &JUDGED).await;
    let standalone = Deployment::standalone().await;
    cli.json(&["restore", "--uri", standalone.uri()]).await;
    assert_same(&cluster, &standalone).await;

    let mut target = Deployment::builder().shard_prefix("other").sharded(1).await;
    fewer_shards(&cluster, &cli, &target, points[3]).await;
    let twins = repeat_ids(&cluster).await;
    for small in [&standalone, &target] {
        let report = twins.exits(3, &["restore", "--uri", small.uri()]).await.stdout;
        assert!(
            report.contains("twins.all: the backup holds the _id") && report.contains("shards"),
            "{report}"
        );
    }
    drop(standalone);
    target.wipe().await;
    target.add_shard().await;
    target.add_shard().await;
    twins.json(&["restore", "--uri", target.uri()]).await;
    more_shards(&cluster, &cli, &target).await;
}

async fn assert_served(cluster: &Deployment, cli: &Cli, point: Timestamp, include: &[&str]) {
    let saved = Contents::saved_at(cli, point, include).await.unwrap();
    assert_eq!(saved, Contents::served(cluster, Some(point), include).await, "at {point}");
}

fn key_values() -> Vec<Bson> {
    let decimal = |text: &str| Bson::from(text.parse::<Decimal128>().unwrap());
    let binary = bson::Binary { subtype: bson::spec::BinarySubtype::Generic, bytes: vec![1, 2] };
    let mut values =
        vec![Bson::MinKey, Bson::MaxKey, Bson::Null, decimal("5.00"), decimal("4.5"), binary.into()];
    values.extend([
        ObjectId::from_bytes([7; 12]).into(),
        DateTime::from_millis(-1).into(),
        Bson::Symbol("m".into()),
    ]);
    let plain = bson!([f64::NAN, -0.0, 4.999, 5, 5_i64, 5.0, 1e300, "", "l", "m", "m\0", "é", {}, { "x": [1] }, false, true]);
    values.extend(plain.as_array().unwrap().iter().cloned());
    values
}

/// Every document is on both shards, and only its owner's copy lacks the field `orphan`.
async fn create_every_kind_of_key(cluster: &Deployment) {
    let [home, away] = [0, 1].map(|n| cluster.shards()[n].name());
    create_database(cluster, "keys").await;
    let keys = [
        ("keys.ranged", doc! { "k": 1 }),
        ("keys.hashed", doc! { "k": "hashed" }),
        ("keys.compound", doc! { "a.b": 1, "k": "hashed" }),
    ];
    for (namespace, key) in &keys {
        cluster.admin(doc! { "shardCollection": namespace, "key": key }).await;
    }
    for bound in [bson!(5), bson!("m"), bson!(true)] {
        split(cluster, "keys.ranged", doc! { "k": bound }).await;
    }
    move_chunk(cluster, "keys.ranged", doc! { "k": 5 }, away, true).await;
    move_chunk(cluster, "keys.ranged", doc! { "k": true }, away, true).await;
    split(cluster, "keys.compound", doc! { "a.b": null, "k": 0_i64 }).await;
    move_chunk(cluster, "keys.compound", doc! { "a.b": null, "k": 0_i64 }, away, true).await;

    let mut all = vec![doc! {}, doc! { "a": {} }];
    // An older router finds no chunk for `MaxKey`.
    for value in
        key_values().into_iter().filter(|value| *value != Bson::MaxKey || cluster.version() >= (8, 0))
    {
        all.extend([doc! { "k": &value, "a": { "b": &value } }, doc! { "k": &value, "a": 1 }]);
    }
    for (namespace, _) in keys {
        let numbered = all.iter().zip(0..).map(|(fields, n)| {
            let mut document = doc! { "_id": n };
            document.extend(fields.clone());
            RawDocumentBuf::try_from(&document).unwrap()
        });
        cluster.insert(namespace, numbered).await;
        plant_orphans(cluster, namespace).await;
    }
    cluster.insert("keys.ranged", (100..103).map(|n| rawdoc! { "_id": n, "k": 1 })).await;

    cluster.run("keys", doc! { "create": "zoned", "collation": { "locale": "fr" } }).await;
    let index =
        doc! { "name": "by_user", "key": { "u": 1 }, "unique": true, "collation": { "locale": "simple" } };
    cluster.run("keys", doc! { "createIndexes": "zoned", "indexes": [index] }).await;
    for (shard, zone, min, max) in [(home, "east", 0, 10), (away, "west", 10, 20)] {
        cluster.admin(doc! { "addShardToZone": shard, "zone": zone }).await;
        cluster.admin(doc! { "updateZoneKeyRange": "keys.zoned", "min": { "u": min }, "max": { "u": max }, "zone": zone }).await;
    }
    let simple = doc! { "locale": "simple" };
    cluster
        .admin(
            doc! { "shardCollection": "keys.zoned", "key": { "u": 1 }, "unique": true, "collation": simple },
        )
        .await;
    cluster.insert("keys.zoned", (-5..25).map(|n| rawdoc! { "_id": n, "u": n })).await;

    if cluster.version() >= (6, 0) {
        let series = doc! { "timeField": "at", "metaField": "tags" };
        cluster.admin(doc! { "shardCollection": "keys.series", "key": { "tags.site": 1, "at": 1 }, "timeseries": series }).await;
        let readings = (0..60)
            .map(|n| rawdoc! { "at": DateTime::from_millis(n * 60_000), "tags": { "site": n % 6 }, "n": n });
        cluster.insert("keys.series", readings).await;
        let bound = doc! { "meta.site": 3, "control.min.at": Bson::MinKey };
        split(cluster, "keys.system.buckets.series", bound.clone()).await;
        move_chunk(cluster, "keys.system.buckets.series", bound, away, false).await;
    }
}

/// Tries every entry's time from one prepared transaction on, through several commits.
async fn transactions_are_whole(cluster: &Deployment, cli: &Cli, from: Timestamp, to: Timestamp) {
    let steps = doc! { "$or": [{ "o.prepare": true }, { "o.commitTransaction": 1 }] };
    let steps = timestamps(cluster, from, to, steps).await;
    assert!(steps.len() >= 12, "only {} steps of transactions crossed shards", steps.len());
    for &point in &steps[..12] {
        assert_served(cluster, cli, point, &["bank"]).await;
    }
}

async fn owners_change_at_one_point(cluster: &Deployment, cli: &Cli, from: Timestamp, to: Timestamp) {
    let commits = timestamps(cluster, from, to, doc! { "o.applyOps.ns": "config.chunks" }).await;
    let cloning = timestamps(
        cluster,
        from,
        to,
        doc! { "fromMigrate": true, "ns": { "$in": ["app.profiles", "admin.$cmd"] } },
    )
    .await;
    let commit = *commits.first().expect("no chunk moved");
    let just_before = tidemark_model::Point::from(commit).previous().into();
    for point in [just_before, commit, cloning[cloning.len() / 3], cloning[cloning.len() * 2 / 3]] {
        assert_served(cluster, cli, point, &["app.profiles"]).await;
    }
}

async fn log_shows_what_clients_did(cli: &Cli) {
    let changes = cli.json(&["log", "--include", "bank.accounts"]).await;
    let points: Vec<_> =
        changes.as_array().unwrap().iter().map(|change| parse_point(&change["point"])).collect();
    assert!(points.len() >= 6 && points.is_sorted(), "{changes}");
    // Migrations insert and delete thousands of profiles, and the clients a few.
    let deletes = cli.json(&["log", "--include", "app.profiles", "--op", "delete"]).await;
    assert!(deletes.as_array().unwrap().len() < traffic::PROFILES as usize / 8);
}

async fn fewer_shards(cluster: &Deployment, cli: &Cli, target: &Deployment, point: Timestamp) {
    let choice = ["--to", &format_point(point), "--include", "bank.accounts", "--rename", "bank.*=copy.*"];
    cli.json(&[&["restore", "--uri", target.uri()], &choice[..]].concat()).await;
    let (served, restored) =
        (Contents::served(cluster, Some(point), &["bank"]).await, Contents::served(target, None, &[]).await);
    assert!(
        restored.0.len() == 1 && restored.0["copy.accounts"] == served.0["bank.accounts"],
        "{restored:?}"
    );
    let entry = routing_entry(target, "copy.accounts").await.unwrap();
    assert_eq!(entry.get_document("key").unwrap(), &doc! { "_id": "hashed" });
}

/// Makes a collection whose every `_id` is on both shards, and a repository with it alone.
async fn repeat_ids(cluster: &Deployment) -> Cli {
    create_database(cluster, "twins").await;
    cluster.admin(doc! { "shardCollection": "twins.all", "key": { "k": 1 } }).await;
    split(cluster, "twins.all", doc! { "k": 1 }).await;
    move_chunk(cluster, "twins.all", doc! { "k": 1 }, cluster.shards()[1].name(), true).await;
    cluster.insert("twins.all", (0..40).map(|n| rawdoc! { "_id": n / 2, "k": n % 2 })).await;
    let twins = cli();
    assert_eq!(
        twins.json(&["backup", "--uri", cluster.uri(), "--include", "twins"]).await["consistency"],
        "oplog"
    );
    twins
}

async fn more_shards(cluster: &Deployment, cli: &Cli, target: &Deployment) {
    target.admin(doc! { "addShardToZone": "other2", "zone": "east" }).await;
    let run = cli.exits(0, &["restore", "--uri", target.uri()]).await;
    let output = run.stdout + &run.stderr;
    assert!(output.contains("west") && !output.contains("east"), "{output}");
    assert_same(cluster, target).await;
    assert_eq!(documents(target, "twins.all", None).await.len(), 40);

    for entry in
        find(cluster.client(), "config.collections", doc! { "_id": { "$not": { "$regex": "^config" } } })
            .await
    {
        let restored = routing_entry(target, entry.get_str("_id").unwrap()).await.unwrap();
        assert_eq!((restored.get("key"), restored.get("unique")), (entry.get("key"), entry.get("unique")));
    }
    for (namespace, shards) in
        [("bank.accounts", 3), ("keys.hashed", 3), ("keys.ranged", 3), ("app.archive", 2)]
    {
        assert_eq!(owners(target, namespace).await.len(), shards, "{namespace}");
    }
    let zones = find(target.client(), "config.tags", doc! {}).await;
    let zones: Vec<_> =
        zones.iter().map(|zone| (zone.get_str("tag").unwrap(), zone.get_document("max").unwrap())).collect();
    assert_eq!(zones, [("east", &doc! { "u": 10 })]);
    let in_zone =
        find(target.shards()[2].client(), "keys.zoned", doc! { "u": { "$gte": 0, "$lt": 10 } }).await;
    assert_eq!(in_zone.len(), 10);
}
