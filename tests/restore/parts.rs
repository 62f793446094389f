//! `--part`: several processes do one restore, in any order, and any of them can be started again.

use bson::{doc, rawdoc};
use futures::future::join_all;
use serde_json::json;
use tidemark_testbed::orders::prose;
use tidemark_testbed::traffic::{self, BUSY};
use tidemark_testbed::{Cli, Deployment, assert_same, definition, namespaces};

use crate::*;

#[tokio::test]
async fn parts_share_one_restore() {
    let ((source, target), cli) = (tokio::join!(Deployment::replica_set(1), Deployment::standalone()), cli());
    traffic::prepare(&source).await;
    source
        .insert("app.large", (0..12_000).map(|n| rawdoc! { "_id": n, "text": prose(n as usize % 7, 2000) }))
        .await;
    let expiry = doc! { "name": "old", "key": { "at": 1 }, "expireAfterSeconds": 3600 };
    source.run("app", doc! { "createIndexes": "large", "indexes": [expiry] }).await;
    source.run("app", doc! { "create": "view", "viewOn": "large", "pipeline": [] }).await;
    cli.json(&["backup", "--uri", source.uri(), "--memory", "32MiB"]).await;
    // The parts must also share what the oplog did: updates, deletes, inserts and both to one _id.
    let writes = traffic::start(&source, &BUSY);
    let update =
        doc! { "q": { "_id": { "$mod": [10, 0] } }, "u": { "$set": { "seen": true } }, "multi": true };
    source.run("app", doc! { "update": "large", "updates": [update] }).await;
    delete(&source, "app.large", doc! { "_id": { "$mod": [25, 0] } }).await;
    source.insert("app.large", (0..260).map(|n| rawdoc! { "_id": n * 50 })).await;
    writes.advance(20).await;
    writes.stop().await;
    cli.json(&["follow", "--uri", source.uri(), "--once"]).await;

    one_after_another(&cli, &source, &target).await;
    side_by_side_with_a_drop(&cli, &source, &target).await;
    after_a_crash_at_each_step(&cli, &source, &target).await;
    with_one_key_for_pseudonyms(&cli, &target).await;
}

async fn part(cli: &Cli, status: i32, target: &Deployment, part: &str, flags: &[&str]) -> Value {
    restore(cli, status, target.uri(), &[&["--part", part], flags].concat()).await
}

async fn one_after_another(cli: &Cli, source: &Deployment, target: &Deployment) {
    part(cli, 2, target, "4/3", &[]).await;
    let third = part(cli, 0, target, "3/3", &[]).await;
    assert_eq!(third["part"], json!({ "part": "3/3", "waiting_for": [1, 2], "finished": false }));
    assert!((2000..6000).contains(&count(target, "app.large").await));
    assert!(!definition(target, "app.large").await.contains_key("index old key"));

    // The point stays, though the latest one moves on.
    source.insert("app.later", numbered(1)).await;
    cli.json(&["follow", "--uri", source.uri(), "--once"]).await;
    source.run("app", doc! { "drop": "later" }).await;
    assert_says(&part(cli, 4, target, "1/3", &["--expire"]).await, &["other flags"]);
    for (number, flag) in [("1/3", "--no-expiry"), ("1/2", "--quiet")] {
        assert_says(&part(cli, 4, target, number, &[flag, "--drop", "--yes"]).await, &["the same flags"]);
    }
    assert_eq!(part(cli, 0, target, "1/3", &[]).await["point"], third["point"]);
    assert_eq!(part(cli, 0, target, "3/3", &[]).await["documents"], third["documents"]);
    assert_eq!(part(cli, 0, target, "2/3", &[]).await["part"]["finished"], true);
    assert_same(source, target).await;
    cli.json(&["follow", "--uri", source.uri(), "--once"]).await;
}

async fn side_by_side_with_a_drop(cli: &Cli, source: &Deployment, target: &Deployment) {
    let all = async |status, flags: &[&str]| {
        join_all(["1/3", "2/3", "3/3"].map(|number| part(cli, status, target, number, flags))).await
    };
    all(4, &[]).await.iter().for_each(|refusal| assert_says(refusal, &["not empty"]));
    part(cli, 4, target, "1/3", &["--drop"]).await;
    let reports = all(0, &["--drop", "--yes"]).await;
    assert_eq!(reports.iter().filter(|report| report["dropped"] != json!([])).count(), 1);
    assert_same(source, target).await;

    // A part of a finished restore changes nothing, unless the target no longer has that state.
    let again = part(cli, 0, target, "2/3", &["--drop", "--yes"]).await;
    assert_eq!((&again["documents"], &again["dropped"]), (&reports[1]["documents"], &json!([])));
    delete(target, "app.large", doc! { "_id": 1 }).await;
    assert_says(&part(cli, 4, target, "2/3", &[]).await, &["not empty"]);
}

async fn after_a_crash_at_each_step(cli: &Cli, source: &Deployment, target: &Deployment) {
    target.wipe().await;
    for number in ["1/2", "2/2"] {
        let arguments =
            ["restore", "--uri", target.uri(), "--part", number, "--run", "crashes", "--include", "bank"];
        let mut crashes = 0;
        while cli
            .clone()
            .env("TIDEMARK_FAILPOINT", format!("before:{}", crashes + 2))
            .run(&arguments)
            .await
            .status
            .is_none()
        {
            crashes += 1;
        }
        assert!(crashes > 1);
        cli.exits(0, &arguments).await;
    }
    for name in ["bank.accounts", "bank.ledger"] {
        assert_eq!(count(target, name).await, count(source, name).await);
    }
    assert_eq!(namespaces(target).await.len(), 2);
}

async fn with_one_key_for_pseudonyms(cli: &Cli, target: &Deployment) {
    target.wipe().await;
    let flags = ["--include", "app.large", "--mask", "app.large:text=pseudonym"];
    join_all(["1/2", "2/2"].map(|number| part(cli, 0, target, number, &flags))).await;
    let texts = target.run("app", doc! { "distinct": "large", "key": "text" }).await;
    assert_eq!(texts.get_array("values").unwrap().len(), 7);
}
