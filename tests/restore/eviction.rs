//! Neither expiry nor a cap deletes what was just restored.

use bson::{DateTime, doc, rawdoc};
use serde_json::json;
use tidemark_testbed::{Deployment, definition, documents, wait_until};

use crate::*;

const DAY_SECONDS: i64 = 86_400;

fn days_ago(days: i64) -> DateTime {
    DateTime::from_millis(DateTime::now().timestamp_millis() - days * DAY_SECONDS * 1000)
}

async fn let_expiry_run(server: &Deployment) {
    let passes = async || {
        let status = server.admin(doc! { "serverStatus": 1 }).await;
        status.get_document("metrics").unwrap().get_document("ttl").unwrap().get_i64("passes").unwrap()
    };
    let before = passes().await;
    wait_until("a whole pass of expiry", || async { passes().await > before + 1 }).await;
}

async fn expires(server: &Deployment, namespace: &str) -> bool {
    definition(server, namespace).await.keys().any(|part| part.ends_with("expireAfterSeconds"))
}

#[tokio::test]
async fn restored_documents_stay() {
    let server = Deployment::builder().auth().parameter("ttlMonitorSleepSecs", "1").replica_set(1).await;
    expiry_is_held_only_where_it_is_due(&server).await;
    the_expiry_of_the_target_is_a_refusal(&server).await;
    expiry_that_comes_during_the_load_is_a_problem(&server).await;
    a_collection_above_its_cap_comes_back_whole(&server).await;
    an_eviction_that_has_begun_is_finished(&server).await;
}

async fn expiry_is_held_only_where_it_is_due(server: &Deployment) {
    let (cli, uri) = (cli(), server.uri());
    let index = |extra: Value| {
        let mut index = json!({ "name": "ttl", "key": { "log.at": 1 }, "expireAfterSeconds": DAY_SECONDS });
        index.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        json!({ "indexes": [index] })
    };
    let event = |days| rawdoc! { "_id": days, "log": [{ "at": days_ago(0) }, { "at": days_ago(days) }] };
    dump(&cli, "app.old", index(json!({})), [event(0), event(2)]);
    dump(&cli, "app.fresh", index(json!({})), [event(0)]);
    dump(&cli, "app.spared", index(json!({ "partialFilterExpression": { "done": true } })), [event(2)]);
    cli.json(&["import", "dump"]).await;

    assert_says(
        &cli.json(&["export", "--out", "archive"]).await["omissions"],
        &["past the expiry (TTL) of the index ttl of app.old"],
    );
    let plan = restore(&cli, 0, uri, &["--dry-run"]).await;
    let report = restore(&cli, 0, uri, &[]).await;
    assert_eq!(
        (&plan["omissions"], &plan["expiry_commands"]),
        (&report["omissions"], &report["expiry_commands"])
    );
    assert_says(&report["omissions"], &["the index ttl of app.old", "held off"]);
    assert_says(&report["expiry_commands"], &["expireAfterSeconds", "old"]);
    assert_says(&report["warnings"], &["the index ttl of app.fresh starts to delete"]);
    restore(&cli, 0, uri, &["--expire", "--rename", "app.*=expired.*"]).await;
    let_expiry_run(server).await;
    assert_eq!((count(server, "app.old").await, count(server, "expired.old").await), (2, 1));
    assert!(expires(server, "app.fresh").await && expires(server, "app.spared").await);

    let cli = crate::cli();
    server.admin(doc! { "setParameter": 1, "ttlMonitorEnabled": false }).await;
    server
        .run("series", doc! { "create": "s", "timeseries": { "timeField": "at" }, "expireAfterSeconds": 60 })
        .await;
    server.insert("series.s", [rawdoc! { "at": days_ago(2) }]).await;
    cli.json(&["backup", "--uri", uri, "--include", "series"]).await;
    server.admin(doc! { "setParameter": 1, "ttlMonitorEnabled": true }).await;
    restore(&cli, 0, uri, &["--rename", "series.*=copy.*"]).await;
    assert!(!expires(server, "copy.s").await && count(server, "copy.s").await == 1);
    server.wipe().await;
}

