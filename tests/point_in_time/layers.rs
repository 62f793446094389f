//! Incremental backups are exact, read no collection, and are backups like any other.

use bson::{Document, doc, rawdoc};
use serde_json::Value;
use tidemark_testbed::traffic::{self, Kind};
use tidemark_testbed::{Cli, Deployment, assert_same, assert_same_at, documents, orders, parse_point, zoo};

use crate::support::*;

#[tokio::test]
async fn incremental_backups_restore_exactly() {
    let (source, target) = tokio::join!(Deployment::replica_set(1), Deployment::standalone());
    a_layer_stores_what_changed_and_reads_no_collection(&source, &target, &cli()).await;
    a_full_backup_takes_over_where_the_chain_must_end(&source, &target, &cli()).await;
    source.wipe().await;
    layers_under_traffic_outlive_their_parents(&source, &target, &cli().env("TIDEMARK_PASSWORD", "secret"))
        .await;

    let standalone = ["backup", "--incremental", "--uri", target.uri()];
    assert!(cli().fails(2, &[&standalone[..], &["--consistency", "none"]].concat()).await.contains("oplog"));
    assert!(cli().json(&standalone).await["parent"].is_null());
}

async fn incremental(cli: &Cli, source: &Deployment) -> Value {
    cli.json(&["backup", "--incremental", "--uri", source.uri()]).await
}

fn id(backup: &Value) -> &str {
    backup["id"].as_str().unwrap()
}

async fn update(source: &Deployment, namespace: &str, filter: Document, change: Document) {
    collection(source, namespace).update_many(filter, change).await.unwrap();
}

async fn reads_of_orders(source: &Deployment) -> i64 {
    let top = source.admin(doc! { "top": 1 }).await;
    let counts = serde_json::to_value(top.get_document("totals").unwrap()).unwrap();
    ["queries", "getmore"].iter().map(|kind| counts["shop.orders"][kind]["count"].as_i64().unwrap()).sum()
}

async fn a_layer_stores_what_changed_and_reads_no_collection(
    source: &Deployment,
    target: &Deployment,
    cli: &Cli,
) {
    source.insert("shop.orders", (0..20_000).map(orders::numbered_order)).await;
    source.run("shop", doc! { "create": "recent", "capped": true, "size": 1 << 20, "max": 5 }).await;
    source.insert("shop.recent", [5, 1, 4, 2].map(|id| rawdoc! { "_id": id, "n": 0 })).await;
    let full = incremental(cli, source).await;
    assert!(full["parent"].is_null());

    // A document that changed often is stored once.
    for _ in 0..10 {
        update(source, "shop.orders", doc! { "_id": { "$mod": [100, 7] } }, doc! { "$inc": { "edits": 1 } })
            .await;
    }
    collection(source, "shop.orders").delete_many(doc! { "_id": { "$mod": [1000, 3] } }).await.unwrap();
    source.insert("shop.recent", [9, 0].map(|id| rawdoc! { "_id": id, "n": 0 })).await;
    let reads = reads_of_orders(source).await;
    let first = incremental(cli, source).await;
    assert_eq!((reads > 0, reads_of_orders(source).await), (true, reads));
    assert_eq!((&first["parent"], &first["documents"]), (&full["id"], &Value::from(19_985)));
    assert!(first["stored_bytes"].as_u64().unwrap() * 50 < full["stored_bytes"].as_u64().unwrap(), "{first}");
    assert!(cli.text(&["list"]).await.contains("(incremental)"));

    for is_updated in [false, true] {
        if is_updated {
            update(source, "shop.recent", doc! { "_id": 4 }, doc! { "$set": { "n": 1 } }).await;
        }
        assert!(incremental(cli, source).await["parent"].is_string());
        restore(cli, target, &[]).await;
        assert_same(source, target).await;
        assert_eq!(
            documents(target, "shop.recent", None).await,
            documents(source, "shop.recent", None).await
        );
    }

    let compacted = cli.json(&["compact"]).await;
    assert!(compacted["parent"].is_null() && compacted["documents"] == 19_985, "{compacted}");
    assert_eq!(incremental(cli, source).await["parent"], compacted["id"]);
}

