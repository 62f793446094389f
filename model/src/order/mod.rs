//! The server's order and hash of BSON values, with no collation.
//!
//! Both decide which shard owns a document, so they must equal the server's for every type.

mod hash;
mod number;

use std::cmp::Ordering;

pub use hash::hash;
use number::Number;

use crate::raw::{self, Element, NESTING_MAX, kind};
use crate::{Error, Result};

/// A type's place in the order. Values of one rank are compared with each other: all four kinds of
/// number, and strings with symbols.
#[inline]
pub fn rank(kind: u8) -> i32 {
    match kind {
        kind::MIN_KEY => -1,
        kind::NULL => 5,
        kind::DOUBLE | kind::INT32 | kind::INT64 | kind::DECIMAL => 10,
        kind::STRING | kind::SYMBOL => 15,
        kind::DOCUMENT => 20,
        kind::ARRAY => 25,
        kind::BINARY => 30,
        kind::OBJECT_ID => 35,
        kind::BOOLEAN => 40,
        kind::DATE => 45,
        kind::TIMESTAMP => 47,
        kind::REGEX => 50,
        kind::DB_POINTER => 55,
        kind::CODE => 60,
        kind::CODE_WITH_SCOPE => 65,
        kind::MAX_KEY => 127,
        _ => 0,
    }
}

/// Orders two values; their own names play no part. NaN equals NaN and is the least number.
#[inline]
pub fn compare(a: Element<'_>, b: Element<'_>) -> Result<Ordering> {
    compare_values(a, b, 0)
}

/// Orders two documents field by field: by rank, then by name, then by value.
pub fn compare_documents(a: &[u8], b: &[u8]) -> Result<Ordering> {
    compare_fields(a, b, 0)
}

/// Whether the value is a double's or a decimal's NaN.
pub fn is_nan(value: Element<'_>) -> bool {
    matches!(Number::of(value), Ok(Number::NaN))
}

fn compare_values(a: Element<'_>, b: Element<'_>, depth: usize) -> Result<Ordering> {
    let by_rank = rank(a.kind).cmp(&rank(b.kind));
    if by_rank.is_ne() {
        return Ok(by_rank);
    }
    Ok(match a.kind {
        kind::DOUBLE | kind::INT32 | kind::INT64 | kind::DECIMAL => Number::of(a)?.compare(Number::of(b)?),
        kind::STRING | kind::SYMBOL | kind::CODE => text(a.value)?.cmp(text(b.value)?),
        kind::DOCUMENT | kind::ARRAY => compare_fields(a.value, b.value, depth)?,
        kind::BINARY | kind::DB_POINTER => (a.value.len(), a.value).cmp(&(b.value.len(), b.value)),
        kind::DATE => i64::from_le_bytes(fixed(a)?).cmp(&i64::from_le_bytes(fixed(b)?)),
        kind::TIMESTAMP => u64::from_le_bytes(fixed(a)?).cmp(&u64::from_le_bytes(fixed(b)?)),
        kind::CODE_WITH_SCOPE => {
            let ((a_code, a_scope), (b_code, b_scope)) = (code_and_scope(a)?, code_and_scope(b)?);
            match text(a_code)?.cmp(text(b_code)?) {
                Ordering::Equal => compare_fields(a_scope, b_scope, depth)?,
                by_code => by_code,
            }
        }
        // Object ids, booleans and regular expressions sort as their bytes do; the rest have none.
        _ => a.value.cmp(b.value),
    })
}

fn compare_fields(a: &[u8], b: &[u8], depth: usize) -> Result<Ordering> {
    let depth = deeper(depth)?;
    let (mut a, mut b) = (raw::elements(a), raw::elements(b));
    loop {
        let (a, b) = match (a.next().transpose()?, b.next().transpose()?) {
            (Some(a), Some(b)) => (a, b),
            (a, b) => return Ok(a.is_some().cmp(&b.is_some())),
        };
        let order = match (rank(a.kind), a.name).cmp(&(rank(b.kind), b.name)) {
            Ordering::Equal => compare_values(a, b, depth)?,
            by_label => by_label,
        };
        if order.is_ne() {
            return Ok(order);
        }
    }
}

fn deeper(depth: usize) -> Result<usize> {
    if depth >= NESTING_MAX {
        return Err(Error::failed(format!("a value is nested more than {NESTING_MAX} levels deep")));
    }
    Ok(depth + 1)
}

/// An encoded string without its length and terminator.
#[inline]
fn text(encoded: &[u8]) -> Result<&[u8]> {
    encoded.get(4..encoded.len().saturating_sub(1)).ok_or_else(malformed)
}

#[inline]
fn fixed<const N: usize>(element: Element<'_>) -> Result<[u8; N]> {
    element.value.try_into().map_err(|_| malformed())
}

/// The code, as an encoded string, and the document that follows it.
fn code_and_scope(element: Element<'_>) -> Result<(&[u8], &[u8])> {
    let parts = element.value.get(4..).and_then(|rest| {
        let length = usize::try_from(i32::from_le_bytes(*rest.first_chunk()?)).ok()?;
        rest.split_at_checked(4 + length).filter(|_| length > 0)
    });
    parts.ok_or_else(malformed)
}

#[cold]
fn malformed() -> Error {
    Error::damaged("malformed BSON")
}
