//! `undo` takes the chosen changes back, and loses no later write.

use std::os::unix::fs::PermissionsExt;

use bson::{doc, rawdoc};
use serde_json::json;
use tidemark_testbed::Deployment;

use crate::*;

#[tokio::test(flavor = "multi_thread")]
async fn changes_are_taken_back_beside_later_writes() {
    let server = Deployment::replica_set(1).await;
    conflicts_are_left_whole(&Case::new(&server, "conflicts")).await;
    a_write_between_the_read_and_the_update_stays(&Case::new(&server, "race")).await;
    only_the_chosen_changes_go_back(&Case::new(&server, "chosen")).await;
    unique_values_are_swapped_back(&Case::new(&server, "unique")).await;
    definitions_go_back(&Case::new(&server, "ddl")).await;
    renamed_collections_are_followed(&Case::new(&server, "renamed")).await;
    a_successor_of_the_same_name_is_left_alone(&Case::new(&server, "successor")).await;
    a_unique_index_is_never_built_again(&Case::new(&server, "rebuilt")).await;
    a_move_between_databases_needs_both_names(&Case::new(&server, "mov*")).await;
    an_expiry_spares_later_documents(&Case::new(&server, "ttl")).await;
    capped_collections_and_time_series(&Case::new(&server, "kinds")).await;
}

fn counts(report: &Value) -> [u64; 2] {
    ["reverted", "conflicts"].map(|name| report[name].as_u64().unwrap())
}

async fn conflicts_are_left_whole(case: &Case<'_>) {
    let item = |id: i32| rawdoc! { "_id": id, "first": 1, "price": { "net": 5, "tax": 1 }, "a.b": 1 };
    case.insert("items", (0..7).map(item)).await;
    let start = case.back_up().await;
    case.update(
        "items",
        doc! { "_id": { "$lt": 5 } },
        doc! { "$set": { "price.net": 0 }, "$unset": { "first": 1 } },
    )
    .await;
    case.delete("items", doc! { "_id": { "$in": [5, 6] } }).await;
    case.insert("items", [rawdoc! { "_id": 7 }, rawdoc! { "_id": 8 }]).await;
    let end = case.now().await;
    case.modify("items", 1, doc! { "$set": { "price.tax": 2 } }).await;
    case.modify("items", 2, doc! { "$set": { "price.net": 0.0, "sold": 1 } }).await;
    case.modify("items", 3, doc! { "$set": { "price": "free" } }).await;
    case.delete("items", doc! { "_id": 4 }).await;
    case.insert("items", [rawdoc! { "_id": 5, "other": true }]).await;
    case.modify("items", 7, doc! { "$set": { "used": true } }).await;

    let (undo, live) = (["undo", "--between", &start, &end], case.held("items").await);
    assert_eq!(counts(&case.report(0, &[&undo[..], &["--dry-run"]].concat()).await), [4, 5]);
    assert_eq!(case.held("items").await, live);
    let with_file = [&undo[..], &["--conflicts", "conflicts.jsonl"]].concat();
    assert_eq!(counts(&case.report(3, &with_file).await), [4, 5]);
    let merged = rawdoc! { "_id": 1, "price": { "net": 5, "tax": 2 }, "a.b": 1, "first": 1 };
    let left =
        live.iter().filter(|document| [2, 3, 5, 7].contains(&document.get_i32("_id").unwrap())).cloned();
    assert_eq!(case.held("items").await, sorted(left.chain([item(0), merged.clone(), item(6)]).collect()));

    let file = case.cli.folder().join("conflicts.jsonl");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let text = std::fs::read_to_string(file).unwrap();
    let lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let typed = lines.iter().find(|line| line["live"]["sold"].is_object()).unwrap();
    let net = ["before", "after", "live"].map(|version| typed[version]["price"]["net"].clone());
    let expected =
        [json!({ "$numberInt": "5" }), json!({ "$numberInt": "0" }), json!({ "$numberDouble": "0.0" })];
    assert_eq!((lines.len(), net), (5, expected));
    assert_says(&case.report(4, &with_file).await, &["conflicts.jsonl exists"]);

    assert_eq!(counts(&case.report(3, &undo).await), [0, 5]);
    let forced = case.report(0, &[&undo[..], &["--on-conflict", "overwrite"]].concat()).await;
    assert_eq!((counts(&forced), &forced["overwritten"]), ([5, 0], &json!(5)));
    let sold = rawdoc! { "_id": 2, "price": { "net": 5, "tax": 1 }, "a.b": 1, "sold": 1, "first": 1 };
    let priced = rawdoc! { "_id": 3, "price": { "net": 5, "tax": 1 }, "a.b": 1, "first": 1 };
    assert_eq!(
        case.held("items").await,
        sorted([0, 4, 5, 6].map(item).into_iter().chain([merged, sold, priced]).collect())
    );
}

