//! Cluster-wide DDL. A snapshot read is no judge inside it, so the contents are noted on both sides.

use bson::{Document, Timestamp, doc, rawdoc};
use tidemark_model::{Error, ErrorKind, Point};
use tidemark_storage::Wanted;
use tidemark_testbed::{Cli, Deployment, Signal, format_point, parse_point, wait_until};

use crate::support::*;

const DOCUMENTS: i32 = 200;

/// One operation, in a database of its own.
struct Case {
    name: &'static str,
    database: String,
}

/// The contents at a moment when nothing was under way.
type Noted = (Timestamp, Contents);

#[tokio::test]
async fn no_point_gives_a_fragment() {
    let (cluster, cli) = (Deployment::sharded(2).await, cli());
    hurry_resharding(&cluster).await;
    let (during_backup, during_follow) = (cases(&cluster, "backup").await, cases(&cluster, "follow").await);

    let mut backup = cli.spawn(&["backup", "--uri", cluster.uri(), "--limit-rate", "384KiB", "--json"]);
    wait_for_tailers(&cluster).await;
    backup.signal(Signal::STOP);
    for case in &during_backup {
        case.run(&cluster).await;
        case.write(&cluster).await;
    }
    let (resumed, served) = note(&cluster, &[]).await;
    backup.signal(Signal::CONT);
    let point = parse_point(&backup.wait().await.json()["point"]);
    assert!(point >= resumed, "the backup ended before the operations");
    assert_eq!(Contents::saved_at(&cli, point, &[]).await.unwrap(), served);

    let follow = ["follow", "--uri", cluster.uri(), "--once"];
    cli.json(&follow).await;
    for case in &during_follow {
        // Each operation is carried through a compaction too, which leaves its successor little oplog to read.
        cli.json(&["compact"]).await;
        let before = note(&cluster, &[&case.database]).await;
        case.run(&cluster).await;
        let after = note(&cluster, &[&case.database]).await;
        case.write(&cluster).await;
        cli.json(&follow).await;
        let refused = try_every_timestamp(&cluster, &cli, case, &before, &after).await;
        if case.is_tried_in_full() {
            let first = *refused.first().unwrap_or_else(|| panic!("no point of {} was refused", case.name));
            commands_refuse(&cluster, &cli, case, first).await;
        }
        if matches!(case.name, "drop" | "rename" | "drop_database") {
            let since = format_point(before.0);
            let changes =
                cli.json(&["log", "--include", &case.database, "--op", "ddl", "--since", &since]).await;
            let saved = Contents::saved_at(&cli, parse_point(&changes[0]["before"]), &[&case.database]).await;
            assert_eq!(saved.unwrap(), before.1, "{changes}");
        }
    }
    assert_eq!(
        Contents::saved(&cli, Wanted::default(), &[]).await.unwrap(),
        Contents::served(&cluster, None, &[]).await
    );
    a_stuck_drop_is_waited_out(&cluster, &cli).await;
}

async fn commands_refuse(cluster: &Deployment, cli: &Cli, case: &Case, at: Timestamp) {
    let point = format_point(at);
    let restore =
        ["restore", "--uri", cluster.uri(), "--to", &point, "--include", &case.database, "--dry-run"];
    assert!(cli.fails(4, &restore).await.contains("nearest good points"));
    cli.fails(4, &["compact", "--to", &point]).await;
    // The operation is no obstacle to the other databases.
    Contents::saved_at(cli, at, &["backup_refine"]).await.unwrap();
}

async fn note(cluster: &Deployment, include: &[&str]) -> Noted {
    let contents = Contents::served(cluster, None, include).await;
    (cluster.now().await, contents)
}

async fn cases(cluster: &Deployment, prefix: &str) -> Vec<Case> {
    let mut names = vec!["drop", "rename", "reshard", "refine", "move_primary", "out", "drop_database"];
    if cluster.version() >= (8, 0) {
        names.extend(["move_collection", "unshard"]);
    }
    let cases: Vec<_> =
        names.into_iter().map(|name| Case { name, database: format!("{prefix}_{name}") }).collect();
    futures::future::join_all(cases.iter().map(|case| case.prepare(cluster))).await;
    cases
}

impl Case {
    /// The others are tried only where the oplog changes a collection or the routing.
    fn is_tried_in_full(&self) -> bool {
        matches!(self.name, "drop" | "rename" | "reshard")
    }

    /// `a` is sharded and `plain` is not.
    async fn prepare(&self, cluster: &Deployment) {
        let database = &self.database;
        create_database(cluster, database).await;
        create_spread(cluster, &format!("{database}.a"), DOCUMENTS).await;
        plant_orphans(cluster, &format!("{database}.a")).await;
        match self.name {
            "rename" => create_spread(cluster, &format!("{database}.b"), 10).await,
            "refine" => {
                let index = doc! { "name": "refined", "key": { "_id": "hashed", "k": 1 } };
                cluster.run(database, doc! { "createIndexes": "a", "indexes": [index] }).await;
            }
            _ => {}
        }
        // A database is dropped one collection at a time, as on a replica set.
        if self.name != "drop_database" {
            cluster.insert(&format!("{database}.plain"), (0..20).map(|n| rawdoc! { "_id": n, "k": n })).await;
        }
    }

