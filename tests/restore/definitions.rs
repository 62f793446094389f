//! What is proved, translated and refused before the first drop.

use bson::{Decimal128, doc, rawdoc};
use serde_json::json;
use tidemark::{Context, ErrorKind, OpenOptions, Repository, RestoreOptions};
use tidemark_testbed::{Deployment, definition, namespaces};

use crate::*;

#[tokio::test]
async fn definitions_are_tried_and_translated_before_anything_is_dropped() {
    let server = Deployment::replica_set(1).await;
    refused_parts_stop_the_restore_or_are_skipped(&server).await;
    old_forms_are_translated_and_listed(&server).await;
    the_plan_names_its_state_and_holds_until_it_runs(&server).await;
    a_fold_that_cannot_spill_drops_nothing(&server).await;
    the_views_of_the_target_count_too(&server).await;
    a_live_writer_does_not_take_the_name(&server).await;
}

async fn refused_parts_stop_the_restore_or_are_skipped(server: &Deployment) {
    let (cli, uri) = (cli(), server.uri());
    let indexes = json!([
        { "name": "good", "key": { "a": 1 } },
        { "name": "odd", "key": { "a": "no such kind" } },
    ]);
    let options = json!({ "validator": { "a": { "$noSuchOperator": 1 } }, "collation": { "locale": "fr" } });
    dump(&cli, "d.odd", json!({ "options": options, "indexes": indexes }), numbered(3));
    dump(&cli, "d.plain", json!({}), numbered(3));
    dump(
        &cli,
        "d.view",
        json!({ "options": { "viewOn": "plain", "pipeline": [{ "$noSuchStage": 1 }] } }),
        [],
    );
    cli.json(&["import", "dump"]).await;
    for name in ["d.odd", "d.plain"] {
        server.insert(name, [rawdoc! { "_id": "live" }]).await;
    }

    let refused = ["the option validator of d.odd", "the index odd of d.odd", "d.view"];
    for flag in ["--dry-run", "--yes"] {
        let error = restore(&cli, 4, uri, &["--drop", flag]).await;
        assert_says(&error, &refused);
        assert_says(&error, &["--skip-refused"]);
        assert_eq!(server.databases().await, ["d"]);
        assert_eq!(server.client().database("d").list_collection_names().await.unwrap().len(), 2);
        assert_eq!(count_where(server, "d.plain", doc! { "_id": "live" }).await, 1);
    }
    let report = restore(&cli, 0, uri, &["--drop", "--yes", "--skip-refused"]).await;
    assert_says(&report["omissions"], &refused);
    assert_eq!((count(server, "d.odd").await, count(server, "d.plain").await), (3, 3));
    let parts = definition(server, "d.odd").await;
    assert!(parts.contains_key("option collation") && parts.contains_key("index good key"), "{parts:?}");
    server.wipe().await;
}

async fn old_forms_are_translated_and_listed(server: &Deployment) {
    let cli = cli();
    let indexes = json!([
        { "v": 1, "name": "_id_", "key": { "_id": 1 } },
        { "v": 1, "name": "first", "key": { "a": 1.0 }, "safe": true, "background": "true" },
        { "v": 4, "name": "twin", "key": { "a": true } },
        { "v": 2, "name": "legacy", "key": { "b": 0, "c": "" }, "sparse": null },
        { "v": 2, "name": "never", "key": { "d": 1 }, "expireAfterSeconds": { "$numberDouble": "NaN" } },
    ]);
    let options = json!({ "recordPreImages": true, "autoIndexId": true });
    dump(&cli, "d.old", json!({ "options": options, "indexes": indexes }), numbered(3));
    cli.json(&["import", "dump"]).await;
    if server.version() < (6, 0) {
        // An early 5.0 allows no expiry that reaches back before 1970.
        let ttl = doc! { "name": "never", "key": { "d": 1 }, "expireAfterSeconds": i32::MAX };
        let tried =
            server.client().database("d").run_command(doc! { "createIndexes": "c", "indexes": [ttl] }).await;
        server.wipe().await;
        if tried.is_err() {
            assert_says(&restore(&cli, 4, server.uri(), &[]).await, &["the index never of d.old"]);
            return;
        }
    }
    assert_eq!(cli.json(&["drill", "--uri", server.uri()]).await["ok"], true);

    let report = restore(&cli, 0, server.uri(), &[]).await;
    let listed = [
        "the option recordPreImages of d.old",
        "the version of the index first",
        "the option safe of the index first",
        "the index twin of d.old: it is the same as first",
        "the old form of the key of the index legacy",
        "the expiry of the index never",
    ];
    assert_says(&report["omissions"], &listed);
    let parts = definition(server, "d.old").await;
    assert_eq!(parts["index legacy key"], rawdoc! { "key": { "b": 1, "c": 1 } });
    assert_eq!(parts["index never expireAfterSeconds"], rawdoc! { "expireAfterSeconds": i32::MAX });
    // An index of version 1 refuses decimals.
    let decimal: Decimal128 = "1.5".parse().unwrap();
    server.insert("d.old", [rawdoc! { "_id": decimal, "a": decimal }]).await;
    server.wipe().await;
}

