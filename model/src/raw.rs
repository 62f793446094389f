//! BSON as bytes.
//!
//! The `bson` crate stops at a field name that is not UTF-8 and cannot lend a value's bytes.
//! The server stores such names, and documents must come back exactly, so user data is walked
//! here instead. Nothing in this module recurses or trusts a length.

use bson::RawDocumentBuf;

use crate::{Error, Point, Result};

/// The largest document accepted anywhere: the server's 16 MiB, and room for an oplog entry's wrapping.
pub const DOCUMENT_BYTES_MAX: usize = (16 << 20) + (512 << 10);

/// The deepest nesting that code which recurses follows. The server's own limit is 200.
pub const NESTING_MAX: usize = 256;

/// BSON's type bytes.
pub mod kind {
    pub const DOUBLE: u8 = 0x01;
    pub const STRING: u8 = 0x02;
    pub const DOCUMENT: u8 = 0x03;
    pub const ARRAY: u8 = 0x04;
    pub const BINARY: u8 = 0x05;
    pub const UNDEFINED: u8 = 0x06;
    pub const OBJECT_ID: u8 = 0x07;
    pub const BOOLEAN: u8 = 0x08;
    pub const DATE: u8 = 0x09;
    pub const NULL: u8 = 0x0A;
    pub const REGEX: u8 = 0x0B;
    pub const DB_POINTER: u8 = 0x0C;
    pub const CODE: u8 = 0x0D;
    pub const SYMBOL: u8 = 0x0E;
    pub const CODE_WITH_SCOPE: u8 = 0x0F;
    pub const INT32: u8 = 0x10;
    pub const TIMESTAMP: u8 = 0x11;
    pub const INT64: u8 = 0x12;
    pub const DECIMAL: u8 = 0x13;
    pub const MAX_KEY: u8 = 0x7F;
    pub const MIN_KEY: u8 = 0xFF;
}

/// One field of a document, borrowed from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Element<'a> {
    pub kind: u8,
    pub name: &'a [u8],
    /// The value as it is encoded, with any length prefix and terminator.
    pub value: &'a [u8],
}

impl<'a> Element<'a> {
    /// Also what a missing field compares as.
    pub const NULL: Self = Self { kind: kind::NULL, name: b"", value: b"" };

    /// The bytes of a document or an array.
    #[inline]
    pub fn as_document(&self) -> Option<&'a [u8]> {
        matches!(self.kind, kind::DOCUMENT | kind::ARRAY).then_some(self.value)
    }

    #[inline]
    pub fn as_str(&self) -> Option<&'a str> {
        let text =
            self.value.get(4..self.value.len().checked_sub(1)?).filter(|_| self.kind == kind::STRING)?;
        std::str::from_utf8(text).ok()
    }

    /// Any of the three types in which servers and tools write whole numbers.
    #[inline]
    pub fn as_integer(&self) -> Option<i64> {
        match self.kind {
            kind::INT32 => Some(i32::from_le_bytes(*self.value.first_chunk()?).into()),
            kind::INT64 => Some(i64::from_le_bytes(*self.value.first_chunk()?)),
            kind::DOUBLE => Some(f64::from_le_bytes(*self.value.first_chunk()?) as i64),
            _ => None,
        }
    }

    #[inline]
    pub fn as_point(&self) -> Option<Point> {
        let bits = u64::from_le_bytes(*self.value.first_chunk().filter(|_| self.kind == kind::TIMESTAMP)?);
        Some(Point::new((bits >> 32) as u32, bits as u32))
    }

    /// Whether an option is on: old tools wrote `1` for `true`.
    pub fn is_true(&self) -> bool {
        (self.kind == kind::BOOLEAN && self.value != [0])
            || self.as_integer().is_some_and(|number| number != 0)
    }
}

/// The fields of a document or the items of an array, in order. It ends at its first error.
pub struct Elements<'a> {
    /// What is left before the terminator, or `None` if the document is malformed.
    rest: Option<&'a [u8]>,
}

#[inline]
pub fn elements(document: &[u8]) -> Elements<'_> {
    let whole = document.len() >= 5 && length(document) == Some(document.len()) && document.ends_with(&[0]);
    Elements { rest: whole.then(|| &document[4..document.len() - 1]) }
}

impl<'a> Iterator for Elements<'a> {
    type Item = Result<Element<'a>>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.rest.is_some_and(<[u8]>::is_empty) {
            return None;
        }
        let split = self.rest.and_then(split_element);
        self.rest = Some(split.map_or(&[], |(_, rest)| rest));
        Some(split.map(|(element, _)| element).ok_or_else(malformed))
    }
}

#[inline(always)]
fn split_element(bytes: &[u8]) -> Option<(Element<'_>, &[u8])> {
    let (&kind, rest) = bytes.split_first()?;
    let name_end = terminator(rest)?;
    let (name, rest) = (&rest[..name_end], &rest[name_end + 1..]);
    let at_least = |least: usize| length(rest).filter(|&length| length >= least);
    let size = match kind {
        kind::UNDEFINED | kind::NULL | kind::MIN_KEY | kind::MAX_KEY => 0,
        kind::BOOLEAN => 1,
        kind::INT32 => 4,
        kind::DOUBLE | kind::DATE | kind::TIMESTAMP | kind::INT64 => 8,
        kind::OBJECT_ID => 12,
        kind::DECIMAL => 16,
        kind::STRING | kind::CODE | kind::SYMBOL => 4 + at_least(1)?,
        kind::DOCUMENT | kind::ARRAY => at_least(5)?,
        kind::CODE_WITH_SCOPE => at_least(14)?,
        kind::BINARY => 5 + at_least(0)?,
        kind::DB_POINTER => 16 + at_least(1)?,
        kind::REGEX => {
            let pattern = terminator(rest)? + 1;
            pattern + terminator(&rest[pattern..])? + 1
        }
        _ => return None,
    };
    let (value, rest) = rest.split_at_checked(size)?;
    Some((Element { kind, name, value }, rest))
}

