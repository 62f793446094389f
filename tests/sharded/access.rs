//! A cluster with authentication and two shards, and shards that cannot be read directly.

use bson::doc;
use tidemark_storage::Wanted;
use tidemark_testbed::{Deployment, namespaces};

use crate::support::*;

#[tokio::test]
async fn rights_are_checked_first_and_their_fix_is_named() {
    let cluster = Deployment::builder().auth().sharded(2).await;
    create_database(&cluster, "shop").await;
    create_spread(&cluster, "shop.orders", 300).await;
    split(&cluster, "shop.orders", doc! { "_id": 1_i64 << 60 }).await;
    let away = owners(&cluster, "shop.orders").await.into_iter().next().unwrap();
    move_chunk(&cluster, "shop.orders", doc! { "_id": 1_i64 << 60 }, &away, false).await;
    let served = Contents::served(&cluster, None, &["shop"]).await;
    let (uri, is_guarded) =
        (cluster.create_user("saver", "one", &["backup"]).await, cluster.version() >= (8, 0));

    // The cluster's users are unknown to the shards.
    let fallback = cli();
    let stderr = fallback.run(&["backup", "--uri", &uri, "--consistency", "oplog"]).await.stderr;
    assert!(stderr.contains("createUser") && stderr.contains("--shard-user"), "{stderr}");
    assert_eq!(stderr.contains("directShardOperations"), is_guarded, "{stderr}");
    let run = fallback.exits(0, &["backup", "--uri", &uri]).await;
    assert!(
        run.stdout.contains("snapshot") && run.stderr.contains("createUser"),
        "{}{}",
        run.stdout,
        run.stderr
    );
    assert_eq!(Contents::saved(&fallback, Wanted::default(), &["shop"]).await.unwrap(), served);

    let direct = cli().env("TIDEMARK_SHARD_PASSWORD", "two");
    let roles = ["backup", "directShardOperations"];
    cluster.create_shard_user("local", "two", &roles[..1 + usize::from(is_guarded)]).await;
    if is_guarded {
        let refusal = async |user| {
            direct.fails(1, &["backup", "--uri", &uri, "--shard-user", user, "--consistency", "oplog"]).await
        };
        // The config servers guard their routing, and know only the cluster's users.
        let stderr = refusal("local").await;
        assert!(stderr.contains("cannot read config") && stderr.contains("grantRolesToUser"), "{stderr}");
        cluster.admin(doc! { "grantRolesToUser": "saver", "roles": roles.to_vec() }).await;
        cluster.create_shard_user("half", "two", &["backup"]).await;
        let stderr = refusal("half").await;
        assert!(stderr.contains("cannot read shard") && stderr.contains("lacks the role"), "{stderr}");
    }
    assert_eq!(
        direct.json(&["backup", "--uri", &uri, "--shard-user", "local"]).await["consistency"],
        "oplog"
    );
    cluster.insert("shop.orders", (300..320).map(|n| bson::rawdoc! { "_id": n })).await;
    direct.json(&["follow", "--uri", &uri, "--shard-user", "local", "--once"]).await;
    let later = Contents::served(&cluster, None, &["shop"]).await;
    let mut saved = Contents::saved(&direct, Wanted::default(), &[]).await.unwrap();
    // The cluster's users, and none of the shards' own.
    assert_eq!(saved.0.remove("admin.system.users").unwrap().len(), 2);
    saved.0.remove("admin.system.roles");
    assert_eq!(saved, later);

    let weak = cluster.create_user("loader", "three", &["restore"]).await;
    let stderr = direct.fails(4, &["restore", "--uri", &weak, "--rename", "shop.*=copy.*"]).await;
    assert!(stderr.contains("clusterManager"), "{stderr}");
    assert_eq!(namespaces(&cluster).await, ["shop.orders"]);
    let strong = cluster.create_user("presplitter", "four", &["restore", "clusterManager"]).await;
    for (cli, name, wanted) in [(&direct, "direct", &later), (&fallback, "fallback", &served)] {
        cli.json(&["restore", "--uri", &strong, "--rename", &format!("shop.*={name}.*")]).await;
        let namespace = format!("{name}.orders");
        assert!(
            Contents::served(&cluster, None, &[name]).await.0[&namespace] == wanted.0["shop.orders"],
            "{name}"
        );
        assert_eq!(owners(&cluster, &namespace).await.len(), 2);
    }

    // A shard that hangs up on every client but the router is as good as behind a firewall.
    let hang_up = doc! { "failCommands": ["find"], "closeConnection": true, "appName": "tidemark" };
    cluster.shards()[1].primary().await.fail_point("failCommand", "alwaysOn", hang_up).await;
    let cut_off = cli().env("TIDEMARK_SHARD_PASSWORD", "two");
    let backup = cut_off.json(&["backup", "--uri", &uri, "--shard-user", "local", "--include", "shop"]).await;
    assert_eq!(backup["consistency"], "snapshot");
    assert_eq!(Contents::saved(&cut_off, Wanted::default(), &["shop"]).await.unwrap(), later);
}
