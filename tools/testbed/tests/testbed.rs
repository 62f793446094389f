//! The test bed itself: a comparison that cannot fail would prove nothing.

use bson::{Document, doc};
use tidemark_testbed::{
    Deployment, Direction, Fault, S3Server, assert_same, assert_same_at, differences, documents, namespaces,
    traffic::{self, Kind},
    zoo,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

#[tokio::test]
async fn the_comparison_sees_types_order_options_indexes_and_the_past() {
    let (source, target) = tokio::join!(Deployment::replica_set(1), Deployment::standalone());
    let run = async |deployment: &Deployment, command: Document| {
        deployment.run("d", command).await;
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
    traffic::prepare(&cluster).await;
    let running = traffic::start(
        &cluster,
        &[Kind::Transfers, Kind::Edits, Kind::Readings, Kind::Ddl, Kind::Migrations],
    );
    running.advance(3).await;
    running.stop().await;
    let accounts = documents(&cluster, "bank.accounts", None).await;
    assert_eq!(
        accounts.iter().map(|account| account.get_i32("balance").unwrap()).sum::<i32>(),
        traffic::TOTAL_BALANCE
    );
}

#[tokio::test]
async fn the_zoo_loads_and_can_be_compared() {
    let server = Deployment::standalone().await;
    zoo::load(&server).await;
    assert!(namespaces(&server).await.len() > 25);
    assert_same(&server, &server).await;
}

#[tokio::test]
async fn the_proxy_spoils_one_request_to_the_s3_server() {
    let s3 = S3Server::start().await;
    let (proxy, _) = s3.behind_proxy().await;
    proxy.inject([Fault::Status(503), Fault::Cut(Direction::ToClient, 6)]);
    for expected in ["HTTP/1.1 503", "HTTP/1", "HTTP/1.1 200"] {
        let (mut stream, mut reply) = (TcpStream::connect(proxy.host()).await.unwrap(), String::new());
        stream
            .write_all(b"GET /minio/health/live HTTP/1.1\r\nHost: s3\r\nConnection: close\r\n\r\n")
            .await
            .unwrap();
        stream.read_to_string(&mut reply).await.unwrap();
        assert_eq!(reply.get(..12).unwrap_or(&reply), expected);
    }
    assert_eq!(proxy.take_requests(), ["GET /minio/health/live"; 3]);
}
