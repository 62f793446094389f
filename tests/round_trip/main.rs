//! `backup`, `follow` and `restore` against real servers, in good weather and in bad.

mod access;
mod choices;
mod failures;
mod fidelity;
mod following;
mod leaks;
mod library;
mod logins;
mod members;
mod released;
mod resuming;

use bson::doc;
use tidemark_testbed::{Cli, Deployment, orders, wait_until};

fn cli() -> Cli {
    Cli::new(env!("CARGO_BIN_EXE_tidemark"))
}

/// Fills `shop.orders`, at about 500 bytes a document.
async fn load_orders(deployment: &Deployment, count: usize) {
    deployment.insert("shop.orders", (0..count).map(orders::numbered_order)).await;
    let index = doc! { "name": "newest", "key": { "status": 1, "_id": -1 } };
    deployment.run("shop", doc! { "createIndexes": "orders", "indexes": [index] }).await;
}

async fn count(deployment: &Deployment, namespace: &str) -> u64 {
    let (database, name) = namespace.split_once('.').unwrap();
    deployment.client().database(database).collection::<()>(name).count_documents(doc! {}).await.unwrap()
}

/// Waits until a backup has a cursor open on `shop.orders` that has given more than one batch, and
/// returns the position of the member that it is on.
async fn wait_for_scan(deployment: &Deployment) -> usize {
    let is_scanned = async |index: usize| {
        let filter = doc! { "ns": "shop.orders", "cursor.nBatchesReturned": { "$gt": 1 } };
        let stages =
            vec![doc! { "$currentOp": { "idleCursors": true, "allUsers": true } }, doc! { "$match": filter }];
        let reply = deployment.members()[index]
            .admin(doc! { "aggregate": 1, "pipeline": stages, "cursor": {} })
            .await;
        !reply.get_document("cursor").unwrap().get_array("firstBatch").unwrap().is_empty()
    };
    tidemark_testbed::wait_for("a scan of the orders", || async {
        for index in 0..deployment.members().len() {
            if is_scanned(index).await {
                return Some(index);
            }
        }
        None
    })
    .await
}

async fn wait_for_cover(cli: &Cli, point: bson::Timestamp) {
    wait_until("the saved oplog to cover a point", || cli.covers(point)).await;
}

/// Every file under `folder`.
fn files(folder: &std::path::Path) -> Vec<std::path::PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}
