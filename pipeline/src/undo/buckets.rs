//! Conditional writes of a time series' buckets. From MongoDB 8.3, an expression cannot hold their columns.

use bson::raw::cstr;
use bson::{RawDocumentBuf, rawdoc};
use tidemark_model::Result;
use tidemark_model::raw::{self, Element};

pub(super) fn delete_if_unchanged(live: &[u8]) -> Result<RawDocumentBuf> {
    Ok(rawdoc! { "q": filter(live)?, "limit": 1 })
}

pub(super) fn replace_if_unchanged(live: &[u8], new: &[u8]) -> Result<RawDocumentBuf> {
    Ok(rawdoc! { "q": filter(live)?, "u": raw::to_owned(new)? })
}

/// A write to a bucket changes its metadata, its count and bounds in `control`, or its size.
fn filter(live: &[u8]) -> Result<RawDocumentBuf> {
    let mut filter = rawdoc! { "$expr": { "$eq": [{ "$bsonSize": "$$ROOT" }, live.len() as i64] } };
    for name in [cstr!("_id"), cstr!("control"), cstr!("meta")] {
        if let Some(value) = raw::field(live, name.as_str())? {
            filter.append(name, raw::document_of([Ok(Element { name: b"$eq", ..value })])?);
        }
    }
    Ok(filter)
}