async fn a_write_between_the_read_and_the_update_stays(case: &Case<'_>) {
    case.run(doc! { "create": "items", "collation": { "locale": "en", "strength": 1 } }).await;
    case.insert("items", (0..6).map(|id| rawdoc! { "_id": id, "in": { "n": 1 }, "word": "good" })).await;
    case.insert("items", [rawdoc! { "_id": 6, "first": 1, "last": 1 }]).await;
    let start = case.back_up().await;
    case.update("items", doc! { "_id": { "$lt": 6 } }, doc! { "$set": { "in.n": 2, "word": "bad" } }).await;
    case.modify("items", 6, doc! { "$unset": { "first": 1 } }).await;
    let mut running = case.start_held("find", "items", &["undo", "--between", &start, "latest"]).await;
    let later = [
        doc! { "sold": 1 },
        doc! { "in.n": 3 },
        doc! { "in.n": 2.0 },
        doc! { "word": "BAD" },
        doc! { "in": 7 },
        doc! { "last": 2 },
    ];
    for (id, change) in (1..).zip(later) {
        case.modify("items", id, doc! { "$set": change }).await;
    }
    case.release().await;
    let ended = running.wait().await;
    assert_eq!(ended.status, Some(3), "{}", ended.stderr);
    assert_eq!(counts(&serde_json::from_str(&ended.stdout).unwrap()), [3, 4]);
    let expected = vec![
        rawdoc! { "_id": 0, "in": { "n": 1 }, "word": "good" },
        rawdoc! { "_id": 1, "in": { "n": 1 }, "word": "good", "sold": 1 },
        rawdoc! { "_id": 2, "in": { "n": 3 }, "word": "bad" },
        rawdoc! { "_id": 3, "in": { "n": 2.0 }, "word": "bad" },
        rawdoc! { "_id": 4, "in": { "n": 2 }, "word": "BAD" },
        rawdoc! { "_id": 5, "in": 7, "word": "bad" },
        rawdoc! { "_id": 6, "last": 2, "first": 1 },
    ];
    assert_eq!(case.held("items").await, sorted(expected));
}