async fn the_expiry_of_the_target_is_a_refusal(server: &Deployment) {
    let (cli, uri) = (cli(), server.uri());
    dump(&cli, "app.events", json!({}), [rawdoc! { "_id": 1, "at": days_ago(2) }]);
    cli.json(&["import", "dump"]).await;
    let index = doc! { "name": "mistake", "key": { "at": 1 }, "expireAfterSeconds": 60 };
    server.run("app", doc! { "createIndexes": "events", "indexes": [index] }).await;
    for flags in [&[][..], &["--no-expiry"], &["--only-missing"]] {
        assert_says(&restore(&cli, 4, uri, flags).await, &["the index mistake of app.events", "--expire"]);
    }
    let blind = server.create_user("loader", "loads", &["restore"]).await;
    assert_says(&restore(&cli, 4, &blind, &["--only-missing"]).await, &["may not list the indexes"]);

    server.run("app", doc! { "dropIndexes": "events", "index": "mistake" }).await;
    assert_eq!(restore(&cli, 0, &blind, &["--only-missing"]).await["documents"], 1);
}

async fn expiry_that_comes_during_the_load_is_a_problem(server: &Deployment) {
    let cli = cli();
    dump(&cli, "late.events", json!({}), [rawdoc! { "_id": 1, "at": days_ago(2) }]);
    cli.json(&["import", "dump"]).await;
    let pause = doc! { "failCommands": ["insert"], "namespace": "late.events", "blockConnection": true, "blockTimeMS": 2000 };
    let entered = server.fail_point("failCommand", doc! { "times": 1 }, pause).await;
    let application = async {
        server
            .admin(
                doc! { "waitForFailPoint": "failCommand", "timesEntered": entered + 1, "maxTimeMS": 100_000 },
            )
            .await;
        let index = doc! { "name": "own", "key": { "at": 1 }, "expireAfterSeconds": 60 };
        server.run("late", doc! { "createIndexes": "events", "indexes": [index] }).await;
    };
    let (report, ()) = tokio::join!(restore(&cli, 3, server.uri(), &[]), application);
    assert_says(&report["problems"], &["the index own of late.events was added"]);
}

async fn a_collection_above_its_cap_comes_back_whole(server: &Deployment) {
    let (cli, uri) = (cli(), server.uri());
    let rows: Vec<_> = (0..300).map(|n| rawdoc! { "_id": n, "pad": "p".repeat(200) }).collect();
    dump(&cli, "log.lines", json!({ "options": { "capped": true, "size": 8192, "max": 100 } }), rows.clone());
    cli.json(&["import", "dump"]).await;
    assert_says(
        &cli.json(&["export", "--out", "archive"]).await["omissions"],
        &["log.lines: it is above its cap"],
    );
    let weak = server.create_user("writer", "writes", &["readWrite@log"]).await;
    assert_says(&restore(&cli, 4, &weak, &[]).await, &["the cap of log.lines"]);
    assert_says(&restore(&cli, 0, &weak, &["--skip-refused"]).await["omissions"], &["the cap of log.lines"]);
    assert_eq!(documents(server, "log.lines", None).await, rows);

    if server.version() >= (6, 0) {
        restore(&cli, 0, uri, &["--drop", "--yes"]).await;
        assert_eq!(documents(server, "log.lines", None).await, rows);
        let size = &definition(server, "log.lines").await["option size"];
        assert_eq!(size.get_i32("size").map(i64::from).or(size.get_i64("size")).unwrap(), 8192);
    }
}

async fn an_eviction_that_has_begun_is_finished(server: &Deployment) {
    let cli = cli();
    dump(
        &cli,
        "ring.c",
        json!({ "options": { "capped": true, "size": 4096, "max": 5 }, "indexes": [] }),
        numbered(6),
    );
    cli.json(&["import", "dump"]).await;
    assert_says(&restore(&cli, 0, server.uri(), &[]).await["omissions"], &["the oldest document of ring.c"]);
    assert_eq!(documents(server, "ring.c", None).await, Vec::from_iter(numbered(6).skip(1)));
    assert_eq!(cli.json(&["drill"]).await["ok"], true);

    let audit = cli.json(&["audit"]).await;
    assert_says(&audit["records"][0], &["restore", "everything into", "6 documents"]);
}
