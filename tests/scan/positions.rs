//! A scan starts again when its record ids no longer hold.

use std::future::ready;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bson::{RawBson, doc, rawdoc};
use tidemark_storage::{OpenOptions, Repository};
use tidemark_testbed::{Cli, Deployment, Process, wait_for, wait_until};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::{assert_whole, cli, items, report, wait_for_split, wait_for_words};

const AGAIN: &str = "copying shop.items again";
const COUNT: i32 = 4000;

/// Takes no checkpoint, so that recovery numbers every record anew.
async fn crash_prone_source() -> Deployment {
    let source = Deployment::builder().option("syncdelay", "3600").replica_set(1).await;
    source.insert("shop.items", items(0..COUNT)).await;
    source.insert("shop.items", [RawBson::MinKey, RawBson::MaxKey].map(|id| rawdoc! { "_id": id })).await;
    source
}

async fn crash(source: &Deployment) {
    source.members()[0].restart().await;
    source.primary().await;
}

/// Older servers cannot seek to a record, so their scans go by `_id` and need none.
async fn wait_for_rescan(backup: &mut Process, source: &Deployment) {
    wait_for_words(backup, AGAIN, usize::from(source.version() >= (7, 0))).await;
}

async fn wait_for_checkpoint(cli: &Cli) {
    wait_until("a checkpoint", || async {
        let opened = Repository::open(cli.repo().to_str().unwrap(), &OpenOptions::default()).await;
        let Ok(storage) = opened else { return false };
        let Some(backup) = storage.unfinished().await.unwrap().pop() else { return false };
        storage.checkpoint_names(&backup).await.unwrap().iter().any(|name| name.starts_with("set"))
    })
    .await;
}

#[tokio::test]
async fn a_scan_outlives_crashes_while_it_runs_and_before_it_resumes() {
    let (source, target) = tokio::join!(crash_prone_source(), Deployment::standalone());
    let (cli, backup) = (cli(), ["backup", "--uri", source.uri(), "--json"]);
    let mut first = cli.spawn(&[&backup[..], &["--limit-rate", "128KiB"]].concat());
    wait_for_checkpoint(&cli).await;
    first.kill();
    crash(&source).await;

    let mut second = cli.spawn(&[&backup[..], &["--resume", "--limit-rate", "1MiB"]].concat());
    let rescans = if source.version() >= (7, 0) { 2 } else { 0 };
    wait_for_words(&mut second, AGAIN, rescans / 2).await;
    wait_for_split(&mut second).await;
    crash(&source).await;
    // From here it reads by `_id`, and so goes on after a crash.
    wait_for_words(&mut second, AGAIN, rescans).await;
    wait_for_words(&mut second, "large collections", 1 + rescans / 2).await;
    crash(&source).await;
    wait_until("the end", || ready(!second.is_running())).await;
    assert_eq!(second.stderr().matches(AGAIN).count(), rescans, "{}", second.stderr());
    let backup = report(second).await;
    assert_eq!(backup["documents"], COUNT + 2);
    assert_whole(&cli, &backup, &source, &target).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn an_agent_that_takes_over_after_a_crash_scans_again() {
    let (source, target) = tokio::join!(crash_prone_source(), Deployment::standalone());
    let cli = cli().env("TIDEMARK_URI", source.uri());
    let mut first = cli.spawn(&["agent", "--lease", "3s"]);
    wait_until("an agent", || async {
        let status = cli.run(&["status", "--json"]).await.json();
        status["agents"].as_array().is_some_and(|agents| !agents.is_empty())
    })
    .await;
    cli.text(&["submit", "backup", "--limit-rate", "256KiB"]).await;
    wait_for_checkpoint(&cli).await;
    first.kill();
    crash(&source).await;

    let mut heir = cli.spawn(&["agent", "--lease", "3s"]);
    wait_for_rescan(&mut heir, &source).await;
    let listed = async || cli.json(&["list"]).await["backups"].get(0).cloned();
    assert_whole(&cli, &wait_for("the backup", listed).await, &source, &target).await;
}

/// One address for several servers, as a virtual IP or a load balancer gives.
struct SharedName {
    uri: String,
    _task: AbortOnDropHandle<()>,
}

impl SharedName {
    /// `choose` gives the server for each new connection. Open ones stay where they are.
    async fn start(mut choose: impl FnMut() -> String + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let uri = format!("mongodb://{}/?directConnection=true", listener.local_addr().unwrap());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((mut client, _)) = listener.accept().await {
                let host = choose();
                connections.spawn(async move {
                    let mut server = TcpStream::connect(host).await?;
                    client.set_nodelay(true).and(server.set_nodelay(true))?;
                    tokio::io::copy_bidirectional(&mut client, &mut server).await
                });
            }
        });
        Self { uri, _task: AbortOnDropHandle::new(task) }
    }
}

