//! Every document, option and index comes back as it was.

use bson::{doc, rawdoc};
use tidemark_testbed::{Deployment, assert_same, documents, namespaces, zoo};

use crate::{cli, count, load_orders};

#[tokio::test]
async fn the_zoo_comes_back_at_every_consistency() {
    let (source, target) = tokio::join!(Deployment::replica_set(1), Deployment::standalone());
    tokio::join!(zoo::load(&source), load_orders(&source, 12_000));
    let cli = cli();
    for consistency in ["oplog", "snapshot", "none"] {
        let backup = cli.json(&["backup", "--uri", source.uri(), "--consistency", consistency]).await;
        assert_eq!(backup["consistency"], consistency);
        assert_eq!(backup["point"].is_null(), consistency == "none");
        target.wipe().await;
        let restore =
            cli.json(&["restore", "--uri", target.uri(), "--backup", backup["id"].as_str().unwrap()]).await;
        assert_eq!(restore["documents"], backup["documents"]);
        assert_same(&source, &target).await;
    }

    let shown = cli.json(&["show", &cli.backups().await[0]]).await;
    let orders = shown["contents"]
        .as_array()
        .unwrap()
        .iter()
        .find(|entry| entry["namespace"] == "shop.orders")
        .unwrap();
    assert_eq!(orders["documents"], 12_000);
    assert_eq!(orders["indexes"], serde_json::json!(["_id_", "newest"]));
    assert_eq!(cli.backups().await.len(), 3);
}

#[tokio::test]
async fn a_standalone_is_copied_with_a_warning_and_a_full_target_is_refused() {
    let (source, target) = tokio::join!(Deployment::standalone(), Deployment::replica_set(1));
    zoo::load(&source).await;
    assert_columns_give_back(&source).await;
    let cli = cli();
    let backup = cli.exits(0, &["backup", "--uri", source.uri()]).await;
    assert!(backup.stderr.contains("not of one moment"), "{}", backup.stderr);
    let restore = ["restore", "--uri", target.uri()];
    cli.text(&restore).await;
    assert_same(&source, &target).await;

    target.insert("zoo.ids", [rawdoc! { "_id": "the target's own" }]).await;
    target.insert("zoo.extra", [rawdoc! {}]).await;
    let before = count(&target, "zoo.ids").await;
    assert!(cli.fails(4, &restore).await.contains("--drop"));
    let unconfirmed = cli.fails(4, &[&restore[..], &["--drop"]].concat()).await;
    assert!(unconfirmed.contains("--yes") && unconfirmed.contains("zoo-names."), "{unconfirmed}");
    assert_eq!(count(&target, "zoo.ids").await, before);

    let report = cli.json(&[&restore[..], &["--drop", "--yes"]].concat()).await;
    assert_eq!(report["target_only"], serde_json::json!(["zoo.extra"]));
    target.run("zoo", doc! { "drop": "extra" }).await;
    assert_same(&source, &target).await;
}

/// Small batches split each of these into many parts, whose edges must meet exactly.
#[tokio::test]
async fn split_collections_lose_and_double_nothing() {
    let (source, target) = tokio::join!(Deployment::replica_set(1), Deployment::standalone());
    let pad = "x".repeat(900);
    let mixed = |n: i32| match n % 3 {
        0 => rawdoc! { "_id": n, "pad": &*pad },
        1 => rawdoc! { "_id": format!("Key {n}"), "pad": &*pad },
        _ => rawdoc! { "_id": { "n": n }, "pad": &*pad },
    };
    source
        .run("big", doc! { "create": "collated", "collation": { "locale": "en", "numericOrdering": true } })
        .await;
    let mut names = vec!["big.plain", "big.collated"];
    if source.version() >= (6, 0) {
        source
            .run(
                "big",
                doc! { "create": "clustered", "clusteredIndex": { "key": { "_id": 1 }, "unique": true } },
            )
            .await;
        names.push("big.clustered");
    }
    for name in names {
        source.insert(name, (0..24_000).map(mixed)).await;
    }
    let holes = doc! { "q": { "_id": { "$gt": 3000, "$lt": 15_000 } }, "limit": 0 };
    source.run("big", doc! { "delete": "plain", "deletes": [holes] }).await;
    source
        .run("big", doc! { "create": "series", "timeseries": { "timeField": "at", "metaField": "sensor" } })
        .await;
    let reading = |n: i32| rawdoc! { "at": bson::DateTime::from_millis(n.into()), "sensor": n, "pad": &*pad };
    source.insert("big.series", (0..4000).map(reading)).await;

    let cli = cli();
    cli.text(&["backup", "--uri", source.uri(), "--limit-rate", "9MiB"]).await;
    cli.text(&["restore", "--uri", target.uri(), "--memory", "16MiB"]).await;
    assert_same(&source, &target).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn the_oldest_version_restores_onto_the_newest() {
    let builder = Deployment::builder;
    let (source, target) =
        tokio::join!(builder().oldest_version().replica_set(1), builder().newest_version().replica_set(1));
    zoo::load(&source).await;
    let cli = cli();
    cli.text(&["backup", "--uri", source.uri()]).await;
    cli.text(&["restore", "--uri", target.uri()]).await;
    // A newer server adds defaults of its own to some options, so only the documents are compared.
    for namespace in tidemark_testbed::namespaces(&source).await {
        let read = async |deployment| {
            let mut documents = tidemark_testbed::documents(deployment, &namespace, None).await;
            documents.sort_by(|a, b| a.as_bytes().cmp(b.as_bytes()));
            documents
        };
        assert!(read(&source).await == read(&target).await, "{namespace} differs");
    }
}

/// Most of the zoo's collections are too small for a backup to choose columns, so this asks for them.
async fn assert_columns_give_back(deployment: &Deployment) {
    let (mut tried, mut taken, mut decoded) = (0, 0, Vec::new());
    for namespace in namespaces(deployment).await {
        let documents = documents(deployment, &namespace, None).await;
        let each: Vec<_> = documents.iter().map(|document| document.as_bytes()).collect();
        let small: Vec<_> =
            each.iter().copied().filter(|document| document.len() < 10_000).take(100).collect();
        let alone = small.iter().flat_map(|document| [document.to_vec(), document.repeat(30)]);
        for content in alone.chain([each.concat(), small.concat().repeat(3)]) {
            tried += 1;
            if let Some(stored) = tidemark_codec::encode_as_columns(&content) {
                tidemark_codec::decode(&stored, content.len(), &mut decoded).unwrap();
                assert!(decoded == content, "{namespace}");
                taken += 1;
            }
        }
    }
    assert!(taken > 100 && taken > tried * 3 / 4, "columns took {taken} of {tried}");
}
