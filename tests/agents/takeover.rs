//! One job goes on while agents and servers die under it.

use std::collections::BTreeSet;

use tidemark_storage::{OpenOptions, Repository};
use tidemark_testbed::{Deployment, Signal, assert_same_at, parse_point, traffic, wait_for, wait_until};

use crate::fleet::{ENDLESS_BACKUP, Fleet, SHORT_LEASE, get, items, load_orders, text};

/// Each shard's part of the traffic's data then takes some 12 seconds.
const SLOW_BACKUP: [&str; 3] = ["backup", "--limit-rate", "480KiB"];

async fn assert_restores_last(fleet: &Fleet, source: &Deployment, target: &Deployment) {
    let list = fleet.cli.json(&["list"]).await;
    let backup = items(&list["backups"]).last().unwrap();
    target.wipe().await;
    fleet.cli.json(&["restore", "--uri", target.uri(), "--backup", text(&backup["id"])]).await;
    assert_same_at(source, target, parse_point(&backup["point"])).await;
}

async fn has_checkpoint_of_shard0(fleet: &Fleet) -> bool {
    let storage =
        Repository::open(fleet.cli.repo().to_str().unwrap(), &OpenOptions::default()).await.unwrap();
    let Some(backup) = storage.unfinished().await.unwrap().pop() else { return false };
    storage.checkpoint_names(&backup).await.unwrap().iter().any(|name| name.starts_with("set0001-"))
}

