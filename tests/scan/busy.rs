//! Collections that change faster than they are read.

use bson::{doc, rawdoc};
use serde_json::Value;
use tidemark_testbed::{Deployment, Process, assert_same, documents};

use crate::{assert_whole, cli, items, report, wait_for_split, wait_for_words};

#[tokio::test]
async fn a_transaction_larger_than_memory_is_listed_whole_at_its_commit() {
    const COUNT: i32 = 30_000;
    let source =
        Deployment::builder().parameter("maxNumberOfTransactionOperationsInSingleOplogEntry", "1000");
    let (source, cli) = (source.replica_set(1).await, cli());
    source.insert("shop.jobs", (0..COUNT).map(|id| rawdoc! { "_id": id })).await;
    cli.text(&["backup", "--uri", source.uri()]).await;
    let mut session = source.client().start_session().await.unwrap();
    session.start_transaction().await.unwrap();
    let jobs = source.client().database("shop").collection::<()>("jobs");
    jobs.delete_many(doc! {}).session(&mut session).await.unwrap();
    session.commit_transaction().await.unwrap();
    cli.text(&["follow", "--uri", source.uri(), "--once"]).await;

    let log = ["log", "--op", "delete", "--memory", "8MiB"];
    let changes = cli.json(&log).await;
    let changes = changes.as_array().unwrap();
    assert!(changes.iter().map(|change| change["id"].as_i64().unwrap()).eq(0..COUNT.into()));
    assert!(changes.iter().all(|change| change["point"] == changes[0]["point"]));
    // The summary sorts nothing, so only the open transaction needs the folder.
    assert!(
        cli.fails(1, &[&log[..], &["--summary", "--temp-dir", "absent"]].concat())
            .await
            .contains("--temp-dir")
    );
}

/// Repeats `step` until the backup has ended, and returns its report.
async fn report_while(mut backup: Process, mut step: impl AsyncFnMut()) -> Value {
    let work = async {
        while backup.is_running() {
            step().await;
        }
    };
    tokio::time::timeout(std::time::Duration::from_secs(120), work).await.expect("the backup does not end");
    report(backup).await
}

async fn delete(source: &Deployment, collection: &str, filter: bson::Document) {
    source.run("shop", doc! { "delete": collection, "deletes": [{ "q": filter, "limit": 0 }] }).await;
}

