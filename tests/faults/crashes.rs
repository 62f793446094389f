//! Each command is killed at each of its changes to a store, in turn.

use std::process::Command;

use bson::Timestamp;
use tidemark_testbed::Cli;

use crate::Scene;

const INCREMENTAL: &[&str] = &["backup", "--incremental"];
const PRUNE: &[&str] = &["prune", "--keep-last", "1", "--grace", "0s"];

/// A repository with a past, and what must survive in it.
struct History {
    cli: Cli,
    /// The newest point that it covers.
    saved: Timestamp,
    /// A later one that only the server has.
    unsaved: Timestamp,
}

impl History {
    /// A full backup and an incremental one, with saved oplog between them and after them.
    async fn make(scene: &Scene) -> Self {
        let (cli, mut saved) = (scene.cli(), scene.change().await);
        for command in [
            &["backup"][..],
            &["follow", "--once"],
            INCREMENTAL,
            &["follow", "--once"],
            &["follow", "--once"],
        ] {
            saved = scene.change().await;
            cli.text(command).await;
        }
        Self { cli, saved, unsaved: scene.change().await }
    }

    fn duplicate(&self, scene: &Scene) -> Cli {
        let cli = scene.cli();
        assert!(
            Command::new("cp").arg("-Rp").args([self.cli.repo(), cli.repo()]).status().unwrap().success()
        );
        cli
    }
}

/// Kills `command` at its first change, at its second, and so on until it gets through. Each time it starts
/// on a new repository from `prepare`, and `check` gets what the crash left.
async fn kill_at_each_step(
    side: &str,
    command: &[&str],
    prepare: impl Fn() -> Cli,
    check: impl AsyncFn(&Cli),
) {
    for step in 1.. {
        let cli = prepare();
        let run = cli.clone().env("TIDEMARK_FAILPOINT", format!("{side}:{step}")).run(command).await;
        if run.status == Some(0) {
            return assert!(step > 1, "no failpoint of {command:?} was reached");
        }
        let last_words = run.stderr.lines().find(|line| line.contains("failpoint"));
        assert!(run.status.is_none() && last_words.is_some(), "{command:?} failed by itself: {}", run.stderr);
        println!("{} {side}:{step}: {}", command[0], last_words.unwrap());
        check(&cli).await;
    }
}

/// A crash before the marker is written leaves no repository, and that is sound too.
async fn assert_sound_or_absent(scene: &Scene, cli: &Cli) {
    if !cli.run(&["list"]).await.stderr.contains("there is no repository") {
        scene.assert_sound(cli).await;
    }
}

async fn first_backup(scene: &Scene, side: &str, prepare: impl Fn() -> Cli) {
    kill_at_each_step(side, &["backup"], prepare, async |cli| {
        assert_sound_or_absent(scene, cli).await;
        cli.text(&["backup"]).await;
        cli.text(&["prune", "--grace", "0s", "--abandon-after", "0s"]).await;
        assert!(!cli.backups().await.is_empty());
        scene.assert_sound(cli).await;
    })
    .await;
}

/// Neither the crash nor the next run may cost `History::saved`, and the next run must cover `goal`.
async fn on_history(scene: &Scene, history: &History, side: &str, command: &[&str], goal: Timestamp) {
    let check = async |cli: &Cli| {
        assert!(cli.covers(history.saved).await);
        scene.assert_sound(cli).await;
        cli.text(command).await;
        cli.text(&["verify"]).await;
        scene.assert_restores_to(cli, goal).await;
        if command == PRUNE {
            assert_eq!(cli.backups().await.len(), 1);
        }
    };
    kill_at_each_step(side, command, || history.duplicate(scene), check).await;
}

async fn saving(side: &str) {
    let scene = &Scene::start().await;
    first_backup(scene, side, || scene.cli()).await;
    let history = &History::make(scene).await;
    on_history(scene, history, side, &["follow", "--once"], history.unsaved).await;
    on_history(scene, history, side, &["compact"], history.saved).await;
    let check = async |cli: &Cli| {
        cli.text(&["verify"]).await;
        assert!(cli.json(INCREMENTAL).await["parent"].is_string());
        cli.text(&[PRUNE, &["--abandon-after", "0s"]].concat()).await;
        scene.assert_sound(cli).await;
    };
    kill_at_each_step(side, INCREMENTAL, || history.duplicate(scene), check).await;
}

async fn upkeep(side: &str) {
    let scene = &Scene::start().await;
    let history = &History::make(scene).await;
    on_history(scene, history, side, PRUNE, history.saved).await;

    let original = history.cli.repo();
    let copy = ["copy", "--repo", original.to_str().unwrap(), "--to-repo", "repo"];
    let check = async |mirror: &Cli| {
        assert_sound_or_absent(scene, mirror).await;
        mirror.text(&copy).await;
        mirror.text(&["verify"]).await;
        assert_eq!(mirror.backups().await, history.cli.backups().await);
        scene.assert_restores_to(mirror, history.saved).await;
    };
    kill_at_each_step(side, &copy, || scene.cli(), check).await;
    scene.assert_sound(&history.cli).await;
}

#[tokio::test]
async fn backup_follow_and_compact_survive_a_crash_after_each_step() {
    saving("after").await;
}

#[tokio::test]
async fn prune_and_copy_survive_a_crash_after_each_step() {
    upkeep("after").await;
}

#[tokio::test]
#[ignore = "slow"]
async fn every_command_survives_a_crash_before_each_step() {
    saving("before").await;
    upkeep("before").await;
}

#[tokio::test]
#[ignore = "slow"]
async fn an_encrypted_backup_to_s3_survives_a_crash_at_each_step() {
    let (scene, s3) = tokio::join!(Scene::start(), tidemark_testbed::S3Server::start());
    scene.add_noise(20).await;
    let prepare = || {
        let repository = s3.url(&rand::random::<u64>().to_string());
        scene.cli().envs(s3.env()).env("TIDEMARK_REPO", repository).env("TIDEMARK_PASSWORD", "secret")
    };
    for side in ["before", "after"] {
        first_backup(&scene, side, prepare).await;
    }
}
