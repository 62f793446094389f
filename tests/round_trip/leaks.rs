//! What other users of the machine can see, and what a name can do to a terminal.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use bson::{doc, rawdoc};
use tidemark_testbed::{Deployment, wait_until};

use crate::cli;

#[tokio::test(flavor = "multi_thread")]
async fn nothing_leaks() {
    let source = Deployment::builder().auth().replica_set(1).await;
    source.insert("shop.orders", [rawdoc! { "_id": 1 }]).await;
    files_are_private_unless_their_folder_is_shared(&source).await;
    if cfg!(target_os = "linux") {
        secrets_leave_the_process_list(&source).await;
    }
    names_stay_text(&source).await;
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o7777
}

fn modes_under(folder: &Path) -> BTreeSet<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| modes_under(&path).into_iter().chain([mode(&path)])).collect()
}

async fn files_are_private_unless_their_folder_is_shared(source: &Deployment) {
    let cli = cli().env("TIDEMARK_URI", source.uri());
    let folder = |name: &str, mode: u32| {
        let path = cli.folder().join(name);
        fs::create_dir(&path).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
        path
    };
    let (repo, exports) = (folder("repo", 0o777), folder("exports", 0o777));
    cli.text(&["backup"]).await;
    cli.text(&["follow", "--once"]).await;
    cli.text(&["export", "--out", "exports/archive"]).await;
    cli.text(&["export", "--format", "directory", "--out", "exports/dump"]).await;
    cli.text(&["export", "--format", "jsonl", "--out", "exports/lines"]).await;
    cli.text(&["copy", "--to-repo", "exports/new/mirror"]).await;
    for path in [repo, exports] {
        assert_eq!(modes_under(&path), [0o600, 0o700].into(), "{path:?}");
    }
    for (name, given, inside) in [("readers", 0o2755, [0o640, 0o2750]), ("writers", 0o2770, [0o660, 0o2770])]
    {
        let path = folder(name, given);
        cli.text(&["copy", "--to-repo", name]).await;
        assert_eq!(modes_under(&path), inside.into(), "{name}");
    }
}

async fn secrets_leave_the_process_list(source: &Deployment) {
    let (cli, uri) = (cli(), source.create_user("saver", "hunter2", &["backup"]).await);
    cli.text(&["backup", "--uri", &uri]).await;
    let flag = format!("--uri={uri}&appName=shown");
    let mut follower = cli.spawn(&["follow", "--interval", "100ms", &flag]);
    source.insert("shop.orders", [rawdoc! { "_id": 2 }]).await;
    // It works, so it kept the real password.
    crate::wait_for_cover(&cli, source.now().await).await;
    follower.assert_running();
    let shown = |process: u32| fs::read_to_string(format!("/proc/{process}/cmdline")).unwrap();
    assert!(shown(follower.id()).contains(&flag.replace("hunter2", "xxxxxxx")), "{}", shown(follower.id()));

    let closed = tidemark_testbed::Port::reserve();
    let proxy =
        format!("proxyHost=127.0.0.1&proxyPort={}&proxyUsername=me&proxyPassword=hunter2", closed.number());
    let mut verifier =
        cli.spawn(&["verify", "--against", &format!("mongodb://me:hun:t@er2@{}/?{proxy}", closed.host())]);
    wait_until("the password to go", || {
        verifier.assert_running();
        let shown = shown(verifier.id());
        std::future::ready(
            shown.contains("mongodb://me:xxxxxxxxx@127") && shown.contains("proxyPassword=xxxxxxx"),
        )
    })
    .await;
}

async fn names_stay_text(source: &Deployment) {
    const NAME: &str = "x\nforged\r\u{1b}[2J\u{9b}'\"";
    let (cli, uri) = (cli().env("TIDEMARK_URI", source.uri()), source.uri());
    let namespace = format!("shop.{NAME}");
    source
        .run("shop", doc! { "createIndexes": NAME, "indexes": [{ "name": NAME, "key": { "a": 1 } }] })
        .await;
    cli.text(&["backup"]).await;
    source.insert(&namespace, [rawdoc! { "_id": NAME }]).await;
    cli.text(&["follow", "--once"]).await;
    source.run("shop", doc! { "dropIndexes": NAME, "index": NAME }).await;
    let (absent, rename) = (format!("{namespace}2"), format!("{namespace}=copy.{NAME}"));
    let commands: [&[&str]; 10] = [
        &["show"],
        &["log"],
        &["verify", "--against", uri],
        &["restore", "--uri", uri],
        &["restore", "--uri", uri, "--drop"],
        &["restore", "--uri", uri, "--drop", "--dry-run"],
        &["restore", "--uri", uri, "--include", &namespace, "--rename", &rename],
        &["backup", "--include", &absent],
        &["backup", "--include", &namespace, "--verbose"],
        &["list"],
    ];
    let mut faults = Vec::new();
    for command in commands {
        let run = cli.run(command).await;
        let output = run.stdout + &run.stderr;
        let is_text = !output.contains(['\r', '\u{1b}', '\u{9b}'])
            && !output.lines().any(|line| line.trim_start().starts_with("forged"));
        if !is_text || !(output.contains(r"x\nforged") || command.contains(&"--verbose")) {
            faults.push(format!("{command:?}:\n{output}"));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
