//! Every kind of job, run by an agent.

use bson::doc;
use futures::TryStreamExt;
use tidemark_testbed::{Deployment, Signal, documents, namespaces, wait_until};

use crate::fleet::{Fleet, cli, control, items, load_orders, text};

#[tokio::test(flavor = "multi_thread")]
async fn agents_run_every_kind_of_job_with_their_own_secrets() {
    let source = Deployment::replica_set(1).await;
    load_orders(&source, 500).await;
    let mut fleet = Fleet::new(cli(source.uri()).env("TIDEMARK_PASSWORD", "correct horse"));
    fleet.add(1, &[]).await;
    // It has neither the repository nor the password.
    let submitter = cli(source.uri());
    let run = async |command: &[&str]| submitter.json(&[&["submit", "--wait"], command].concat()).await;

    let backup = run(&["backup"]).await;
    assert!(
        backup["documents"] == 500 && backup["consistency"] == "oplog" && backup["state"] == "succeeded",
        "{backup}"
    );
    let restore =
        ["restore", "--uri", source.uri(), "--rename", "shop.*=copy.*", "--backup", text(&backup["id"])];
    assert_eq!(run(&restore).await["documents"], 500);
    assert_eq!(documents(&source, "copy.orders", None).await.len(), 500);
    assert!(submitter.fails(4, &[&["submit", "--wait"], &restore[..]].concat()).await.contains("--drop"));

    source.run("shop", doc! { "delete": "orders", "deletes": [{ "q": { "_id": 7 }, "limit": 1 }] }).await;
    fleet.cli.json(&["follow", "--once"]).await;
    let compacted = run(&["compact"]).await;
    assert_eq!(compacted["documents"], 999);
    assert_eq!(run(&["verify"]).await["ok"], true);
    assert_eq!(run(&["drill"]).await["ok"], true);
    source.run("shop", doc! { "delete": "orders", "deletes": [{ "q": { "_id": 8 }, "limit": 1 }] }).await;
    let newest = run(&["backup", "--incremental"]).await;
    assert!(newest["parent"] == compacted["id"] && newest["documents"] == 998, "{newest}");
    #[cfg(target_os = "linux")]
    only_bulk_work_has_low_priority(fleet.agents[0].id());
    let pruned = run(&["prune", "--keep-last", "1"]).await;
    assert_eq!(items(&pruned["removed"]).len(), 2);
    run(&["copy", "--to-repo", "mirror"]).await;
    let mirror = submitter.folder().join("mirror");
    let mirrored = fleet.cli.json(&["list", "--repo", mirror.to_str().unwrap()]).await;
    assert_eq!(mirrored["backups"][0]["id"], newest["id"]);

    let packs = std::fs::read_dir(fleet.cli.repo().join("backups").join(text(&newest["id"]))).unwrap();
    let packs = packs.flatten().filter(|file| file.file_name().to_string_lossy().starts_with("pack-"));
    packs.for_each(|pack| std::fs::remove_file(pack.path()).unwrap());
    let damaged = submitter.exits(3, &["submit", "verify", "--wait", "--json"]).await;
    let damaged: serde_json::Value = serde_json::from_str(&damaged.stdout).unwrap();
    assert!(damaged["ok"] == false && damaged["state"] == "failed", "{damaged}");

    for name in ["jobs", "settings", "locks", "agents"] {
        let stored: Vec<_> = control(&source, name).find(doc! {}).await.unwrap().try_collect().await.unwrap();
        assert!(!stored.is_empty() && !format!("{stored:?}").contains("correct horse"));
    }
    assert!(!fleet.logs().contains("correct horse"));
    let against = submitter.fails(2, &["submit", "verify", "--against", source.uri()]).await;
    assert!(against.contains("no connection string"), "{against}");
}

#[cfg(target_os = "linux")]
fn only_bulk_work_has_low_priority(process: u32) {
    let name_and_nice = |folder: &std::path::Path| {
        let stat = std::fs::read_to_string(folder.join("stat")).ok()?;
        let (name, fields) = stat.split_once('(')?.1.rsplit_once(')')?;
        Some((name.to_owned(), fields.split_whitespace().nth(16)?.parse::<i32>().ok()?))
    };
    let (_, normal) = name_and_nice("/proc/self".as_ref()).unwrap();
    let tasks = std::fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten();
    let threads: Vec<_> = tasks.filter_map(|task| name_and_nice(&task.path())).collect();
    assert!(threads.contains(&("tidemark-codec".into(), 19)), "{threads:?}");
    let mut others =
        threads.iter().filter(|(name, _)| !["tidemark-codec", "tidemark-bulk"].contains(&&**name));
    assert!(others.all(|&(_, nice)| nice == normal), "{threads:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_keeps_the_point_of_its_submission_and_lapses() {
    let source = Deployment::replica_set(1).await;
    load_orders(&source, 10).await;
    let mut fleet = Fleet::start(&source, 1, &[]).await;
    fleet.agents[0].signal(Signal::TERM);
    fleet.agents[0].wait().await;
    fleet.cli.json(&["backup"]).await;

    assert!(fleet.cli.fails(2, &["submit", "restore"]).await.contains("no target is given"));
    assert!(
        fleet.cli.fails(4, &["submit", "restore", "--uri", source.uri(), "--drop"]).await.contains("--yes")
    );
    let early = fleet.submit(&["restore", "--uri", source.uri(), "--rename", "shop.*=early.*"]).await;
    let stale = fleet.submit(&["restore", "--uri", source.uri(), "--rename", "shop.*=stale.*"]).await;
    let long_ago = bson::DateTime::now().saturating_add_millis(-11 * 60_000);
    control(&source, "jobs")
        .update_one(doc! { "_id": &stale }, doc! { "$set": { "run_at": long_ago } })
        .await
        .unwrap();
    source.run("shop", doc! { "insert": "orders", "documents": [{ "_id": "later" }] }).await;
    fleet.cli.json(&["backup"]).await;

    fleet.add(1, &[]).await;
    fleet.ends(&early, "succeeded").await;
    assert_eq!(documents(&source, "early.orders", None).await.len(), 10);
    assert!(text(&fleet.ends(&stale, "failed").await["failure"]).contains("lapsed"));
    assert_eq!(namespaces(&source).await, ["early.orders", "shop.orders"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn agents_resume_the_backup_of_a_killed_one_shot() {
    let source = Deployment::replica_set(1).await;
    load_orders(&source, 2000).await;
    let mut fleet = Fleet::new(cli(source.uri()));
    let mut one_shot = fleet.cli.spawn(&["backup", "--limit-rate", "32KiB"]);
    let checkpoints =
        || std::fs::read_dir(fleet.cli.repo().join("checkpoints")).into_iter().flatten().flatten();
    wait_until("a checkpoint", || async {
        checkpoints().any(|backup| backup.path().read_dir().unwrap().count() >= 2)
    })
    .await;
    one_shot.kill();
    let unfinished = checkpoints().next().unwrap().file_name();

    fleet.add(1, &[]).await;
    let resumed = fleet.cli.json(&["submit", "backup", "--resume", "--wait"]).await;
    assert!(resumed["id"] == unfinished.to_str().unwrap() && resumed["documents"] == 2000, "{resumed}");
    assert!(fleet.logs().contains("from its last checkpoint"));
}
