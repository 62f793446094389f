//! What the flags of `restore` choose.

use bson::{DateTime, doc, rawdoc};
use serde_json::json;
use tidemark_testbed::{Deployment, definition, documents, format_point, namespaces};

use crate::{cli, count, load_orders};

#[tokio::test]
async fn filters_renames_dry_runs_and_expiry() {
    let server = Deployment::replica_set(1).await;
    load_orders(&server, 300).await;
    server.run("shop", doc! { "create": "open", "viewOn": "orders", "pipeline": [] }).await;
    server.insert("shop.cache", [rawdoc! { "at": DateTime::now() }]).await;
    let expiry = doc! { "name": "expiry", "key": { "at": 1 }, "expireAfterSeconds": 86_400 };
    server.run("shop", doc! { "createIndexes": "cache", "indexes": [expiry] }).await;
    server.insert("logs.lines", [rawdoc! {}]).await;
    let (cli, uri) = (cli(), server.uri());
    assert!(cli.fails(4, &["backup", "--uri", uri, "--include", "shpo"]).await.contains("shpo"));
    cli.text(&["backup", "--uri", uri, "--exclude", "logs"]).await;
    let original = namespaces(&server).await;
    cli.fails(4, &["restore", "--uri", uri, "--include", "shop.nothing"]).await;

    let copy = ["restore", "--uri", uri, "--rename", "shop.*=copy.*", "--exclude", "shop.cache"];
    let plan = cli.json(&[&copy[..], &["--dry-run"]].concat()).await;
    assert_eq!((&plan["dry_run"], &plan["documents"]), (&json!(true), &json!(300)));
    assert_eq!(namespaces(&server).await, original);
    cli.text(&copy).await;
    assert_eq!(documents(&server, "copy.orders", None).await, documents(&server, "shop.orders", None).await);
    assert_eq!(definition(&server, "copy.orders").await, definition(&server, "shop.orders").await);
    assert_eq!((count(&server, "copy.open").await, count(&server, "copy.cache").await), (300, 0));

    let merged = ["restore", "--uri", uri, "--rename", "shop.orders=x.one", "--rename", "shop.cache=x.one"];
    assert!(cli.fails(4, &merged).await.contains("x.one"));

    let cache = ["restore", "--uri", uri, "--include", "shop.cache", "--rename"];
    assert!(
        cli.exits(0, &[&cache[..], &["shop.cache=a.cache"]].concat()).await.stderr.contains("expiry (TTL)")
    );
    let report = cli.text(&[&cache[..], &["shop.cache=b.cache", "--no-expiry"]].concat()).await;
    assert!(report.contains("expireAfterSeconds"), "{report}");
    assert!(format!("{:?}", definition(&server, "a.cache").await).contains("expireAfterSeconds"));
    assert!(!format!("{:?}", definition(&server, "b.cache").await).contains("expireAfterSeconds"));
}

#[tokio::test]
async fn some_documents_go_back_into_a_collection_in_use() {
    let server = Deployment::replica_set(1).await;
    let user = |n: i32| rawdoc! { "_id": n, "mail": format!("{n}@example.com"), "plan": { "tier": n % 4 } };
    server.insert("app.users", (0..100).map(user)).await;
    let unique = doc! { "name": "mail", "key": { "mail": 1 }, "unique": true };
    server.run("app", doc! { "createIndexes": "users", "indexes": [unique] }).await;
    let (cli, uri) = (cli(), server.uri());
    let backup = cli.json(&["backup", "--uri", uri]).await;
    let delete = async |filter| {
        server.run("app", doc! { "delete": "users", "deletes": [{ "q": filter, "limit": 0 }] }).await
    };
    let set = async |id: i32, fields| {
        server
            .run(
                "app",
                doc! { "update": "users", "updates": [{ "q": { "_id": id }, "u": { "$set": fields } }] },
            )
            .await
    };
    let users = server.client().database("app").collection::<bson::Document>("users");

    let query = r#"{"plan.tier": {"$in": [1, 2]}, "_id": {"$lt": 40}}"#;
    assert_eq!(
        cli.json(&["restore", "--uri", uri, "--query", query, "--rename", "app.*=part.*"]).await["documents"],
        20
    );
    assert_eq!(count(&server, "part.users").await, 20);
    assert!(
        cli.fails(2, &["restore", "--uri", uri, "--query", r#"{"a": {"$regex": "x"}}"#])
            .await
            .contains("$regex")
    );

    delete(doc! { "_id": 99 }).await;
    set(5, doc! { "note": "last words" }).await;
    let before = format_point(server.now().await);
    delete(doc! { "_id": { "$lt": 10 } }).await;
    let after = format_point(server.now().await);
    set(50, doc! { "note": "newer" }).await;
    cli.text(&["follow", "--uri", uri, "--once"]).await;
    let report =
        cli.json(&["restore", "--uri", uri, "--include", "app", "--deleted-between", &before, &after]).await;
    assert_eq!((&report["documents"], count(&server, "app.users").await), (&json!(10), 99));
    assert_eq!(users.count_documents(doc! { "note": { "$in": ["last words", "newer"] } }).await.unwrap(), 2);

    delete(doc! { "_id": 60 }).await;
    set(61, doc! { "mail": "99@example.com" }).await;
    let missing =
        ["restore", "--uri", uri, "--backup", backup["id"].as_str().unwrap(), "--only-missing", "--json"];
    let report: serde_json::Value = serde_json::from_str(&cli.exits(3, &missing).await.stdout).unwrap();
    assert_eq!([&report["documents"], &report["clashes"], &report["already_present"]], [1, 1, 98]);
    assert_eq!(users.count_documents(doc! { "note": "newer" }).await.unwrap(), 1);
}

#[tokio::test]
async fn damage_stops_only_the_restores_that_need_it_and_before_any_drop() {
    let server = Deployment::standalone().await;
    // Noise is stored as it is, so it can be found in the pack.
    let noise = |seed: u64| {
        let mut bytes = vec![0; 200_000];
        rand::Rng::fill_bytes(
            &mut <rand::rngs::SmallRng as rand::SeedableRng>::seed_from_u64(seed),
            &mut bytes,
        );
        bson::Binary { subtype: bson::spec::BinarySubtype::Generic, bytes }
    };
    server.insert("files.sound", [rawdoc! { "data": noise(1) }]).await;
    server.insert("files.hurt", [rawdoc! { "data": noise(2) }]).await;
    let (cli, uri) = (cli(), server.uri());
    cli.text(&["backup", "--uri", uri]).await;
    let marker = &noise(2).bytes[100_000..100_032];
    let mut hurt = 0;
    for file in crate::files(&cli.repo()) {
        let mut content = std::fs::read(&file).unwrap();
        if let Some(at) = content.windows(marker.len()).position(|window| window == marker) {
            content[at] ^= 1;
            std::fs::remove_file(&file).unwrap();
            std::fs::write(&file, content).unwrap();
            hurt += 1;
        }
    }
    assert_eq!(hurt, 1);

    let error = cli.fails(3, &["restore", "--uri", uri, "--drop", "--yes"]).await;
    assert!(error.contains("hint:"), "{error}");
    assert_eq!(count(&server, "files.hurt").await, 1);
    cli.text(&["restore", "--uri", uri, "--include", "files.sound", "--rename", "files.*=copy.*"]).await;
    assert_eq!(documents(&server, "copy.sound", None).await, documents(&server, "files.sound", None).await);
}
