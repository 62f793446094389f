//! One module for each parser. Its `check` panics if an input breaks a promise; its `seeds` are sound inputs.
//!
//! A parser may refuse any input. It may not panic, hang, or give something malformed for something sound.

pub mod codec_decoder;
pub mod codec_round_trip;
pub mod diffs;
pub mod dumps;
pub mod frames;
pub mod manifests;
mod mutation;
pub mod oplog_entries;
pub mod points;
pub mod shard_keys;

use bson::{Binary, Bson, DateTime, Document, Timestamp, doc, oid::ObjectId, spec::BinarySubtype};
pub use mutation::mutate;
use tidemark_model::raw;

/// The whole documents that `input` starts with.
fn documents(mut input: &[u8]) -> Vec<&[u8]> {
    let mut found = Vec::new();
    while let Ok((document, rest)) = raw::split_document(input) {
        found.push(document);
        input = rest;
    }
    found
}

fn stream(documents: impl IntoIterator<Item = Document>) -> Vec<u8> {
    documents.into_iter().flat_map(|document| document.to_vec().unwrap()).collect()
}

/// Whether every length is right, at every depth.
fn is_framed(document: &[u8]) -> bool {
    raw::split_document(document).is_ok_and(|(_, rest)| rest.is_empty())
        && raw::elements(document)
            .all(|element| element.is_ok_and(|element| element.as_document().is_none_or(is_framed)))
}

fn binary(subtype: u8, bytes: &[u8]) -> Binary {
    Binary { subtype: BinarySubtype::from(subtype), bytes: bytes.into() }
}

/// Values for mutations to draw on.
fn every_type() -> Document {
    let scoped = bson::JavaScriptCodeWithScope { code: "f()".into(), scope: doc! { "x": 1 } };
    doc! {
        "double": 1.5, "text": "t", "list": [1_i64, { "in": null }], "binary": binary(2, b"old"),
        "undefined": Bson::Undefined, "id": ObjectId::from_bytes([1; 12]), "yes": true,
        "date": DateTime::from_millis(-1), "symbol": Bson::Symbol("s".into()), "scoped": scoped,
        "regex": bson::Regex { pattern: bson::cstr!("^a").into(), options: bson::cstr!("i").into() },
        "time": Timestamp { time: 1, increment: 2 }, "decimal": "1.50".parse::<bson::Decimal128>().unwrap(),
        "min": Bson::MinKey, "max": Bson::MaxKey,
    }
}
