//! Elections inside a shard.

use tidemark_testbed::traffic::{self, Kind};
use tidemark_testbed::{Deployment, Signal, parse_point, wait_until};

use crate::support::*;

const JUDGED: [&str; 2] = ["bank", "app.profiles"];

#[tokio::test]
#[ignore = "slow"]
async fn a_shard_changes_its_primary_during_a_backup_and_during_follow() {
    let (cluster, cli) = (Deployment::builder().members_per_shard(2).sharded(2).await, cli());
    traffic::prepare(&cluster).await;
    let running = traffic::start(&cluster, &[Kind::Transfers, Kind::Edits]);

    let mut backup = cli.spawn(&["backup", "--uri", cluster.uri(), "--limit-rate", "128KiB", "--json"]);
    wait_for_tailers(&cluster).await;
    backup.signal(Signal::STOP);
    cluster.shards()[0].step_down().await;
    running.advance(2).await;
    let elected = cluster.now().await;
    backup.signal(Signal::CONT);
    let point = parse_point(&backup.wait().await.json()["point"]);
    assert!(point >= elected, "the backup ended before the election");

    let _follower = cli.spawn(&["follow", "--uri", cluster.uri(), "--interval", "1s"]);
    wait_for_tailers(&cluster).await;
    cluster.shards()[1].step_down().await;
    running.advance(2).await;
    running.stop().await;
    let end = cluster.now().await;
    wait_until("the follower to catch up", || cli.covers(end)).await;

    for at in [point, end] {
        let saved = Contents::saved_at(&cli, at, &JUDGED).await.unwrap();
        assert_eq!(saved, Contents::served(&cluster, Some(at), &JUDGED).await, "at {at}");
    }
}
