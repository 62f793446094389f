//! Users and roles, and the least login that can restore.

use bson::doc;
use serde_json::json;
use tidemark_testbed::{Deployment, definition, documents};

use crate::*;

#[tokio::test]
async fn users_and_logins() {
    let server = Deployment::builder().auth().replica_set(1).await;
    users_are_left_alone_or_updated_in_place(&server).await;
    an_application_login_can_restore(&server).await;
}

async fn users_are_left_alone_or_updated_in_place(server: &Deployment) {
    let (cli, uri) = (cli(), server.uri());
    server.insert("shop.orders", numbered(1)).await;
    let reads = doc! { "resource": { "db": "shop", "collection": "orders" }, "actions": ["insert", "find"] };
    let near = [doc! { "clientSource": ["127.0.0.0/8", "::1"] }].to_vec();
    let role = doc! { "createRole": "till", "privileges": [reads], "roles": [], "authenticationRestrictions": &near };
    server.run("shop", role).await;
    let clerk = doc! { "createUser": "clerk", "pwd": "one", "roles": ["till"], "customData": { "desk": 4 }, "authenticationRestrictions": near };
    server.run("shop", clerk).await;
    server.create_user("app", "first", &["read@shop"]).await;
    let loader = server.create_user("loader", "loads", &["restore"]).await;
    cli.json(&["backup", "--uri", uri]).await;
    let accounts = async || {
        (
            documents(server, "admin.system.users", None).await,
            documents(server, "admin.system.roles", None).await,
        )
    };
    let saved = accounts().await;
    assert_eq!(cli.json(&["drill"]).await["accounts"], 5);

    let replace = ["--users", "--drop", "--yes"];
    let report = restore(&cli, 0, &loader, &replace).await;
    assert_eq!((&report["accounts"]["replaced"], &report["omissions"]), (&json!([]), &json!([])));

    server.admin(doc! { "updateUser": "app", "pwd": "second" }).await;
    server.run("shop", doc! { "updateUser": "clerk", "roles": ["readWrite"], "customData": {} }).await;
    server.run("shop", doc! { "updateRole": "till", "privileges": [] }).await;
    server.create_user("newcomer", "new", &[]).await;
    let logged_in = mongodb::Client::with_uri_str(server.uri_as(Some(("app", "second")))).await.unwrap();
    let read = async || logged_in.database("shop").run_command(doc! { "count": "orders" }).await;
    read().await.unwrap();
    let kept = restore(&cli, 0, &loader, &["--users", "--rename", "shop.*=copy.*"]).await;
    assert_says(&kept["omissions"], &["user app@admin", "role till@shop", "only --drop"]);
    let report = restore(&cli, 0, &loader, &replace).await;
    assert_eq!(report["accounts"]["replaced"].as_array().unwrap().len(), 3, "{report}");
    assert_says(&report["accounts"]["target_only"], &["user newcomer@admin"]);
    read().await.unwrap();
    server.admin(doc! { "dropUser": "newcomer" }).await;
    assert_eq!(accounts().await, saved);

    server.admin(doc! { "dropUser": "app" }).await;
    server.run("shop", doc! { "dropUser": "clerk" }).await;
    let report = restore(&cli, 0, uri, &[&replace[..], &["--include", "shop"]].concat()).await;
    assert_eq!(report["accounts"]["added"], json!(["user clerk@shop"]));

    let without = crate::cli();
    without.json(&["backup", "--uri", uri, "--include", "shop"]).await;
    assert_says(&restore(&without, 4, uri, &replace).await, &["no users or roles"]);
    server.wipe().await;
}

async fn an_application_login_can_restore(server: &Deployment) {
    let cli = cli();
    server.run("d", doc! { "create": "checked", "validator": { "a": { "$exists": true } } }).await;
    server.insert("d.checked", numbered(3)).await;
    server
        .run(
            "d",
            doc! { "create": "series", "timeseries": { "timeField": "at" }, "expireAfterSeconds": 86_400 },
        )
        .await;
    server.insert("d.series", [bson::rawdoc! { "at": bson::DateTime::now() }]).await;
    cli.json(&["backup", "--uri", server.uri(), "--include", "d"]).await;
    let before = definition(server, "d.checked").await;
    let writer = server.create_user("writer", "writes", &["readWrite@d"]).await;
    if server.version() < (8, 3) {
        assert_says(&restore(&cli, 4, &writer, &["--drop", "--yes"]).await, &["the buckets of d.series"]);
    } else {
        restore(&cli, 0, &writer, &["--drop", "--yes"]).await;
    }
    assert_eq!(count(server, "d.series").await, 1);
    let replace = ["--drop", "--yes", "--exclude", "d.series"];
    assert_eq!(restore(&cli, 0, &writer, &replace).await["documents"], 3);
    assert_eq!(definition(server, "d.checked").await, before);

    // Nothing is dropped for a document that this login could not put back.
    server.run("d", doc! { "insert": "checked", "documents": [{ "_id": "exempt" }], "bypassDocumentValidation": true }).await;
    cli.json(&["backup", "--uri", server.uri(), "--include", "d"]).await;
    assert_says(&restore(&cli, 4, &writer, &replace).await, &["d.checked", "bypassDocumentValidation"]);
    assert_eq!(count(server, "d.checked").await, 4);
}
