//! Dumps as people hand them over: one file of them, renamed, repacked, or with other files mixed in.

use std::fs;
use std::io::Write;

use bson::rawdoc;
use serde_json::{Value, json};
use tidemark_testbed::Cli;

use crate::{assert_says, cli, imported};

const METADATA: &str = r#"{"indexes": [{"v": 2, "key": {"a": 1}, "name": "by_a"}]}"#;

fn write(cli: &Cli, name: &str, content: impl AsRef<[u8]>) {
    let path = cli.folder().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

fn documents() -> Vec<u8> {
    (0..3).flat_map(|id| rawdoc! { "_id": id }.into_bytes()).collect()
}

/// Imports, and gives each collection's name, count and indexes.
async fn contents(cli: &Cli, path: &str) -> Value {
    let shown = cli.json(&["show", &imported(cli, &[path]).await]).await;
    let collections = shown["contents"].as_array().unwrap().iter();
    collections.map(|found| json!([found["namespace"], found["documents"], found["indexes"]])).collect()
}

fn orders() -> Value {
    json!([["shop.orders", 3, ["_id_", "by_a"]]])
}

#[tokio::test]
async fn one_file_brings_its_collection_and_no_other() {
    let cli = cli();
    for name in ["orders", "other"] {
        write(&cli, &format!("shop/{name}.bson"), documents());
        write(&cli, &format!("shop/{name}.metadata.json"), METADATA);
    }
    assert_eq!(contents(&cli, "shop/orders.bson").await, orders());
    assert_eq!(contents(&cli, "shop/orders.metadata.json").await, orders());

    cli.text(&["export", "--out", "archive.bson", "--backup", &cli.backups().await[0]]).await;
    assert_eq!(contents(&cli, "archive.bson").await, orders());
    write(&cli, "dump/oplog.bson", documents());
    assert_says(&cli.fails(4, &["import", "dump/oplog.bson"]).await, "give the folder");
    write(&cli, "shop/unwritten.bson", "");
    assert_says(&cli.fails(3, &["import", "shop/unwritten.bson"]).await, "empty");
}

#[tokio::test]
async fn extensions_have_any_case_and_zstd_any_window() {
    let cli = cli();
    let mut packer = zstd::Encoder::new(Vec::new(), 1).unwrap();
    packer.window_log(30).unwrap();
    packer.write_all(&documents()).unwrap();
    let packed = packer.finish().unwrap();
    assert!(zstd::decode_all(&packed[..]).is_err(), "the default decoder takes this window");
    write(&cli, "dump/shop/orders.BSON.Zst", packed);
    write(&cli, "dump/shop/orders.Metadata.JSON", METADATA);
    assert_eq!(contents(&cli, "dump").await, orders());
    assert_eq!(contents(&cli, "dump/shop/orders.BSON.Zst").await, orders());
}

#[tokio::test]
async fn all_that_is_skipped_is_named() {
    let cli = cli();
    write(&cli, "dump/shop/orders.bson", documents());
    write(&cli, "dump/prelude.json", "{}");
    for name in ["notes.txt", "shop/stock.bson.xz", "shop/old/orders.bson", "json/orders.json"] {
        write(&cli, &format!("dump/{name}"), "x");
    }
    let report = cli.json(&["import", "dump"]).await;
    let omissions = report["omissions"].as_array().unwrap().iter();
    let names: Vec<_> = omissions.map(|text| text.as_str().unwrap().split(',').next().unwrap()).collect();
    assert_eq!(names, ["dump/notes.txt", "dump/json", "dump/shop/stock.bson.xz", "dump/shop/old"]);
}

#[tokio::test]
async fn a_folder_that_cannot_name_a_database_is_refused_with_the_fix() {
    let cli = cli();
    write(&cli, "shop 2026.03.01/orders.bson", documents());
    for path in ["shop 2026.03.01", "shop 2026.03.01/orders.bson"] {
        assert_says(&cli.fails(4, &["import", path]).await, "mv 'shop 2026.03.01' DATABASE");
    }
}

#[tokio::test]
async fn metadata_has_a_limit_that_follows_the_memory() {
    let cli = cli();
    let metadata = |bytes| json!({ "options": { "validator": { "note": "x".repeat(bytes) } } }).to_string();
    write(&cli, "shop/orders.bson", documents());
    write(&cli, "shop/orders.metadata.json", metadata(3 << 20));
    assert_says(&cli.fails(4, &["import", "shop"]).await, "limit of 2048 KiB");
    let id = imported(&cli, &["shop", "--memory", "512MiB"]).await;
    cli.text(&["export", "--out", "archive", "--backup", &id]).await;
    assert_says(&cli.fails(4, &["import", "archive"]).await, "raise --memory");

    for number in 0..40 {
        write(&cli, &format!("many/c{number}.bson"), "");
        write(&cli, &format!("many/c{number}.metadata.json"), metadata(500 << 10));
    }
    assert_says(&cli.fails(4, &["import", "many", "--memory", "8MiB"]).await, "limit of 16 MiB");
}
