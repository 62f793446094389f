//! Transactions, entries and windows that outgrow the usual limits.

use bson::{doc, rawdoc};
use tidemark::Point;
use tidemark_testbed::{Cli, Deployment, assert_same, format_point, parse_point};

use crate::support::*;

const MIB: usize = 1 << 20;

#[tokio::test]
async fn large_transactions_and_a_window_twenty_times_the_memory() {
    let (source, target) = tokio::join!(Deployment::replica_set(1), Deployment::standalone());
    // Encrypted, so that what spills is too.
    let (plain, encrypted) = (cli(), cli().env("TIDEMARK_PASSWORD", "correct horse"));
    a_transaction_of_several_entries_counts_from_its_last(&source, &target, &plain).await;
    source.wipe().await;
    a_window_spills(&source, &target, &encrypted).await;
}

async fn a_transaction_of_several_entries_counts_from_its_last(
    source: &Deployment,
    target: &Deployment,
    cli: &Cli,
) {
    source.insert("big.files", [rawdoc! { "_id": -1, "version": 0 }]).await;
    let (files, before) = (collection(source, "big.files"), held(source, "big.files").await);
    // Open before the backup begins, and committed after it has ended.
    let mut session = source.client().start_session().await.unwrap();
    session.start_transaction().await.unwrap();
    files
        .update_one(doc! { "_id": -1 }, doc! { "$inc": { "version": 1 } })
        .session(&mut session)
        .await
        .unwrap();
    let first = cli.json(&["backup", "--uri", source.uri()]).await;
    for n in 0..3 {
        files.insert_one(doc! { "_id": n, "data": "x".repeat(6 * MIB) }).session(&mut session).await.unwrap();
    }
    session.commit_transaction().await.unwrap();
    let (commit, after) = (source.now().await, held(source, "big.files").await);
    // With the document at the limit of 16 MiB, its entry is over it.
    let largest = |length| rawdoc! { "_id": "largest", "data": "y".repeat(length) };
    source.insert("big.files", [largest(16 * MIB - largest(0).as_bytes().len())]).await;
    catch_up(cli, source).await;

    let part = entry_times(source, doc! { "o.partialTxn": true }).await[0];
    assert_eq!(saved(cli, "big.files", part).await, before);
    let changes = cli.json(&["log", "--until", &format_point(commit)]).await;
    let points: Vec<_> =
        changes.as_array().unwrap().iter().map(|change| parse_point(&change["point"])).collect();
    assert!(points.len() == 4 && points.iter().all(|&point| point == points[0] && point > part), "{changes}");
    assert_eq!(saved(cli, "big.files", Point::from(points[0]).previous().into()).await, before);

    // A backup made between the parts must keep the first for the points after it.
    cli.json(&["compact", "--to", &format_point(part)]).await;
    cli.json(&["delete", first["id"].as_str().unwrap()]).await;
    assert!(saved(cli, "big.files", points[0]).await == after);
    restore(cli, target, &[]).await;
    assert_same(source, target).await;
}

async fn a_window_spills(source: &Deployment, target: &Deployment, cli: &Cli) {
    let row = |n: i32| rawdoc! { "_id": n, "version": 0, "pad": format!("{n:.<4000}") };
    source.insert("wide.rows", (0..500).map(row)).await;
    cli.json(&["backup", "--uri", source.uri()]).await;
    source.insert("wide.rows", (500..5000).map(row)).await;
    let rows = collection(source, "wide.rows");
    let rewrite = doc! { "$set": { "pad": { "$concat": ["$pad", "!"] } } };
    rows.update_many(doc! {}, vec![rewrite]).await.unwrap();
    rows.update_many(doc! { "_id": { "$mod": [3, 0] } }, doc! { "$inc": { "version": 1 } }).await.unwrap();
    rows.delete_many(doc! { "_id": { "$mod": [7, 0] } }).await.unwrap();
    source.insert("wide.rows", (5000..6000).map(row)).await;
    let followed = cli.json(&["follow", "--uri", source.uri(), "--once"]).await;
    assert!(followed["bytes"].as_u64().unwrap() > 20 * 2 * MIB as u64, "{followed}");

    let scant = ["--memory", "2MiB", "--temp-dir", "spill"];
    let run = cli.run(&[&["compact"], &scant[..]].concat()).await;
    assert!(run.status != Some(0) && run.stderr.contains("spill"), "{}", run.stderr);
    let folder = cli.folder().join("spill");
    std::fs::create_dir(&folder).unwrap();
    restore(cli, target, &scant).await;
    assert_same(source, target).await;
    assert_eq!(
        cli.json(&[&["compact"], &scant[..]].concat()).await["documents"],
        held(source, "wide.rows").await.len()
    );
    assert_eq!(std::fs::read_dir(folder).unwrap().count(), 0);
}
