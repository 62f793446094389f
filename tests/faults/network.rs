//! A faulty proxy stands between the binary and a real S3 server.

use std::time::Duration;

use tidemark_testbed::{
    Cli,
    Direction::{ToClient, ToServer},
    Fault, Link, Proxy, S3Server, Signal, assert_same_at, format_point, parse_point, wait_until,
};

use crate::Scene;

/// Enough for an upload in several parts.
const NOISE_MEBIBYTES: usize = 20;
const PART_WAY: usize = 100_000;

struct Network {
    scene: Scene,
    s3: S3Server,
    proxy: Proxy,
    variables: Vec<(&'static str, String)>,
}

impl Network {
    async fn start() -> Self {
        let (scene, s3) = tokio::join!(Scene::start(), S3Server::start());
        scene.add_noise(NOISE_MEBIBYTES).await;
        let (proxy, variables) = s3.behind_proxy().await;
        Self { scene, s3, proxy, variables }
    }

    /// One repository: through the proxy, and directly.
    fn clis(&self, prefix: &str) -> [Cli; 2] {
        let cli = self.scene.cli().env("TIDEMARK_REPO", self.s3.url(prefix));
        [cli.clone().envs(self.variables.clone()), cli.envs(self.s3.env())]
    }
}

#[tokio::test]
async fn the_first_attempt_at_every_request_may_fail() {
    let network = Network::start().await;
    let Network { scene, proxy, .. } = &network;
    // The last is a lost reply: the store has done what the client thinks has failed.
    let faults = [
        Fault::Status(500),
        Fault::Status(503),
        Fault::Cut(ToServer, PART_WAY),
        Fault::Cut(ToClient, PART_WAY),
        Fault::Cut(ToClient, 0),
    ];
    for (number, fault) in faults.into_iter().enumerate() {
        println!("{fault:?}");
        let [troubled, direct] = network.clis(&number.to_string());
        proxy.spoil_first_attempts(Some(fault));
        troubled.text(&["backup"]).await;
        let changed = scene.change().await;
        troubled.text(&["follow", "--once"]).await;
        scene.assert_restores_to(&troubled, changed).await;
        assert!(proxy.take_fault_count() > 0, "{fault:?} never happened");
        assert_eq!(direct.backups().await.len(), 1);
        direct.text(&["verify"]).await;
    }
}

#[tokio::test]
async fn follow_outlasts_an_outage_that_is_longer_than_the_retries() {
    let network = Network::start().await;
    let (Network { scene, proxy, .. }, [troubled, direct]) = (&network, network.clis("brief?retry_for=1s"));
    direct.text(&["backup"]).await;
    let mut follow = troubled.spawn(&["follow", "--interval", "1s"]);
    let before = scene.change().await;
    wait_until("follow to be under way", || direct.covers(before)).await;

    proxy.set_link(Link::Down);
    let during = scene.change().await;
    wait_until("follow to report the outage", || {
        follow.assert_running();
        std::future::ready(follow.stderr().contains("held up"))
    })
    .await;
    assert!(!direct.covers(during).await);
    proxy.set_link(Link::Up);

    let after = scene.change().await;
    wait_until("follow to catch up", || direct.covers(after)).await;
    follow.signal(Signal::TERM);
    assert_eq!(follow.wait().await.status, Some(0));
    scene.assert_restores_to(&direct, during).await;
    scene.assert_sound(&direct).await;
}

#[tokio::test]
async fn a_stalled_transfer_is_given_up_and_made_again() {
    let network = Network::start().await;
    let (Network { scene, proxy, .. }, [troubled, _]) = (&network, network.clis("stalls?timeout=2s"));
    proxy.inject([Fault::Stall(ToServer, PART_WAY), Fault::Stall(ToClient, 0)]);
    troubled.text(&["backup"]).await;
    proxy.inject([Fault::Stall(ToClient, PART_WAY)]);
    scene.assert_sound(&troubled).await;
    assert_eq!(proxy.take_fault_count(), 3);
}

#[tokio::test]
#[ignore = "slow: waits for a minute"]
async fn backup_follow_and_restore_outlast_a_minute_without_the_store() {
    let network = Network::start().await;
    let (Network { scene, proxy, .. }, [troubled, direct]) = (&network, network.clis("outage"));
    let restored = parse_point(&direct.json(&["backup"]).await["point"]);
    let mut follow = troubled.spawn(&["follow", "--interval", "1s"]);
    let followed = scene.change().await;
    wait_until("follow to be under way", || direct.covers(followed)).await;

    // Each is caught in the middle of a large transfer.
    proxy.inject([Fault::Stall(ToServer, PART_WAY), Fault::Stall(ToClient, PART_WAY)]);
    let mut backup = troubled.spawn(&["backup"]);
    let to = format_point(restored);
    let mut restore = troubled.spawn(&["restore", "--uri", scene.target.uri(), "--to", &to]);
    wait_until("both transfers", || async { proxy.pending().is_empty() }).await;
    proxy.set_link(Link::Down);
    let during = scene.change().await;
    tokio::time::sleep(Duration::from_secs(60)).await;
    proxy.set_link(Link::Up);

    wait_until("follow to catch up", || {
        follow.assert_running();
        direct.covers(during)
    })
    .await;
    follow.signal(Signal::TERM);
    for run in [backup.wait().await, restore.wait().await, follow.wait().await] {
        assert_eq!(run.status, Some(0), "{}", run.stderr);
    }
    assert_same_at(&scene.source, &scene.target, restored).await;
    assert_eq!(direct.backups().await.len(), 2);
    scene.assert_sound(&direct).await;
    scene.assert_restores_to(&direct, during).await;
}
