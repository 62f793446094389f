//! Who may take changes back, on which deployment, and through the agents.

use bson::doc;
use tidemark_testbed::{Deployment, wait_until};

use crate::*;

#[tokio::test(flavor = "multi_thread")]
async fn rights_target_and_lock_are_checked_before_any_write() {
    let (server, other) =
        tokio::join!(Deployment::builder().auth().replica_set(1), Deployment::replica_set(1));
    let case = Case::new(&server, "shop");
    for name in ["items", "gone", "ruled"] {
        case.insert(name, numbered(5)).await;
    }
    case.run(doc! { "collMod": "ruled", "validator": { "a": { "$gt": 100 } } }).await;
    case.run(doc! { "create": "series", "timeseries": { "timeField": "at" } }).await;
    case.insert("series", measurements(0..5)).await;
    let (start, first) = (case.back_up().await, case.contents().await);
    let spoil = async || {
        case.update("items", doc! {}, doc! { "$inc": { "a": 1 } }).await;
        case.index("items", doc! { "name": "added", "key": { "a": 1 } }).await;
        case.delete("ruled", doc! {}).await;
        case.insert("series", measurements(5..9)).await;
        case.run(doc! { "drop": "gone" }).await;
    };
    spoil().await;
    let (end, second) = (case.now().await, case.contents().await);
    let (rewind, undo) = (&["rewind", "--to", &start][..], &["undo", "--between", &start, &end][..]);
    let run = async |status, command: &[&str], uri: &str| {
        case.cli.exits(status, &[command, &["--yes", "--uri", uri]].concat()).await.stderr
    };

    let reader = server.create_user("reader", "secret", &["backup", "restore"]).await;
    let writer = server.create_user("writer", "secret", &["readWriteAnyDatabase"]).await;
    let elsewhere = server.uri().replacen("/?", "/elsewhere?authSource=admin&", 1);
    for command in [rewind, undo] {
        for (uri, words) in [
            (&*reader, "readWriteAnyDatabase"),
            (&*writer, "backup"),
            (other.uri(), "is not a deployment that this repository has backups of"),
            (&*elsewhere, "would write outside of it"),
        ] {
            let refusal = run(4, command, uri).await;
            assert!(refusal.contains(words), "{refusal}");
        }
        let by_default = case.cli.clone().env("TIDEMARK_URI", server.uri());
        by_default.exits(2, &[command, &["--yes"]].concat()).await;
    }
    assert!(case.contents().await == second);
    assert_eq!(case.cli.json(&["deployment", "list"]).await["deployments"].as_array().unwrap().len(), 1);

    // The roles that the manual gives.
    let operator =
        server.create_user("operator", "secret", &["backup", "restore", "readWriteAnyDatabase"]).await;
    run(0, undo, &operator).await;
    assert_eq!(case.contents().await, first);
    spoil().await;
    run(0, rewind, &operator).await;
    assert_eq!(case.contents().await, first);

    let _agent = case.cli.spawn(&["agent", "--uri", server.uri()]);
    let status = || async { case.cli.run(&["status", "--json", "--uri", server.uri()]).await.stdout };
    let has_agent = || async {
        serde_json::from_str::<Value>(&status().await).is_ok_and(|status| status["agents"][0].is_object())
    };
    wait_until("the agent", has_agent).await;
    let before = case.now().await;
    spoil().await;
    let job = case.report(0, &["submit", "--wait", "undo", "--between", &before, "latest"]).await;
    assert_eq!((job["state"].as_str(), case.contents().await), (Some("succeeded"), first.clone()));
    spoil().await;
    case.report(2, &["submit", "undo", "--between", &start, &end, "--conflicts", "file"]).await;
    let mut job = case.start_held("update", "items", &["submit", "--wait", "rewind", "--to", &start]).await;
    let refusal = run(4, undo, server.uri()).await;
    assert!(refusal.contains("rewind"), "{refusal}");
    case.release().await;
    assert_eq!(job.wait().await.status, Some(0));
    assert_eq!(case.contents().await, first);
}
