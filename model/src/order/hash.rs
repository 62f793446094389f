//! The hash of hashed indexes and hashed shard keys.

use md5::{Digest, Md5};

use super::{Number, code_and_scope, deeper, rank};
use crate::Result;
use crate::raw::{self, Element, kind};

/// The seed that starts the input, and also the mark that ends a document in it.
const ZERO: [u8; 4] = [0; 4];

/// What `$toHashedIndexKey` gives for the value; its own name plays no part.
pub fn hash(value: Element<'_>) -> Result<i64> {
    let mut md5 = Md5::new();
    md5.update(ZERO);
    md5.update(rank(value.kind).to_le_bytes());
    feed(&mut md5, value, 0)?;
    Ok(u128::from_le_bytes(md5.finalize().into()) as i64)
}

fn feed(md5: &mut Md5, value: Element<'_>, depth: usize) -> Result<()> {
    match value.kind {
        kind::DOUBLE | kind::INT32 | kind::INT64 | kind::DECIMAL => {
            md5.update(Number::of(value)?.for_hash().to_le_bytes());
        }
        kind::DOCUMENT | kind::ARRAY => feed_fields(md5, value.value, depth)?,
        kind::CODE_WITH_SCOPE => {
            let (code, scope) = code_and_scope(value)?;
            md5.update(&code[4..]);
            feed_fields(md5, scope, depth)?;
        }
        _ => md5.update(value.value),
    }
    Ok(())
}

fn feed_fields(md5: &mut Md5, document: &[u8], depth: usize) -> Result<()> {
    let depth = deeper(depth)?;
    for field in raw::elements(document) {
        let field = field?;
        md5.update(rank(field.kind).to_le_bytes());
        md5.update(field.name);
        md5.update([0]);
        feed(md5, field, depth)?;
    }
    md5.update(ZERO);
    Ok(())
}