#[tokio::test]
async fn queues_and_capped_collections_are_copied_whole_under_a_rate_limit() {
    let (source, target) = tokio::join!(Deployment::replica_set(1), Deployment::standalone());
    let cli = cli();
    let slow = ["backup", "--uri", source.uri(), "--limit-rate", "1MiB", "--json"];

    // After a gap in the record ids, a part ends at the first job, which comes back behind the others.
    source.insert("shop.jobs", items(0..3000)).await;
    source.insert("shop.jobs", (10_000..25_000).map(|id| rawdoc! { "_id": id })).await;
    delete(&source, "jobs", doc! { "_id": { "$gte": 10_000 } }).await;
    source.insert("shop.jobs", (0..10).map(|n| rawdoc! { "_id": format!("job{n}") })).await;
    let mut backup = cli.spawn(&slow);
    wait_for_split(&mut backup).await;
    delete(&source, "jobs", doc! { "_id": "job0" }).await;
    source.insert("shop.jobs", [rawdoc! { "_id": "job0" }]).await;
    assert_whole(&cli, &report(backup).await, &source, &target).await;

    // The even jobs go from the head to the tail without a pause, among odd ones that stay.
    source.wipe().await;
    source.insert("shop.jobs", items(0..3000)).await;
    let mut head = 0;
    let rotate = async || {
        let jobs: Vec<_> = items(head..head + 200).step_by(2).collect();
        let ids: Vec<_> = jobs.iter().map(|job| job.get_i32("_id").unwrap()).collect();
        delete(&source, "jobs", doc! { "_id": { "$in": ids } }).await;
        source.insert("shop.jobs", jobs).await;
        head = (head + 200) % 3000;
    };
    let backup = report_while(cli.spawn(&slow), rotate).await;
    assert_whole(&cli, &backup, &source, &target).await;

    // One collection turns over, and the other grows for ever; each faster than the limit.
    source.wipe().await;
    source.run("shop", doc! { "create": "log", "capped": true, "size": 1_500_000 }).await;
    source.run("shop", doc! { "create": "archive", "capped": true, "size": 1_i64 << 32 }).await;
    let mut next = 0;
    let mut append = async |count: i32| {
        tokio::join!(
            source.insert("shop.log", items(next..next + count)),
            source.insert("shop.archive", items(next..next + count))
        );
        next += count;
    };
    append(1500).await;
    let mut steadily = async || {
        tokio::join!(append(200), tokio::time::sleep(std::time::Duration::from_millis(100)));
    };
    let exact = report_while(cli.spawn(&slow), &mut steadily).await;
    let without_oplog = [&slow[..], &["--consistency", "none", "--include", "shop.log"]].concat();
    let inexact = report_while(cli.spawn(&without_oplog), &mut steadily).await;
    assert!(inexact["documents"].as_u64().unwrap() > 1400, "{inexact}");
    cli.text(&["delete", inexact["id"].as_str().unwrap()]).await;
    cli.text(&["follow", "--uri", source.uri(), "--once"]).await;
    target.wipe().await;
    let base = exact["id"].as_str().unwrap();
    cli.text(&["verify", "--backup", base]).await;
    cli.text(&["restore", "--uri", target.uri()]).await;
    assert_same(&source, &target).await;
}

#[tokio::test]
async fn without_an_oplog_a_replaced_collection_is_copied_again() {
    let (source, target) = tokio::join!(Deployment::builder().auth().standalone(), Deployment::standalone());
    // This user cannot read by UUID, and so sees no end of the old collection.
    let by_name = source.create_user("reader", "secret", &["read@shop"]).await;
    let rebuild = async || {
        source
            .run("shop", doc! { "aggregate": "facts", "pipeline": [{ "$out": "report" }], "cursor": {} })
            .await;
    };
    source.insert("shop.facts", items(0..2000)).await;
    for uri in [source.uri(), &by_name] {
        let cli = cli();
        rebuild().await;
        source.insert("shop.scratch", items(0..2000)).await;
        let flags = ["--include", "shop", "--exclude", "shop.facts", "--limit-rate", "1MiB", "--json"];
        let mut backup = cli.spawn(&[&["backup", "--uri", uri], &flags[..]].concat());
        wait_for_split(&mut backup).await;
        source.run("shop", doc! { "drop": "scratch" }).await;
        rebuild().await;
        wait_for_words(&mut backup, "copying shop.report again", 1).await;
        let backup = report(backup).await;
        assert_eq!(
            backup["omissions"],
            serde_json::json!(["shop.scratch, which was dropped during the copy"])
        );
        assert_eq!([&backup["collections"], &backup["documents"]], [1, 2000]);
        target.wipe().await;
        cli.text(&["restore", "--uri", target.uri()]).await;
        let mut restored = documents(&target, "shop.report", None).await;
        restored.sort_by_key(|item| item.get_i32("_id").unwrap());
        assert!(restored.into_iter().eq(items(0..2000)));
    }

    let cli = cli();
    let mut backup =
        cli.spawn(&["backup", "--uri", source.uri(), "--include", "shop.report", "--limit-rate", "256KiB"]);
    while backup.is_running() {
        rebuild().await;
    }
    let ended = backup.wait().await;
    assert_eq!(ended.status, Some(1), "{}", ended.stderr);
    assert!(ended.stderr.contains("shop.report is replaced faster"), "{}", ended.stderr);
    assert!(cli.backups().await.is_empty());
}