async fn only_the_chosen_changes_go_back(case: &Case<'_>) {
    case.insert("items", numbered(4)).await;
    let start = case.back_up().await;
    case.update("items", doc! {}, doc! { "$inc": { "a": 10, "b": 1 } }).await;
    case.delete("items", doc! { "_id": 3 }).await;
    case.insert("items", [rawdoc! { "_id": 4 }]).await;
    let end = case.now().await;
    let undo = async |flags: &[&str]| {
        counts(&case.report(0, &[&["undo", "--between", &start, &end], flags].concat()).await)[0]
    };
    assert_eq!(undo(&["--field", "a", "--query", r#"{"a": {"$in": [0, 11]}}"#]).await, 2);
    assert_eq!(undo(&["--op", "delete"]).await, 1);
    let item = |id: i32, a: i32| rawdoc! { "_id": id, "a": a, "b": 1 };
    let expected =
        vec![item(0, 0), item(1, 1), item(2, 12), rawdoc! { "_id": 3, "a": 3 }, rawdoc! { "_id": 4 }];
    assert_eq!(case.held("items").await, sorted(expected));
    assert_eq!((undo(&[]).await, undo(&[]).await), (4, 0));
    assert_eq!(case.held("items").await, sorted(numbered(4).collect()));
    case.report(2, &["undo", "--between", &end, &start]).await;
    assert_says(
        &case.report(4, &["undo", "--between", &start, &end, "--field", "typo"]).await,
        &["--field typo"],
    );
    // An idle server has no write as late as this.
    let later = format!("{},0", case.server.now().await.time + 1);
    let has_passed = || async { format!("{},0", bson::DateTime::now().timestamp_millis() / 1000) >= later };
    tidemark_testbed::wait_until("the next second", has_passed).await;
    case.report(0, &["undo", "--between", &start, &later]).await;
    case.report(2, &["undo", "--between", &start, &end, "--field", "a", "--op", "delete"]).await;
}

async fn unique_values_are_swapped_back(case: &Case<'_>) {
    case.insert("ranks", numbered(50)).await;
    case.index("ranks", doc! { "name": "rank", "key": { "a": 1 }, "unique": true }).await;
    let start = case.back_up().await;
    case.update("ranks", doc! {}, doc! { "$inc": { "a": 100 } }).await;
    // The first 48 change places, and a later document takes the value of the last.
    case.update(
        "ranks",
        doc! { "_id": { "$lt": 48 } },
        vec![doc! { "$set": { "a": { "$subtract": [147, "$a"] } } }],
    )
    .await;
    let end = case.now().await;
    case.insert("ranks", [rawdoc! { "_id": 50, "a": 49 }]).await;
    let undo = ["undo", "--between", &start, &end];
    // One document that keeps changing holds up only the one that it swaps with.
    let writing = async {
        loop {
            case.modify("ranks", 0, doc! { "$inc": { "busy": 1 } }).await;
        }
    };
    let first = tokio::select! {
        () = writing => unreachable!(),
        report = case.report(3, &undo) => counts(&report)[0],
    };
    assert!(first >= 47, "{first}");
    let done = case.report(3, &undo).await;
    assert_eq!(counts(&done), [49 - first, 1]);
    case.modify("ranks", 0, doc! { "$unset": { "busy": 1 } }).await;
    assert_says(&done["conflict_examples"], &["_id 49", "E11000"]);
    let left = [rawdoc! { "_id": 49, "a": 149 }, rawdoc! { "_id": 50, "a": 49 }];
    assert_eq!(case.held("ranks").await, sorted(numbered(49).chain(left).collect()));
}

async fn definitions_go_back(case: &Case<'_>) {
    for name in ["gone", "used", "indexed", "moved", "lost"] {
        case.insert(name, numbered(5)).await;
        case.index(name, doc! { "name": "by a", "key": { "a": 1 } }).await;
    }
    case.run(doc! { "create": "view", "viewOn": "indexed", "pipeline": [] }).await;
    let (start, mut expected) = (case.back_up().await, case.contents().await);
    for name in ["gone", "used", "view"] {
        case.run(doc! { "drop": name }).await;
    }
    case.run(doc! { "dropIndexes": "indexed", "index": "by a" }).await;
    case.index("indexed", doc! { "name": "bad", "key": { "a": -1 }, "unique": true }).await;
    case.rename("moved", "away").await;
    case.delete("lost", doc! {}).await;
    let end = case.now().await;
    case.insert("used", [rawdoc! { "_id": "later" }]).await;
    case.run(doc! { "drop": "lost" }).await;

    let undo = ["undo", "--between", &start, &end];
    assert_says(
        &case.report(3, &[&undo[..], &["--query", r#"{"a": 9}"#]].concat()).await["problems"],
        &["ddl.gone"],
    );
    let done = case.report(3, &undo).await;
    assert_eq!((counts(&done), &done["reloaded"]), ([10, 0], &json!(["ddl.gone"])));
    assert_says(&done["problems"], &["ddl.lost was dropped or replaced later"]);
    expected.retain(|(name, ..)| name != "lost");
    let used = expected.iter_mut().find(|(name, ..)| name == "used").unwrap();
    used.2 = sorted(numbered(5).chain([rawdoc! { "_id": "later" }]).collect());
    assert_eq!(case.contents().await, expected);
    let again = case.report(0, &[&undo[..], &["--exclude", "ddl.lost"]].concat()).await;
    assert_eq!((counts(&again), &again["definitions"]), ([0, 0], &json!([])));
}

async fn renamed_collections_are_followed(case: &Case<'_>) {
    for name in ["a", "c", "over"] {
        case.insert(name, numbered(3)).await;
    }
    case.insert("under", numbered(5)).await;
    let start = case.back_up().await;
    case.rename("a", "b").await;
    case.server
        .admin(doc! { "renameCollection": "renamed.over", "to": "renamed.under", "dropTarget": true })
        .await;
    case.update("c", doc! {}, doc! { "$set": { "a": -1 } }).await;
    let end = case.now().await;
    case.rename("c", "old").await;
    let other = rawdoc! { "_id": 0, "a": -1 };
    case.insert("c", [other.clone()]).await;

    let undo = ["undo", "--between", &start, &end];
    for command in [&undo[..], &["rewind", "--to", &start]] {
        for name in ["renamed.a", "renamed.b"] {
            let refusal = case.report(4, &[command, &["--include", name]].concat()).await;
            assert_says(&refusal, &["renamed.a was renamed to renamed.b"]);
        }
    }
    case.report(0, &[&undo[..], &["--include", "renamed.c"]].concat()).await;
    assert_eq!((case.held("old").await, case.held("c").await), (sorted(numbered(3).collect()), vec![other]));
    assert_eq!(case.report(0, &undo).await["reloaded"], json!(["renamed.under"]));
    for (name, count) in [("a", 3), ("b", 0), ("over", 3), ("under", 5)] {
        assert_eq!(case.held(name).await, sorted(numbered(count).collect()), "{name}");
    }
}

async fn an_expiry_spares_later_documents(case: &Case<'_>) {
    case.insert("events", [rawdoc! { "at": bson::DateTime::now() }]).await;
    case.index("events", doc! { "name": "ttl", "key": { "at": 1 }, "expireAfterSeconds": 86_400 }).await;
    let start = case.back_up().await;
    case.run(doc! { "dropIndexes": "events", "index": "ttl" }).await;
    let end = case.now().await;
    case.insert("events", [rawdoc! { "at": bson::DateTime::from_millis(0) }]).await;
    let done = case.report(0, &["undo", "--between", &start, &end]).await;
    assert_says(&done["omissions"], &["the index ttl of ttl.events", "held off"]);
    let definition = tidemark_testbed::definition(case.server, "ttl.events").await;
    let parts = format!("{:?}", definition.keys());
    assert!(parts.contains("ttl") && !parts.contains("expireAfterSeconds"), "{parts}");
}

async fn capped_collections_and_time_series(case: &Case<'_>) {
    for name in ["full", "roomy"] {
        case.run(doc! { "create": name, "capped": true, "size": 100_000, "max": if name == "full" { 5 } else { 50 } }).await;
        case.insert(name, numbered(5)).await;
    }
    case.run(doc! { "create": "series", "timeseries": { "timeField": "at", "metaField": "sensor" } }).await;
    case.insert("series", measurements(0..30)).await;
    let (start, series) = (case.back_up().await, case.held("series").await);
    for name in ["full", "roomy"] {
        case.insert(name, numbered(7).skip(5)).await;
    }
    case.insert("series", measurements(30..60)).await;
    if case.server.version() >= (5, 1) {
        case.delete("series", doc! { "sensor": 0 }).await;
    }
    let end = case.now().await;
    let undo = ["undo", "--between", &start, &end];
    assert_says(&case.report(4, &undo).await, &["kinds.full", "capped", "--exclude"]);
    let undo = [&undo[..], &["--exclude", "kinds.full"]].concat();
    assert_says(&case.report(4, &[&undo[..], &["--op", "insert"]].concat()).await, &["time series"]);
    // MongoDB 5.0 deletes nothing from a capped collection.
    let (status, left) = if case.server.version() >= (6, 0) { (0, 5) } else { (3, 7) };
    assert_eq!(case.report(status, &undo).await["conflicts"], left - 5);
    assert_eq!(
        (case.held("roomy").await, case.held("series").await),
        (sorted(numbered(left).collect()), series)
    );

    // The server must not go on filling the buckets that it had in memory.
    case.insert("series", measurements(60..63)).await;
    assert_eq!(case.held("series").await.len(), 33);
}

async fn a_successor_of_the_same_name_is_left_alone(case: &Case<'_>) {
    case.insert("live", numbered(1)).await;
    case.insert("archive", numbered(3)).await;
    let start = case.back_up().await;
    case.insert("live", numbered(2).skip(1)).await;
    let end = case.now().await;
    let rename = doc! { "renameCollection": "successor.archive", "to": "successor.live", "dropTarget": true };
    case.server.admin(rename).await;
    let done = case.report(3, &["undo", "--between", &start, &end]).await;
    assert_says(&done["problems"], &["successor.live was dropped or replaced later"]);
    assert_eq!(case.held("live").await, sorted(numbered(3).collect()));
}

async fn a_unique_index_is_never_built_again(case: &Case<'_>) {
    let ago =
        |seconds: i64| bson::DateTime::from_millis(bson::DateTime::now().timestamp_millis() - seconds * 1000);
    case.index("a", doc! { "name": "at", "key": { "at": 1 }, "unique": true, "expireAfterSeconds": 600 })
        .await;
    case.index("b", doc! { "name": "k", "key": { "k": 1 }, "unique": true }).await;
    let start = case.back_up().await;
    case.run(doc! { "collMod": "a", "index": { "name": "at", "expireAfterSeconds": 86_400 } }).await;
    case.run(doc! { "dropIndexes": "b", "index": "k" }).await;
    case.index("b", doc! { "name": "k", "key": { "k": 1 }, "unique": true, "sparse": true }).await;
    let end = case.now().await;
    case.insert("a", [rawdoc! { "at": ago(5000) }]).await;
    let before = case.contents().await;
    let done = case.report(3, &["undo", "--between", &start, &end]).await;
    assert_says(&done["omissions"], &["the index at of rebuilt.a", "held off"]);
    assert_says(&done["problems"], &["the unique index k of rebuilt.b stays"]);
    assert_eq!((&done["definitions"], case.contents().await), (&json!([]), before));
}

async fn a_move_between_databases_needs_both_names(case: &Case<'_>) {
    case.server.insert("moving.a", numbered(3)).await;
    let start = case.back_up().await;
    case.server.admin(doc! { "renameCollection": "moving.a", "to": "moved.a" }).await;
    let undo = ["undo", "--between", &start, "latest", "--include", "moved"];
    assert_says(&case.report(4, &undo).await, &["moving.a was renamed to moved.a"]);
    case.report(0, &[&undo[..], &["--include", "moving"]].concat()).await;
    assert_eq!(tidemark_testbed::documents(case.server, "moving.a", None).await.len(), 3);
}
