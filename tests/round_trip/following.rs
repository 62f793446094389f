//! `follow` leaves no hole, and where the server has lost entries it says so.

use bson::{doc, rawdoc};
use tidemark_testbed::{Deployment, Signal, assert_same, format_point, traffic, wait_until};

use crate::{cli, count, wait_for_cover};

#[tokio::test]
async fn following_survives_a_failover_a_kill_and_a_second_follower() {
    let (source, target) = tokio::join!(Deployment::replica_set(3), Deployment::standalone());
    traffic::prepare(&source).await;
    let cli = cli();
    cli.text(&["backup", "--uri", source.uri()]).await;
    let follow = ["follow", "--uri", source.uri(), "--interval", "300ms"];
    let writes = traffic::start(&source, &traffic::BUSY);
    let go_on = async || {
        writes.advance(10).await;
        wait_for_cover(&cli, source.now().await).await;
    };

    let mut first = cli.spawn(&follow);
    go_on().await;
    source.step_down().await;
    go_on().await;
    first.kill();
    writes.advance(10).await;
    let mut followers = [cli.spawn(&follow), cli.spawn(&follow)];
    go_on().await;
    for member in source.set().secondaries().await {
        member.restart().await;
    }
    go_on().await;
    writes.stop().await;
    wait_for_cover(&cli, source.now().await).await;
    for follower in &mut followers {
        follower.signal(Signal::TERM);
        assert_eq!(follower.wait().await.status, Some(0));
    }

    assert_eq!(cli.json(&["list"]).await["ranges"].as_array().unwrap().len(), 1);
    cli.text(&["restore", "--uri", target.uri()]).await;
    assert_same(&source, &target).await;
}

#[tokio::test]
async fn a_gap_is_shown_and_never_crossed() {
    let source = Deployment::builder().option("oplogSize", "1").option("syncdelay", "1").replica_set(1).await;
    source.insert("app.notes", [rawdoc! { "_id": 1 }]).await;
    let (cli, uri) = (cli(), source.uri());
    cli.text(&["backup", "--uri", uri]).await;
    let saved = source.now().await;
    let oplog = source.client().database("local").collection::<bson::Document>("oplog.rs");
    wait_until("the oplog to roll over", || async {
        source.insert("app.filler", [rawdoc! { "pad": "x".repeat(200_000) }]).await;
        oplog.find_one(doc! {}).await.is_ok_and(|oldest| oldest.unwrap().get_timestamp("ts").unwrap() > saved)
    })
    .await;
    source.run("app", doc! { "drop": "filler" }).await;
    let lost = source.now().await;

    let caught_up = cli.exits(1, &["follow", "--uri", uri, "--once"]).await;
    assert!(caught_up.stderr.contains("gap"), "{}", caught_up.stderr);
    assert!(!cli.covers(lost).await);
    cli.fails(4, &["restore", "--uri", uri, "--rename", "app.*=copy.*", "--to", &format_point(lost)]).await;

    cli.text(&["backup", "--uri", uri]).await;
    source.insert("app.notes", [rawdoc! { "_id": 2 }]).await;
    cli.text(&["follow", "--uri", uri, "--once"]).await;
    assert_eq!(cli.json(&["list"]).await["ranges"].as_array().unwrap().len(), 2);
    cli.text(&["restore", "--uri", uri, "--rename", "app.*=copy.*"]).await;
    assert_eq!(count(&source, "copy.notes").await, 2);
}

#[tokio::test]
async fn the_oplog_of_another_deployment_is_never_applied() {
    // Both sets are named rs0.
    let (ours, other) = tokio::join!(Deployment::replica_set(1), Deployment::replica_set(1));
    let cli = cli();
    ours.insert("app.notes", [rawdoc! { "_id": "ours" }]).await;
    let backup = cli.json(&["backup", "--uri", ours.uri()]).await;
    cli.fails(1, &["follow", "--uri", other.uri(), "--once"]).await;
    other.insert("app.notes", [rawdoc! { "_id": "other" }]).await;
    cli.fails(1, &["follow", "--uri", other.uri(), "--once"]).await;

    let list = cli.json(&["list"]).await;
    assert_eq!(list["ranges"].as_array().unwrap().len(), 1);
    let report =
        cli.json(&["restore", "--uri", ours.uri(), "--rename", "app.*=copy.*", "--deployment", "rs0"]).await;
    assert_eq!((&report["backup"], count(&ours, "copy.notes").await), (&backup["id"], 1));
}
