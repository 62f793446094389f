//! Through mongos: shard keys, migrations, and an `_id` that two shards hold.

use bson::{doc, rawdoc};
use serde_json::json;
use tidemark_testbed::Deployment;

use crate::*;

#[tokio::test(flavor = "multi_thread")]
async fn documents_go_back_to_their_shards() {
    let cluster = Deployment::sharded(2).await;
    let case = Case::new(&cluster, "shop");
    cluster.admin(doc! { "enableSharding": "shop", "primaryShard": "shard0" }).await;
    cluster.admin(doc! { "shardCollection": "shop.orders", "key": { "at.region": 1 } }).await;
    for region in [5, 10] {
        cluster.admin(doc! { "split": "shop.orders", "middle": { "at.region": region } }).await;
    }
    let move_chunk = |region: i32| {
        cluster.admin(doc! { "moveChunk": "shop.orders", "find": { "at.region": region }, "to": "shard1" })
    };
    move_chunk(10).await;
    let order = |id: i32, region: i32| rawdoc! { "_id": id, "at": { "region": region }, "total": 1 };
    case.insert("orders", (0..20).map(|n| order(n, n)).chain([order(0, 15), rawdoc! { "_id": "no key" }]))
        .await;
    case.set_empty_timestamp("orders", doc! { "_id": 12 }).await;
    case.insert("gone", numbered(3)).await;
    let (start, first) = (case.back_up().await, case.contents().await);

    let orders = cluster.client().database("shop").collection::<()>("orders");
    for (id, region) in [(1, 19), (2, 3), (12, 0)] {
        let moved = doc! { "$set": { "at.region": region } };
        orders.update_one(doc! { "_id": id, "at.region": id }, moved).await.unwrap();
    }
    move_chunk(5).await;
    case.update("orders", doc! { "at.region": { "$ne": 15 } }, doc! { "$set": { "total": 0 } }).await;
    case.delete("orders", doc! { "_id": { "$in": [6, 16] } }).await;
    case.insert("orders", [order(20, 7)]).await;
    case.run(doc! { "drop": "gone" }).await;
    case.index("orders", doc! { "name": "added", "key": { "total": 1 } }).await;
    let (end, second) = (case.now().await, case.contents().await);

    let done = case.report(0, &["rewind", "--to", &start]).await;
    assert_eq!((case.contents().await, &done["reloaded"]), (first.clone(), &json!(["shop.gone"])));
    case.report(0, &["rewind", "--to", done["before"].as_str().unwrap()]).await;
    assert_eq!(case.contents().await, second);

    case.update("orders", doc! { "_id": 1 }, doc! { "$set": { "paid": true } }).await;
    let undo = ["undo", "--between", &start, &end];
    assert_eq!(case.report(0, &undo).await["reverted"], 24);
    assert_eq!(case.report(0, &undo).await["reverted"], 0);
    let paid = rawdoc! { "_id": 1, "at": { "region": 1 }, "total": 1, "paid": true };
    assert!(case.held("orders").await.contains(&paid));
    case.update("orders", doc! { "_id": 1 }, doc! { "$unset": { "paid": true } }).await;
    assert_eq!(case.contents().await, first);

    // The document's old shard key leads to a shard that still has it as an orphan.
    cluster.admin(doc! { "split": "shop.orders", "middle": { "at.region": 4 } }).await;
    let start = case.now().await;
    orders.update_one(doc! { "_id": 3, "at.region": 3 }, doc! { "$set": { "at.region": 4 } }).await.unwrap();
    move_chunk(4).await;
    let (end, held) = (case.now().await, case.held("orders").await);
    let stuck = case.report(3, &["rewind", "--to", &start]).await;
    assert_says(&stuck["problems"], &["_id 3", "orphaned"]);
    assert_eq!((&stuck["documents"], stuck["problems"].as_array().unwrap().len()), (&json!(0), 1));
    assert_says(
        &case.report(3, &["undo", "--between", &start, &end]).await["conflict_examples"],
        &["orphaned"],
    );
    assert_eq!(case.held("orders").await, held);
}
