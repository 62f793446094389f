//! `--mask` and `--where`: hidden values never arrive, and what joined or was unique still is.

use bson::{doc, rawdoc};
use serde_json::json;
use tidemark_testbed::{Cli, Deployment, definition, documents, namespaces};

use crate::*;

const RULES: [&str; 12] = [
    "--mask",
    "shop.users:_id=pseudonym",
    "--mask",
    "shop.orders:buyer.id=pseudonym",
    "--mask",
    "shop.*:email=pseudonym",
    "--mask",
    "shop.users:cards.number=remove",
    "--mask",
    r#"shop.users:note=set:"none""#,
    "--where",
    r#"shop.orders:{"email": {"$ne": "secret.0@corp.test"}}"#,
];

#[tokio::test]
async fn copies_are_masked_and_filtered() {
    let ((source, target), cli) = (tokio::join!(Deployment::standalone(), Deployment::replica_set(1)), cli());
    let email = |n: i32| format!("secret.{n}@corp.test");
    let user = |n: i32| {
        rawdoc! { "_id": n, "email": email(n), "cards": [{ "number": "secret", "kind": "debit" }], "note": { "a": "secret" } }
    };
    source.insert("shop.users", (0..500).map(user)).await;
    let unique = doc! { "name": "email", "key": { "email": 1 }, "unique": true };
    source.run("shop", doc! { "createIndexes": "users", "indexes": [unique] }).await;
    let order = |n: i32| rawdoc! { "_id": n, "email": email(n), "buyer": { "id": i64::from(n) } };
    source.insert("shop.orders", (0..500).map(order)).await;
    cli.json(&["backup", "--uri", source.uri()]).await;

    mistakes_are_refused_before_any_write(&cli, &target).await;
    let report = restore(&cli, 0, target.uri(), &RULES).await;
    let counts = |at: usize| {
        ["documents", "masked", "filtered_out"].map(|name| report["collections"][at][name].clone())
    };
    assert_eq!(json!([counts(0), counts(1)]), json!([[499, 499, 1], [500, 500, 0]]));
    assert_masked(&target).await;
    a_key_file_keeps_pseudonyms(&cli, &target).await;
    a_stopped_restore_goes_on_with_its_pseudonyms(&cli, &target).await;
    an_agent_masks(&cli, &target).await;
}

async fn assert_masked(target: &Deployment) {
    let all =
        [documents(target, "shop.users", None).await, documents(target, "shop.orders", None).await].concat();
    assert!(all.iter().all(|document| !String::from_utf8_lossy(document.as_bytes()).contains("secret")));
    let hidden = doc! { "cards": [{ "kind": "debit" }], "note": "none", "email": { "$regex": "@" }, "_id": { "$type": "int" } };
    assert_eq!(count_where(target, "shop.users", hidden).await, 500);
    let join = doc! { "aggregate": "orders", "cursor": {}, "pipeline": [
        { "$lookup": { "from": "users", "localField": "buyer.id", "foreignField": "_id", "as": "user" } },
        { "$match": { "$expr": { "$eq": [["$email"], "$user.email"] } } },
        { "$count": "n" },
    ] };
    let joined = serde_json::to_value(target.run("shop", join).await).unwrap();
    assert_eq!(joined["cursor"]["firstBatch"][0]["n"], 499);
    assert!(definition(target, "shop.users").await.contains_key("index email unique"));
}

async fn mistakes_are_refused_before_any_write(cli: &Cli, target: &Deployment) {
    let mistakes = [
        (4, "--mask", "shop.users:emial=pseudonym", "matches no value"),
        (4, "--mask", "shop.user:email=null", "matches no selected collection"),
        (4, "--where", "shop.order:{}", "matches no selected collection"),
        (4, "--mask", "shop.users:email=null", "unique index"),
        (4, "--mask", "shop.users:_id=remove", "_id of its own"),
        (2, "--mask", "shop.users:email=hash", "unknown rule"),
        (2, "--mask", "shop.users:note=set:none", "valid JSON"),
        (2, "--where", r#"{"a": 1}"#, "lacks its collections"),
        (2, "--mask-key-file", "absent", "cannot read"),
    ];
    for (status, flag, rule, words) in mistakes {
        assert_says(&restore(cli, status, target.uri(), &[flag, rule]).await, &[words]);
        assert!(cli.fails(status, &["export", "--out", "refused", flag, rule]).await.contains(words));
    }
    assert!(namespaces(target).await.is_empty() && !cli.folder().join("refused").exists());
}

async fn a_key_file_keeps_pseudonyms(cli: &Cli, target: &Deployment) {
    std::fs::write(cli.folder().join("key"), "sixteen bytes or more\n").unwrap();
    let keyed = [&RULES[..], &["--mask-key-file", "key"]].concat();
    let report = cli.json(&[&["export", "--format", "jsonl", "--out", "lines"], &keyed[..]].concat()).await;
    assert_eq!(report["altered"][0], json!({ "namespace": "shop.orders", "masked": 499, "filtered_out": 1 }));
    let lines = std::fs::read_to_string(cli.folder().join("lines/shop/users.jsonl")).unwrap();
    assert!(!lines.contains("secret"));
    let first: Value = serde_json::from_str(lines.lines().next().unwrap()).unwrap();
    let same = doc! { "email": first["email"].as_str().unwrap() };
    assert_eq!(count_where(target, "shop.users", same.clone()).await, 0);
    restore(cli, 0, target.uri(), &[&keyed[..], &["--drop", "--yes"]].concat()).await;
    assert_eq!(count_where(target, "shop.users", same).await, 1);
}

async fn a_stopped_restore_goes_on_with_its_pseudonyms(cli: &Cli, target: &Deployment) {
    target.wipe().await;
    let fault = doc! { "failCommands": ["insert"], "namespace": "shop.orders", "errorCode": 14031 };
    target.fail_point("failCommand", "alwaysOn", fault).await;
    restore(cli, 1, target.uri(), &RULES).await;
    target.fail_point("failCommand", "off", doc! {}).await;
    restore(cli, 4, target.uri(), &["--resume"]).await;
    restore(cli, 0, target.uri(), &[&RULES[..], &["--resume"]].concat()).await;
    assert_masked(target).await;
}

async fn an_agent_masks(cli: &Cli, target: &Deployment) {
    target.wipe().await;
    let _agent = cli.spawn(&["agent", "--uri", target.uri()]);
    let job = cli.json(&[&["submit", "restore", "--wait", "--uri", target.uri()], &RULES[..]].concat()).await;
    assert_eq!(job["documents"], 999);
    assert_masked(target).await;
}
