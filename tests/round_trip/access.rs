//! Logins, TLS and the least rights that suffice.

use bson::doc;
use tidemark_testbed::{Deployment, assert_same, namespaces, zoo};

use crate::{cli, count, files, load_orders};

const PASSWORD: &str = "s3cret:/@ words";

#[tokio::test]
async fn the_stock_roles_suffice_and_users_come_only_on_request() {
    let secured = || Deployment::builder().auth().replica_set(1);
    let (source, target) = tokio::join!(secured(), secured());
    zoo::load(&source).await;
    // Older servers need the action `update` to put this one back.
    if source.version() < (7, 0) {
        source
            .run(
                "zoo",
                doc! { "delete": "values", "deletes": [{ "q": { "_id": "empty timestamp" }, "limit": 1 }] },
            )
            .await;
    }
    source
        .admin(doc! { "createRole": "auditor", "privileges": [], "roles": [{ "role": "read", "db": "zoo" }] })
        .await;
    source.create_user("reader", "reads", &["auditor"]).await;
    let saver = source.create_user("operator", PASSWORD, &["backup"]).await;
    let restorer = target.create_user("operator", "another password", &["restore"]).await;

    let cli = cli();
    assert_eq!(cli.json(&["backup", "--uri", &saver]).await["consistency"], "oplog");
    cli.text(&["follow", "--uri", &saver, "--once"]).await;
    let denied = target.create_user("guest", "guest", &["read@zoo"]).await;
    assert!(cli.run(&["restore", "--uri", &denied]).await.stderr.contains("restore"));
    assert!(namespaces(&target).await.is_empty());

    cli.text(&["restore", "--uri", &restorer]).await;
    assert_same(&source, &target).await;
    let can_log_in = async |uri: String| {
        let client = mongodb::Client::with_uri_str(uri).await.unwrap();
        client.database("zoo").run_command(doc! { "count": "ids" }).await.is_ok()
    };
    assert!(!can_log_in(target.uri_as(Some(("reader", "reads")))).await);

    let report = cli
        .json(&["restore", "--uri", &restorer, "--users", "--drop", "--yes", "--exclude", "zoo.system.js"])
        .await;
    assert!(report["accounts"]["kept"].to_string().contains("operator@admin"), "{report}");
    assert!(can_log_in(target.uri_as(Some(("reader", "reads")))).await);
    cli.text(&[
        "restore",
        "--uri",
        &restorer,
        "--dry-run",
        "--rename",
        "zoo.*=again.*",
        "--include",
        "zoo.ids",
    ])
    .await;

    for file in files(&cli.repo()) {
        assert!(!String::from_utf8_lossy(&std::fs::read(&file).unwrap()).contains("s3cret"), "{file:?}");
    }
}

#[tokio::test]
async fn a_wrong_login_is_named_and_a_weak_one_reads_a_snapshot() {
    let source = Deployment::builder().auth().replica_set(1).await;
    load_orders(&source, 100).await;
    let cli = cli();
    let error =
        cli.fails(1, &["backup", "--verbose", "--uri", &source.uri_as(Some(("root", PASSWORD)))]).await;
    assert!(error.contains("authSource") && !error.contains("s3cret"), "{error}");
    assert!(!cli.repo().exists());
    assert!(cli.fails(1, &["backup", "--uri", &source.uri_as(None)]).await.contains("role backup"));

    let reader = source.create_user("reader", PASSWORD, &["read@shop"]).await;
    cli.fails(1, &["backup", "--uri", &reader, "--include", "shop", "--consistency", "oplog"]).await;
    assert!(cli.backups().await.is_empty());
    let backup = cli.exits(0, &["backup", "--uri", &reader, "--include", "shop", "--json"]).await;
    assert_eq!(backup.json()["consistency"], "snapshot");
    assert!(backup.stderr.contains("snapshot"), "{}", backup.stderr);
    cli.text(&["restore", "--uri", source.uri(), "--rename", "shop.*=copy.*"]).await;
    assert_eq!(count(&source, "copy.orders").await, 100);

    let analyst = source.create_user("analyst", PASSWORD, &["readAnyDatabase"]).await;
    let backup = cli.json(&["backup", "--uri", &analyst]).await;
    assert!(backup["omissions"].to_string().contains("admin.system.users"), "{backup}");
}

#[tokio::test]
async fn a_certificate_logs_in_over_tls() {
    let server = Deployment::builder().auth().tls().replica_set(1).await;
    load_orders(&server, 100).await;
    let uri = server.create_x509_user(&["backup", "restore"]).await;
    let cli = cli();
    std::fs::write(cli.folder().join("uri"), format!("{uri}\r\n")).unwrap();
    assert_eq!(cli.json(&["backup", "--uri-file", "uri"]).await["consistency"], "oplog");
    cli.text(&["restore", "--uri-file", "uri", "--rename", "shop.*=copy.*"]).await;
    assert_eq!(count(&server, "copy.orders").await, 100);

    let untrusted =
        format!("mongodb://{}/?ssl=true&serverSelectionTimeoutMS=500", server.members()[0].host());
    assert!(cli.fails(1, &["backup", "--uri", &untrusted]).await.contains("tlsCAFile"));
}