#[inline]
fn terminator(bytes: &[u8]) -> Option<usize> {
    // Most names end within one word, which is searched without a branch for each byte.
    if let Some(&word) = bytes.first_chunk() {
        let word = u64::from_le_bytes(word);
        let zeros = word.wrapping_sub(0x0101_0101_0101_0101) & !word & 0x8080_8080_8080_8080;
        if zeros != 0 {
            return Some(zeros.trailing_zeros() as usize / 8);
        }
    }
    bytes.iter().position(|&byte| byte == 0)
}

#[inline]
fn length(bytes: &[u8]) -> Option<usize> {
    usize::try_from(i32::from_le_bytes(*bytes.first_chunk()?)).ok()
}

#[cold]
fn malformed() -> Error {
    Error::damaged("malformed BSON")
}

/// Splits the first document off documents that lie back to back.
#[inline]
pub fn split_document(stream: &[u8]) -> Result<(&[u8], &[u8])> {
    let split = length(stream)
        .filter(|length| (5..=DOCUMENT_BYTES_MAX).contains(length))
        .and_then(|length| stream.split_at_checked(length));
    split.filter(|(document, _)| document.ends_with(&[0])).ok_or_else(malformed)
}

/// The first field called `name`.
#[inline]
pub fn field<'a>(document: &'a [u8], name: &str) -> Result<Option<Element<'a>>> {
    for element in elements(document) {
        let element = element?;
        if element.name == name.as_bytes() {
            return Ok(Some(element));
        }
    }
    Ok(None)
}

/// The `_id` of a document that must have one.
pub fn id(document: &[u8]) -> Result<Element<'_>> {
    field(document, "_id")?.ok_or_else(|| Error::failed("a document has no _id"))
}

/// The value at a dotted path.
pub fn path<'a>(document: &'a [u8], dotted: &str) -> Result<Option<Element<'a>>> {
    let mut found = Element { kind: kind::DOCUMENT, name: b"", value: document };
    for name in dotted.split('.') {
        match found.as_document().map(|inner| field(inner, name)).transpose()?.flatten() {
            Some(element) => found = element,
            None => return Ok(None),
        }
    }
    Ok(Some(found))
}

/// Starts a document or array in `out`, and returns what [`close_document`] needs.
#[inline]
pub fn open_document(out: &mut Vec<u8>) -> usize {
    out.extend_from_slice(&[0; 4]);
    out.len() - 4
}

#[inline]
pub fn close_document(out: &mut Vec<u8>, start: usize) {
    out.push(0);
    let length = (out.len() - start) as u32;
    out[start..start + 4].copy_from_slice(&length.to_le_bytes());
}

#[inline]
pub fn push_element(out: &mut Vec<u8>, kind: u8, name: &[u8], value: &[u8]) {
    out.push(kind);
    out.extend_from_slice(name);
    out.push(0);
    out.extend_from_slice(value);
}

/// A copy of `document` without the fields in `names`.
pub fn without(document: &[u8], names: &[&str]) -> Result<RawDocumentBuf> {
    let is_named = |element: &Element<'_>| names.iter().any(|name| name.as_bytes() == element.name);
    document_of(elements(document).filter(|element| !element.as_ref().is_ok_and(is_named)))
}

/// A document of exactly these fields.
pub fn document_of<'a>(fields: impl IntoIterator<Item = Result<Element<'a>>>) -> Result<RawDocumentBuf> {
    let mut out = Vec::new();
    let start = open_document(&mut out);
    for field in fields {
        let field = field?;
        push_element(&mut out, field.kind, field.name, field.value);
    }
    close_document(&mut out, start);
    Ok(RawDocumentBuf::from_bytes(out)?)
}

pub fn to_owned(document: &[u8]) -> Result<RawDocumentBuf> {
    Ok(RawDocumentBuf::from_bytes(document.to_vec())?)
}

/// For `#[serde(with)]`: stores a document as opaque bytes, so that no format reinterprets it.
pub mod opaque {
    use bson::RawDocumentBuf;
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(document: &RawDocumentBuf, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(document.as_bytes())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<RawDocumentBuf, D::Error> {
        RawDocumentBuf::from_bytes(bson::Binary::deserialize(deserializer)?.bytes).map_err(D::Error::custom)
    }
}

/// As [`opaque`], for a list of documents.
pub mod opaque_list {
    use bson::RawDocumentBuf;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    #[derive(Serialize, Deserialize)]
    #[serde(transparent)]
    struct Item(#[serde(with = "super::opaque")] RawDocumentBuf);

    pub fn serialize<S: Serializer>(documents: &[RawDocumentBuf], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(documents.iter().cloned().map(Item))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<RawDocumentBuf>, D::Error> {
        Ok(Vec::<Item>::deserialize(deserializer)?.into_iter().map(|item| item.0).collect())
    }
}
