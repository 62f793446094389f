//! `latest` is the newest state that is known to have existed, whole, or a refusal.

use bson::{doc, rawdoc};
use tidemark_testbed::{Cli, Deployment, Signal, wait_until};

use crate::{backup, catch_up, cli, files, hire, restored, segments};

#[tokio::test]
async fn latest_is_never_an_older_or_a_partial_state() {
    let (source, target) = tokio::join!(Deployment::replica_set(1), Deployment::standalone());
    selections_match_by_cover(&source, &target, &cli()).await;
    source.wipe().await;
    lost_oplog_is_refused_and_refilled(&source, &target, &cli()).await;
    source.wipe().await;
    a_weaker_backup_or_an_import_is_not_taken_unasked(&source, &target, &cli()).await;
    source.wipe().await;
    a_rename_from_outside_a_backup_ends_its_range_in_any_oplog(&source, &cli()).await;
}

async fn refusal(cli: &Cli, target: &Deployment) -> String {
    for command in [&["export", "--out", "out"][..], &["compact"], &["show"], &["drill"]] {
        cli.fails(4, command).await;
    }
    cli.fails(4, &["restore", "--uri", target.uri(), "--drop", "--yes"]).await
}

async fn selections_match_by_cover(source: &Deployment, target: &Deployment, cli: &Cli) {
    source.insert("logs.lines", [rawdoc! { "_id": 0 }]).await;
    hire(source, 0..1).await;
    let whole = backup(cli, source).await;
    hire(source, 1..2).await;
    cli.json(&["backup", "--uri", source.uri(), "--exclude", "logs.*"]).await;
    assert!(refusal(cli, target).await.contains(&format!("--backup {whole} --to")));
    assert_eq!(restored(cli, target, &["--include", "payroll"]).await, 2);
    assert_eq!(restored(cli, target, &["--exclude", "log*"]).await, 2);

    // Narrower oplog continues a part of a backup.
    hire(source, 2..3).await;
    cli.json(&["follow", "--once", "--uri", source.uri(), "--include", "payroll"]).await;
    assert_eq!(restored(cli, target, &["--include", "payroll.salaries"]).await, 3);
    cli.fails(4, &["restore", "--uri", target.uri(), "--exclude", "logs", "--dry-run"]).await;
    cli.fails(4, &["log"]).await;
    cli.fails(4, &["log", "--exclude", "logs"]).await;

    // Wider oplog continues them all.
    hire(source, 3..4).await;
    catch_up(cli, source).await;
    assert_eq!(restored(cli, target, &[]).await, 4);
    assert_eq!(cli.json(&["show"]).await["id"], whole);
    cli.json(&["delete", &whole, "--yes"]).await;
    assert_eq!(restored(cli, target, &[]).await, 4);
    assert_eq!(target.databases().await, ["payroll"]);
}

async fn lost_oplog_is_refused_and_refilled(source: &Deployment, target: &Deployment, cli: &Cli) {
    assert!(cli.fails(1, &["follow", "--once", "--uri", source.uri()]).await.contains("continues no backup"));
    let id = backup(cli, source).await;
    for n in 0..3 {
        hire(source, n..n + 1).await;
        catch_up(cli, source).await;
    }
    let middle = segments(cli).len() - 2;
    // First one in the middle, and then all from there on.
    for count in [1, usize::MAX] {
        segments(cli)
            .iter()
            .skip(middle)
            .take(count)
            .for_each(|segment| std::fs::remove_file(segment).unwrap());
        let stderr = refusal(cli, target).await;
        let offered = stderr.split("add --to ").nth(1).unwrap().trim();
        assert!(restored(cli, target, &["--backup", &id, "--to", offered]).await < 3);
        cli.exits(3, &["verify"]).await;
        assert!(
            cli.exits(3, &["status", "--max-oplog-lag", "1h"]).await.stdout.contains("continues no backup")
        );
        catch_up(cli, source).await;
        assert_eq!(restored(cli, target, &[]).await, 3);
        cli.json(&["verify"]).await;
    }

    // A follower that runs finds a hole by itself.
    let mut follow = cli.spawn(&["follow", "--uri", source.uri(), "--interval", "100ms"]);
    hire(source, 3..4).await;
    let point = source.now().await;
    wait_until("the write to be saved", || cli.covers(point)).await;
    segments(cli).into_iter().for_each(|segment| std::fs::remove_file(segment).unwrap());
    wait_until("the hole to be filled", || cli.covers(point)).await;
    follow.signal(Signal::TERM);
    assert_eq!(follow.wait().await.status, Some(0));
    assert_eq!(restored(cli, target, &[]).await, 4);

    hire(source, 4..5).await;
    let newest = backup(cli, source).await;
    let own = files(&cli.repo()).into_iter().filter(|path| path.to_str().unwrap().contains(&newest));
    own.filter(|path| !path.starts_with(cli.repo().join("seen")))
        .for_each(|path| std::fs::remove_file(path).unwrap());
    assert!(refusal(cli, target).await.contains(&newest));
}

