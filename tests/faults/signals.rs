//! A store that freezes, or a reader that stops: it is reported, and one SIGTERM still ends the command.

use std::io::Read;
use std::process::{Command, Stdio};

use tidemark_testbed::{Link, S3Server, Signal, wait_for, wait_until};

use crate::Scene;

#[tokio::test(flavor = "multi_thread")]
async fn nothing_that_is_stuck_is_silent_or_outlives_a_sigterm() {
    let (scene, s3) = tokio::join!(Scene::start(), S3Server::start());
    scene.add_noise(1).await;
    let (proxy, variables) = s3.behind_proxy().await;
    // Without the signal, each of these would wait for an hour.
    let cli = scene.cli().env("TIDEMARK_REPO", s3.url("frozen?timeout=1s&retry_for=1h"));
    let (troubled, direct) = (cli.clone().envs(variables), cli.envs(s3.env()));
    direct.text(&["backup"]).await;

    let mut export = direct
        .command(&["export", "--out", "-"])
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    export.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let mut stuck =
        [troubled.spawn(&["follow", "--interval", "200ms"]), troubled.spawn(&["agent", "--lease", "3s"])];
    let before = scene.change().await;
    wait_until("follow and the agent to be under way", || async {
        direct.covers(before).await && direct.json(&["status"]).await["agents"][0].is_object()
    })
    .await;

    proxy.set_link(Link::Stalled);
    scene.change().await;
    wait_until("follow to log the stall", || async { stuck[0].stderr().contains("is held up") }).await;
    wait_until("the stall to show in the status", || async {
        direct.json(&["status"]).await["warnings"].to_string().contains("cannot reach the repository")
    })
    .await;
    let unreached = troubled.json(&["status"]).await["warnings"].to_string();
    assert!(unreached.contains("the agents' copy of the backup list"), "{unreached}");

    stuck.iter_mut().for_each(|process| process.signal(Signal::TERM));
    assert!(Command::new("sh").args(["-c", &format!("kill {}", export.id())]).status().unwrap().success());
    let status = wait_for("the export to end", || std::future::ready(export.try_wait().unwrap())).await;
    assert_eq!(status.code(), Some(130));
    // The agent could hand over. What `follow` had read is not saved, so it is no success.
    assert_eq!([stuck[0].wait().await.status, stuck[1].wait().await.status], [Some(130), Some(0)]);
}
