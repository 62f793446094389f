//! From a backup to mongorestore and mongoimport.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use bson::{RawDocumentBuf, doc, rawdoc};
use tidemark_testbed::{Cli, Deployment, assert_same, documents, format_point, namespaces, zoo};

use crate::{assert_says, cli, create_accounts, imported, pipe, restore, take_accounts, tool};

const EXACTLY: [&str; 3] = ["--bypassDocumentValidation", "--keepIndexVersion", "--stopOnError"];

#[tokio::test]
async fn the_real_tools_load_the_zoo() {
    let (cli, (source, target)) = (cli(), tokio::join!(Deployment::replica_set(1), Deployment::standalone()));
    zoo::load(&source).await;
    source.insert(&format!("zoo-names.{}", "я".repeat(60)), [rawdoc! { "_id": 1 }]).await;
    cli.json(&["backup", "--uri", source.uri()]).await;

    let mut mongorestore = Command::new("mongorestore");
    pipe(
        &mut cli.command(&["export", "--out", "-", "--quiet"]),
        mongorestore.args(["--uri", target.uri(), "--archive"]).args(EXACTLY),
    );
    assert_same(&source, &target).await;

    target.wipe().await;
    cli.json(&["export", "--format", "directory", "--out", "folder", "--gzip"]).await;
    tool(&cli, "mongorestore", &target, &[&["--dir=folder", "--gzip"][..], &EXACTLY].concat()).await;
    assert_same(&source, &target).await;

    restore(&cli, &target, &imported(&cli, &["folder"]).await, &[]).await;
    assert_same(&source, &target).await;

    json_lines(&cli, &source, &target).await;
}

async fn json_lines(cli: &Cli, source: &Deployment, target: &Deployment) {
    let export = ["export", "--format", "jsonl", "--out"];
    let refusal = cli.fails(1, &[&export[..], &["values.jsonl", "--include", "zoo.values"]].concat()).await;
    assert_says(&refusal, "zoo.values with the _id 2: it holds text that is not UTF-8");
    assert!(!cli.folder().join("values.jsonl").exists());

    let values = r#"{"_id": {"$in": [0, "numbers", "ends", "code", "binary"]}}"#;
    cli.json(&[&export[..], &["values.jsonl", "--include", "zoo.values", "--query", values]].concat()).await;
    cli.json(&[&export[..], &["lines", "--include", "zoo.i*", "--include", "zoo.fs.*"]].concat()).await;
    target.wipe().await;
    for (name, file) in [
        ("values", "values.jsonl"),
        ("ids", "lines/zoo/ids.jsonl"),
        ("indexed", "lines/zoo/indexed.jsonl"),
        ("fs.chunks", "lines/zoo/fs.chunks.jsonl"),
    ] {
        tool(
            cli,
            "mongoimport",
            target,
            &["--db=zoo", "--collection", name, "--file", file, "--stopOnError"],
        )
        .await;
        let namespace = format!("zoo.{name}");
        let (saved, loaded) =
            (documents(source, &namespace, None).await, documents(target, &namespace, None).await);
        assert_eq!(loaded.len(), if name == "values" { 5 } else { saved.len() });
        // JSON has one NaN, and mongoimport's has other bits than ours.
        for document in loaded.into_iter().filter(|document| !document.get_f64("_id").is_ok_and(f64::is_nan))
        {
            assert!(saved.contains(&document), "{namespace} has changed: {document:?}");
        }
    }
}

fn order(n: i32) -> RawDocumentBuf {
    rawdoc! { "_id": n, "status": if n % 2 == 0 { "paid" } else { "open" }, "total": { "cents": n * 100 } }
}