async fn a_weaker_backup_or_an_import_is_not_taken_unasked(
    source: &Deployment,
    target: &Deployment,
    cli: &Cli,
) {
    hire(source, 0..1).await;
    backup(cli, source).await;
    cli.json(&["export", "--out", "old.archive"]).await;
    hire(source, 1..2).await;
    let exact = backup(cli, source).await;
    cli.json(&["import", "old.archive"]).await;
    cli.json(&["import", "old.archive", "--taken", "2020-01-01T00:00:00Z", "--label", "old\nnightly"]).await;
    cli.fails(2, &["import", "old.archive", "--taken", "2100-01-01T00:00:00Z"]).await;
    assert_eq!(restored(cli, target, &[]).await, 2);
    assert!(
        cli.text(&["list"]).await.lines().any(|line| line.contains("2020-01-01") && line.contains("nightly"))
    );
    assert_eq!(cli.json(&["prune", "--keep-within", "30d"]).await["removed"].as_array().unwrap().len(), 1);

    hire(source, 2..3).await;
    cli.json(&["backup", "--uri", source.uri(), "--consistency", "none"]).await;
    assert!(refusal(cli, target).await.contains("not of one moment"));
    cli.json(&["backup", "--uri", source.uri(), "--consistency", "snapshot"]).await;
    assert_eq!(restored(cli, target, &[]).await, 3);
    cli.json(&["prune", "--keep-last", "1"]).await;
    assert_eq!(cli.json(&["status"]).await["coverage"][0]["backup"], exact);
}

async fn a_rename_from_outside_a_backup_ends_its_range_in_any_oplog(source: &Deployment, cli: &Cli) {
    source.insert("app.secret", [rawdoc! { "_id": 0 }]).await;
    cli.json(&["backup", "--uri", source.uri(), "--exclude", "app.secret"]).await;
    source.admin(doc! { "renameCollection": "app.secret", "to": "app.public" }).await;
    assert!(
        cli.fails(1, &["follow", "--once", "--uri", source.uri()]).await.contains("renamed to app.public")
    );
    assert!(!cli.covers(source.now().await).await);
}

#[tokio::test]
async fn an_entry_that_cannot_be_read_ends_the_range_and_costs_nothing_before_it() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let (source, cli) = (Deployment::replica_set(1).await, cli());
    backup(&cli, &source).await;
    hire(&source, 0..5).await;
    let point = source.now().await;
    // No driver sends a name that is not UTF-8.
    let mut command = rawdoc! { "insert": "zzX", "documents": [{ "_id": 1 }], "$db": "app" }.into_bytes();
    let at = command.windows(3).position(|name| name == b"zzX").unwrap();
    command[at + 2] = 0xff;
    let header = [21 + command.len() as i32, 1, 0, 2013, 0].map(i32::to_le_bytes).concat();
    let mut socket = tokio::net::TcpStream::connect(source.primary().await.host()).await.unwrap();
    socket.write_all(&[&header[..], &[0], &command].concat()).await.unwrap();
    socket.read_i32_le().await.unwrap();

    let followed = cli.run(&["follow", "--once", "--uri", source.uri()]).await;
    // Some versions of the server refuse the name.
    assert_eq!(
        followed.status,
        Some(i32::from(source.now().await > point && followed.stderr.contains("cannot be read")))
    );
    let point = tidemark_testbed::format_point(point);
    assert_eq!(cli.json(&["export", "--out", "out", "--to", &point]).await["documents"], 5);
}
