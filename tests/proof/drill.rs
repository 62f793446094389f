use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use bson::{DateTime, doc, rawdoc};
use serde_json::Value;
use tidemark_testbed::{Cli, Deployment, Signal, documents, namespaces, wait_for, wait_until, zoo};

use crate::cli;

fn scratch(cli: &Cli, name: &str) -> String {
    let folder = cli.folder().join(name);
    fs::create_dir_all(&folder).unwrap();
    folder.to_str().unwrap().into()
}

fn entries(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// What `list` says of the newest backup's last drill.
async fn drilled(cli: &Cli) -> Value {
    cli.json(&["list"]).await["backups"].as_array().unwrap().last().unwrap()["drilled"]["ok"].clone()
}

/// Requires a drill that fails, and returns its problems.
async fn problems(cli: &Cli, arguments: &[&str]) -> String {
    let run = cli.exits(3, &[&["drill", "--json"], arguments].concat()).await;
    let report: Value = serde_json::from_str(&run.stdout).unwrap();
    assert_eq!((&report["ok"], drilled(cli).await), (&false.into(), false.into()), "{report}");
    report["problems"].to_string()
}

/// A backup of three sessions that have long expired, made from a dump so that no server deletes them first.
async fn import_sessions(cli: &Cli, unique: bool) {
    let folder = Path::new(&scratch(cli, "dump/app")).to_owned();
    let rows = (0..3).flat_map(|n| rawdoc! { "_id": n, "seen": DateTime::from_millis(0) }.into_bytes());
    let index = serde_json::json!({ "v": 2, "name": "seen", "key": { "seen": 1 }, "expireAfterSeconds": 1, "unique": unique });
    fs::write(folder.join("sessions.bson"), rows.collect::<Vec<_>>()).unwrap();
    fs::write(folder.join("sessions.metadata.json"), serde_json::json!({ "indexes": [index] }).to_string())
        .unwrap();
    // A drill takes an undated import only if it is the only one.
    if cli.repo().exists() {
        fs::remove_dir_all(cli.repo()).unwrap();
    }
    cli.json(&["import", "dump"]).await;
}

#[tokio::test]
async fn a_drill_in_a_throw_away_server_is_recorded_and_leaves_nothing() {
    let source = Deployment::replica_set(1).await;
    // The source's address in the environment must not become the target.
    let cli = cli().env("TIDEMARK_URI", source.uri()).env("TIDEMARK_PASSWORD", "secret");
    zoo::load(&source).await;
    let backup = cli.json(&["backup"]).await;
    source.insert("zoo.later", [rawdoc! { "_id": 1 }]).await;
    cli.json(&["follow", "--once"]).await;

    // Too long for the path of a socket.
    let temp = scratch(&cli, &"long name ".repeat(12));
    let part = cli.json(&["drill", "--temp-dir", &temp, "--include", "zoo.later"]).await;
    assert_eq!(
        (&part["ok"], &part["documents"], drilled(&cli).await),
        (&true.into(), &1.into(), Value::Null)
    );

    let report = cli.json(&["drill", "--temp-dir", &temp]).await;
    assert_eq!(
        (&report["ok"], &report["backup"], drilled(&cli).await),
        (&true.into(), &backup["id"], true.into())
    );
    assert_eq!(report["documents"], backup["documents"].as_u64().unwrap() + 1);
    assert_eq!(report["collections"], namespaces(&source).await.len());
    assert!(report["restore_seconds"].as_f64().unwrap() < report["seconds"].as_f64().unwrap());
    assert_eq!(entries(&temp), Vec::<PathBuf>::new());
}

#[tokio::test]
async fn a_given_deployment_must_be_empty_and_is_emptied_again() {
    let (cli, target) =
        (cli(), Deployment::builder().parameter("ttlMonitorSleepSecs", "1").standalone().await);
    let drill = ["drill", "--uri", target.uri()];
    import_sessions(&cli, false).await;
    target.insert("other.data", [rawdoc! { "_id": 1 }]).await;
    assert!(cli.fails(4, &drill).await.contains("it holds other.data"));
    assert_eq!((namespaces(&target).await, drilled(&cli).await), (vec!["other.data".into()], Value::Null));

    target.wipe().await;
    assert_eq!(cli.json(&drill).await["documents"], 3);
    assert_eq!((namespaces(&target).await, drilled(&cli).await), (vec![], true.into()));
    cli.json(&[&drill[..], &["--keep"]].concat()).await;
    assert_eq!(documents(&target, "app.sessions", None).await.len(), 3);

    // A document that is lost after the restore has counted it is found only by the comparison.
    target.wipe().await;
    let pause = doc! { "failCommands": ["listIndexes"], "blockConnection": true, "blockTimeMS": 3000 };
    let entered = target.fail_point("failCommand", doc! { "times": 1 }, pause).await;
    let lose = async {
        target
            .admin(
                doc! { "waitForFailPoint": "failCommand", "timesEntered": entered + 1, "maxTimeMS": 100_000 },
            )
            .await;
        target
            .run("app", doc! { "delete": "sessions", "deletes": [{ "q": { "_id": 1 }, "limit": 1 }] })
            .await;
    };
    let (found, ()) = tokio::join!(problems(&cli, &drill[1..]), lose);
    assert!(found.contains("1 document is missing from the deployment (_id 1)"), "{found}");

    import_sessions(&cli, true).await;
    assert!(problems(&cli, &drill[1..]).await.contains("duplicate key"));
    assert_eq!(namespaces(&target).await, [""; 0]);

    import_sessions(&cli, false).await;
    damage_packs(&cli.repo());
    assert!(problems(&cli, &drill[1..]).await.contains("damaged"));
}

fn damage_packs(path: &Path) {
    if path.is_dir() {
        return entries(path).iter().for_each(|entry| damage_packs(entry));
    }
    if !path.to_string_lossy().contains("/pack-") {
        return;
    }
    let mut bytes = fs::read(path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(path, bytes).unwrap();
}

#[tokio::test]
async fn a_drill_that_cannot_be_held_judges_no_backup() {
    let cli = cli();
    import_sessions(&cli, false).await;
    let temp = scratch(&cli, "t");
    let drill = |program| ["drill", "--temp-dir", &temp, "--mongod", program];
    let script = |name: &str, body: &str| {
        fs::write(cli.folder().join(name), format!("#!/bin/sh\n{body}\n")).unwrap();
        fs::set_permissions(cli.folder().join(name), fs::Permissions::from_mode(0o755)).unwrap();
    };
    assert!(cli.fails(1, &drill("./absent")).await.contains("put mongod on PATH"));
    script("broken", r#"exec mongod "$@" --noSuchOption"#);
    let said = cli.fails(1, &drill("./broken")).await;
    assert!(said.contains("ended early") && said.contains("noSuchOption"), "{said}");
    assert_eq!(entries(&temp), Vec::<PathBuf>::new());

    let stall = r#"'failpoint.hangDuringBatchInsert={mode: "alwaysOn"}'"#;
    script(
        "stalled",
        &format!(r#"exec mongod "$@" --setParameter enableTestCommands=1 --setParameter {stall}"#),
    );
    for (signal, status) in [(Signal::INT, Some(130)), (Signal::KILL, None)] {
        let mut process = cli.spawn(&drill("./stalled"));
        let (folder, mut connection) = wait_for("the drill's server", || async {
            let folder = entries(&temp).into_iter().find(|folder| folder.join("mongod.sock").exists())?;
            UnixStream::connect(folder.join("mongod.sock")).ok().map(|connection| (folder, connection))
        })
        .await;
        assert_eq!(fs::metadata(&folder).unwrap().permissions().mode() & 0o077, 0);
        process.signal(signal);
        assert_eq!(process.wait().await.status, status);
        wait_until("the drill's files to go", || async { entries(&temp).is_empty() }).await;
        connection.set_nonblocking(true).unwrap();
        let read = std::io::Read::read(&mut connection, &mut [0]).map_err(|error| error.kind());
        assert_ne!(read, Err(std::io::ErrorKind::WouldBlock), "the server still runs");
    }
    assert_eq!(drilled(&cli).await, Value::Null);
}
