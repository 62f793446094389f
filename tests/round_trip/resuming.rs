//! `--resume` continues what a killed process began, or says why it cannot.

use bson::{doc, rawdoc};
use tidemark_testbed::{Deployment, assert_same, wait_until};

use crate::{cli, count, files, load_orders};

#[tokio::test]
async fn a_killed_backup_and_a_killed_restore_continue() {
    let (source, target) = tokio::join!(Deployment::replica_set(1), Deployment::replica_set(1));
    load_orders(&source, 30_000).await;
    let cli = cli();
    let resume = ["backup", "--uri", source.uri(), "--resume"];
    assert!(cli.fails(4, &resume).await.contains("no unfinished backup"));

    let mut backup = cli.spawn(&["backup", "--uri", source.uri(), "--limit-rate", "256KiB"]);
    let checkpoints =
        || files(&cli.repo()).iter().filter(|file| file.to_string_lossy().contains("checkpoints/")).count();
    wait_until("the plan and a checkpoint", || std::future::ready(checkpoints() >= 2)).await;
    backup.kill();
    let delete =
        doc! { "delete": "orders", "deletes": [{ "q": { "_id": { "$in": [7, 29_000] } }, "limit": 0 }] };
    source.run("shop", delete).await;
    source.insert("shop.later", [rawdoc! {}]).await;
    assert!(cli.fails(4, &[&resume[..], &["--include", "shop"]].concat()).await.contains("cannot resume"));
    assert!(cli.exits(0, &resume).await.stderr.contains("continuing"));

    let restore = ["restore", "--uri", target.uri(), "--memory", "8MiB"];
    let resume = [&restore[..], &["--resume"]].concat();
    cli.fails(4, &resume).await;
    let slow = doc! { "failCommands": ["insert"], "appName": "tidemark", "blockConnection": true, "blockTimeMS": 1000 };
    target.fail_point("failCommand", "alwaysOn", slow).await;
    let mut first = cli.spawn(&restore);
    wait_until("some inserts", || async { count(&target, "shop.orders").await > 2000 }).await;
    first.kill();
    target.fail_point("failCommand", "off", doc! {}).await;
    assert!(cli.fails(4, &restore).await.contains("--resume"));
    assert_eq!(cli.json(&resume).await["documents"], 29_999);
    assert_same(&source, &target).await;
}
