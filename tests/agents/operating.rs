//! Joining, `status`, metrics and `doctor`.

use std::collections::BTreeSet;

use bson::doc;
use tidemark_testbed::{Cli, Deployment, Port, Process, wait_until};

use crate::fleet::{Fleet, cli, control, get, items, load_orders, text};

#[tokio::test(flavor = "multi_thread")]
async fn later_agents_use_the_registered_repository_and_no_other() {
    let source = Deployment::replica_set(1).await;
    let mut fleet = Fleet::start(&source, 1, &[]).await;
    let indexes = source.admin(doc! { "listIndexes": "tidemark.control.locks" }).await.to_string();
    assert!(indexes.contains("replset") && indexes.contains("unique"), "{indexes}");

    let mut second = Process::start(env!("CARGO_BIN_EXE_tidemark"), |command| {
        command
            .env_clear()
            .args(["agent", "--uri", source.uri(), "--log-format", "json"])
            .current_dir(fleet.cli.folder())
    });
    wait_until("two agents", || async { items(&fleet.status().await["agents"]).len() == 2 }).await;
    let joined: serde_json::Value = serde_json::from_str(second.stderr().lines().next().unwrap()).unwrap();
    assert_eq!(joined["repository"], fleet.cli.repo().to_str().unwrap());

    let stranger = cli(source.uri());
    assert!(stranger.fails(4, &["agent"]).await.contains("agents use the repository at"));
    assert!(!stranger.repo().exists());
    stranger.json(&["backup"]).await;
    assert!(stranger.fails(4, &["agent"]).await.contains("agents use the repository at"));
    assert!(stranger.fails(2, &["agent", "--lease", "1s"]).await.contains("from 2s to 1h"));
    assert!(stranger.fails(2, &["agent", "--listen", "9217"]).await.contains("cannot listen"));

    let mut movers = Fleet::new(stranger);
    movers.add(1, &["--replace-repo"]).await;
    for old in [&mut fleet.agents[0], &mut second] {
        assert_eq!(old.wait().await.status, Some(4));
    }
    movers.cli.json(&["submit", "backup", "--wait"]).await;
    assert_eq!(movers.cli.backups().await.len(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_agent_with_a_node_takes_only_its_set_and_needs_no_oplog_notes() {
    let source = Deployment::sharded(1).await;
    load_orders(&source, 100).await;
    let mut fleet = Fleet::new(cli(source.uri()));
    for set in [&source.shards()[0], source.set()] {
        // As on a managed service. The idle shard's own no-op must do.
        let forbid = doc! { "failCommands": ["appendOplogNote"], "errorCode": 13 };
        set.members()[0].fail_point("failCommand", "alwaysOn", forbid).await;
        fleet.add(1, &["--node", &set.members()[0].host()]).await;
    }
    assert_eq!(fleet.cli.json(&["submit", "backup", "--wait"]).await["documents"], 100);
    let [shard, config] = [0, 1].map(|index| fleet.agents[index].stderr());
    assert!(shard.contains("lock=\"shard0\"") && !shard.contains("lock=\"config\""), "{shard}");
    assert!(config.contains("lock=\"config\"") && !config.contains("lock=\"shard0\""), "{config}");
    let router = source.primary().await.host();
    assert!(fleet.cli.fails(4, &["agent", "--node", &router]).await.contains("not a member"));
}

#[tokio::test(flavor = "multi_thread")]
async fn status_alerts_on_a_repository_alone_and_counts_only_good_backups() {
    let source = Deployment::replica_set(1).await;
    load_orders(&source, 10).await;
    let cli = Cli::new(env!("CARGO_BIN_EXE_tidemark"));
    let backup = async |flags: &[&str]| cli.json(&[&["backup", "--uri", source.uri()], flags].concat()).await;
    assert!(cli.fails(1, &["status"]).await.contains("no repository"));

    backup(&["--consistency", "none"]).await;
    backup(&["--include", "shop"]).await;
    let partial = cli.exits(3, &["status", "--max-age", "1h"]).await.stdout;
    assert!(partial.contains("there is no good backup") && partial.contains("--include"), "{partial}");
    cli.text(&["status", "--max-age", "1h", "--include", "shop"]).await;

    backup(&["--consistency", "snapshot"]).await;
    cli.text(&["status", "--max-age", "1h"]).await;
    cli.exits(3, &["status", "--max-oplog-lag", "1h"]).await;
    backup(&[]).await;
    let status = cli.json(&["status", "--max-age", "1h", "--max-oplog-lag", "1h"]).await;
    assert!(["agents", "locks", "jobs"].iter().all(|list| items(&status[list]).is_empty()), "{status}");
    for limit in ["--max-age", "--max-oplog-lag"] {
        wait_until("the limit to pass", || async {
            cli.run(&["status", limit, "1s"]).await.status == Some(3)
        })
        .await;
    }

    cli.json(&["status", "--uri", source.uri(), "--max-age", "1h"]).await;
    let stored = source.client().database("admin").list_collection_names().await.unwrap();
    assert!(
        !stored.iter().any(|name| name.contains("tidemark")),
        "with no agents, nothing is stored: {stored:?}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn metrics_hold_all_that_the_alert_rules_read() {
    let source = Deployment::replica_set(1).await;
    source.run("shop", doc! { "insert": "a\"b\nc", "documents": [{}] }).await;
    let fleet = Fleet::start(&source, 1, &["--listen", "127.0.0.1:0"]).await;
    fleet.cli.json(&["schedule", "add", "yearly", "--cron", "@yearly", "--", "backup"]).await;
    fleet.cli.json(&["submit", "backup", "--wait", "--include", "shop.a\"b\nc"]).await;
    let spare = Deployment::standalone().await;
    fleet.cli.json(&["standby", "--once", "--uri", spare.uri()]).await;
    // The agents read the repository after each job.
    fleet.cli.json(&["submit", "verify", "--wait"]).await;
    let metrics = || async { get(&fleet.agents[0], "/metrics").await.1 };
    wait_until("the standby's point", || async {
        metrics().await.contains("tidemark_standby_point_timestamp_seconds{")
    })
    .await;
    assert_eq!(get(&fleet.agents[0], "/health").await.0, 200);
    assert_eq!(get(&fleet.agents[0], "/live").await.0, 200);

    let metrics = metrics().await;
    for line in [
        "tidemark_agent_healthy 1",
        "tidemark_agents 1",
        "tidemark_last_job_failed{kind=\"backup\",schedule=\"\"} 0",
    ] {
        assert!(metrics.lines().any(|found| found == line), "{line} is not in\n{metrics}");
    }
    assert!(metrics.lines().all(|line| line.starts_with("# ") || line.starts_with("tidemark_")), "{metrics}");
    let words =
        include_str!("../../deploy/alerts.yml").split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let used: BTreeSet<_> = words.filter(|word| word.starts_with("tidemark_")).collect();
    assert!(used.len() > 5);
    for name in used {
        assert!(
            metrics.lines().any(|line| line.split([' ', '{']).next() == Some(name)),
            "{name} is not in\n{metrics}"
        );
    }
    let list = control(&source, "settings").find_one(doc! { "_id": "backups" }).await.unwrap().unwrap();
    assert_eq!(list.get_array("backups").unwrap().len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn doctor_names_a_short_oplog_and_a_server_that_is_not_there() {
    let source = Deployment::builder().option("oplogSize", "1").replica_set(1).await;
    let cli = cli(source.uri());
    let check = async |status, flags: &[&str], name: &str| {
        let output = cli.exits(status, &[&["doctor", "--json"], flags].concat()).await.stdout;
        let checkup: serde_json::Value = serde_json::from_str(&output).unwrap();
        items(&checkup["checks"])
            .iter()
            .find(|check| check["check"] == name)
            .cloned()
            .unwrap_or_else(|| panic!("{output}"))
    };
    assert_eq!(check(0, &[], "storage").await["grade"], "warning");
    assert!(!cli.repo().exists());
    cli.json(&["backup"]).await;
    for name in ["connection", "rights", "clock", "members of rs0", "oplog of rs0", "agents", "storage"] {
        assert_eq!(check(0, &[], name).await["grade"], "ok", "{name}");
    }

    load_orders(&source, 4000).await;
    assert!(text(&check(0, &[], "oplog of rs0").await["fix"]).contains("replSetResizeOplog"));
    assert_eq!(check(3, &["--tag", "use=backup"], "members of rs0").await["grade"], "failed");
    cli.json(&["submit", "backup"]).await;
    assert!(text(&check(3, &[], "agents").await["fix"]).contains("tidemark agent"));

    let closed = Port::reserve();
    let nobody = format!("mongodb://127.0.0.1:{}/?serverSelectionTimeoutMS=200", closed.number());
    assert_eq!(check(3, &["--uri", &nobody], "connection").await["grade"], "failed");
    assert_eq!(check(3, &["--uri", &nobody], "storage").await["grade"], "ok");
}