#[tokio::test]
async fn a_name_that_moves_between_members_costs_no_document() {
    let (source, target) = tokio::join!(Deployment::replica_set(2), Deployment::standalone());
    // An insert that fails uses up record ids on the primary alone, so the members' numbers differ.
    for start in (0..COUNT).step_by(500) {
        source.insert("shop.items", items(start..start + 500)).await;
        let again = bson::RawArrayBuf::from_iter(items(start..start + 100));
        let refused = rawdoc! { "insert": "items", "documents": again, "ordered": false };
        source.client().database("shop").run_raw_command(refused).await.unwrap();
    }
    let hosts: Vec<_> = source.members().iter().map(|member| member.host()).collect();
    let cli = cli();

    // It moves once the scan is planned, and the connections that are open stay with the old member.
    let current = Arc::new(AtomicUsize::new(0));
    let (chosen, all) = (Arc::clone(&current), hosts.clone());
    let name = SharedName::start(move || all[chosen.load(Ordering::SeqCst)].clone()).await;
    let mut backup = cli.spawn(&["backup", "--uri", &name.uri, "--limit-rate", "1MiB", "--json"]);
    wait_for_split(&mut backup).await;
    current.store(1, Ordering::SeqCst);
    let dropped = doc! { "failCommands": ["getMore"], "closeConnection": true, "appName": "tidemark", "namespace": "shop.items" };
    source.members()[0].fail_point("failCommand", doc! { "times": 1 }, dropped).await;
    wait_for_rescan(&mut backup, &source).await;
    source.members()[0].fail_point("failCommand", "off", doc! {}).await;
    assert_whole(&cli, &report(backup).await, &source, &target).await;

    // Each new connection goes to the other member.
    let mut turns = hosts.into_iter().cycle();
    let name = SharedName::start(move || turns.next().unwrap()).await;
    let backup =
        cli.json(&["backup", "--uri", &name.uri, "--consistency", "none", "--limit-rate", "2MiB"]).await;
    assert_eq!(backup["documents"], COUNT);
    assert_whole(&cli, &backup, &source, &target).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn a_rollback_of_the_member_starts_the_scan_again() {
    let (source, target) = tokio::join!(Deployment::replica_set(3), Deployment::standalone());
    let all = rawdoc! { "insert": "items", "documents": bson::RawArrayBuf::from_iter(items(0..COUNT)), "writeConcern": { "w": 3 } };
    source.write("shop", all).await;
    let (old, others) = (source.primary().await, source.set().secondaries().await);
    for other in &others {
        other.fail_point("stopReplProducer", "alwaysOn", doc! {}).await;
    }
    let doomed = bson::RawArrayBuf::from_iter(items(COUNT..COUNT + 500));
    source
        .write("shop", rawdoc! { "insert": "items", "documents": doomed, "writeConcern": { "w": 1 } })
        .await;

    let cli = cli();
    let flags = ["--node", &old.host(), "--consistency", "none", "--limit-rate", "192KiB", "--json"];
    let mut backup = cli.spawn(&[&["backup", "--uri", source.uri()], &flags[..]].concat());
    wait_for_split(&mut backup).await;
    old.pause();
    for other in &others {
        other.fail_point("stopReplProducer", "off", doc! {}).await;
    }
    wait_until("a new primary", || async { others[0].is_primary().await || others[1].is_primary().await })
        .await;
    old.resume();
    wait_for_rescan(&mut backup, &source).await;
    let backup = report(backup).await;
    assert_eq!(backup["documents"], COUNT);
    assert_whole(&cli, &backup, &source, &target).await;
}
