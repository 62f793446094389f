//! A key pattern, two chunk bounds and documents: the order and hash of values, and who owns what.

use bson::{RawDocumentBuf, doc};
use tidemark_history::routing::Ownership;
use tidemark_model::{Chunk, Sharding, order, raw};

use super::{documents, every_type, stream};

const VALUES_MAX: usize = 24;

pub fn check(input: &[u8]) {
    let documents = documents(input);
    let values: Vec<_> =
        documents.iter().rev().flat_map(|one| raw::elements(one).flatten()).take(VALUES_MAX).collect();
    for &a in &values {
        let _ = order::hash(a);
        for &b in &values {
            if let (Ok(forth), Ok(back)) = (order::compare(a, b), order::compare(b, a)) {
                assert_eq!(forth, back.reverse(), "{a:?} and {b:?}");
            }
        }
    }

    let [key, low, high, documents @ ..] = &documents[..] else { return };
    let owned = |bytes: &[u8]| RawDocumentBuf::from_bytes(bytes.to_vec()).unwrap();
    let chunks = [(key, low, "a"), (low, high, "b"), (high, key, "a")].map(|(min, max, shard)| Chunk {
        min: owned(min),
        max: owned(max),
        shard: shard.into(),
        bytes: 0,
    });
    let sharding = Sharding { key: owned(key), unique: false, chunks: chunks.into(), zones: Vec::new() };
    let (Ok(a), Ok(b)) = (Ownership::new(&sharding, "a"), Ownership::new(&sharding, "b")) else { return };
    for document in documents {
        assert!(
            !matches!((a.owns(document), b.owns(document)), (Ok(false), Ok(false))),
            "no shard owns a document"
        );
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let layouts = [
        [doc! { "double": 1 }, doc! { "double": 1_i64 }, doc! { "double": "z" }],
        [doc! { "decimal": "hashed" }, doc! { "decimal": -5_i64 }, doc! { "decimal": 5_i64 }],
        [
            doc! { "text": 1, "a.b": 1 },
            doc! { "text": "t", "a.b": { "c": 1 } },
            doc! { "text": "t", "a.b": true },
        ],
    ];
    let documents = [doc! { "text": "t", "a": { "b": { "c": 1.0 } } }, every_type()];
    layouts.map(|layout| stream(layout.into_iter().chain(documents.clone()))).into()
}
