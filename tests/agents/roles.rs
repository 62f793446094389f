//! The least rights that docs/operations.md gives each kind of user.

use bson::doc;
use tidemark_testbed::{Deployment, documents, wait_until};

use crate::fleet::{ENDLESS_BACKUP, Fleet, cli, items, load_orders, text};

const CONTROL: [&str; 5] = ["find", "insert", "update", "remove", "createIndex"];

async fn create_role(deployment: &Deployment, role: &str, actions: &[&str]) {
    let privileges = ["agents", "locks", "follow", "jobs", "schedules", "settings"].map(|name| {
        doc! { "resource": { "db": "admin", "collection": format!("tidemark.control.{name}") }, "actions": actions }
    });
    deployment.admin(doc! { "createRole": role, "roles": [], "privileges": privileges.to_vec() }).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn each_documented_role_is_enough_on_a_replica_set() {
    let source = Deployment::builder().auth().replica_set(1).await;
    load_orders(&source, 1000).await;
    create_role(&source, "tidemarkControl", &CONTROL).await;
    create_role(&source, "tidemarkWatch", &["find"]).await;
    let user = async |name, roles: &[&str]| source.create_user(name, "s3cret-word", roles).await;
    let (reader, agent) =
        (user("reader", &["backup"]).await, user("agent", &["backup", "restore", "tidemarkControl"]).await);
    let (operator, watcher) =
        (user("operator", &["tidemarkControl"]).await, user("watcher", &["tidemarkWatch"]).await);

    let mut fleet = Fleet::new(cli(&agent));
    let denial = fleet.cli.fails(1, &["agent", "--uri", &reader]).await;
    assert!(denial.contains("createRole") && denial.contains("--control-db"), "{denial}");
    fleet.add(1, &[]).await;
    assert!(items(&fleet.cli.json(&["doctor"]).await["checks"]).iter().all(|check| check["grade"] == "ok"));

    let repo = fleet.cli.repo();
    let operating = cli(&operator).env("TIDEMARK_REPO", &repo);
    let backup = operating.json(&["submit", "backup", "--wait"]).await;
    assert_eq!(backup["consistency"], "oplog");
    operating.json(&["submit", "restore", "--uri", &operator, "--rename", "shop.*=copy.*", "--wait"]).await;
    assert_eq!(documents(&source, "copy.orders", None).await.len(), 1000);
    operating.json(&["schedule", "add", "nightly", "--cron", "@yearly", "--", "backup"]).await;
    operating.json(&["schedule", "follow", "on"]).await;
    fleet.holder("rs0", "follow", None).await;

    // With no password that fits, it is left with the agents' copy of the list.
    let watching = cli(&watcher).env("TIDEMARK_REPO", &repo).env("TIDEMARK_PASSWORD", "another");
    wait_until("the copy of the list", || async {
        watching.run(&["status", "--max-age", "1h"]).await.status == Some(0)
    })
    .await;
    assert_eq!(watching.json(&["status"]).await["coverage"][0]["backup"], backup["id"]);
    watching.fails(1, &["submit", "backup"]).await;
    assert!(watching.exits(3, &["doctor"]).await.stdout.contains(r#"grantRolesToUser("USER", ["backup"])"#));

    let job = fleet.submit(&ENDLESS_BACKUP).await;
    fleet.holder("rs0", "backup", None).await;
    let beside = fleet.cli.exits(0, &["backup", "--uri", &reader]).await.stderr;
    assert!(beside.contains("may not take the agents' lock"), "{beside}");
    assert!(fleet.cli.text(&["doctor", "--uri", &reader]).await.contains("createRole"));
    operating.json(&["cancel", &job]).await;
    fleet.ends(&job, "cancelled").await;
    assert!(!fleet.logs().contains("s3cret-word"));

    // As on a managed service: no writes to `admin`.
    let roles = ["backup", "readWrite@tidemark"];
    let mut managed = Fleet::new(cli(&user("managed", &roles).await).env("TIDEMARK_CONTROL_DB", "tidemark"));
    managed.add(1, &[]).await;
    let backup = managed.cli.json(&["submit", "backup", "--wait"]).await;
    assert!(backup["consistency"] == "oplog" && backup["documents"] == 2000, "{backup}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "slow"]
async fn a_scheduled_backup_needs_the_shard_user_where_a_submitted_one_takes_a_snapshot() {
    let source = Deployment::builder().auth().sharded(2).await;
    load_orders(&source, 100).await;
    create_role(&source, "tidemarkControl", &CONTROL).await;
    let uri = source.create_user("agent", "s3cret-word", &["backup", "tidemarkControl"]).await;
    let mut fleet = Fleet::new(cli(&uri).env("TIDEMARK_SHARD_PASSWORD", "shard-word"));
    fleet.add(1, &["--lease", "3s"]).await;

    assert_eq!(fleet.cli.json(&["submit", "backup", "--wait"]).await["consistency"], "snapshot");
    assert!(fleet.cli.exits(3, &["doctor"]).await.stdout.contains("--shard-user"));
    fleet.cli.json(&["schedule", "add", "often", "--cron", "* * * * * *", "--", "backup"]).await;
    wait_until("the scheduled backup to fail", || async {
        items(&fleet.status().await["jobs"])
            .iter()
            .any(|job| job["failure"].is_string() && text(&job["failure"]).contains("directly"))
    })
    .await;
    fleet.cli.json(&["schedule", "remove", "often"]).await;
    assert_eq!(fleet.cli.backups().await.len(), 1);

    fleet.agents[0].kill();
    let roles: &[&str] =
        if source.version() >= (8, 0) { &["backup", "directShardOperations"] } else { &["backup"] };
    source.create_shard_user("local", "shard-word", roles).await;
    source.admin(bson::doc! { "grantRolesToUser": "agent", "roles": roles }).await;
    fleet.add(2, &["--shard-user", "local"]).await;
    let backup = fleet.cli.json(&["submit", "backup", "--wait"]).await;
    assert!(backup["consistency"] == "oplog" && backup["documents"] == 100, "{backup}");
    fleet.cli.json(&["doctor", "--shard-user", "local"]).await;
}
