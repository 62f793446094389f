//! The test bed itself: a comparison that cannot fail would prove nothing.

use bson::{Document, doc};
use tidemark_testbed::{Deployment, assert_same, assert_same_at, differences};

#[tokio::test]
async fn the_comparison_sees_types_order_options_indexes_and_the_past() {
    let (source, target) = tokio::join!(Deployment::replica_set(1), Deployment::standalone());
    let run = async |deployment: &Deployment, command: Document| {
        deployment.client().database("d").run_command(command).await.unwrap();
    };
    for side in [&source, &target] {
        run(side, doc! { "insert": "same", "documents": [{ "_id": 1 }, { "_id": 2 }] }).await;
    }
    assert_same(&source, &target).await;
    let before = source.now().await;
    run(&source, doc! { "delete": "same", "deletes": [{ "q": { "_id": 1 }, "limit": 1 }] }).await;
    assert_same_at(&source, &target, before).await;
    assert_eq!(differences(&source, &target, Some(source.now().await)).await.len(), 1);

    let pairs = [
        [
            doc! { "create": "capped", "capped": true, "size": 4096 },
            doc! { "create": "capped", "capped": true, "size": 4096 },
        ],
        [1, -1].map(|sign| doc! { "insert": "capped", "documents": [{ "_id": sign }, { "_id": -sign }] }),
        [doc! { "a": 1, "b": 1 }, doc! { "b": 1, "a": 1 }]
            .map(|key| doc! { "createIndexes": "index", "indexes": [{ "name": "i", "key": key }] }),
        [doc! { "create": "lost" }, doc! { "create": "new" }],
        [1, 2].map(|n| doc! { "create": "option", "validator": { "n": n } }),
        [doc! { "_id": 1 }, doc! { "_id": 1_i64 }].map(|one| doc! { "insert": "type", "documents": [one] }),
    ];
    for [left, right] in pairs {
        run(&source, left).await;
        run(&target, right).await;
    }
    let found = differences(&source, &target, None).await;
    let names: Vec<_> = found.iter().map(|line| line.split_once(':').unwrap().0).collect();
    assert_eq!(
        names,
        ["d.capped", "d.index", "d.lost", "d.new", "d.option", "d.same", "d.type"],
        "{found:#?}"
    );
}

#[tokio::test]
#[ignore = "slow: starts three members"]
async fn a_secured_replica_set_fails_over() {
    let set = Deployment::builder().auth().tls().replica_set(3).await;
    let first = set.primary().await;
    let second = set.step_down().await;
    assert_ne!(first.host(), second.host());
    second.kill();
    assert_ne!(set.primary().await.host(), second.host());
    second.restart().await;
    set.set().wait_until_healthy().await;
    for (uri, allowed) in [(set.create_x509_user(&["backup"]).await, true), (set.uri_as(None), false)] {
        let client = mongodb::Client::with_uri_str(uri).await.unwrap();
        assert_eq!(client.list_database_names().await.is_ok(), allowed);
    }
}

#[tokio::test]
#[ignore = "slow: starts a sharded cluster"]
async fn a_secured_cluster_grows() {
    let mut cluster = Deployment::builder().auth().sharded(1).await;
    cluster.add_shard().await;
    cluster.create_shard_user("local", "p@ss", &["backup"]).await;
    assert_eq!(cluster.admin(doc! { "listShards": 1 }).await.get_array("shards").unwrap().len(), 2);
}