/// Sends `signal` to the leader and then, once it has a checkpoint, to a shard's holder.
async fn survive(signal: Signal) {
    let (source, target) = tokio::join!(Deployment::sharded(2), Deployment::replica_set(1));
    traffic::prepare(&source).await;
    let mut fleet = Fleet::start(&source, 4, &SHORT_LEASE).await;
    let writes = traffic::start(&source, &[traffic::Kind::Transfers]);
    let job = fleet.submit(&SLOW_BACKUP).await;

    let mut holders = Vec::new();
    for set in ["config", "shard0", "shard1"] {
        holders.push(fleet.holder(set, "backup", None).await);
    }
    assert_eq!(holders.iter().collect::<BTreeSet<_>>().len(), 3, "the sets are spread: {holders:?}");
    let (leader, worker) = (holders[0], holders[1]);
    fleet.agents[leader].signal(signal);
    wait_until("a checkpoint of shard0", || has_checkpoint_of_shard0(&fleet)).await;
    fleet.agents[worker].signal(signal);
    fleet.holder("config", "backup", Some(leader)).await;
    let heir = fleet.holder("shard0", "backup", Some(worker)).await;
    fleet.wait_for_log(heir, "continuing the copy of shard0 from its last checkpoint").await;
    if signal == Signal::STOP {
        // One wakes up beside its heir, and the other when all is over.
        fleet.agents[worker].signal(Signal::CONT);
        fleet.wait_for_log(worker, "the lease ran out").await;
    }

    assert_eq!(fleet.ends(&job, "succeeded").await["attempt"], 1);
    writes.stop().await;
    assert_restores_last(&fleet, &source, &target).await;
    let [backup] = &fleet.cli.backups().await[..] else { panic!("one job makes one backup") };
    if signal == Signal::STOP {
        fleet.cli.text(&["delete", backup, "--yes"]).await;
        fleet.agents[leader].signal(Signal::CONT);
        fleet.agents[leader].signal(Signal::TERM);
        assert_eq!(fleet.agents[leader].wait().await.status, Some(0));
        assert_eq!(fleet.cli.backups().await, [""; 0], "the late leader brings nothing back");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backup_survives_the_killing_of_its_leader_and_of_a_worker() {
    survive(Signal::KILL).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backup_survives_a_frozen_leader_and_a_frozen_worker_that_wake_up_late() {
    survive(Signal::STOP).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backup_survives_a_failover_of_the_config_servers() {
    let cluster = Deployment::builder().config_servers(3).sharded(1);
    let (source, target) = tokio::join!(cluster, Deployment::replica_set(1));
    load_orders(&source, 2000).await;
    let fleet = Fleet::start(&source, 2, &SHORT_LEASE).await;
    let job = fleet.submit(&["backup", "--limit-rate", "300KiB"]).await;
    fleet.wait_for_copying().await;

    source.set().primary().await.kill();
    source.set().primary().await;
    assert_eq!(fleet.ends(&job, "succeeded").await["attempt"], 1);
    assert_eq!(fleet.cli.backups().await.len(), 1);
    assert_restores_last(&fleet, &source, &target).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_frozen_leader_does_not_publish_a_cancelled_backup() {
    let source = Deployment::replica_set(1).await;
    load_orders(&source, 1000).await;
    let mut fleet = Fleet::start(&source, 1, &["--lease", "1h"]).await;
    let job = fleet.submit(&["backup", "--limit-rate", "100KiB"]).await;
    fleet.wait_for_copying().await;

    fleet.agents[0].signal(Signal::STOP);
    let outcomes =
        || std::fs::read_dir(fleet.cli.repo().join("catalog/outcomes")).into_iter().flatten().count();
    let before = outcomes();
    let mut cancel = fleet.cli.spawn(&["cancel", &job]);
    wait_until("the backup to be barred in the repository", || async { outcomes() > before }).await;
    fleet.agents[0].signal(Signal::CONT);
    assert_eq!(cancel.wait().await.status, Some(0));
    fleet.ends(&job, "cancelled").await;
    assert_eq!(fleet.cli.backups().await, [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn sigterm_hands_a_job_over_without_waiting_for_the_lease() {
    let source = Deployment::replica_set(1).await;
    load_orders(&source, 2000).await;
    let mut fleet = Fleet::start(&source, 2, &["--lease", "1h"]).await;
    let job = fleet.submit(&ENDLESS_BACKUP).await;
    let first = fleet.holder("rs0", "backup", None).await;
    fleet.wait_for_copying().await;

    fleet.agents[first].signal(Signal::TERM);
    assert_eq!(fleet.agents[first].wait().await.status, Some(0));
    fleet.holder("rs0", "backup", Some(first)).await;
    assert_eq!(items(&fleet.status().await["agents"]).len(), 1);
    let job = fleet.job(&job).await;
    assert!(job["state"] == "running" && job["attempt"] == 1, "{job}");
}

#[tokio::test(flavor = "multi_thread")]
async fn without_a_majority_an_agent_stops_and_later_goes_on() {
    let source = Deployment::replica_set(3).await;
    load_orders(&source, 2000).await;
    let fleet = Fleet::start(&source, 1, &["--lease", "3s", "--listen", "127.0.0.1:0"]).await;
    let job = fleet.submit(&ENDLESS_BACKUP).await;
    fleet.wait_for_copying().await;

    let secondaries = source.set().secondaries().await;
    secondaries.iter().for_each(|member| member.pause());
    fleet.wait_for_log(0, "the lease ran out").await;
    wait_until("ill health", || async { get(&fleet.agents[0], "/health").await.0 == 503 }).await;

    secondaries.iter().for_each(|member| member.resume());
    let lock = wait_for("the job to be taken up again", || async {
        items(&fleet.status().await["locks"]).iter().find(|lock| lock["epoch"] != 1).cloned()
    });
    assert_eq!(lock.await["job"], *job);
    wait_until("good health", || async { get(&fleet.agents[0], "/health").await.0 == 200 }).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_whose_agent_dies_fails_and_waits_for_resume() {
    let source = Deployment::replica_set(1).await;
    load_orders(&source, 2000).await;
    let mut fleet = Fleet::start(&source, 2, &SHORT_LEASE).await;
    fleet.cli.json(&["backup"]).await;

    let stall = bson::doc! { "failCommands": ["insert"], "namespace": "copy.orders", "blockConnection": true, "blockTimeMS": 3000 };
    let entered = source.fail_point("failCommand", "alwaysOn", stall).await;
    let restore = ["restore", "--uri", source.uri(), "--rename", "shop.*=copy.*"];
    let job = fleet.submit(&restore).await;
    let wait =
        bson::doc! { "waitForFailPoint": "failCommand", "timesEntered": entered + 1, "maxTimeMS": 60_000 };
    let (holder, _) = tokio::join!(fleet.holder("rs0", "restore", None), source.admin(wait));
    fleet.agents[holder].kill();
    source.fail_point("failCommand", "off", bson::doc! {}).await;

    let failed = fleet.ends(&job, "failed").await;
    assert!(text(&failed["failure"]).contains("cut short") && failed["attempt"] == 1, "{failed}");
    fleet.wait_for_free_locks().await;
    fleet.cli.json(&[&["submit"], &restore[..], &["--resume", "--wait"]].concat()).await;
    let copied = source.client().database("copy").collection::<()>("orders");
    assert_eq!(copied.count_documents(bson::doc! {}).await.unwrap(), 2000);
}
