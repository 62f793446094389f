//! `prune`, `delete` and `pin`.

use tidemark_testbed::{Deployment, assert_same, assert_same_at, format_point, traffic, wait_until};

use crate::{backup, catch_up, cli, files, ids};

#[tokio::test]
async fn what_a_prune_keeps_restores_though_it_ran_beside_follow() {
    let (source, target) = tokio::join!(Deployment::replica_set(1), Deployment::standalone());
    traffic::prepare(&source).await;
    let cli = cli();
    let (first, second) = (backup(&cli, &source).await, backup(&cli, &source).await);
    cli.text(&["copy", "--to-repo", "stale"]).await;
    let mut follow = cli.spawn(&["follow", "--uri", source.uri(), "--interval", "100ms"]);
    let writes = traffic::start(&source, &traffic::BUSY);
    let third = backup(&cli, &source).await;
    writes.advance(10).await;
    let middle = source.now().await;
    wait_until("some segments", || async {
        files(&cli.repo().join("oplog")).len() > 12 && cli.covers(middle).await
    })
    .await;

    cli.text(&["pin", &first]).await;
    assert!(cli.fails(4, &["delete", &first]).await.contains("unpin"));
    let preview = cli.text(&["prune", "--keep-last", "1", "--dry-run"]).await;
    for (id, why) in [(&first, "pinned"), (&second, "no rule keeps it"), (&third, "among the last 1")] {
        assert!(preview.lines().any(|line| line.contains(id) && line.contains(why)), "{preview}");
    }
    assert_eq!(cli.backups().await.len(), 3);
    cli.text(&["unpin", &first]).await;
    let report = cli.json(&["prune", "--keep-last", "1", "--grace", "0s"]).await;
    assert_eq!((ids(&report["removed"]), ids(&report["kept"])), (vec![&*first, &second], vec![&*third]));
    assert!(
        report["merged_segments"].as_u64() > Some(1) && report["freed_bytes"].as_u64() > Some(0),
        "{report}"
    );

    writes.advance(10).await;
    writes.stop().await;
    follow.signal(tidemark_testbed::Signal::TERM);
    assert_eq!(follow.wait().await.status, Some(0));
    catch_up(&cli, &source).await;
    cli.text(&["prune", "--grace", "0s"]).await;
    // A start, and a segment for each day that the test ran on.
    assert!(files(&cli.repo().join("oplog")).len() <= 3);
    cli.text(&["copy", "--repo", "stale", "--to-repo", "repo"]).await;
    assert_eq!(cli.backups().await, std::slice::from_ref(&third));
    assert!(files(&cli.repo().join("backups")).iter().all(|path| path.to_str().unwrap().contains(&third)));
    assert_eq!(cli.json(&["verify"]).await["ok"], true);

    cli.text(&["restore", "--uri", target.uri(), "--to", &format_point(middle)]).await;
    assert_same_at(&source, &target, middle).await;
    cli.text(&["restore", "--uri", target.uri(), "--drop", "--yes"]).await;
    assert_same(&source, &target).await;

    assert!(cli.text(&["delete", &third, "--yes"]).await.contains("No longer restorable"));
    assert!(cli.fails(1, &["delete", "20200101-000000-0000000000"]).await.contains("no backup"));
    assert!(cli.fails(2, &["prune", "--keep-within", "7"]).await.contains("unit"));
}
