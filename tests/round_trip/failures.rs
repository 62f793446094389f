//! Lost cursors, connections and members cost no document and double none.

use bson::doc;
use tidemark_testbed::{Deployment, Signal, assert_same, assert_same_at, parse_point, traffic, wait_until};

use crate::{cli, count, load_orders, wait_for_scan};

#[tokio::test]
async fn lost_cursors_and_connections_are_retried_in_both_directions() {
    let (source, target) = tokio::join!(Deployment::replica_set(1), Deployment::replica_set(1));
    load_orders(&source, 16_000).await;
    let cli = cli();
    let faults = [
        (doc! { "errorCode": 43 }, doc! { "closeConnection": true }),
        // The second fails the reply to an insert that took effect.
        (
            doc! { "closeConnection": true },
            doc! { "writeConcernError": { "code": 91, "errmsg": "shutting down" } },
        ),
    ];
    for (on_read, on_insert) in faults {
        let mut entered = Vec::new();
        for (deployment, command, mut fault) in
            [(&source, "getMore", on_read), (&target, "insert", on_insert)]
        {
            fault.extend(
                doc! { "failCommands": [command], "appName": "tidemark", "namespace": "shop.orders" },
            );
            entered.push(deployment.fail_point("failCommand", doc! { "times": 3 }, fault).await);
        }
        let backup = cli.json(&["backup", "--uri", source.uri(), "--limit-rate", "16MiB"]).await;
        let restore = cli.json(&["restore", "--uri", target.uri(), "--drop", "--yes"]).await;
        assert_eq!([&backup["documents"], &restore["documents"]], [16_000, 16_000]);
        for (deployment, before) in [&source, &target].into_iter().zip(entered) {
            assert!(deployment.fail_point("failCommand", "off", doc! {}).await >= before + 3);
        }
        assert_same(&source, &target).await;
    }
}

#[tokio::test]
async fn a_backup_and_a_restore_outlive_a_failover_on_three_members() {
    let (set, single) = tokio::join!(Deployment::replica_set(3), Deployment::standalone());
    tokio::join!(traffic::prepare(&set), load_orders(&set, 20_000));
    let writes = traffic::start(&set, &traffic::BUSY);
    let cli = cli();
    let mut backup = cli.spawn(&["backup", "--uri", set.uri(), "--limit-rate", "2MiB", "--json"]);
    let reader = set.members()[wait_for_scan(&set).await];
    assert!(reader.is_secondary().await);
    set.step_down().await;
    reader.kill();
    backup.assert_running();
    let backup = backup.wait().await.json();
    reader.restart().await;
    writes.stop().await;
    cli.text(&["restore", "--uri", single.uri(), "--backup", backup["id"].as_str().unwrap()]).await;
    assert_same_at(&set, &single, parse_point(&backup["point"])).await;

    set.set().wait_until_healthy().await;
    let slow = doc! { "failCommands": ["insert"], "appName": "tidemark", "blockConnection": true, "blockTimeMS": 500 };
    set.fail_point("failCommand", "alwaysOn", slow).await;
    let copy = ["--include", "shop", "--rename", "shop.*=copy.*", "--memory", "8MiB"];
    let mut restore = cli.spawn(&[&["restore", "--json", "--uri", set.uri()], &copy[..]].concat());
    wait_until("the first inserts", || async { count(&set, "copy.orders").await > 0 }).await;
    restore.assert_running();
    set.step_down().await;
    assert_eq!(restore.wait().await.json()["documents"], 20_000);
    assert_eq!(count(&set, "copy.orders").await, 20_000);
}

#[tokio::test]
async fn a_stalled_or_interrupted_backup_ends_and_lists_nothing() {
    let source = Deployment::replica_set(1).await;
    load_orders(&source, 20_000).await;
    let cli = cli();
    let impatient =
        format!("{}&socketTimeoutMS=1000&timeoutMS=1000&serverSelectionTimeoutMS=1000", source.uri());

    let mut backup = cli.spawn(&["backup", "--uri", &impatient, "--limit-rate", "512KiB"]);
    let member = source.members()[wait_for_scan(&source).await];
    member.pause();
    let ended = backup.wait().await;
    member.resume();
    assert_eq!(ended.status, Some(1), "{}", ended.stderr);
    assert!(ended.stderr.contains("hint:"), "{}", ended.stderr);

    let mut backup = cli.spawn(&["backup", "--uri", source.uri(), "--limit-rate", "512KiB"]);
    wait_until("the copy", || std::future::ready(backup.stderr().contains("copying"))).await;
    backup.signal(Signal::INT);
    assert_eq!(backup.wait().await.status, Some(130));
    assert!(cli.backups().await.is_empty());
}

#[tokio::test]
async fn a_refused_document_fails_the_restore() {
    let server = Deployment::standalone().await;
    load_orders(&server, 100).await;
    let cli = cli();
    cli.text(&["backup", "--uri", server.uri()]).await;
    let full = doc! { "failCommands": ["insert"], "appName": "tidemark", "errorCode": 14031 };
    server.fail_point("failCommand", "alwaysOn", full).await;
    let error = cli.fails(1, &["restore", "--uri", server.uri(), "--rename", "shop.*=copy.*"]).await;
    assert!(error.contains("copy.orders") && error.contains("14031"), "{error}");
}
