use bson::{doc, rawdoc};
use tidemark::{Comparison, Context, DifferenceKind, OpenOptions, Repository, Selection, VerifyOptions};
use tidemark_testbed::{Cli, Deployment, traffic, zoo};

use crate::cli;

async fn compare(
    cli: &Cli,
    deployment: &Deployment,
    options: &VerifyOptions,
    context: &Context,
) -> Comparison {
    let repository = Repository::open(cli.repo().to_str().unwrap(), &OpenOptions::default()).await.unwrap();
    let deployment = tidemark::Deployment::connect(deployment.uri()).await.unwrap();
    repository.compare(&deployment, options, context).await.unwrap()
}

fn lines(comparison: &Comparison) -> Vec<String> {
    assert_eq!(comparison.ok, comparison.differences.is_empty());
    comparison.differences.iter().map(ToString::to_string).collect()
}

#[tokio::test]
async fn each_kind_of_difference_is_named() {
    let (cli, source) = (cli(), Deployment::standalone().await);
    let (mut options, context) = (VerifyOptions::default(), Context::default());
    zoo::load(&source).await;
    let backup = cli.json(&["backup", "--uri", source.uri()]).await;
    let same = compare(&cli, &source, &options, &context).await;
    assert_eq!((lines(&same), same.documents), (vec![], backup["documents"].as_u64().unwrap()));

    let mut capped = tidemark_testbed::documents(&source, "zoo.capped", None).await;
    capped.swap(3, 4);
    for command in [
        doc! { "delete": "indexed", "deletes": [{ "q": { "_id": 7 }, "limit": 1 }] },
        // The same number in another type.
        doc! { "update": "indexed", "updates": [{ "q": { "_id": 8 }, "u": { "$set": { "z": 8.0 } } }] },
        doc! { "insert": "indexed", "documents": [{ "_id": "new", "z": -1 }] },
        doc! { "dropIndexes": "indexed", "index": "plane" },
        doc! { "createIndexes": "indexed", "indexes": [{ "name": "more", "key": { "more": 1 } }] },
        doc! { "collMod": "indexed", "index": { "name": "expiry", "expireAfterSeconds": 60 } },
        doc! { "collMod": "validated", "validationAction": "warn" },
        doc! { "drop": "empty" },
        doc! { "create": "added" },
        doc! { "drop": "dangling view" },
        doc! { "create": "dangling view" },
        doc! { "drop": "capped" },
        doc! { "create": "capped", "capped": true, "size": 1 << 16, "max": 40 },
        doc! { "insert": "series", "documents": [{ "at": bson::DateTime::now(), "sensor": "new" }] },
    ] {
        source.run("zoo", command).await;
    }
    source.insert("zoo.capped", capped).await;
    let mut found = lines(&compare(&cli, &source, &options, &context).await);
    // Servers differ in the type that they keep these in.
    let expiry = found.iter().position(|line| line.contains("expireAfterSeconds of the index expiry is"));
    found.remove(expiry.unwrap());
    let bucket = found.remove(found.len() - 2);
    assert!(bucket.starts_with("zoo.series: 1 bucket is not in the backup"), "{bucket}");
    assert_eq!(
        found,
        [
            "zoo.added: not in the backup",
            "zoo.capped: the documents are in another order",
            "zoo.dangling view: it is a view in the backup and a collection in the deployment",
            "zoo.empty: missing from the deployment",
            "zoo.indexed: the index plane is missing from the deployment",
            "zoo.indexed: the index more is not in the backup",
            "zoo.indexed: 1 document is missing from the deployment (_id 7)",
            "zoo.indexed: 1 document is changed (_id 8)",
            r#"zoo.indexed: 1 document is not in the backup (_id "new")"#,
            r#"zoo.validated: validationAction is "error" in the backup and "warn" in the deployment"#,
        ]
    );

    options.ignore_expiry = true;
    assert_eq!(compare(&cli, &source, &options, &context).await.differences.len(), found.len() + 1);
    options.selection = Selection::new(&["zoo-names", "zoo.values"], &[]).unwrap();
    assert!(compare(&cli, &source, &options, &context).await.ok);
}

#[tokio::test]
async fn more_differences_than_memory_holds_give_a_lower_bound() {
    const COUNT: u64 = 20_000;
    let (cli, source) = (cli(), Deployment::standalone().await);
    source.insert("shop.orders", (0..COUNT as i32).map(|n| rawdoc! { "_id": n, "n": 0 })).await;
    cli.json(&["backup", "--uri", source.uri()]).await;
    source
        .run(
            "shop",
            doc! { "update": "orders", "updates": [{ "q": {}, "u": { "$inc": { "n": 1 } }, "multi": true }] },
        )
        .await;
    for (memory_bytes, is_exact) in [(256 << 20, true), (1 << 20, false)] {
        let context = Context::default().with_memory(memory_bytes);
        let comparison = compare(&cli, &source, &VerifyOptions::default(), &context).await;
        let [difference] = &comparison.differences[..] else { panic!("{comparison:?}") };
        assert_eq!((difference.kind, difference.ids.len()), (DifferenceKind::ChangedDocuments, 10));
        assert_eq!(difference.documents == COUNT, is_exact);
        assert_eq!(difference.message.starts_with("at least"), !is_exact);
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn a_sharded_cluster_is_compared_and_drilled_without_its_orphans() {
    let (cli, source) = (cli(), Deployment::sharded(2).await);
    let (options, context) = (VerifyOptions::default(), Context::default());
    traffic::prepare(&source).await;
    cli.json(&["backup", "--uri", source.uri()]).await;
    let same = compare(&cli, &source, &options, &context).await;
    assert_eq!(lines(&same), [""; 0]);
    assert_eq!(same.documents, (traffic::ACCOUNTS + traffic::PROFILES + 80) as u64);
    assert_eq!(cli.json(&["drill"]).await["documents"], same.documents);

    source.run("app", doc! { "delete": "archive", "deletes": [{ "q": { "_id": 60 }, "limit": 1 }] }).await;
    let found = lines(&compare(&cli, &source, &options, &context).await);
    assert_eq!(found, ["app.archive: 1 document is missing from the deployment (_id 60)"]);
}
