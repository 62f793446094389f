//! A document, and then updates that are applied to it in turn.

use bson::doc;
use tidemark_history::paths::changed_paths;
use tidemark_model::raw;
use tidemark_oplog::{apply_update, updated_paths};

use super::{binary, documents, every_type, is_framed, stream};

/// An update stops once it is past four times the largest document, which the item that it is writing can overshoot.
const RESULT_BYTES_MAX: usize = 5 * raw::DOCUMENT_BYTES_MAX;

pub fn check(input: &[u8]) {
    let documents = documents(input);
    let Some((first, updates)) = documents.split_first() else { return };
    let (mut document, is_sound) = (first.to_vec(), documents.iter().all(|document| is_framed(document)));
    for update in updates {
        let _paths = updated_paths(update);
        let mut out = Vec::new();
        if apply_update(&document, update, &mut out).is_err() {
            return;
        }
        assert!(out.len() <= RESULT_BYTES_MAX, "an update made a document of {} bytes", out.len());
        assert!(!is_sound || is_framed(&out), "an update made a malformed document");
        if let Ok(changes) = changed_paths(&document, &out) {
            assert_eq!(changes.is_empty(), document == out, "the changed paths miss a difference");
        }
        document = out;
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let document = doc! { "_id": 1, "a": [1, { "b": 2 }, [3]], "c": { "d": "e" }, "f": binary(0, b"bytes") };
    let updates = [
        doc! { "$v": 2, "diff": { "d": { "f": false }, "u": { "c": 1 }, "i": every_type() } },
        doc! { "$v": 2, "diff": { "sa": { "a": true, "l": 5, "u0": 7, "s1": { "u": { "b": 3 } }, "s2": { "a": true, "u2": 0 } } } },
        doc! { "$v": 2, "diff": { "b": { "f": [{ "o": 1, "d": binary(0, b"xy") }] }, "sc": { "i": { "g": 1 } } } },
        doc! { "$v": 1, "$set": { "a.4.x": 1, "c.new": [] }, "$unset": { "a.0": true, "f": true } },
        doc! { "_id": 1.0, "whole": "new" },
    ];
    updates.map(|update| stream([document.clone(), update])).into()
}
