//! Turns, cancelling, retries and schedules.

use bson::{DateTime, doc};
use serde_json::Value;
use tidemark_testbed::{Deployment, Signal, wait_for, wait_until};

use crate::fleet::{ENDLESS_BACKUP, Fleet, SHORT_LEASE, cli, control, items, load_orders, text};

#[tokio::test(flavor = "multi_thread")]
async fn jobs_and_one_shots_take_turns_and_can_be_cancelled() {
    let source = Deployment::replica_set(1).await;
    load_orders(&source, 2000).await;
    let fleet = Fleet::start(&source, 2, &["--lease", "10s"]).await;
    let (cli, running) = (&fleet.cli, fleet.submit(&ENDLESS_BACKUP).await);
    fleet.wait_for_copying().await;

    let (second, third) = (fleet.submit(&["backup"]).await, fleet.submit(&["backup"]).await);
    for one_shot in [&["backup"][..], &["restore", "--uri", source.uri()]] {
        let refusal = cli.fails(4, one_shot).await;
        assert!(refusal.contains("holds the lock on rs0") && refusal.contains(&running), "{refusal}");
    }
    assert_eq!(fleet.job(&second).await["state"], "queued");
    assert_eq!(cli.json(&["cancel", &third]).await["state"], "cancelled");
    cli.json(&["cancel", &running]).await;
    fleet.ends(&running, "cancelled").await;
    fleet.ends(&second, "succeeded").await;
    assert_eq!(cli.backups().await.len(), 1);
    assert!(cli.fails(4, &["cancel", &second]).await.contains("too late"));
    assert!(cli.fails(1, &["cancel", "{\"$ne\": 1}"]).await.contains("there is no job"));

    let mut one_shot = cli.spawn(&ENDLESS_BACKUP);
    wait_until("the one-shot's lock", || async {
        items(&fleet.status().await["locks"]).iter().any(|lock| text(&lock["agent"]).starts_with("one-shot"))
    })
    .await;
    let mut waiter = cli.spawn(&["submit", "backup", "--wait"]);
    wait_until("the job to wait", || async { waiter.stderr().contains("waiting for backup-") }).await;
    one_shot.signal(Signal::INT);
    assert_eq!(one_shot.wait().await.status, Some(130));
    assert_eq!(waiter.wait().await.status, Some(0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_waits_for_an_agent_and_is_retried_after_a_failure() {
    let source = Deployment::replica_set(1).await;
    load_orders(&source, 100).await;
    let mut fleet = Fleet::new(cli(source.uri()));
    let mut waiter = fleet.cli.spawn(&["submit", "backup", "--wait", "--json"]);
    wait_until("the warning", || async { waiter.stderr().contains("no agent is alive") }).await;

    let refuse = doc! { "failCommands": ["listDatabases"], "errorCode": 8 };
    source.fail_point("failCommand", "alwaysOn", refuse).await;
    fleet.add(1, &SHORT_LEASE).await;
    wait_until("the first failure", || async { waiter.stderr().contains("failed, and the next is due") })
        .await;
    source.fail_point("failCommand", "off", doc! {}).await;
    let report = waiter.wait().await.json();
    assert_eq!(report["documents"], 100);
    assert!(fleet.job(text(&report["job"])).await["attempt"].as_u64() > Some(1));

    // What another attempt cannot mend ends the job at once, with the command's own status.
    let mistake = fleet.cli.run(&["submit", "backup", "--include", "shpo", "--wait"]).await;
    let alone = fleet.cli.run(&["backup", "--include", "shpo"]).await;
    assert!(mistake.stderr.contains("shpo") && mistake.status != Some(0), "{}", mistake.stderr);
    assert_eq!(mistake.status, alone.status);
}

#[tokio::test(flavor = "multi_thread")]
async fn each_slot_runs_once_and_missed_slots_run_as_one() {
    let source = Deployment::replica_set(1).await;
    load_orders(&source, 10).await;
    let mut fleet = Fleet::new(cli(source.uri()));
    let add =
        ["schedule", "add", "often", "--cron", "*/2 * * * * *", "--zone", "Asia/Kolkata", "--", "backup"];
    let added = fleet.cli.json(&add).await;
    assert_eq!(added["options"]["consistency"], "oplog", "it never settles for less");
    // As if the agents had been away for 100 slots.
    let first: jiff::Timestamp = text(&added["next"]).parse().unwrap();
    let first = first.as_millisecond() - 200_000;
    control(&source, "schedules")
        .update_one(doc! {}, doc! { "$set": { "next": DateTime::from_millis(first) } })
        .await
        .unwrap();

    fleet.add(3, &[]).await;
    wait_until("three backups", || async { fleet.cli.backups().await.len() >= 3 }).await;
    assert_eq!(fleet.cli.json(&["schedule", "list"]).await["schedules"][0]["name"], "often");
    fleet.cli.json(&["schedule", "remove", "often"]).await;
    let mut jobs: Vec<Value> = wait_for("the last job", || async {
        let jobs = items(&fleet.status().await["jobs"]).to_vec();
        jobs.iter().all(|job| job["state"] == "succeeded").then_some(jobs)
    })
    .await;

    jobs.sort_by_key(|job| text(&job["run_at"]).to_owned());
    assert!(jobs[0]["missed"].as_u64() >= Some(99), "{}", jobs[0]);
    let mut slot = first;
    for job in &jobs {
        assert_eq!(job["job"], format!("often@{}", jiff::Timestamp::from_millisecond(slot).unwrap()));
        slot += 2000 * (1 + job["missed"].as_i64().unwrap());
    }
    assert!(fleet.cli.text(&["status"]).await.contains("missed slots"));
    assert!(fleet.cli.backups().await.len() >= jobs.len());
}

#[tokio::test(flavor = "multi_thread")]
async fn mistakes_in_a_schedule_are_named() {
    let source = Deployment::standalone().await;
    let cli = cli(source.uri());
    let add = async |status, name, cron, zone, command: &[&str]| {
        cli.exits(
            status,
            &[&["schedule", "add", name, "--cron", cron, "--zone", zone, "--"], command].concat(),
        )
        .await
        .stderr
    };
    let mistakes: [(_, _, _, &[&str], _); 9] = [
        ("a b", "@daily", "UTC", &["backup"], "a schedule's name"),
        ("a", "61 * * * *", "UTC", &["backup"], "not a cron expression"),
        ("a", "0 0 30 2 *", "UTC", &["backup"], "matches no time"),
        ("a", "@daily", "Mars/Olympus", &["backup"], "time zone"),
        ("a", "@daily", "UTC", &["bakup"], "bakup"),
        ("a", "@daily", "UTC", &["backup", "--resume"], "cannot have --resume"),
        ("a", "@daily", "UTC", &["restore"], "cannot be scheduled"),
        ("a", "@daily", "UTC", &["compact", "--to", "15m ago"], "one fixed moment"),
        ("a", "@daily", "UTC", &["backup", "--uri=mongodb://me:hunter2@127.0.0.1:1"], "--uri goes before"),
    ];
    for (name, cron, zone, command, words) in mistakes {
        let error = add(2, name, cron, zone, command).await;
        assert!(error.contains(words) && !error.contains("hunter2"), "{error}");
    }
    assert_eq!(items(&cli.json(&["schedule", "list"]).await["schedules"]).len(), 0);
    for _ in 0..2 {
        assert!(add(0, "a", "@daily", "UTC", &["backup"]).await.contains("no agent is alive"));
    }
    assert!(add(4, "a", "@hourly", "UTC", &["backup"]).await.contains("another schedule"));
    assert!(cli.fails(4, &["schedule", "follow", "on"]).await.contains("no oplog"));
    assert!(cli.fails(1, &["schedule", "remove", "b"]).await.contains("no schedule"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hundred_thousand_past_jobs_are_not_read() {
    let source = Deployment::standalone().await;
    load_orders(&source, 10).await;
    let fleet = Fleet::start(&source, 1, &[]).await;
    fleet.cli.json(&["submit", "backup", "--wait"]).await;
    let multiply = [
        doc! { "$set": { "n": { "$range": [0, 100_000] } } },
        doc! { "$unwind": "$n" },
        doc! { "$set": { "_id": { "$toString": "$n" }, "report": null } },
    ];
    let mut past =
        control(&source, "jobs").aggregate(multiply).with_type::<bson::RawDocumentBuf>().await.unwrap();
    let mut copies = Vec::new();
    while past.advance().await.unwrap() {
        copies.push(past.current().to_owned());
    }
    source.insert("admin.tidemark.control.jobs", copies).await;

    source.admin(doc! { "profile": 2 }).await;
    fleet.cli.json(&["submit", "backup", "--wait"]).await;
    assert_eq!(items(&fleet.status().await["jobs"]).len(), 20);
    source.admin(doc! { "profile": 0 }).await;
    let profile = source.client().database("admin").collection::<bson::Document>("system.profile");
    let on_jobs = doc! { "ns": "admin.tidemark.control.jobs" };
    assert!(profile.count_documents(on_jobs).await.unwrap() > 5);
    let large = doc! { "$or": [{ "docsExamined": { "$gt": 100 } }, { "keysExamined": { "$gt": 100 } }] };
    assert_eq!(profile.find_one(large).await.unwrap(), None);

    let indexes = source.admin(doc! { "listIndexes": "tidemark.control.jobs" }).await;
    assert!(indexes.to_string().contains("expireAfterSeconds"), "old jobs expire: {indexes}");
}