    async fn run(&self, cluster: &Deployment) {
        let (database, away) = (&*self.database, cluster.shards()[1].name());
        let [a, b, plain] = ["a", "b", "plain"].map(|name| format!("{database}.{name}"));
        let (on, command) = match self.name {
            "drop" => (database, doc! { "drop": "a" }),
            "drop_database" => (database, doc! { "dropDatabase": 1 }),
            "out" => (database, doc! { "aggregate": "a", "pipeline": [{ "$out": "plain" }], "cursor": {} }),
            "rename" => ("admin", doc! { "renameCollection": a, "to": b, "dropTarget": true }),
            "reshard" => ("admin", doc! { "reshardCollection": a, "key": { "k": 1 }, "numInitialChunks": 2 }),
            "refine" => ("admin", doc! { "refineCollectionShardKey": a, "key": { "_id": "hashed", "k": 1 } }),
            "move_primary" => ("admin", doc! { "movePrimary": database, "to": away }),
            "move_collection" => ("admin", doc! { "moveCollection": plain, "toShard": away }),
            "unshard" => ("admin", doc! { "unshardCollection": a, "toShard": away }),
            other => unreachable!("{other}"),
        };
        cluster.run(on, command).await;
    }

    /// Changes whatever the operation has left.
    async fn write(&self, cluster: &Deployment) {
        let database = cluster.client().database(&self.database);
        for name in database.list_collection_names().await.unwrap() {
            let collection = database.collection::<Document>(&name);
            collection.insert_one(doc! { "_id": -1, "k": -1 }).await.unwrap();
            collection
                .update_many(doc! { "_id": { "$lt": 9 } }, doc! { "$set": { "later": true } })
                .await
                .unwrap();
            collection.delete_many(doc! { "_id": { "$in": [3, 4, 5] } }).await.unwrap();
        }
    }
}

/// Each point must give the contents of one side, or be refused. Returns those that were.
async fn try_every_timestamp(
    cluster: &Deployment,
    cli: &Cli,
    case: &Case,
    before: &Noted,
    after: &Noted,
) -> Vec<Timestamp> {
    let saved = async |point: Timestamp| match Contents::saved_at(cli, point, &[&case.database]).await {
        Err(error) if case.name == "drop_database" && error.to_string().contains("match") => {
            Ok(Contents::default())
        }
        outcome => outcome,
    };
    let (mut refused, mut spans, mut has_changed) = (Vec::new(), Vec::new(), false);
    let routing = "^config.(collection|chunks|databases|locks)";
    let telling = doc! { "$or": [{ "op": "c" }, { "op": { "$ne": "n" }, "ns": { "$regex": routing } }] };
    let entries = if case.is_tried_in_full() {
        doc! {}
    } else {
        telling
    };
    for point in timestamps(cluster, before.0, after.0, entries).await {
        match saved(point).await {
            Ok(contents) => {
                has_changed |= contents != before.1;
                assert_eq!(
                    &contents,
                    if has_changed { &after.1 } else { &before.1 },
                    "{} at {point}",
                    case.name
                );
            }
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::Refused, "{} at {point}: {error}", case.name);
                let (earlier, later) = good_points(&error);
                assert!((earlier.next()..later).contains(&point.into()), "{point}: {:?}", error.hint());
                spans.push((earlier, later));
                refused.push(point);
            }
        }
    }
    assert_eq!(saved(after.0).await.unwrap(), after.1, "after {}", case.name);
    spans.dedup();
    for (earlier, later) in spans {
        for (point, is_good) in
            [(earlier, true), (earlier.next(), false), (later.previous(), false), (later, true)]
        {
            assert_eq!(saved(point.into()).await.is_ok(), is_good, "{} at {point}", case.name);
        }
    }
    refused
}

fn good_points(refusal: &Error) -> (Point, Point) {
    let words = refusal.hint().unwrap_or_default().split(' ');
    let points: Vec<Point> = words.filter_map(|word| word.parse().ok()).collect();
    assert_eq!(points.len(), 2, "{refusal}: {:?}", refusal.hint());
    (points[0], points[1])
}

/// While one shard will not drop its part, `latest` stays before the drop and a backup does not end.
async fn a_stuck_drop_is_waited_out(cluster: &Deployment, cli: &Cli) {
    const EXCEEDED_TIME_LIMIT: i32 = 262;
    create_database(cluster, "stuck").await;
    create_spread(cluster, "stuck.a", DOCUMENTS).await;
    cluster.insert("stuck.plain", [rawdoc! { "_id": 1 }]).await;
    let whole = Contents::served(cluster, None, &["stuck"]).await;
    let shard = cluster.shards()[1].primary().await;
    let failure = doc! {
        "failCommands": ["_shardsvrDropCollectionParticipant"],
        "failInternalCommands": true,
        "errorCode": EXCEEDED_TIME_LIMIT,
    };
    shard.fail_point("failCommand", "alwaysOn", failure).await;
    let meanwhile = async {
        wait_until("the drop to begin", || async { routing_entry(cluster, "stuck.a").await.is_none() }).await;
        cli.json(&["follow", "--uri", cluster.uri(), "--once"]).await;
        assert_eq!(Contents::saved(cli, Wanted::default(), &["stuck"]).await.unwrap(), whole);

        let (own, began) = (self::cli(), cluster.now().await);
        let mut backup = own.spawn(&["backup", "--uri", cluster.uri(), "--include", "stuck", "--json"]);
        // Each try for an end point leaves a note in the oplogs.
        let tries = async || timestamps(cluster, began, Point::MAX.into(), doc! { "op": "n" }).await.len();
        wait_until("the backup to try several points", || async { tries().await > 12 }).await;
        backup.assert_running();
        shard.fail_point("failCommand", "off", doc! {}).await;
        let point = parse_point(&backup.wait().await.json()["point"]);
        Contents::saved_at(&own, point, &["stuck"]).await.unwrap()
    };
    let (_, saved) = tokio::join!(cluster.run("stuck", doc! { "drop": "a" }), meanwhile);
    assert_eq!(saved, Contents::served(cluster, None, &["stuck"]).await);
}
