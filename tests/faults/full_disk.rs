//! The repository's disk has room for small objects only.

use std::{fs, io::Write};

use tidemark_testbed::{Cli, Finished, Folder, Process, wait_until};

use crate::{BINARY, Scene};

/// Each command that writes much must fail with a hint and leave nothing half done, and succeed once there is room.
async fn assert_survives(scene: &Scene, cli: &Cli, when_full: impl AsyncFn(&[&str]) -> Finished) {
    cli.text(&["backup"]).await;
    let grown = scene.add_noise(3).await;
    for command in [&["follow", "--once"][..], &["compact"], &["backup"]] {
        let before = cli.backups().await;
        let run = when_full(command).await;
        assert_eq!(run.status, Some(1), "{command:?}: {}", run.stderr);
        assert!(run.stderr.contains("free some space"), "{command:?}: {}", run.stderr);
        assert_eq!(cli.backups().await, before);
        scene.assert_sound(cli).await;
        cli.text(command).await;
        scene.assert_restores_to(cli, grown).await;
    }
    assert_eq!(cli.backups().await.len(), 3);
    scene.assert_sound(cli).await;
}

#[tokio::test]
async fn a_write_that_does_not_fit_loses_nothing() {
    let scene = Scene::start().await;
    let cli = scene.cli();
    let shell = Cli::new("/bin/sh").env("TIDEMARK_URI", scene.source.uri()).env("TIDEMARK_REPO", cli.repo());
    // With the signal ignored, a write past the limit is cut short and the next fails, as on a full disk.
    let limited = ["-c", r#"trap '' XFSZ; ulimit -f 1000; exec "$0" "$@""#, BINARY];
    assert_survives(&scene, &cli, async |command| shell.run(&[&limited, command].concat()).await).await;
}

#[tokio::test]
#[ignore = "slow: mounts a file system, which needs user namespaces"]
async fn a_full_file_system_loses_nothing() {
    let (scene, mount_point) = (Scene::start().await, Folder::create());
    let script = r#"mount -t tmpfs -o size=32m small "$0" && echo mounted && exec sleep infinity"#;
    let mut holder = Process::start("unshare", |command| {
        command.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(mount_point.path())
    });
    wait_until("the file system", || {
        holder.assert_running();
        std::future::ready(holder.stdout().contains("mounted"))
    })
    .await;
    let disk = format!("/proc/{}/root{}", holder.id(), mount_point.path().display());
    let (cli, ballast) =
        (scene.cli().env("TIDEMARK_REPO", format!("{disk}/repo")), format!("{disk}/ballast"));
    assert_survives(&scene, &cli, async |command| {
        let mut file = fs::File::create(&ballast).unwrap();
        file.write_all(&vec![1; 32 << 20]).unwrap_err();
        file.set_len(file.metadata().unwrap().len() - (1 << 20)).unwrap();
        let run = cli.run(command).await;
        fs::remove_file(&ballast).unwrap();
        run
    })
    .await;
}