#[tokio::test]
async fn any_point_is_written_with_filters_and_no_server() {
    let (cli, (source, target)) = (cli(), tokio::join!(Deployment::replica_set(1), Deployment::standalone()));
    source.insert("shop.orders", (0..10).map(order)).await;
    source.insert("shop.stock", [rawdoc! { "_id": "bolt" }]).await;
    source
        .run(
            "shop",
            doc! { "create": "paid", "viewOn": "orders", "pipeline": [{ "$match": { "status": "paid" } }] },
        )
        .await;
    create_accounts(&source).await;
    cli.json(&["backup", "--uri", source.uri()]).await;
    source.insert("shop.orders", (10..20).map(order)).await;
    let before = format_point(source.now().await);
    source.run("shop", doc! { "delete": "orders", "deletes": [{ "q": {}, "limit": 0 }] }).await;
    cli.json(&["follow", "--once", "--uri", source.uri()]).await;
    drop(source);

    let query = r#"{"status": {"$in": ["paid"]}, "total.cents": {"$gte": 600, "$lt": 1400}}"#;
    let filters = [
        "--exclude",
        "shop.stock",
        "--rename",
        "shop.orders=copy.sales",
        "--rename",
        "shop.*=copy.*",
        "--query",
        query,
    ];
    let report =
        cli.json(&[&["export", "--out", "part.gz", "--gzip", "--to", &before][..], &filters].concat()).await;
    assert_eq!((&report["point"], &report["documents"]), (&before.as_str().into(), &4.into()));
    tool(&cli, "mongorestore", &target, &["--archive=part.gz", "--gzip"]).await;
    assert_eq!(namespaces(&target).await, ["copy.paid", "copy.sales"]);
    for name in ["copy.paid", "copy.sales"] {
        let mut found = documents(&target, name, None).await;
        found.sort_by_key(|order| order.get_i32("_id").unwrap());
        assert_eq!(found, [6, 8, 10, 12].map(order));
    }

    let lines = cli.text(&["export", "--format", "jsonl", "--out", "-", "--include", "shop.stock"]).await;
    assert_eq!(lines, "{\"_id\":\"bolt\"}\n");

    for (format, option) in [("archive", "--archive=archive"), ("directory", "--dir=directory")] {
        target.wipe().await;
        cli.json(&["export", "--format", format, "--out", format, "--users"]).await;
        tool(&cli, "mongorestore", &target, &[option]).await;
        assert_eq!(namespaces(&target).await, ["shop.orders", "shop.paid", "shop.stock"]);
        assert!(documents(&target, "shop.orders", None).await.is_empty());
        take_accounts(&target).await;
    }

    mistakes_are_explained(&cli).await;
    damage_leaves_nothing_behind(&cli).await;
}

async fn mistakes_are_explained(cli: &Cli) {
    let kept = fs::read(cli.folder().join("archive")).unwrap();
    for (status, arguments, words) in [
        (4, &["--out", "archive"][..], "exists already"),
        (4, &["--out", "directory", "--format", "directory"], "exists already"),
        (2, &["--out", "-", "--format", "directory"], "cannot be written to a stream"),
        (2, &["--out", "-", "--format", "jsonl"], "holds one collection, and 2 are selected"),
        (2, &["--out", "-", "--json"], "both need stdout"),
        (2, &["--out", "new", "--query", r#"{"a": {"$where": 1}}"#], "$where"),
        (4, &["--out", "new", "--include", "shop.order"], "matches no collection"),
        (4, &["--out", "new", "--rename", "shop.orders=shop.stock"], "would be named"),
        (4, &["--out", "new", "--format", "directory", "--rename", "shop.*=/up.*"], "cannot be renamed"),
        (4, &["--out", "new", "--to", "1,1"], "not covered"),
        (1, &["--out", "absent/new"], "cannot create absent/new"),
    ] {
        assert_says(&cli.fails(status, &[&["export"], arguments].concat()).await, words);
    }
    assert!(!cli.folder().join("new").exists());
    assert_eq!(fs::read(cli.folder().join("archive")).unwrap(), kept);
}

async fn damage_leaves_nothing_behind(cli: &Cli) {
    for pack in files(&cli.repo()).into_iter().filter(|file| file.to_string_lossy().contains("/pack-")) {
        fs::write(&pack, vec![0; fs::metadata(&pack).unwrap().len() as usize]).unwrap();
    }
    // Each attempt adds its audit records to the repository.
    let exported =
        || Vec::from_iter(files(cli.folder()).into_iter().filter(|file| !file.starts_with(cli.repo())));
    let before = exported();
    for format in ["archive", "directory", "jsonl"] {
        cli.fails(3, &["export", "--format", format, "--out", "new"]).await;
        assert_eq!(exported(), before);
    }
}

fn files(path: &Path) -> Vec<PathBuf> {
    if path.is_file() {
        return vec![path.to_owned()];
    }
    let mut found: Vec<_> =
        fs::read_dir(path).unwrap().flat_map(|entry| files(&entry.unwrap().path())).collect();
    found.sort();
    found
}
