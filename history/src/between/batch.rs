//! Batches of changed documents.

use std::sync::Arc;

use tidemark_model::{Reservation, Result, raw};

/// One document at both ends. At least one of them is set, and they differ.
#[derive(Clone, Copy, Debug)]
pub struct DocumentChange<'a> {
    /// Equal exactly when the server treats two `_id`s as equal.
    pub key: &'a [u8],
    pub before: Option<&'a [u8]>,
    pub after: Option<&'a [u8]>,
}

impl<'a> DocumentChange<'a> {
    /// `None` only in old capped collections.
    pub fn id(&self) -> Result<Option<raw::Element<'a>>> {
        raw::field(self.after.or(self.before).unwrap_or_default(), "_id")
    }

    /// Writes each part after its length. A missing document has length 0.
    pub(super) fn write(self, out: &mut Vec<u8>) {
        for part in [self.key, self.before.unwrap_or_default(), self.after.unwrap_or_default()] {
            out.extend_from_slice(&(part.len() as u32).to_le_bytes());
            out.extend_from_slice(part);
        }
    }
}

/// Changes of one collection, in one shared buffer.
#[derive(Clone, Debug)]
pub struct ChangeBatch {
    written: Arc<(Vec<u8>, Reservation)>,
    count: usize,
}

impl ChangeBatch {
    pub(super) fn new(written: (Vec<u8>, Reservation)) -> Self {
        let mut batch = Self { written: Arc::new(written), count: 0 };
        batch.count = batch.changes().count();
        batch
    }

    pub fn len(&self) -> usize {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The memory that it keeps alive.
    pub fn bytes(&self) -> usize {
        self.written.0.len()
    }

    pub fn changes(&self) -> impl Iterator<Item = DocumentChange<'_>> {
        let mut rest = &self.written.0[..];
        std::iter::from_fn(move || {
            let key = take_part(&mut rest)?;
            let before = Some(take_part(&mut rest)?).filter(|document| !document.is_empty());
            let after = Some(take_part(&mut rest)?).filter(|document| !document.is_empty());
            Some(DocumentChange { key, before, after })
        })
    }
}

fn take_part<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, after) = rest.split_first_chunk()?;
    let (part, after) = after.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    *rest = after;
    Some(part)
}
