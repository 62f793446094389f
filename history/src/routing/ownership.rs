//! Tells a shard's own documents from orphans.

use std::cmp::Ordering;

use tidemark_model::raw::{self, Element, kind};
use tidemark_model::{Error, Result, Sharding, order};

/// The keys of one collection that one shard owned.
///
/// Only the borders between its own chunks and others' are kept, and a key's later fields are read
/// only when its earlier ones equal a border's. A check allocates nothing.
#[derive(Debug)]
pub struct Ownership {
    fields: Vec<KeyField>,
    owns_first_chunk: bool,
}

#[derive(Debug)]
struct KeyField {
    path: Vec<String>,
    is_hashed: bool,
    /// This field's type and value in each border, in the borders' order.
    borders: Vec<(u8, Vec<u8>)>,
}

impl Ownership {
    pub fn new(sharding: &Sharding, shard: &str) -> Result<Self> {
        let mut fields = Vec::new();
        for field in raw::elements(sharding.key.as_bytes()) {
            let field = field?;
            let path = String::from_utf8_lossy(field.name).split('.').map(Into::into).collect();
            fields.push(KeyField { path, is_hashed: field.as_str() == Some("hashed"), borders: Vec::new() });
        }
        for (left, right) in sharding.chunks.iter().zip(sharding.chunks.iter().skip(1)) {
            if (left.shard == shard) == (right.shard == shard) {
                continue;
            }
            let values = raw::elements(right.min.as_bytes()).collect::<Result<Vec<_>>>()?;
            if values.len() != fields.len() {
                return Err(Error::damaged("a chunk's bound does not have the fields of its shard key"));
            }
            for (field, value) in fields.iter_mut().zip(values) {
                field.borders.push((value.kind, value.value.to_vec()));
            }
        }
        Ok(Self {
            fields,
            owns_first_chunk: sharding.chunks.first().is_some_and(|first| first.shard == shard),
        })
    }

    /// The ownership of a shard with no chunk.
    pub fn nothing() -> Self {
        Self { fields: Vec::new(), owns_first_chunk: false }
    }

    pub fn owns(&self, document: &[u8]) -> Result<bool> {
        // The borders before `start` are below the key, and those from `end` on are above it.
        let mut start = 0;
        let mut end = self.fields.first().map_or(0, |field| field.borders.len());
        for field in &self.fields {
            if start == end {
                break;
            }
            // No chunk holds such a document, so no other shard can have the true copy.
            let Some(mut value) = field.value_in(document)? else { return Ok(true) };
            let hash;
            if field.is_hashed {
                hash = order::hash(value)?.to_le_bytes();
                value = Element { kind: kind::INT64, name: b"", value: &hash };
            }
            (start, end) = field.borders_equal_to(value, start, end)?;
        }
        Ok(self.owns_first_chunk == end.is_multiple_of(2))
    }
}

impl KeyField {
    /// Null if the field is missing; `None` if an array is in the way, which a shard key forbids.
    fn value_in<'a>(&self, document: &'a [u8]) -> Result<Option<Element<'a>>> {
        let mut found = Element { kind: kind::DOCUMENT, name: b"", value: document };
        for name in &self.path {
            found = match found.kind {
                kind::DOCUMENT => raw::field(found.value, name)?.unwrap_or(Element::NULL),
                kind::ARRAY => return Ok(None),
                _ => Element::NULL,
            };
        }
        Ok((found.kind != kind::ARRAY).then_some(found))
    }

    /// Narrows `start..end` to the borders whose value is `value`, or to the empty range where they would be.
    fn borders_equal_to(
        &self,
        value: Element<'_>,
        mut start: usize,
        mut end: usize,
    ) -> Result<(usize, usize)> {
        let compare = |position: usize| {
            let (kind, bytes) = &self.borders[position];
            order::compare(Element { kind: *kind, name: b"", value: bytes }, value)
        };
        while start < end {
            let middle = start.midpoint(end);
            match compare(middle)? {
                Ordering::Less => start = middle + 1,
                Ordering::Greater => end = middle,
                Ordering::Equal => {
                    let first = first_where(start, middle, |position| Ok(compare(position)?.is_eq()))?;
                    return Ok((
                        first,
                        first_where(middle + 1, end, |position| Ok(compare(position)?.is_gt()))?,
                    ));
                }
            }
        }
        Ok((start, end))
    }
}

/// `partition_point` for a test that can fail.
fn first_where(mut start: usize, mut end: usize, holds: impl Fn(usize) -> Result<bool>) -> Result<usize> {
    while start < end {
        let middle = start.midpoint(end);
        if holds(middle)? {
            end = middle;
        } else {
            start = middle + 1;
        }
    }
    Ok(start)
}
