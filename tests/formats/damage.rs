//! A dump that is not whole never becomes a backup.

use std::fs;
use std::io::Cursor;

use bson::rawdoc;
use tidemark::{Context, ErrorKind, ImportOptions, ImportSource, OpenOptions, Repository};
use tidemark_testbed::{Cli, Deployment};

use crate::{assert_says, cli, imported, tool};

#[tokio::test]
async fn damaged_dumps_are_refused_with_the_place() {
    let (cli, source) = (cli(), Deployment::standalone().await);
    for name in ["shop.orders", "shop.stock"] {
        source.insert(name, (0..3).map(|n| rawdoc! { "_id": n, "note": format!("{name} {n}") })).await;
    }
    for arguments in [&["--archive=archive"][..], &["--archive=archive.gz", "--gzip"], &["--out=dump"]] {
        tool(&cli, "mongodump", &source, &[arguments, &["--db=shop"]].concat()).await;
    }
    assert_says(&cli.fails(1, &["import", "absent"]).await, "cannot read absent");
    assert!(!cli.repo().exists());

    archives(&cli).await;
    every_cut(&cli).await;
    folders(&cli).await;
    assert_eq!(cli.backups().await, [""; 0]);
    imported(&cli, &["dump", "--exclude", "shop.orders"]).await;
}

async fn archives(cli: &Cli) {
    let mut bytes = fs::read(cli.folder().join("archive")).unwrap();
    let refusal = async |status, content: &[u8]| {
        fs::write(cli.folder().join("bad"), content).unwrap();
        cli.fails(status, &["import", "bad"]).await
    };
    let text = bytes.windows(12).position(|window| window == b"shop.stock 1").unwrap();
    let document = text + 13 + 1 - rawdoc! { "_id": 1, "note": "shop.stock 1" }.as_bytes().len();
    let cut = refusal(3, &bytes[..text]).await;
    assert_says(&cut, &format!("bad is damaged at byte {document}: it is cut short"));
    assert_says(&cut, "shop.stock");

    bytes[text] ^= 1;
    assert_says(
        &refusal(3, &bytes).await,
        "the documents of shop.stock, which end here, fail their checksum",
    );
    bytes[document + 3] = 0x7F;
    assert_says(&refusal(3, &bytes).await, &format!("at byte {document}: a document claims a length"));
    assert_says(&refusal(3, b"").await, "it is empty");
    assert_says(&refusal(4, br#"{"_id": 1}"#).await, "bad is not a mongodump archive");
}

async fn every_cut(cli: &Cli) {
    let mut open = OpenOptions::default();
    open.create = true;
    let repository = Repository::open(cli.repo().to_str().unwrap(), &open).await.unwrap();
    for (name, step) in [("archive", 1), ("archive.gz", 7)] {
        let bytes = fs::read(cli.folder().join(name)).unwrap();
        // The cuts between two blocks lie near the end.
        for length in (bytes.len().saturating_sub(500).max(4)..bytes.len()).rev().step_by(step) {
            let source = ImportSource::Stream(Box::new(Cursor::new(bytes[..length].to_vec())));
            let outcome = repository.import(source, &ImportOptions::default(), &Context::default()).await;
            assert_eq!(
                outcome.err().map(|error| error.kind()),
                Some(ErrorKind::Damaged),
                "{length} bytes of {name}"
            );
        }
    }
}

async fn folders(cli: &Cli) {
    let path = |name: &str| cli.folder().join("dump/shop").join(name);
    let (documents, metadata) =
        (fs::read(path("orders.bson")).unwrap(), fs::read(path("orders.metadata.json")).unwrap());
    let refusal = async |status| cli.fails(status, &["import", "dump"]).await;

    fs::write(path("orders.metadata.json"), &metadata[..metadata.len() - 9]).unwrap();
    assert_says(&refusal(3).await, "orders.metadata.json is damaged");
    fs::write(path("orders.metadata.json"), metadata).unwrap();

    fs::write(path("orders.bson"), &documents[..documents.len() - 1]).unwrap();
    assert_says(&refusal(3).await, &format!("orders.bson is damaged at byte {}", documents.len() / 3 * 2));

    fs::write(path("orders.bson.gz"), "from another dump").unwrap();
    assert_says(&refusal(4).await, "two dumps");
    fs::remove_file(path("orders.bson.gz")).unwrap();

    fs::remove_file(path("orders.bson")).unwrap();
    assert_says(&refusal(3).await, "the documents of shop.orders are missing");

    fs::create_dir(cli.folder().join("empty")).unwrap();
    assert_says(&cli.fails(4, &["import", "empty"]).await, "holds no dump");
}
