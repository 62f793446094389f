//! Schedules as a file, in the repository, and in notifications and metrics.

use tidemark_testbed::{Deployment, Webhook, wait_until};

use crate::fleet::{Fleet, cli, get, load_orders};

const FILE: &str = r#"[follow]
flags = ["--exclude", "cache.*", "--interval", "1m30s"]

[schedules.mirror]
cron = "@yearly"
zone = "UTC"
command = ["copy", "--to-repo", "s3://mirror/prod"]

[schedules.nightly]
cron = "30 2 1 1 *"
zone = "Europe/Berlin"
command = ["backup", "--label=-it's", "--include", "shop.*", "--consistency", "oplog", "--limit-rate", "1048576"]

[schedules.tidy]
cron = "@yearly"
zone = "UTC"
command = ["prune", "--keep-daily", "14", "--keep-oplog", "7days", "--dry-run"]
"#;

#[tokio::test(flavor = "multi_thread")]
async fn schedules_are_checked_at_once_and_outlive_their_cluster() {
    let source = Deployment::replica_set(1).await;
    load_orders(&source, 1).await;
    let mut fleet = Fleet::new(cli(source.uri()));
    let cli = fleet.cli.clone();
    let write = |text: &str| std::fs::write(cli.folder().join("s.toml"), text).unwrap();
    let apply = ["schedule", "apply", "s.toml"];
    for (right, wrong) in
        [("s3://", "s4://"), ("Berlin", "Berlim"), ("keep-daily", "keep-dayly"), ("zone", "zome")]
    {
        write(&FILE.replace(right, wrong));
        cli.fails(2, &apply).await;
    }
    assert_eq!(cli.text(&["schedule", "export"]).await.trim(), "[schedules]");

    write(&format!("\u{feff}{}", FILE.replace("14", "3").replace('\n', "\r\n")));
    cli.json(&apply).await;
    cli.json(&["schedule", "add", "other", "--cron", "@yearly", "--", "verify"]).await;
    write(FILE);
    cli.json(&apply).await;
    let listed = cli.text(&["schedule", "list"]).await;
    assert!(listed.contains("prune --keep-daily 14") && listed.contains("verify"), "{listed}");
    assert_eq!(cli.json(&[&apply[..], &["--remove-others"]].concat()).await["removed"][0], "other");
    assert_eq!(cli.text(&["schedule", "export"]).await, FILE);

    cli.json(&["backup"]).await;
    fleet.add(1, &[]).await;
    let saved = ["schedule", "export", "--saved"];
    wait_until("the schedules to be saved", || async { cli.run(&saved).await.status == Some(0) }).await;
    drop((fleet, source));
    assert_eq!(cli.text(&saved).await, FILE);
}

#[tokio::test(flavor = "multi_thread")]
async fn another_jobs_success_hides_no_failure() {
    let (source, hook) = (Deployment::replica_set(1).await, Webhook::start());
    load_orders(&source, 1).await;
    let flags =
        ["--listen", "127.0.0.1:0", "--notify", &hook.url("/all"), "--notify-success", &hook.url("/ok")];
    let fleet = Fleet::start(&source, 1, &flags).await;
    fleet
        .cli
        .json(&["schedule", "add", "bad", "--cron", "*/3 * * * * *", "--", "backup", "--include", "gone"])
        .await;
    let has_failed = |post: &serde_json::Value| post["schedule"] == "bad" && post["status"] == 4;
    wait_until("a failure", || async { hook.posts("/all").iter().any(has_failed) }).await;

    fleet.cli.json(&["submit", "prune", "--wait"]).await;
    let backup = fleet.cli.json(&["submit", "backup", "--wait"]).await;
    wait_until("a sign of life", || async { !hook.posts("/ok").is_empty() }).await;
    assert!(hook.posts("/ok").iter().all(|post| post["report"]["id"] == backup["id"]));
    let metrics = get(&fleet.agents[0], "/metrics").await.1;
    assert!(metrics.contains("last_job_failed{kind=\"backup\",schedule=\"bad\"} 1"), "{metrics}");
    assert!(metrics.contains("last_job_failed{kind=\"backup\",schedule=\"\"} 0"), "{metrics}");
}
