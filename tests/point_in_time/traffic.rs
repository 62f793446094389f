//! Under transactions, edits and DDL, the server's own snapshot reads are the judge.

use tidemark_testbed::traffic::{self, BUSY, Kind};
use tidemark_testbed::{
    Deployment, Signal, assert_same, assert_same_at, format_point, parse_point, wait_until,
};

use crate::support::*;

#[tokio::test]
async fn every_point_equals_the_servers_snapshot_before_and_after_compaction() {
    let ((source, target), cli) = (tokio::join!(Deployment::replica_set(1), Deployment::standalone()), cli());
    traffic::prepare(&source).await;
    let (writes, ddl) = (traffic::start(&source, &BUSY), traffic::start(&source, &[Kind::Ddl]));
    let backup = cli.json(&["backup", "--uri", source.uri(), "--limit-rate", "2MiB"]).await;
    let (first, mut points) = (backup["id"].as_str().unwrap(), Vec::new());
    let mut follower = cli.spawn(&["follow", "--uri", source.uri(), "--interval", "1s"]);
    let ddl = if source.version() >= (7, 0) {
        points.push(parse_point(&backup["point"]));
        Some(ddl)
    } else {
        // These servers cannot read a collection as it was before its last DDL.
        ddl.stop().await;
        None
    };
    for _ in 0..3 {
        writes.advance(40).await;
        points.push(source.now().await);
    }
    writes.stop().await;
    if let Some(ddl) = ddl {
        ddl.stop().await;
    }
    let end = source.now().await;
    wait_until("the follower to catch up", || cli.covers(end)).await;
    follower.signal(Signal::TERM);
    assert_eq!(follower.wait().await.status, Some(0));
    for &point in &points {
        restore_to(&cli, &target, point, &[]).await;
        assert_same_at(&source, &target, point).await;
    }

    // One compaction on top of another, and then only the last is left.
    let middle = cli.json(&["compact", "--to", &format_point(points[1])]).await;
    assert_eq!((parse_point(&middle["point"]), &middle["consistency"]), (points[1], &backup["consistency"]));
    cli.json(&["delete", first]).await;
    let last = cli.json(&["compact", "--to", &format_point(points[2])]).await;
    assert_eq!(cli.json(&["compact", "--to", &format_point(points[2])]).await["id"], last["id"]);
    cli.json(&["delete", middle["id"].as_str().unwrap()]).await;
    restore(&cli, &target, &["--backup", last["id"].as_str().unwrap()]).await;
    assert_same_at(&source, &target, points[2]).await;
    restore(&cli, &target, &[]).await;
    assert_same(&source, &target).await;
    assert!(cli.fails(4, &["compact", "--to", &format_point(points[1])]).await.contains("not covered"));

    // The source is scanned once: the oplog goes on from a compacted backup as from any other.
    let latest = cli.json(&["compact"]).await;
    assert!(parse_point(&latest["point"]) >= end);
    cli.json(&["delete", last["id"].as_str().unwrap()]).await;
    traffic::start(&source, &BUSY).stop().await;
    catch_up(&cli, &source).await;
    restore(&cli, &target, &[]).await;
    assert_same(&source, &target).await;
}
