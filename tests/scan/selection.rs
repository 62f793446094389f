//! A backup that would hold less than was asked for is refused, and what it leaves out is named.

use bson::{RawBson, doc, rawdoc};
use serde_json::json;
use tidemark_testbed::{Deployment, namespaces};

use crate::{cli, items};

#[tokio::test]
async fn nothing_is_left_out_in_silence() {
    let (source, target) =
        tokio::join!(Deployment::builder().auth().replica_set(1), Deployment::standalone());
    for name in ["shop.items", "billing.items"] {
        source.insert(name, items(0..3)).await;
    }
    let cli = cli();
    let clerk = source.create_user("clerk", "secret", &["read@shop"]).await;
    for flags in [
        &[][..],
        &["--include", "*.items"],
        &["--include", "shop", "--include", "billing"],
        &["--exclude", "admin"],
    ] {
        let error = cli.fails(4, &[&["backup", "--uri", &clerk], flags].concat()).await;
        assert!(error.contains("can read only shop."), "{error}");
    }
    source.insert("shop.secrets", items(0..3)).await;
    let find =
        doc! { "resource": { "db": "shop", "collection": "items" }, "actions": ["find", "listIndexes"] };
    let list = doc! { "resource": { "db": "shop", "collection": "" }, "actions": ["listCollections", "listIndexes"] };
    for (name, privileges) in [("finder", vec![find.clone()]), ("lister", vec![find, list])] {
        source.admin(doc! { "createRole": name, "privileges": privileges, "roles": [] }).await;
        let uri = source.create_user(name, "secret", &[name]).await;
        assert!(
            cli.fails(1, &["backup", "--uri", &uri, "--include", "shop"]).await.contains("not authorized")
        );
    }
    source.run("shop", doc! { "drop": "secrets" }).await;
    assert!(cli.backups().await.is_empty());
    assert_eq!(cli.json(&["backup", "--uri", &clerk, "--include", "shop"]).await["documents"], 3);
    assert_eq!(cli.json(&["backup", "--uri", source.uri()]).await["omissions"], json!([]));

    let against = ["verify", "--against", &clerk];
    assert!(cli.fails(4, &against).await.contains("can read only shop."));
    cli.text(&[&against[..], &["--include", "shop"]].concat()).await;

    let saved = ["app.tidemark.control.notes", "app.tmp_user.renameCollection", "app.tmpusers.rename"];
    let named =
        ["app.tidemark.control.jobs", "app.tmpusers.renameCollection", "config.features", "local.notes"];
    for name in saved.iter().chain(&named) {
        source.insert(name, items(0..1)).await;
    }
    for consistency in ["oplog", "snapshot", "none"] {
        let backup = cli.json(&["backup", "--uri", source.uri(), "--consistency", consistency]).await;
        let omissions = backup["omissions"].as_array().unwrap().iter();
        let names: Vec<_> = omissions.map(|text| text.as_str().unwrap().split(',').next().unwrap()).collect();
        assert_eq!(names, named, "{consistency}");
        target.wipe().await;
        cli.text(&[
            "restore",
            "--uri",
            target.uri(),
            "--backup",
            backup["id"].as_str().unwrap(),
            "--include",
            "app",
        ])
        .await;
        assert_eq!(namespaces(&target).await, saved);
    }
    assert_eq!(
        cli.json(&["backup", "--uri", source.uri(), "--include", "shop"]).await["omissions"],
        json!([])
    );
}

#[tokio::test]
async fn a_cluster_is_read_only_through_its_router_and_up_to_max_key() {
    let source = Deployment::sharded(1).await;
    source.insert("shop.items", items(0..2500)).await;
    source.insert("shop.items", [RawBson::MinKey, RawBson::MaxKey].map(|id| rawdoc! { "_id": id })).await;
    let cli = cli();
    for (part, words) in [(&source.shards()[0], "one shard"), (source.set(), "the config servers")] {
        for command in [&["backup"][..], &["backup", "--consistency", "none"], &["follow", "--once"]] {
            let error = cli.fails(4, &[command, &["--uri", part.uri()]].concat()).await;
            assert!(error.contains(words) && error.contains("mongos"), "{error}");
        }
    }
    assert!(cli.backups().await.is_empty());

    // The limit makes the parts small, so that there are several.
    let snapshot = cli
        .json(&["backup", "--uri", source.uri(), "--consistency", "snapshot", "--limit-rate", "2MiB"])
        .await;
    assert_eq!((&snapshot["documents"], &snapshot["omissions"]), (&json!(2502), &json!([])));
    let backup = cli.json(&["backup", "--uri", source.uri()]).await;
    assert_eq!(backup["omissions"], json!([]));
    source.run("shop", doc! { "delete": "items", "deletes": [{ "q": { "_id": 7 }, "limit": 1 }] }).await;
    source.insert("shop.later", items(0..1)).await;
    let verified = cli.json(&["verify", "--against", source.uri(), "--at-point"]).await;
    assert_eq!(verified["comparison"]["documents"], 2502);
}
