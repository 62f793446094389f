//! `rewind` puts documents and definitions back exactly, or says that it has not.

use bson::{DateTime, Timestamp, doc, rawdoc};
use serde_json::json;
use tidemark_testbed::{Deployment, assert_same, traffic, zoo};

use crate::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_set_goes_back_and_forward() {
    let server = Deployment::replica_set(1).await;
    documents_and_definitions(&Case::new(&server, "all")).await;
    expiry_is_held_off(&Case::new(&server, "expiry")).await;
    other_writers_are_noticed(&Case::new(&server, "others")).await;
    a_point_inside_an_eviction(&Case::new(&server, "evicting")).await;
    empty_timestamps_come_back(&Case::new(&server, "empty")).await;
    a_killed_rewind_is_run_again(&Case::new(&server, "killed")).await;
    a_restore_is_marked(&Case::new(&server, "restored")).await;
}

async fn documents_and_definitions(case: &Case<'_>) {
    for name in ["plain", "ranks", "moved", "left", "right", "gone", "remade", "ruled"] {
        case.insert(name, numbered(if name == "ranks" { 2500 } else { 20 })).await;
    }
    case.insert("left", [rawdoc! { "_id": "only here" }]).await;
    case.insert(
        "plain",
        [rawdoc! { "_id": { "k": 1 }, "$odd": 1, "a.b": 1, "empty": Timestamp { time: 0, increment: 0 } }],
    )
    .await;
    case.index("ranks", doc! { "name": "rank", "key": { "a": 1 }, "unique": true }).await;
    case.index("plain", doc! { "name": "dropped", "key": { "a": 1 } }).await;
    case.index("plain", doc! { "name": "hidden", "key": { "b": 1 } }).await;
    case.run(doc! { "create": "capped", "capped": true, "size": 100_000, "max": 10 }).await;
    case.insert("capped", numbered(10)).await;
    case.run(doc! { "create": "series", "timeseries": { "timeField": "at", "metaField": "sensor" } }).await;
    case.insert("series", measurements(0..30)).await;
    case.run(doc! { "create": "view", "viewOn": "plain", "pipeline": [{ "$match": { "a": 1 } }] }).await;
    let (start, first) = (case.back_up().await, case.contents().await);

    // Each of these clashes with another on the way back.
    case.update("ranks", doc! {}, vec![doc! { "$set": { "a": { "$subtract": [-1, "$a"] } } }]).await;
    case.update("ranks", doc! {}, vec![doc! { "$set": { "a": { "$add": ["$a", 2500] } } }]).await;
    case.update("plain", doc! {}, doc! { "$set": { "b": 1 } }).await;
    case.delete("plain", doc! { "_id": { "$lt": 5 } }).await;
    case.insert("plain", [rawdoc! { "_id": 1.0 }, rawdoc! { "_id": "new" }]).await;
    case.run(doc! { "dropIndexes": "plain", "index": "dropped" }).await;
    case.run(doc! { "collMod": "plain", "index": { "name": "hidden", "hidden": true } }).await;
    case.index("moved", doc! { "name": "added", "key": { "a": 1 }, "unique": true }).await;
    for (from, to) in [("moved", "away"), ("left", "aside"), ("right", "left"), ("aside", "right")] {
        case.rename(from, to).await;
    }
    case.run(doc! { "drop": "gone" }).await;
    case.run(doc! { "drop": "remade" }).await;
    case.insert("remade", numbered(30).skip(10)).await;
    case.insert("made", numbered(3)).await;
    case.run(doc! { "collMod": "ruled", "validator": { "a": { "$gt": 5 } } }).await;
    case.insert("capped", numbered(15).skip(10)).await;
    case.insert("series", measurements(30..60).chain(measurements(900_000..900_010))).await;
    case.run(doc! { "collMod": "view", "viewOn": "ranks", "pipeline": [] }).await;
    let second = case.contents().await;

    let unasked = case.cli.fails(4, &["rewind", "--uri", case.server.uri(), "--to", &start]).await;
    assert!(unasked.contains("Would drop   all.made") && unasked.contains("--yes"), "{unasked}");
    let plan = case.report(0, &["rewind", "--to", &start, "--dry-run"]).await;
    assert!(case.contents().await == second);
    let done = case.report(0, &["rewind", "--to", &start, "--memory", "1MiB"]).await;
    assert_eq!(case.contents().await, first);
    let reloaded = ["all.capped", "all.gone", "all.left", "all.right", "all.ruled", "all.view"];
    assert_eq!((&done["reloaded"], &done["dropped"]), (&json!(reloaded), &json!(["all.made"])));
    assert_eq!(plan["documents"], done["documents"]);
    assert_says(&done["definitions"], &["rename all.away to all.moved", "unhide the index hidden"]);

    let again = case.report(0, &["rewind", "--to", &start, "--exclude", "all.capped"]).await;
    assert_eq!((&again["documents"], &again["reloaded"]), (&json!(0), &json!([])), "{again}");
    case.report(0, &["rewind", "--to", done["before"].as_str().unwrap()]).await;
    assert_eq!(case.contents().await, second);
    case.report(0, &["rewind", "--to", &start, "--include", "all.gone", "--include", "all.made"]).await;
    assert_eq!(
        (case.held("gone").await.len(), case.held("made").await.len(), case.held("away").await.len()),
        (20, 0, 20)
    );
}

