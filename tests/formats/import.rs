//! From mongodump to a restore.

use std::fs;
use std::process::Command;

use bson::{doc, rawdoc};
use serde_json::Value;
use tidemark_testbed::{
    Deployment, assert_same, assert_same_at, definition, documents, namespaces, parse_point, traffic, zoo,
};

use crate::{assert_says, cli, create_accounts, imported, pipe, restore, take_accounts, tool};

#[tokio::test]
async fn the_zoo_comes_back_from_every_form_of_dump() {
    let (cli, (source, target)) = (cli(), tokio::join!(Deployment::replica_set(1), Deployment::standalone()));
    zoo::load(&source).await;
    // Escaped, it is too long for a file's name, and is hashed.
    source.insert(&format!("zoo-names.{}", "я+%".repeat(40)), [rawdoc! { "_id": 1 }]).await;
    tool(&cli, "mongodump", &source, &["--archive=archive", "--oplog"]).await;
    tool(&cli, "mongodump", &source, &["--out=folder", "--oplog", "--gzip"]).await;
    let mut report = Value::Null;
    for dump in ["archive", "folder"] {
        report = cli.json(&["import", dump]).await;
        assert_eq!(report["consistency"], "oplog");
        restore(&cli, &target, report["id"].as_str().unwrap(), &[]).await;
        assert_same(&source, &target).await;
    }

    let totals =
        |report: &Value| ["collections", "documents", "bytes"].map(|name| report[name].as_u64().unwrap());
    for packer in ["cat", "gzip", "zstd"] {
        let mut packed = Command::new(packer);
        packed.stdin(fs::File::open(cli.folder().join("archive")).unwrap());
        let output = pipe(&mut packed, &mut cli.command(&["import", "-", "--json", "--memory", "1MiB"]));
        assert_eq!(totals(&serde_json::from_str(&output).unwrap()), totals(&report), "{packer}");
    }
}

#[tokio::test]
async fn a_dump_of_a_busy_server_is_folded_to_one_point() {
    let (cli, (source, target)) = (cli(), tokio::join!(Deployment::replica_set(1), Deployment::standalone()));
    traffic::prepare(&source).await;
    let running = traffic::start(&source, &traffic::BUSY);
    running.advance(5).await;
    // Slow reads, so that writes fall between them.
    let slow = doc! { "failCommands": ["find"], "blockConnection": true, "blockTimeMS": 150, "appName": "mongodump" };
    source.fail_point("failCommand", "alwaysOn", slow).await;
    tool(&cli, "mongodump", &source, &["--archive=busy", "--oplog", "--gzip", "-j", "2"]).await;
    running.stop().await;

    let report = cli.json(&["import", "busy"]).await;
    let (id, point) = (report["id"].as_str().unwrap(), parse_point(&report["point"]));
    restore(&cli, &target, id, &[]).await;
    assert_same_at(&source, &target, point).await;
    let accounts = documents(&target, "bank.accounts", None).await;

    restore(&cli, &target, id, &["--include", "bank.accounts", "--rename", "bank.*=copy.*"]).await;
    assert_eq!(namespaces(&target).await, ["copy.accounts"]);
    assert_eq!(documents(&target, "copy.accounts", None).await.len(), accounts.len());

    // Without its oplog the same dump differs, so the fold did the work.
    let loose = cli.json(&["import", "busy", "--ignore-oplog", "--include", "bank"]).await;
    assert_eq!((&loose["point"], &loose["consistency"]), (&Value::Null, &"none".into()));
    restore(&cli, &target, loose["id"].as_str().unwrap(), &[]).await;
    assert_eq!(namespaces(&target).await, ["bank.accounts", "bank.ledger"]);
    let unfolded = documents(&target, "bank.accounts", None).await;
    assert!(accounts.iter().any(|account| !unfolded.contains(account)));
}

#[tokio::test]
async fn accounts_and_old_dumps_are_read() {
    let (cli, (source, target)) = (cli(), tokio::join!(Deployment::standalone(), Deployment::standalone()));
    source.insert("shop.orders", [rawdoc! { "_id": 1 }]).await;
    create_accounts(&source).await;
    tool(&cli, "mongodump", &source, &["--archive=whole"]).await;
    tool(&cli, "mongodump", &source, &["--archive=one", "--db=shop", "--dumpDbUsersAndRoles"]).await;
    tool(&cli, "mongodump", &source, &["--out=dump", "--db=shop", "--dumpDbUsersAndRoles"]).await;
    for dump in ["whole", "one", "dump", "dump/shop"] {
        restore(&cli, &target, &imported(&cli, &[dump]).await, &["--users"]).await;
        assert_same(&source, &target).await;
        take_accounts(&target).await;
    }

    // As the tools of MongoDB 2.6 to 4.0 wrote it, and then saved by an editor on Windows.
    let folder = cli.folder().join("old/shop");
    let metadata = concat!(
        "\u{feff}",
        r#"{"options": {"create": "log", "capped": true, "size": 4096, "flags": 1}, "indexes": ["#,
        r#"{"v": 1, "key": {"_id": 1}, "name": "_id_", "ns": "shop.log"},"#,
        r#"{"v": 1, "key": {"z": 1, "a": -1.0}, "name": "za", "ns": "shop.log", "unique": true, "background": true, "safe": null}]}"#,
        "\r\n",
    );
    let rows = [rawdoc! { "_id": 2, "z": 1 }, rawdoc! { "_id": 1, "z": 2 }];
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("log.metadata.json"), metadata).unwrap();
    for name in ["log.bson", "bare.bson", "system.indexes.bson"] {
        fs::write(folder.join(name), [rows[0].as_bytes(), rows[1].as_bytes()].concat()).unwrap();
    }
    let run = cli.exits(0, &["import", "old", "--json"]).await;
    assert_says(&run.stderr, "shop.bare has no metadata");
    restore(&cli, &target, run.json()["id"].as_str().unwrap(), &["--rename", "shop.*=new.*"]).await;
    assert_eq!(namespaces(&target).await, ["new.bare", "new.log"]);
    assert_eq!(documents(&target, "new.log", None).await, rows);
    let parts = definition(&target, "new.log").await;
    assert_eq!(parts["option capped"], rawdoc! { "capped": true });
    assert_eq!(parts["index za key"], rawdoc! { "key": { "z": 1, "a": -1.0 } });
    assert_eq!(parts["index za unique"], rawdoc! { "unique": true });
}

#[tokio::test]
#[ignore = "slow"]
async fn a_dump_through_mongos_comes_back_without_the_clusters_own_data() {
    let (cli, (source, target)) = (cli(), tokio::join!(Deployment::sharded(2), Deployment::standalone()));
    source.admin(doc! { "enableSharding": "shop" }).await;
    source.admin(doc! { "shardCollection": "shop.orders", "key": { "_id": "hashed" } }).await;
    source.insert("shop.orders", (0..100).map(|n| rawdoc! { "_id": n })).await;
    tool(&cli, "mongodump", &source, &["--archive=archive"]).await;
    restore(&cli, &target, &imported(&cli, &["archive"]).await, &[]).await;
    assert_same(&source, &target).await;
    assert!(documents(&target, "config.chunks", None).await.is_empty());
}
