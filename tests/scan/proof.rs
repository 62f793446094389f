//! `verify` finds a backup that was taken wrong, alone or against its source.

use bson::{RawDocumentBuf, doc, rawdoc};
use serde_json::json;
use tidemark::Context;
use tidemark_model::Batch;
use tidemark_storage::{BackupId, OpenOptions, Repository};
use tidemark_testbed::{Cli, Deployment, Finished, wait_until};

use crate::{cli, items};

fn report_of(failed: Finished) -> serde_json::Value {
    serde_json::from_str(&failed.stdout).unwrap()
}

/// Publishes the backup `of` again under a new id, with `frames` as the documents of `shop.items` and no others.
async fn publish_variant(cli: &Cli, of: &str, frames: Vec<Vec<RawDocumentBuf>>) -> String {
    let storage = Repository::open(cli.repo().to_str().unwrap(), &OpenOptions::default()).await.unwrap();
    let mut manifest = storage.manifest(&of.parse().unwrap()).await.unwrap();
    manifest.head.id = BackupId::generate();
    let writer = storage.frame_writer(&manifest.id, Context::default().budget());
    let set = &mut manifest.sets[0];
    set.oplog.as_mut().unwrap().frames.clear();
    set.collections.retain(|copy| copy.spec.namespace.to_string() == "shop.items");
    set.collections[0].frames.clear();
    for documents in frames {
        let bytes: Vec<u8> = documents.into_iter().flat_map(RawDocumentBuf::into_bytes).collect();
        let frame = writer.write(Batch::from_stream(bytes).unwrap()).await.unwrap().await.unwrap();
        set.collections[0].frames.push(frame);
    }
    writer.flush().await.unwrap();
    storage.publish(&manifest).await.unwrap();
    manifest.id.to_string()
}

#[tokio::test]
async fn a_repeated_id_is_found_in_less_memory_than_the_ids_take() {
    let source = Deployment::replica_set(1).await;
    source.insert("shop.items", items(0..1)).await;
    let cli = cli();
    let base = cli.json(&["backup", "--uri", source.uri()]).await;
    let frames = || (0..10).map(|n| (n * 10_000..(n + 1) * 10_000).map(|id| rawdoc! { "_id": id }).collect());
    let base = base["id"].as_str().unwrap();
    let sound = publish_variant(&cli, base, frames().collect()).await;
    let repeats = vec![rawdoc! { "_id": 5 }, rawdoc! { "_id": 70_000.0 }];
    let faulty = publish_variant(&cli, base, frames().chain([repeats]).collect()).await;

    let report = report_of(cli.exits(3, &["verify", "--memory", "8MiB", "--json"]).await);
    let [problem] = &report["problems"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!(problem["backups"], json!([faulty]));
    let message = problem["message"].as_str().unwrap();
    assert!(
        message.contains("shop.items") && message.contains("2 documents repeat an _id, such as 5"),
        "{message}"
    );
    assert!(cli.exits(3, &["verify", "--backup", &faulty]).await.stdout.contains("take a new one"));

    // No room for the sort is no fault of the backup.
    let cramped = ["verify", "--backup", &sound, "--memory", "8MiB", "--temp-dir", "absent"];
    assert!(cli.fails(1, &cramped).await.contains("--temp-dir"));
    cli.text(&["verify", "--backup", &sound]).await;
}

#[tokio::test]
async fn a_busy_source_is_compared_as_it_was_at_the_point() {
    let source = Deployment::replica_set(1).await;
    for name in ["shop.items", "shop.indexed", "shop.dropped"] {
        source.insert(name, items(0..50)).await;
    }
    source.run("shop", doc! { "create": "seen", "viewOn": "items", "pipeline": [] }).await;
    let cli = cli();
    std::fs::write(cli.folder().join("uri"), format!("{}\r\n", source.uri())).unwrap();
    let backup = cli.json(&["backup", "--uri", source.uri()]).await;
    let id = backup["id"].as_str().unwrap();
    for command in [
        doc! { "delete": "items", "deletes": [{ "q": { "_id": { "$lt": 10 } }, "limit": 0 }] },
        doc! { "insert": "items", "documents": [{ "_id": "later" }] },
        doc! { "insert": "later", "documents": [{}] },
        doc! { "create": "later view", "viewOn": "items", "pipeline": [] },
        doc! { "createIndexes": "indexed", "indexes": [{ "name": "more", "key": { "more": 1 } }] },
        doc! { "drop": "dropped" },
    ] {
        source.run("shop", command).await;
    }
    let now = ["verify", "--against-file", "uri", "--json", "--backup"];
    cli.exits(3, &[&now[..], &[id]].concat()).await;
    let at_point = async |status, id| cli.exits(status, &[&now[..], &[id, "--at-point"]].concat()).await;
    let comparison = at_point(0, id).await.json()["comparison"].take();
    if source.version() >= (7, 0) {
        assert_eq!(comparison["documents"], 150);
        let unchecked = ["dropped", "indexed"]
            .map(|name| format!("the definition of shop.{name}, which changed after the point"));
        assert_eq!(comparison["omissions"], json!(unchecked));
    }

    // A backup that lacks a document, a view, and two collections that have changed since.
    let short = publish_variant(&cli, id, vec![items(1..50).collect()]).await;
    let differences = report_of(at_point(3, &short).await)["comparison"]["differences"].take();
    let found: Vec<_> = (differences.as_array().unwrap().iter())
        .map(|one| format!("{} {}", one["namespace"].as_str().unwrap(), one["kind"].as_str().unwrap()))
        .collect();
    let expected = [
        "shop.dropped extra_collection",
        "shop.indexed extra_collection",
        "shop.items extra_documents",
        "shop.seen extra_collection",
    ];
    assert_eq!(found, expected[if source.version() >= (7, 0) { 0 } else { 1 }..]);

    cli.fails(2, &["verify", "--at-point"]).await;
    cli.fails(2, &["verify", "--against", source.uri(), "--against-file", "uri"]).await;
    assert!(
        cli.fails(2, &["submit", "verify", "--against-file", "uri", "--uri", source.uri()])
            .await
            .contains("no connection string")
    );
    let pointless = cli.json(&["backup", "--uri", source.uri(), "--consistency", "none"]).await;
    assert!(at_point(4, pointless["id"].as_str().unwrap()).await.stdout.contains("not of one point"));

    source.admin(doc! { "setParameter": 1, "minSnapshotHistoryWindowInSeconds": 0 }).await;
    wait_until("the snapshot to go", || async {
        source.insert("shop.later", [rawdoc! {}]).await;
        let run = cli.run(&[&now[..], &[id, "--at-point"]].concat()).await;
        assert!(matches!(run.status, Some(0 | 4)), "{}", run.stdout);
        run.stdout.contains("minSnapshotHistoryWindowInSeconds")
    })
    .await;
}