async fn the_plan_names_its_state_and_holds_until_it_runs(server: &Deployment) {
    let (cli, uri) = (cli(), server.uri());
    server.insert("prod.c", numbered(200)).await;
    let backup = cli.json(&["backup", "--uri", uri]).await;
    let [id, point] = ["id", "point"].map(|field| backup[field].as_str().unwrap());
    let query = ["--drop", "--query", r#"{"a": {"$lt": 7}}"#];
    assert_says(&restore(&cli, 4, uri, &query).await, &[id, point, "7 documents", "prod.c (200 documents)"]);

    let staging = with_database(uri, "staging");
    assert_says(&restore(&cli, 4, &staging, &["--drop", "--yes"]).await, &["--rename 'prod.*=staging.*'"]);
    restore(&cli, 0, &staging, &["--rename", "prod.*=staging.*", "--backup", id, "--to", point]).await;
    restore(&cli, 0, &with_database(uri, "admin"), &["--drop", "--dry-run"]).await;

    let repository = Repository::open(cli.repo().to_str().unwrap(), &OpenOptions::default()).await.unwrap();
    let (target, context) = (tidemark::Deployment::connect(uri).await.unwrap(), Context::default());
    let mut options = RestoreOptions::default();
    options.drop = true;
    let plan = repository.plan_restore(&target, &options, &context).await.unwrap();
    assert_eq!(plan.report().dropped[0].documents, Some(200));
    server.wipe().await;
    server.insert("prod.c", [rawdoc! { "_id": "new" }]).await;
    assert_eq!(plan.run(&context).await.unwrap_err().kind(), ErrorKind::Refused);
    assert_eq!(count(server, "prod.c").await, 1);
    server.wipe().await;
}

async fn the_views_of_the_target_count_too(server: &Deployment) {
    let cli = cli();
    dump(&cli, "d.a", json!({ "options": { "viewOn": "b", "pipeline": [] } }), []);
    cli.json(&["import", "dump"]).await;
    server.insert("d.a", numbered(1)).await;
    for (view, why) in [
        (doc! { "create": "b", "viewOn": "a" }, "would read itself"),
        (doc! { "create": "b", "viewOn": "c", "collation": { "locale": "fr" } }, "collations would differ"),
    ] {
        server.run("d", view).await;
        assert_says(&restore(&cli, 4, server.uri(), &["--drop", "--yes"]).await, &[why]);
        server.run("d", doc! { "drop": "b" }).await;
    }
    server.wipe().await;
}

async fn a_live_writer_does_not_take_the_name(server: &Deployment) {
    let cli = cli();
    dump(&cli, "d.c", json!({ "options": { "validator": { "a": { "$exists": true } } } }), numbered(50));
    cli.json(&["import", "dump"]).await;
    server.insert("d.c", numbered(1)).await;
    let live = server.client().database("d").collection("c");
    let write = async {
        loop {
            // An insert can fail while its collection is dropped.
            let _ = live.insert_one(doc! { "a": "live" }).await;
        }
    };
    let restores = async {
        for _ in 0..3 {
            assert_eq!(restore(&cli, 0, server.uri(), &["--drop", "--yes"]).await["documents"], 50);
        }
    };
    tokio::select! { () = restores => {}, () = write => {} }
    assert!(definition(server, "d.c").await.contains_key("option validator"));
}

async fn a_fold_that_cannot_spill_drops_nothing(server: &Deployment) {
    let (cli, uri) = (cli(), server.uri());
    server.insert("d.wide", (0..3000).map(|n| rawdoc! { "_id": n, "pad": "p".repeat(2000) })).await;
    cli.json(&["backup", "--uri", uri]).await;
    let update = doc! { "q": {}, "u": { "$set": { "seen": true } }, "multi": true };
    server.run("d", doc! { "update": "wide", "updates": [update] }).await;
    cli.json(&["follow", "--once", "--uri", uri]).await;
    let cramped = ["--memory", "8MiB", "--temp-dir", "no such folder"];
    let error = restore(&cli, 4, uri, &[&cramped[..], &["--drop", "--yes"]].concat()).await;
    assert_says(&error, &["temporary file", "--temp-dir"]);
    assert_eq!(count(server, "d.wide").await, 3000);

    server.wipe().await;
    cli.fails(4, &[&["drill", "--uri", uri], &cramped[..]].concat()).await;
    assert_eq!(cli.json(&["list"]).await["backups"][0]["drilled"], Value::Null);
}

#[tokio::test]
async fn nothing_is_dropped_without_a_majority() {
    let (set, cli) = (Deployment::replica_set(2).await, cli());
    dump(&cli, "d.c", json!({}), numbered(3));
    cli.json(&["import", "dump"]).await;
    set.insert("d.c", [rawdoc! { "_id": "live" }]).await;
    for member in set.members() {
        if member.is_secondary().await {
            // It still votes, so the primary stays.
            member.admin(doc! { "fsync": 1, "lock": true }).await;
        }
    }
    let impatient = format!("{}&socketTimeoutMS=2000&timeoutMS=1000", set.uri());
    assert_says(&restore(&cli, 4, &impatient, &["--drop", "--yes"]).await, &["no majority"]);
    assert_eq!((count(&set, "d.c").await, set.databases().await), (1, vec!["d".into()]));
    let error = cli.fails(1, &["submit", "--uri", &impatient, "backup"]).await;
    assert!(error.contains("no majority"), "{error}");
}

#[tokio::test]
#[ignore = "slow"]
async fn a_backup_of_the_oldest_server_with_refused_definitions_restores_on_the_newest() {
    let (old, new) = tokio::join!(
        Deployment::builder().oldest_version().replica_set(1),
        Deployment::builder().newest_version().replica_set(1)
    );
    // Servers from 6.1 use another library for patterns, which refuses this range.
    let validator = doc! { "$jsonSchema": { "properties": { "mail": { "pattern": r"^[\w-\.]+@x$" } } } };
    old.run("app", doc! { "create": "people", "validator": validator }).await;
    old.run("app", doc! { "create": "images", "recordPreImages": true }).await;
    let index = doc! { "name": "old", "key": { "a": 1 }, "v": 1 };
    old.run("app", doc! { "createIndexes": "people", "indexes": [index] }).await;
    for name in ["app.images", "app.people"] {
        old.insert(name, numbered(100)).await;
        new.insert(name, [rawdoc! { "_id": "live" }]).await;
    }
    let cli = cli();
    cli.json(&["backup", "--uri", old.uri()]).await;

    for flag in ["--dry-run", "--yes"] {
        assert_says(&restore(&cli, 4, new.uri(), &["--drop", flag]).await, &["validator of app.people"]);
    }
    assert_eq!((count(&new, "app.people").await, count(&new, "app.images").await), (1, 1));
    let report = restore(&cli, 0, new.uri(), &["--drop", "--yes", "--skip-refused"]).await;
    assert_says(
        &report["omissions"],
        &["validator of app.people", "recordPreImages", "the version of the index old"],
    );
    assert_eq!((count(&new, "app.people").await, count(&new, "app.images").await), (100, 100));
    assert!(definition(&new, "app.people").await.contains_key("index old key"));
    assert_eq!(namespaces(&new).await, ["app.images", "app.people"]);
}
