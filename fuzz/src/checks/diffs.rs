//! A document, and then updates that are applied to it in turn.

use std::sync::LazyLock;

use bson::{doc, rawdoc};
use tidemark_history::paths::changed_paths;
use tidemark_model::raw;
use tidemark_oplog::{apply_update, updated_paths};

use super::{binary, documents, every_type, is_framed, stream};

/// An update stops once it is past four times the largest document, which the item that it is writing can overshoot.
const RESULT_BYTES_MAX: usize = 5 * raw::DOCUMENT_BYTES_MAX;

static SEEDS: LazyLock<Vec<Vec<u8>>> = LazyLock::new(seeds);

pub fn check(input: &[u8]) {
    let documents = documents(input);
    let Some((first, updates)) = documents.split_first() else { return };
    let (mut document, is_sound) = (first.to_vec(), documents.iter().all(|document| is_framed(document)));
    let is_seed = SEEDS.iter().any(|seed| seed == input);
    for update in updates {
        let _paths = updated_paths(update);
        let mut out = Vec::new();
        if apply_update(&document, update, &mut out).is_err() {
            assert!(!is_seed, "a sound update was refused");
            return;
        }
        assert!(out.len() <= RESULT_BYTES_MAX, "an update made a document of {} bytes", out.len());
        assert!(!is_sound || is_framed(&out), "an update made a malformed document");
        assert!(out != document || !is_seed, "an update changed nothing");
        if let Ok(changes) = changed_paths(&document, &out) {
            assert_eq!(changes.is_empty(), document == out, "the changed paths miss a difference");
        }
        document = out;
    }
    if is_framed(first) {
        check_known_update(first);
    }
}

/// A fold that refused or garbled everything would pass the other checks.
fn check_known_update(value: &[u8]) {
    let wrap = |name: &[u8], value: &[u8]| {
        let mut out = Vec::new();
        let start = raw::open_document(&mut out);
        raw::push_element(&mut out, raw::kind::DOCUMENT, name, value);
        raw::close_document(&mut out, start);
        out
    };
    let diff = bson::RawDocumentBuf::from_bytes(wrap(b"u", &wrap(b"x", value))).unwrap();
    let mut out = Vec::new();
    let (document, update) = (rawdoc! { "x": 1 }, rawdoc! { "$v": 2, "diff": diff });
    apply_update(document.as_bytes(), update.as_bytes(), &mut out).unwrap();
    assert_eq!(out, wrap(b"x", value), "a field was not set to its new value");
}

pub fn seeds() -> Vec<Vec<u8>> {
    let document = doc! { "_id": 1, "a": [1, { "b": 2 }, [3]], "c": { "d": "e" }, "f": binary(0, b"bytes") };
    let updates = [
        doc! { "$v": 2, "diff": { "d": { "f": false }, "u": { "c": 1 }, "i": every_type() } },
        doc! { "$v": 2, "diff": { "sa": { "a": true, "l": 5, "u0": 7, "s1": { "u": { "b": 3 } }, "s2": { "a": true, "u2": 0 } } } },
        doc! { "$v": 2, "diff": { "b": { "f": { "o": 1, "d": binary(0, b"xy") } }, "sc": { "i": { "g": 1 } } } },
        doc! { "$v": 1, "$set": { "a.4.x": 1, "c.new": [] }, "$unset": { "a.0": true, "f": true } },
        doc! { "_id": 1.0, "whole": "new" },
    ];
    updates.map(|update| stream([document.clone(), update])).into()
}