async fn a_full_backup_takes_over_where_the_chain_must_end(
    source: &Deployment,
    target: &Deployment,
    cli: &Cli,
) {
    let full = incremental(cli, source).await;
    let edit = async |filter| update(source, "shop.orders", filter, doc! { "$inc": { "edits": 1 } }).await;
    edit(doc! {}).await;
    assert_eq!(incremental(cli, source).await["parent"], full["id"]);
    let reads = reads_of_orders(source).await;
    let rewritten = incremental(cli, source).await;
    assert!(rewritten["parent"].is_null() && reads_of_orders(source).await == reads, "{rewritten}");
    restore(cli, target, &[]).await;
    assert_same(source, target).await;

    for file in std::fs::read_dir(cli.repo().join("backups").join(id(&rewritten))).unwrap().flatten() {
        if file.file_name().to_string_lossy().starts_with("pack-") {
            std::fs::remove_file(file.path()).unwrap();
        }
    }
    edit(doc! { "_id": 1 }).await;
    let run = cli.exits(0, &["backup", "--incremental", "--uri", source.uri(), "--json"]).await;
    assert!(run.json()["parent"].is_null() && run.stderr.contains("is missing"), "{}", run.stderr);
    restore(cli, target, &[]).await;
    assert_same(source, target).await;

    // Damage in documents that no write touches.
    for file in std::fs::read_dir(cli.repo().join("backups").join(id(&run.json()))).unwrap().flatten() {
        if file.file_name().to_string_lossy().starts_with("pack-") {
            let mut content = std::fs::read(file.path()).unwrap();
            let middle = content.len() / 2;
            content[middle] ^= 1;
            std::fs::write(file.path(), content).unwrap();
        }
    }
    let run = cli.exits(0, &["backup", "--incremental", "--uri", source.uri(), "--json"]).await;
    assert!(run.json()["parent"].is_null() && run.stderr.contains("is damaged"), "{}", run.stderr);

    collection(source, "shop.orders").delete_many(doc! { "_id": { "$gt": 100 } }).await.unwrap();
    assert_eq!(incremental(cli, source).await["shrunk_from"], run.json()["id"]);
}

async fn layers_under_traffic_outlive_their_parents(source: &Deployment, target: &Deployment, cli: &Cli) {
    traffic::prepare(source).await;
    let mut kinds = vec![Kind::Transfers, Kind::Edits, Kind::Readings];
    // Older servers cannot read a collection as it was before its last DDL.
    kinds.extend((source.version() >= (7, 0)).then_some(Kind::Ddl));
    let running = traffic::start(source, &kinds);
    let mut backups = vec![incremental(cli, source).await];
    for round in 0..3 {
        running.advance(5).await;
        // This layer's oplog comes partly from the repository.
        if round == 1 {
            catch_up(cli, source).await;
            running.advance(2).await;
        }
        backups.push(incremental(cli, source).await);
        assert_eq!(backups[round + 1]["parent"], backups[round]["id"]);
    }
    running.advance(5).await;
    running.stop().await;
    for backup in &backups[..2] {
        cli.json(&["delete", id(backup)]).await;
    }
    cli.json(&["prune", "--grace", "0s"]).await;
    for backup in &backups[2..] {
        restore(cli, target, &["--backup", id(backup)]).await;
        assert_same_at(source, target, parse_point(&backup["point"])).await;
    }

    zoo::load(source).await;
    let last = incremental(cli, source).await;
    assert!(last["parent"].is_string());
    update(source, "bank.accounts", doc! {}, doc! { "$inc": { "fees": 1 } }).await;
    catch_up(cli, source).await;
    cli.json(&["copy", "--to-repo", "mirror"]).await;
    cli.json(&["verify", "--repo", "mirror"]).await;
    assert_eq!(restore(cli, target, &["--repo", "mirror"]).await["backup"], last["id"]);
    assert_same(source, target).await;
}