async fn expiry_is_held_off(case: &Case<'_>) {
    let ttl = |seconds: i32| doc! { "name": "ttl", "key": { "at": 1 }, "expireAfterSeconds": seconds };
    case.server.admin(doc! { "setParameter": 1, "ttlMonitorEnabled": false }).await;
    for (name, at) in [("old", DateTime::from_millis(0)), ("fresh", DateTime::now())] {
        case.insert(name, [rawdoc! { "_id": 1, "at": at }]).await;
        case.index(name, ttl(86_400)).await;
    }
    let start = case.back_up().await;
    case.run(doc! { "collMod": "fresh", "index": { "name": "ttl", "expireAfterSeconds": 0 } }).await;
    for name in ["old", "fresh"] {
        case.delete(name, doc! {}).await;
    }
    let end = case.now().await;
    assert_says(&case.report(4, &["undo", "--between", &start, &end]).await, &["expiry.old", "--expire"]);

    let seconds = async |name: &str| {
        let listed = case.run(doc! { "listIndexes": name }).await;
        let indexes = listed.get_document("cursor").unwrap().get_array("firstBatch").unwrap();
        indexes[1].as_document().unwrap().get("expireAfterSeconds").map(ToString::to_string)
    };
    let done = case.report(0, &["rewind", "--to", &start]).await;
    assert_says(&done["omissions"], &["the index ttl of expiry.old", "held off"]);
    assert_says(&done["expiry_commands"], &["expireAfterSeconds", "86400"]);
    assert_eq!((seconds("old").await, seconds("fresh").await), (None, Some("86400".into())));
    assert_eq!((case.held("old").await.len(), case.held("fresh").await.len()), (1, 1));
    case.report(0, &["rewind", "--to", &start, "--expire"]).await;
    assert_eq!(seconds("old").await, Some("86400".into()));
}

async fn other_writers_are_noticed(case: &Case<'_>) {
    case.insert("items", numbered(10)).await;
    case.insert("busy", numbered(1)).await;
    let start = case.back_up().await;
    case.update("items", doc! {}, doc! { "$inc": { "a": 1 } }).await;
    let changed = case.held("items").await;
    let rewind = ["rewind", "--to", &start];

    let writing = async {
        loop {
            case.modify("busy", 0, doc! { "$inc": { "a": 1 } }).await;
        }
    };
    let beside = async {
        assert_says(&case.report(4, &rewind).await, &["other clients are writing to others.busy"]);
        assert_eq!(case.held("items").await, changed);
        case.report(0, &[&rewind[..], &["--exclude", "others.busy"]].concat()).await;
    };
    tokio::select! {
        () = writing => {}
        () = beside => {}
    }
    assert_eq!(case.held("items").await, sorted(numbered(10).collect()));

    // The rewind then overwrites this write, so the documents alone would not show it.
    case.update("items", doc! {}, doc! { "$inc": { "a": 1 } }).await;
    case.insert("items", [rawdoc! {}]).await;
    let mut running = case.start_held("delete", "items", &rewind).await;
    case.modify("items", 3, doc! { "$set": { "lost": true } }).await;
    case.insert("new", numbered(1)).await;
    case.release().await;
    let ended = running.wait().await;
    assert_eq!(ended.status, Some(3), "{}", ended.stderr);
    assert_says(
        &serde_json::from_str::<Value>(&ended.stdout).unwrap()["problems"],
        &["others.items", "others.new"],
    );
}

/// The reload makes the server delete a document, which is no other client's write.
async fn a_point_inside_an_eviction(case: &Case<'_>) {
    case.run(doc! { "create": "ring", "capped": true, "size": 100_000, "max": 5 }).await;
    case.insert("ring", numbered(5)).await;
    case.back_up().await;
    case.insert("ring", numbered(6).skip(5)).await;
    case.cli.json(&["follow", "--once", "--uri", case.server.uri(), "--include", case.database]).await;
    let insert = &case.cli.json(&["log", "--op", "insert"]).await[0];
    case.insert("ring", numbered(9).skip(6)).await;

    let done = case.report(0, &["rewind", "--to", insert["point"].as_str().unwrap()]).await;
    assert_says(&done["omissions"], &["the oldest document of evicting.ring"]);
    assert_eq!(case.held("ring").await, sorted(numbered(6).skip(1).collect()));
}

