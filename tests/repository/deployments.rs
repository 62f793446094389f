//! Second deployments, clones and reverted disks each get a name, and are never mixed.

use std::path::Path;

use serde_json::Value;
use tidemark_cluster::{Connection, MemberPolicy, Source};
use tidemark_model::{Descent, EntryDigest, KnownEntry, OpTime};
use tidemark_testbed::{Cli, Deployment, Folder};

use crate::{backup, catch_up, cli, files, hire, restored};

fn copy_folder(from: &Path, to: &Path) {
    for file in files(from) {
        let copy = to.join(file.strip_prefix(from).unwrap());
        std::fs::create_dir_all(copy.parent().unwrap()).unwrap();
        std::fs::copy(file, copy).unwrap();
    }
}

async fn deployments(cli: &Cli) -> Vec<Value> {
    cli.json(&["deployment", "list"]).await["deployments"].as_array().unwrap().clone()
}

#[tokio::test]
async fn the_empty_replacement_does_not_pass_for_the_lost_cluster() {
    let (lost, replacement) = tokio::join!(Deployment::replica_set(1), Deployment::replica_set(1));
    let cli = cli();
    hire(&lost, 0..5).await;
    assert_eq!(
        cli.json(&["backup", "--uri", lost.uri(), "--deployment", "prod"]).await["deployment"],
        "prod"
    );
    let second =
        cli.exits(0, &["backup", "--uri", replacement.uri(), "--deployment", "prod", "--json"]).await;
    assert!(second.json()["deployment"] == "prod-2" && second.stderr.contains("another deployment"));

    for command in
        [&["restore", "--uri", replacement.uri()][..], &["drill"], &["log"], &["compact"], &["show"]]
    {
        let stderr = cli.fails(4, command).await;
        assert!(stderr.contains("--deployment prod ") && stderr.contains("--deployment prod-2"), "{stderr}");
    }
    cli.exits(3, &["status", "--uri", replacement.uri(), "--max-age", "1h"]).await;
    cli.exits(3, &["status", "--max-age", "1h"]).await;
    cli.exits(0, &["status", "--deployment", "prod", "--max-age", "1h"]).await;
    cli.fails(4, &["show", "--deployment", "staging"]).await;
    cli.fails(4, &["show", second.json()["id"].as_str().unwrap(), "--deployment", "prod"]).await;

    cli.json(&["deployment", "retire", "prod"]).await;
    cli.json(&["prune", "--keep-last", "1"]).await;
    assert_eq!(restored(&cli, &replacement, &["--deployment", "prod"]).await, 5);
    cli.fails(4, &["deployment", "rename", "prod-2", "prod"]).await;
    cli.fails(2, &["deployment", "rename", "prod", "two words"]).await;
    cli.json(&["deployment", "rename", "prod", "old"]).await;
    cli.json(&["deployment", "rename", "prod-2", "prod"]).await;
    backup(&cli, &replacement).await;
    assert_eq!(cli.json(&["export", "--out", "out"]).await["deployment"], "prod");
    cli.exits(0, &["status", "--max-age", "1h"]).await;
    cli.json(&["copy", "--to-repo", "mirror"]).await;
    assert_eq!(
        cli.json(&["deployment", "list", "--repo", "mirror"]).await["deployments"],
        Value::from(deployments(&cli).await)
    );
}

#[tokio::test]
async fn a_reverted_disk_starts_a_deployment_of_its_own() {
    let (disk, snapshot, cli) = (Folder::create(), Folder::create(), cli());
    let start = async |disk: &Folder| Deployment::builder().kept_in(disk.path()).replica_set(1).await;
    let source = start(&disk).await;
    hire(&source, 0..3).await;
    backup(&cli, &source).await;
    source.stop().await;
    copy_folder(disk.path(), snapshot.path());

    let (source, target) = tokio::join!(start(&disk), Deployment::standalone());
    hire(&source, 3..9).await;
    catch_up(&cli, &source).await;
    assert_eq!(deployments(&cli).await.len(), 1);
    an_entry_of_the_same_time_and_term_is_told_by_its_digest(&source).await;
    source.stop().await;

    // With the newest segments lost, only the record of their end shows the fork.
    cli.json(&["copy", "--to-repo", "mirror"]).await;
    crate::segments(&cli).into_iter().for_each(|segment| std::fs::remove_file(segment).unwrap());
    let source = start(&snapshot).await;
    hire(&source, 100..101).await;
    assert!(cli.fails(1, &["follow", "--once", "--uri", source.uri()]).await.contains("stored as rs0-2"));
    hire(&source, 101..102).await;
    assert_eq!(cli.json(&["backup", "--uri", source.uri()]).await["deployment"], "rs0-2");
    hire(&source, 102..103).await;
    catch_up(&cli, &source).await;
    assert_eq!(deployments(&cli).await[1]["forked_from"], "rs0");
    cli.fails(4, &["restore", "--uri", target.uri()]).await;
    cli.json(&["repair", "--from-repo", "mirror"]).await;
    assert_eq!(restored(&cli, &target, &["--deployment", "rs0"]).await, 9);
    assert_eq!(restored(&cli, &target, &["--deployment", "rs0-2"]).await, 6);
}

async fn an_entry_of_the_same_time_and_term_is_told_by_its_digest(source: &Deployment) {
    let connection = Connection::open(source.uri()).await.unwrap();
    let newest = bson::rawdoc! { "find": "oplog.rs", "sort": { "$natural": -1 }, "limit": 1 };
    let entry = connection.query("local", newest).await.unwrap().remove(0);
    let (last, digest) = (OpTime::of(entry.as_bytes()).unwrap(), EntryDigest::of(entry.as_bytes()).unwrap());
    let set = Source::new(connection, MemberPolicy::default(), None).whole().members;
    for (hash, descent) in [(digest.hash, Descent::Proven), (!digest.hash, Descent::Forked)] {
        let known = KnownEntry { last, digest: Some(EntryDigest { hash, ..digest }) };
        assert_eq!(set.descent(&known).await.unwrap(), descent);
    }
}

#[tokio::test]
async fn a_clone_on_another_host_is_not_its_original() {
    let (disk, cloned, cli) = (Folder::create(), Folder::create(), cli());
    let start = async |disk: &Folder| Deployment::builder().kept_in(disk.path()).standalone().await;
    let original = start(&disk).await;
    hire(&original, 0..3).await;
    let name = cli.json(&["backup", "--uri", original.uri()]).await["deployment"].clone();
    original.stop().await;
    copy_folder(disk.path(), cloned.path());
    std::fs::remove_file(cloned.path().join("standalone/port")).unwrap();

    let original = start(&disk).await;
    let clone = start(&cloned).await;
    assert_ne!(cli.json(&["backup", "--uri", clone.uri()]).await["deployment"], name);
    let by_another_name = original.uri().replace("127.0.0.1", "localhost");
    assert_eq!(cli.json(&["backup", "--uri", &by_another_name]).await["deployment"], name);
    cli.fails(4, &["export", "--out", "out"]).await;
}
