//! `prune`, `delete` and `copy` leave a backup that was read back whole.

use std::path::Path;

use tidemark_testbed::Deployment;

use crate::{backup, cli, files, hire, ids, restored};

fn flip_a_bit(repository: &Path, backup: &str) {
    let pack = files(&repository.join("backups").join(backup)).pop().unwrap();
    let mut content = std::fs::read(&pack).unwrap();
    content[20] ^= 1;
    std::fs::write(pack, content).unwrap();
}

#[tokio::test]
async fn the_last_sound_backup_stays_in_the_repository_and_in_its_mirror() {
    let (server, cli) = (Deployment::standalone().await, cli());
    let mirror = cli.folder().join("mirror");
    hire(&server, 0..10).await;
    let (sound, damaged) = (backup(&cli, &server).await, backup(&cli, &server).await);
    cli.json(&["copy", "--to-repo", "mirror"]).await;
    cli.json(&["verify"]).await;
    flip_a_bit(&cli.repo(), &damaged);
    assert!(ids(&cli.json(&["prune", "--keep-last", "1"]).await["removed"]).is_empty());
    assert!(cli.fails(4, &["delete", &sound]).await.contains("--yes"));
    cli.json(&["repair", "--from-repo", "mirror"]).await;

    flip_a_bit(&mirror, &damaged);
    assert_eq!(ids(&cli.json(&["prune", "--keep-last", "1"]).await["removed"]), [&sound]);
    assert!(cli.fails(3, &["copy", "--to-repo", "mirror"]).await.contains("damaged in the mirror"));
    assert_eq!(restored(&cli, &server, &["--repo", "mirror", "--backup", &sound]).await, 10);
    cli.json(&["repair", "--repo", "mirror", "--from-repo", "repo"]).await;
    assert_eq!(cli.json(&["copy", "--to-repo", "mirror"]).await["deleted"][0], sound);

    server.wipe().await;
    let empty = cli.json(&["backup", "--uri", server.uri()]).await;
    assert_eq!(empty["shrunk_from"], damaged);
    assert!(ids(&cli.json(&["prune", "--keep-last", "1"]).await["removed"]).is_empty());
    assert!(cli.fails(4, &["delete", &damaged]).await.contains("under half"));
    cli.json(&["delete", empty["id"].as_str().unwrap()]).await;
    cli.json(&["delete", &damaged, "--yes"]).await;
    assert!(cli.exits(0, &["copy", "--to-repo", "mirror"]).await.stderr.contains("stays in the mirror"));
    assert_eq!(restored(&cli, &server, &["--repo", "mirror"]).await, 10);
}
