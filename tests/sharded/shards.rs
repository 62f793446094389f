//! Shards that come and go, the config servers among them.

use bson::{Timestamp, doc, rawdoc};
use tidemark_model::ErrorKind;
use tidemark_storage::Wanted;
use tidemark_testbed::{Cli, Deployment, Signal, parse_point, wait_until};

use crate::support::*;

#[tokio::test]
async fn a_change_of_shards_ends_the_range_and_the_next_backup_holds_it() {
    let (mut cluster, cli) = (Deployment::sharded(1).await, cli());
    let uri = cluster.uri().to_owned();
    create_database(&cluster, "shop").await;
    cluster.admin(doc! { "shardCollection": "shop.orders", "key": { "_id": 1 } }).await;
    cluster.insert("shop.orders", (0..100).map(|n| rawdoc! { "_id": n })).await;
    cli.json(&["backup", "--uri", &uri]).await;
    let mut follower = cli.spawn(&["follow", "--uri", &uri, "--interval", "1s"]);
    let before = write_and_follow(&cluster, &cli, 100).await;
    let served = Contents::served(&cluster, None, &[]).await;

    let added = cluster.add_shard().await.name().to_owned();
    split(&cluster, "shop.orders", doc! { "_id": 50 }).await;
    move_chunk(&cluster, "shop.orders", doc! { "_id": 50 }, &added, true).await;
    assert_range_ends(&cluster, &cli, &added).await;
    assert_eq!(Contents::saved_at(&cli, before, &[]).await.unwrap(), served);

    // The follower that was running has picked up the new shard.
    cli.json(&["backup", "--uri", &uri]).await;
    write_and_follow(&cluster, &cli, 101).await;
    follower.signal(Signal::TERM);
    assert_eq!(follower.wait().await.status, Some(0));

    // Nobody saves the last entries of this shard, and the range still ends with its reason.
    move_chunk(&cluster, "shop.orders", doc! { "_id": 50 }, cluster.shards()[0].name(), true).await;
    let is_gone = || async {
        cluster.admin(doc! { "removeShard": &added }).await.get_str("state").unwrap() == "completed"
    };
    wait_until("the shard to be removed", is_gone).await;
    cli.fails(1, &["follow", "--uri", &uri, "--once"]).await;
    assert_range_ends(&cluster, &cli, &added).await;
    cli.json(&["backup", "--uri", &uri]).await;
    let follower = cli.spawn(&["follow", "--uri", &uri, "--interval", "1s"]);
    write_and_follow(&cluster, &cli, 102).await;
    drop(follower);

    if cluster.version() >= (8, 0) {
        config_servers_hold_data(&cluster).await;
    }
}

async fn write_and_follow(cluster: &Deployment, cli: &Cli, id: i32) -> Timestamp {
    cluster.insert("shop.orders", [rawdoc! { "_id": id }]).await;
    let point = cluster.now().await;
    wait_until("the follower to save a write", || cli.covers(point)).await;
    assert_eq!(
        Contents::saved_at(cli, point, &[]).await.unwrap(),
        Contents::served(cluster, None, &[]).await
    );
    point
}

async fn assert_range_ends(cluster: &Deployment, cli: &Cli, shard: &str) {
    let now = cluster.now().await;
    wait_until("the list to give the reason", || async {
        let text = cli.text(&["list"]).await;
        text.matches(shard).count() >= cli.backups().await.len()
    })
    .await;
    assert_eq!(Contents::saved_at(cli, now, &[]).await.unwrap_err().kind(), ErrorKind::Refused);
    assert!(!cli.covers(now).await);
}

async fn config_servers_hold_data(cluster: &Deployment) {
    cluster.admin(doc! { "transitionFromDedicatedConfigServer": 1 }).await;
    cluster.admin(doc! { "enableSharding": "home", "primaryShard": "config" }).await;
    cluster.insert("home.plain", [rawdoc! { "_id": 1 }]).await;
    create_spread(cluster, "home.spread", 100).await;
    move_chunk(cluster, "shop.orders", doc! { "_id": 50 }, "config", false).await;
    let cli = cli();
    let point = parse_point(&cli.json(&["backup", "--uri", cluster.uri()]).await["point"]);
    assert_eq!(
        Contents::saved_at(&cli, point, &[]).await.unwrap(),
        Contents::served(cluster, None, &[]).await
    );

    move_chunk(cluster, "shop.orders", doc! { "_id": bson::Bson::MinKey }, "config", false).await;
    cluster.admin(doc! { "movePrimary": "home", "to": cluster.shards()[0].name() }).await;
    cluster
        .write(
            "shop",
            rawdoc! { "delete": "orders", "deletes": [{ "q": { "_id": { "$mod": [7, 0] } }, "limit": 0 }] },
        )
        .await;
    cli.json(&["follow", "--uri", cluster.uri(), "--once"]).await;
    let served = Contents::served(cluster, None, &[]).await;
    assert_eq!(Contents::saved(&cli, Wanted::default(), &[]).await.unwrap(), served);

    cli.json(&["restore", "--uri", cluster.uri(), "--drop", "--yes"]).await;
    assert_eq!(Contents::served(cluster, None, &[]).await, served);
    assert!(owners(cluster, "home.spread").await.contains("config"));
}
