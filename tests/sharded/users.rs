//! Restoring through mongos what lives in `admin`, where it drops nothing.

use bson::{Document, doc, rawdoc};
use tidemark_testbed::{Deployment, namespaces};

use crate::support::*;

/// Every stored user and role but the logins of the test itself.
async fn accounts(deployment: &Deployment) -> Vec<Document> {
    let mut all = find(deployment.client(), "admin.system.roles", doc! {}).await;
    all.extend(find(deployment.client(), "admin.system.users", doc! { "user": "reader" }).await);
    all.sort_by_key(|account| account.get_str("_id").unwrap().to_owned());
    all
}

#[tokio::test]
async fn users_and_roles_are_added_and_replaced_with_the_stock_role() {
    let (source, cluster) =
        tokio::join!(Deployment::builder().replica_set(1), Deployment::builder().auth().sharded(2));
    source.insert("shop.orders", [rawdoc! { "_id": 1 }]).await;
    source.insert("admin.notes", [rawdoc! { "_id": 1 }]).await;
    let reads = doc! { "resource": { "db": "shop", "collection": "orders" }, "actions": ["find"] };
    // Stored and named so that the heir comes before the role that it inherits from.
    source.admin(doc! { "createRole": "auditor", "privileges": [], "roles": [] }).await;
    let local_only = [doc! { "clientSource": ["127.0.0.1"] }].to_vec();
    let clerk = doc! { "createRole": "clerk", "privileges": [reads], "roles": [], "authenticationRestrictions": local_only };
    source.run("shop", clerk).await;
    source.admin(doc! { "grantRolesToRole": "auditor", "roles": [{ "role": "clerk", "db": "shop" }] }).await;
    source.create_user("reader", "reads", &["auditor"]).await;
    let cli = cli();
    cli.json(&["backup", "--uri", source.uri()]).await;
    let can_read = async |password| {
        let client = mongodb::Client::with_uri_str(cluster.uri_as(Some(("reader", password)))).await.unwrap();
        client.database("shop").run_command(doc! { "count": "orders" }).await.is_ok()
    };

    let weak = cluster.create_user("weak", "one", &["readWriteAnyDatabase", "userAdminAnyDatabase"]).await;
    let stderr = cli.fails(4, &["restore", "--uri", &weak, "--users"]).await;
    assert!(stderr.contains("insert on admin.system.users"), "{stderr}");
    assert!(namespaces(&cluster).await.is_empty() && !can_read("reads").await);

    let loader = cluster.create_user("loader", "two", &["restore"]).await;
    cli.json(&["restore", "--uri", &loader, "--users"]).await;
    assert_eq!(accounts(&cluster).await, accounts(&source).await);
    assert!(can_read("reads").await);

    cluster.admin(doc! { "updateUser": "reader", "pwd": "changed" }).await;
    assert!(can_read("changed").await);
    cluster.admin(doc! { "updateRole": "auditor", "roles": [] }).await;
    let replace = ["restore", "--uri", &loader, "--users", "--drop", "--yes", "--exclude", "admin.notes"];
    let stderr = cli.fails(4, &replace[..6]).await;
    assert!(stderr.contains("admin.notes") && stderr.contains("--exclude"), "{stderr}");
    assert_eq!(namespaces(&cluster).await, ["shop.orders"]);
    cli.json(&replace).await;
    assert_eq!(accounts(&cluster).await, accounts(&source).await);
    assert!(can_read("reads").await && !can_read("changed").await);
    let names = cluster.client().database("admin").list_collection_names().await.unwrap();
    assert!(!names.iter().any(|name| name.starts_with("temp")), "{names:?}");
}
