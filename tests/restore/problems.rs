//! What goes wrong after the first write stops nothing else, and is never a success.

use bson::{doc, rawdoc};
use serde_json::json;
use tidemark::{Consistency, Origin, Point};
use tidemark_testbed::{Deployment, Signal, definition, wait_until};

use crate::*;

#[tokio::test]
async fn problems_are_listed_and_the_rest_is_restored() {
    let server = Deployment::builder().auth().standalone().await;
    refused_documents_and_indexes(&server).await;
    a_failing_collection_stops_no_others(&server).await;
    a_repeated_id_in_a_backup_of_one_point(&server).await;
    resume_notices_other_writers(&server).await;
}

async fn refused_documents_and_indexes(server: &Deployment) {
    let cli = cli();
    let deep = (0..220).fold(rawdoc! {}, |inner, _| rawdoc! { "in": inner });
    let odd = [
        rawdoc! { "_id": "huge", "pad": "p".repeat(16 << 20) },
        rawdoc! { "_id": [1, 2] },
        rawdoc! { "_id": "deep", "in": deep },
    ];
    dump(&cli, "d.mixed", json!({}), numbered(50).chain(odd).chain(numbered(100).skip(50)));
    let indexes =
        json!([{ "name": "one", "key": { "b": 1 }, "unique": true }, { "name": "fine", "key": { "a": 1 } }]);
    dump(&cli, "d.twice", json!({ "indexes": indexes }), numbered(2));
    cli.json(&["import", "dump"]).await;
    let report = restore(&cli, 3, server.uri(), &[]).await;
    assert_says(&report["problems"], &["huge", "deep", "of type array", "cannot build one on d.twice"]);
    assert_eq!((&report["documents"], count(server, "d.mixed").await), (&json!(102), 100));
    assert!(definition(server, "d.twice").await.contains_key("index fine key"));
    assert_says(&restore(&cli, 3, server.uri(), &["--resume"]).await["problems"], &["huge"]);
    server.wipe().await;
}

async fn a_failing_collection_stops_no_others(server: &Deployment) {
    let cli = cli();
    (0..20).for_each(|n| dump(&cli, &format!("d.c{n}"), json!({}), numbered(if n == 0 { 9 } else { 3 })));
    cli.json(&["import", "dump"]).await;
    let fail = async |code: i32| {
        let fault = doc! { "failCommands": ["insert"], "namespace": "d.c0", "errorCode": code };
        server.fail_point("failCommand", "alwaysOn", fault).await
    };
    fail(2).await;
    let report = restore(&cli, 3, server.uri(), &[]).await;
    assert_says(&report["problems"], &["cannot restore d.c0"]);
    assert_eq!(report["documents"], 57);

    // A full disk is no fault of the backup.
    server.wipe().await;
    fail(14031).await;
    cli.fails(1, &["drill", "--uri", server.uri()]).await;
    assert_eq!(cli.json(&["list"]).await["backups"][0]["drilled"], Value::Null);
    server.fail_point("failCommand", "off", doc! {}).await;
}

/// The first release could copy a document twice, and miss others, when its source restarted.
async fn a_repeated_id_in_a_backup_of_one_point(server: &Deployment) {
    let cli = cli();
    dump(&cli, "d.c", json!({}), numbered(100).chain(numbered(8).skip(7)));
    let id = import_changed(&cli, |manifest| {
        (manifest.origin, manifest.head.consistency) = (Origin::Server, Consistency::Snapshot);
        manifest.point = Some(Point::new(1, 1));
    })
    .await;

    let report = restore(&cli, 3, server.uri(), &["--backup", &id]).await;
    assert_says(&report["problems"], &["the _id 7 twice", "may also have lost documents"]);
    assert_eq!((&report["documents"], count(server, "d.c").await), (&json!(100), 100));
    server.wipe().await;
}

async fn resume_notices_other_writers(server: &Deployment) {
    const COUNT: i32 = 30_000;
    let (cli, uri) = (cli(), server.uri());
    dump(&cli, "d.c", json!({}), numbered(COUNT));
    cli.json(&["import", "dump"]).await;
    let stop_halfway = async || {
        server.wipe().await;
        let stall = doc! { "failCommands": ["insert"], "namespace": "d.c", "blockConnection": true, "blockTimeMS": 500, "errorCode": 91 };
        let entered = server.fail_point("failCommand", doc! { "skip": 2 }, stall).await;
        let mut first = cli.spawn(&["restore", "--uri", uri, "--writers", "1"]);
        server
            .admin(
                doc! { "waitForFailPoint": "failCommand", "timesEntered": entered + 1, "maxTimeMS": 100_000 },
            )
            .await;
        wait_until("the first inserts", || async { count(server, "d.c").await == 20_000 }).await;
        first.signal(Signal::INT);
        assert_eq!(first.wait().await.status, Some(130));
        server.fail_point("failCommand", "off", doc! {}).await;
    };
    let set = |id: i32, value: i32| doc! { "update": "c", "updates": [{ "q": { "_id": id }, "u": { "a": value }, "upsert": true }] };
    let remove = |id: i32| doc! { "delete": "c", "deletes": [{ "q": { "_id": id }, "limit": 1 }] };

    stop_halfway().await;
    for (change, undo) in [
        (set(5, -1), set(5, 5)),
        (remove(5), set(5, 5)),
        (set(-1, 0), remove(-1)),
        (set(COUNT - 1, 0), remove(COUNT - 1)),
    ] {
        server.run("d", change).await;
        assert_says(&restore(&cli, 4, uri, &["--resume"]).await, &["added, changed or deleted", "--drop"]);
        server.run("d", undo).await;
    }
    assert_eq!(restore(&cli, 0, uri, &["--resume"]).await["documents"], COUNT);

    stop_halfway().await;
    server.run("d", remove(5)).await;
    let blind = server.create_user("loader", "loads", &["restore"]).await;
    assert_says(&restore(&cli, 0, &blind, &["--resume"]).await["warnings"], &["may not read"]);
    assert_eq!(count(server, "d.c").await, COUNT as u64);
}
