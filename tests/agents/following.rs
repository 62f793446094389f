//! Oplog capture by the agents.

use tidemark_testbed::{Deployment, assert_same_at, format_point, traffic, wait_until};

use crate::fleet::{Fleet, SHORT_LEASE, items};

#[tokio::test(flavor = "multi_thread")]
async fn capture_has_no_gap_across_the_deaths_of_agents() {
    let (source, target) = tokio::join!(Deployment::sharded(1), Deployment::replica_set(1));
    traffic::prepare(&source).await;
    let mut fleet = Fleet::start(&source, 2, &SHORT_LEASE).await;
    fleet.cli.json(&["schedule", "follow", "on", "--interval", "500ms"]).await;
    let first = fleet.holder("shard0", "follow", None).await;
    // Beside the capture, and of less than that.
    let backup =
        fleet.cli.json(&["submit", "--wait", "backup", "--exclude", "logs", "--deployment", "prod"]).await;
    assert_eq!(backup["deployment"], fleet.cli.json(&["deployment", "list"]).await["deployments"][0]["name"]);

    let writes = traffic::start(&source, &[traffic::Kind::Edits]);
    writes.advance(20).await;
    fleet.agents[first].kill();
    let second = fleet.holder("shard0", "follow", Some(first)).await;
    fleet.agents[second].kill();
    writes.advance(20).await;
    let unattended = source.now().await;
    writes.advance(20).await;
    writes.stop().await;

    fleet.add(1, &SHORT_LEASE).await;
    let end = source.now().await;
    wait_until("the saved oplog to catch up", || fleet.cli.covers(end)).await;
    assert_eq!(items(&fleet.cli.json(&["list"]).await["ranges"]).len(), 1);
    fleet.cli.json(&["restore", "--uri", target.uri(), "--to", &format_point(unattended)]).await;
    assert_same_at(&source, &target, unattended).await;
    assert_eq!(
        fleet.cli.json(&["status", "--exclude", "logs", "--max-oplog-lag", "5m"]).await["follow"],
        true
    );

    fleet.cli.json(&["schedule", "follow", "off"]).await;
    fleet.wait_for_free_locks().await;
}
