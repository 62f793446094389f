//! Things that belong together come together, and what does not is reported.

use bson::{Binary, Uuid, doc, rawdoc};
use tidemark_testbed::{Deployment, documents, namespaces, wait_until};

use crate::*;

#[tokio::test]
async fn what_belongs_together_comes_together() {
    let server = Deployment::replica_set(1).await;
    views_follow_what_they_join(&server).await;
    a_query_that_needs_the_collation_is_refused(&server).await;
    if server.version() >= (7, 0) {
        encrypted_collections_take_their_state(&server).await;
    }
    // An older server lacks the command, so no fail point can answer for it.
    if server.version() >= (8, 0) {
        search_indexes_are_made_or_listed(&server).await;
    }
    the_submitter_hears_of_omissions(&server).await;
}

async fn views_follow_what_they_join(server: &Deployment) {
    let (cli, uri) = (cli(), server.uri());
    server.insert("d.orders", numbered(2)).await;
    server.insert("d.items", numbered(2)).await;
    let join = doc! { "$lookup": { "from": "items", "localField": "a", "foreignField": "a", "as": "items" } };
    server
        .run("d", doc! { "create": "all", "viewOn": "orders", "pipeline": [join, { "$unionWith": "items" }] })
        .await;
    cli.json(&["backup", "--uri", uri]).await;
    restore(&cli, 0, uri, &["--rename", "d.*=e.old_*"]).await;
    assert_eq!(documents(server, "e.old_all", None).await, documents(server, "d.all", None).await);

    let apart = ["--exclude", "d.items", "--rename", "d.*=f.*"];
    assert_says(&restore(&cli, 0, uri, &apart).await["omissions"], &["the view f.all reads from d.items"]);
    let export = cli.json(&["export", "--format", "jsonl", "--out", "lines"]).await;
    assert_says(&export["omissions"], &["the view d.all"]);
    server.wipe().await;
}

async fn a_query_that_needs_the_collation_is_refused(server: &Deployment) {
    let (cli, uri) = (cli(), server.uri());
    server.run("d", doc! { "create": "people", "collation": { "locale": "en", "strength": 2 } }).await;
    server
        .insert("d.people", [rawdoc! { "name": "ann", "age": 1 }, rawdoc! { "name": "ANN", "age": 2 }])
        .await;
    cli.json(&["backup", "--uri", uri]).await;
    let by_name = r#"{"$or": [{"name": {"$in": ["ann"]}}]}"#;
    assert_says(&restore(&cli, 4, uri, &["--rename", "d.*=e.*", "--query", by_name]).await, &["collation"]);
    assert!(cli.fails(4, &["export", "--out", "file", "--query", by_name]).await.contains("collation"));
    assert_eq!(
        restore(&cli, 0, uri, &["--rename", "d.*=e.*", "--query", r#"{"age": 2}"#]).await["documents"],
        1
    );
    server.wipe().await;
}

async fn encrypted_collections_take_their_state(server: &Deployment) {
    let (cli, uri) = (cli(), server.uri());
    for name in ["enxcol_.people.esc", "enxcol_.people.ecoc"] {
        server
            .run("hr", doc! { "create": name, "clusteredIndex": { "key": { "_id": 1 }, "unique": true } })
            .await;
    }
    let key = Binary::from_uuid(Uuid::new());
    let field =
        doc! { "path": "ssn", "bsonType": "string", "keyId": key, "queries": { "queryType": "equality" } };
    server.run("hr", doc! { "create": "people", "encryptedFields": { "fields": [field] } }).await;
    server.insert("hr.enxcol_.people.esc", [rawdoc! { "_id": 1 }]).await;
    server.insert("encryption.__keyVault", numbered(1)).await;
    cli.json(&["backup", "--uri", uri]).await;
    assert_eq!(cli.json(&["drill"]).await["ok"], true);

    server.wipe().await;
    let flags = ["--include", "hr.people", "--rename", "hr.people=copy.staff", "--query", r#"{"a": 5}"#];
    assert_says(&restore(&cli, 0, uri, &flags).await["omissions"], &["the key vault encryption.__keyVault"]);
    assert_eq!(namespaces(server).await, ["copy.enxcol_.staff.ecoc", "copy.enxcol_.staff.esc", "copy.staff"]);
    assert_eq!(count(server, "copy.enxcol_.staff.esc").await, 1);
    server.wipe().await;
    restore(&cli, 0, uri, &["--exclude", "hr.people"]).await;
    assert_eq!(namespaces(server).await, ["encryption.__keyVault"]);
    server.wipe().await;
}

async fn search_indexes_are_made_or_listed(server: &Deployment) {
    let (cli, uri) = (cli(), server.uri());
    dump(&cli, "d.c", serde_json::json!({}), numbered(1));
    let index = rawdoc! { "name": "words", "definition": { "mappings": { "dynamic": true } } };
    import_changed(&cli, |manifest| manifest.sets[0].collections[0].search_indexes = vec![index]).await;
    let listed = ["the search index words of d.c"];
    assert_says(&cli.json(&["export", "--out", "archive"]).await["omissions"], &listed);
    assert_says(&restore(&cli, 0, uri, &["--dry-run"]).await["omissions"], &listed);

    // A server with the service says that the probe's collection is missing. This one says so of the real one too.
    let fault = doc! { "failCommands": ["createSearchIndexes"], "errorCode": 26 };
    server.fail_point("failCommand", "alwaysOn", fault).await;
    let report = restore(&cli, 3, uri, &[]).await;
    assert_says(&report["problems"], &["cannot make the search index words of d.c"]);
    assert_eq!((&report["omissions"], count(server, "d.c").await), (&serde_json::json!([]), 1));
    server.fail_point("failCommand", "off", doc! {}).await;
    server.wipe().await;
}

async fn the_submitter_hears_of_omissions(server: &Deployment) {
    let (cli, uri) = (cli(), server.uri());
    let index = serde_json::json!({ "name": "ttl", "key": { "at": 1 }, "expireAfterSeconds": 1 });
    dump(
        &cli,
        "d.c",
        serde_json::json!({ "indexes": [index] }),
        [rawdoc! { "_id": 1, "at": bson::DateTime::from_millis(0) }],
    );
    cli.json(&["import", "dump"]).await;
    let _agent = cli.spawn(&["agent", "--uri", uri]);
    let has_agent = async || cli.run(&["status", "--json", "--uri", uri]).await.stdout.contains("\"pid\"");
    wait_until("the agent", has_agent).await;
    let elsewhere = with_database(uri, "staging");
    assert!(cli.fails(4, &["submit", "--uri", &elsewhere, "restore"]).await.contains("--rename"));
    let said = cli.text(&["submit", "--uri", uri, "--wait", "restore"]).await;
    assert!(said.contains("held off") && said.contains("expireAfterSeconds"), "{said}");
}