/// On older servers each of these inserts needs an update, which is no other client's write.
async fn empty_timestamps_come_back(case: &Case<'_>) {
    for name in ["kept", "gone"] {
        case.insert(name, numbered(3)).await;
        case.set_empty_timestamp(name, doc! { "_id": { "$gt": 0 } }).await;
    }
    let (start, first) = (case.back_up().await, case.contents().await);
    case.delete("kept", doc! {}).await;
    case.run(doc! { "drop": "gone" }).await;
    case.report(0, &["rewind", "--to", &start]).await;
    assert_eq!(case.contents().await, first);
}

async fn a_killed_rewind_is_run_again(case: &Case<'_>) {
    case.insert("items", numbered(10)).await;
    case.insert("untouched", numbered(1)).await;
    let (start, first) = (case.back_up().await, case.contents().await);
    case.update("items", doc! {}, doc! { "$inc": { "a": 100 } }).await;
    case.delete("items", doc! { "_id": 0 }).await;
    case.insert("items", [rawdoc! { "_id": "new" }]).await;
    let second = case.contents().await;

    let rewind = ["rewind", "--to", &start];
    case.start_held("update", "items", &rewind).await.kill();
    case.release().await;
    assert_eq!(case.held("items").await, sorted(numbered(10).skip(1).collect()));
    let inside = case.now().await;
    case.cli.json(&["follow", "--once", "--uri", case.server.uri(), "--include", "killed"]).await;
    assert_eq!(case.cli.json(&["list"]).await["writes"][0]["after"], Value::Null);
    let copy = ["restore", "--rename", "killed.*=copy.*", "--dry-run"];
    assert_says(&case.report(4, &copy).await, &["a rewind has not finished writing killed.items"]);
    case.report(0, &[&copy[..], &["--include", "killed.untouched"]].concat()).await;

    let done = case.report(0, &rewind).await;
    assert_eq!(case.contents().await, first);
    case.report(0, &copy).await;
    assert_says(&case.report(4, &["rewind", "--to", &inside]).await, &["a rewind was writing killed.items"]);
    assert!(case.cli.text(&["list"]).await.contains("HALF WRITTEN"));
    case.report(0, &["rewind", "--to", done["before"].as_str().unwrap()]).await;
    assert_eq!(case.contents().await, second);

    case.back_up().await;
    case.cli.json(&["prune", "--keep-last", "1", "--grace", "0s"]).await;
    case.cli.json(&["prune", "--keep-last", "1", "--grace", "0s"]).await;
    assert_eq!(case.cli.json(&["list"]).await["writes"], json!([]));
}

async fn a_restore_is_marked(case: &Case<'_>) {
    case.insert("items", numbered(10)).await;
    let start = case.back_up().await;
    case.report(0, &["restore", "--drop", "--to", &start]).await;
    case.cli.json(&["follow", "--once", "--uri", case.server.uri(), "--include", "restored"]).await;
    let stretch = &case.cli.json(&["list"]).await["writes"][0];
    assert_eq!(
        (&stretch["command"], &stretch["collections"]),
        (&json!("restore"), &json!(["restored.items"]))
    );
    let drop = &case.cli.json(&["log", "--op", "ddl"]).await[0];
    for (point, status) in [(&stretch["before"], 0), (&drop["point"], 4), (&stretch["after"], 0)] {
        case.report(status, &["restore", "--dry-run", "--drop", "--to", point.as_str().unwrap()]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "slow"]
async fn odd_data_and_random_traffic_are_taken_back() {
    let (server, witness) = tokio::join!(Deployment::replica_set(1), Deployment::standalone());
    let case = Case::new(&server, "*");
    tokio::join!(zoo::load(&server), traffic::prepare(&server));
    let start = case.back_up().await;
    case.cli.json(&["restore", "--uri", witness.uri()]).await;
    let disturb = async |kinds: &[traffic::Kind]| {
        let writes = traffic::start(&server, kinds);
        writes.advance(100).await;
        writes.stop().await;
        for name in ["values", "ids", "collated", "clustered", "validated", "indexed"] {
            let update = doc! { "q": {}, "u": [{ "$project": { "spoilt": "yes" } }], "multi": true };
            // A unique index refuses some of these.
            let command = doc! { "update": name, "updates": [update], "bypassDocumentValidation": true };
            server.client().database("zoo").run_command(command).await.unwrap();
        }
    };
    let (transfers, edits) = (traffic::Kind::Transfers, traffic::Kind::Edits);
    disturb(&[transfers, edits]).await;
    case.report(0, &["undo", "--between", &start, "latest"]).await;
    assert_same(&witness, &server).await;
    disturb(&[transfers, edits, traffic::Kind::Readings, traffic::Kind::Ddl]).await;
    case.report(0, &["rewind", "--to", &start]).await;
    assert_same(&witness, &server).await;
}
