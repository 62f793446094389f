//! Where the saved oplog cannot carry a backup further, nothing is restored.

use bson::{Timestamp, doc, rawdoc};
use tidemark_testbed::{Cli, Deployment, format_point, parse_point, wait_until};

use crate::support::*;

#[tokio::test]
async fn no_restore_crosses_a_gap_or_a_rename_into_the_selection() {
    let source = Deployment::builder().option("oplogSize", "1").replica_set(1).await;
    a_rename_into_the_selection_ends_the_range(&source, &cli()).await;
    let (followed, alone) = (cli(), cli());
    write(&source, 0).await;
    for cli in [&followed, &alone] {
        incremental(cli, &source).await;
    }
    source.run("shop", doc! { "drop": "orders" }).await;
    a_gap_is_never_bridged(&source, &cli(), &followed).await;
    a_layer_needs_all_oplog_since_its_parent(&source, &followed, &alone).await;
}

async fn write(source: &Deployment, id: i32) -> Timestamp {
    source.insert("shop.orders", [rawdoc! { "_id": id }]).await;
    source.now().await
}

async fn incremental(cli: &Cli, source: &Deployment) -> serde_json::Value {
    cli.json(&[
        "backup",
        "--incremental",
        "--uri",
        source.uri(),
        "--include",
        "shop",
        "--exclude",
        "shop.secret",
    ])
    .await
}

async fn assert_refused(source: &Deployment, cli: &Cli, point: Timestamp) -> String {
    assert!(!cli.covers(point).await);
    let point = format_point(point);
    cli.fails(4, &["compact", "--to", &point]).await;
    cli.fails(4, &["restore", "--uri", source.uri(), "--to", &point, "--drop", "--yes"]).await
}

async fn a_rename_into_the_selection_ends_the_range(source: &Deployment, cli: &Cli) {
    source.insert("app.kept", [rawdoc! { "_id": 1 }]).await;
    source.insert("app.secret", [rawdoc! { "_id": 2 }]).await;
    let saving = ["--uri", source.uri(), "--exclude", "app.secret"];
    cli.json(&[&["backup"], &saving[..]].concat()).await;
    source.insert("app.secret", [rawdoc! { "_id": 3 }]).await;
    source.run("app", doc! { "aggregate": "secret", "pipeline": [{ "$out": "kept" }], "cursor": {} }).await;
    let (good, kept) = (source.now().await, held(source, "app.kept").await);
    source.admin(doc! { "renameCollection": "app.secret", "to": "app.public" }).await;
    let bad = source.now().await;
    cli.fails(1, &[&["follow", "--once"], &saving[..]].concat()).await;

    assert_eq!(saved(cli, "app.kept", good).await, kept);
    assert!(!cli.text(&["log", "--until", &format_point(good)]).await.contains("app.secret"));
    let stderr = assert_refused(source, cli, bad).await;
    assert!(stderr.contains("renamed to app.public"), "{stderr}");
}

/// `followed` saves the oplog all the while.
async fn a_gap_is_never_bridged(source: &Deployment, cli: &Cli, followed: &Cli) {
    cli.json(&["backup", "--uri", source.uri()]).await;
    let before = write(source, 1).await;
    catch_up(cli, source).await;
    let lost = write(source, 2).await;
    wait_until("the oplog to roll over", || async {
        source.insert("noise.all", (0..8).map(|_| rawdoc! { "pad": "n".repeat(64 << 10) })).await;
        followed.json(&["follow", "--once", "--uri", source.uri(), "--include", "shop"]).await;
        source.admin(doc! { "fsync": 1 }).await;
        entry_times(source, doc! { "ts": { "$lte": lost } }).await.is_empty()
    })
    .await;
    source.run("noise", doc! { "dropDatabase": 1 }).await;
    let stranded = write(source, 3).await;
    let stderr = cli.fails(1, &["follow", "--uri", source.uri(), "--once"]).await;
    assert!(stderr.contains("gap"), "{stderr}");
    for point in [lost, stranded] {
        assert_refused(source, cli, point).await;
    }
    assert!(cli.text(&["verify"]).await.contains("Gap"));
    cli.fails(4, &["log"]).await;
    let restore = ["restore", "--uri", source.uri(), "--include", "shop", "--rename", "shop.*=old.*"];
    let refusal = cli.fails(4, &restore).await;
    let offered = refusal.split("add --to ").nth(1).unwrap().trim();
    let last = cli.json(&[&restore[..], &["--to", offered]].concat()).await;
    assert!((before..lost).contains(&parse_point(&last["point"])));
    assert_eq!(held(source, "old.orders").await, [rawdoc! { "_id": 1 }]);

    cli.json(&["backup", "--uri", source.uri()]).await;
    let after = write(source, 4).await;
    catch_up(cli, source).await;
    let listed = cli.text(&["list"]).await;
    assert!(listed.contains("gap"));
    let line = listed.lines().find(|line| line.starts_with('●') && !line.contains("backup")).unwrap();
    assert!(line.matches('●').count() >= 2 && line.contains('·'), "{listed}");
    assert_refused(source, cli, stranded).await;
    assert_eq!(saved(cli, "shop.orders", after).await, held(source, "shop.orders").await);
    let log = cli.exits(0, &["log", "--include", "shop", "--op", "insert", "--json"]).await;
    assert_eq!(log.json().as_array().unwrap().iter().map(|change| &change["id"]).collect::<Vec<_>>(), [1, 4]);
    assert!(log.stderr.contains("No oplog can be searched"), "{}", log.stderr);
}

async fn a_layer_needs_all_oplog_since_its_parent(source: &Deployment, followed: &Cli, alone: &Cli) {
    let check = async |cli: &Cli, namespace: &str, is_layer: bool| {
        let backup = incremental(cli, source).await;
        assert_eq!(backup["parent"].is_string(), is_layer, "{backup}");
        assert_eq!(saved(cli, namespace, parse_point(&backup["point"])).await, held(source, namespace).await);
    };
    check(followed, "shop.orders", true).await;
    check(alone, "shop.orders", false).await;
    source.insert("shop.secret", [rawdoc! { "_id": 1 }]).await;
    source.admin(doc! { "renameCollection": "shop.secret", "to": "shop.public" }).await;
    check(alone, "shop.public", false).await;
}
