//! The unit in which documents travel between stages.

use std::sync::Arc;

use bytes::Bytes;

use crate::{Error, Reservation, Result, raw};

const CACHE_LINE_BYTES: usize = 64;
const READ_AHEAD_BYTES: usize = 32 << 10;
/// A smaller batch is likely to be in the cache already.
const CACHED_BYTES_MAX: usize = 256 << 10;
/// Beyond this, skipping to the next document is cheaper than reading up to it.
const SMALL_DOCUMENT_BYTES_MAX: usize = 1 << 10;

/// Whole documents in one shared buffer. Their framing is checked once, when the batch is made.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    bytes: Bytes,
    /// Whether a type byte and an index precede each document, as in a server's reply.
    keyed: bool,
    count: usize,
    document_bytes: usize,
    _reservation: Option<Arc<Reservation>>,
}

impl Batch {
    /// Documents that lie back to back.
    pub fn from_stream(bytes: impl Into<Bytes>) -> Result<Self> {
        let bytes: Bytes = bytes.into();
        let mut rest = &bytes[..];
        let mut count = 0;
        while !rest.is_empty() {
            rest = raw::split_document(rest)?.1;
            count += 1;
        }
        Ok(Self { document_bytes: bytes.len(), bytes, keyed: false, count, _reservation: None })
    }

    /// The documents of a BSON array, left where they are.
    pub fn from_array(array: Bytes) -> Result<Self> {
        let (mut count, mut document_bytes, mut cached_until) = (0, 0, 0);
        for item in raw::elements(&array) {
            let item = item?;
            if item.kind != raw::kind::DOCUMENT {
                return Err(Error::failed("a batch holds a value that is not a document"));
            }
            let end = item.value.as_ptr_range().end.addr() - array.as_ptr().addr();
            if end > cached_until && item.value.len() <= SMALL_DOCUMENT_BYTES_MAX {
                cached_until = array.len().min(end + READ_AHEAD_BYTES);
                pull_into_cache(&array[end..cached_until]);
            }
            document_bytes += raw::split_document(item.value)?.0.len();
            count += 1;
        }
        Ok(Self {
            bytes: array.slice(4..array.len() - 1),
            keyed: true,
            count,
            document_bytes,
            _reservation: None,
        })
    }

    /// Keeps `reservation` until the batch and its clones are gone.
    #[must_use]
    pub fn with_reservation(mut self, reservation: Reservation) -> Self {
        self._reservation = Some(Arc::new(reservation));
        self
    }

    /// The number of documents.
    pub fn len(&self) -> usize {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The sum of the documents' sizes.
    pub fn document_bytes(&self) -> usize {
        self.document_bytes
    }

    /// The memory that it keeps alive.
    pub fn held_bytes(&self) -> usize {
        self.bytes.len()
    }

    pub fn documents(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &self.bytes[..];
        let reads_ahead =
            rest.len() > CACHED_BYTES_MAX && rest.len() <= self.count * SMALL_DOCUMENT_BYTES_MAX;
        let mut uncached_bytes = if reads_ahead { rest.len() } else { 0 };
        std::iter::from_fn(move || {
            if rest.len() < uncached_bytes {
                let ahead = &rest[..rest.len().min(READ_AHEAD_BYTES)];
                pull_into_cache(ahead);
                uncached_bytes = rest.len() - ahead.len();
            }
            let start = if self.keyed { rest.iter().position(|&byte| byte == 0)? + 1 } else { 0 };
            let (document, after) = rest
                .get(start..)
                .filter(|rest| !rest.is_empty())
                .and_then(|rest| raw::split_document(rest).ok())?;
            rest = after;
            Some(document)
        })
    }

    /// The documents at the positions in `range`, in the same buffer.
    #[must_use]
    pub fn slice(&self, range: std::ops::Range<usize>) -> Self {
        let end_of = |document: &[u8]| document.as_ptr_range().end.addr() - self.bytes.as_ptr().addr();
        let start = self.documents().take(range.start).last().map_or(0, end_of);
        let (mut end, mut count, mut document_bytes) = (start, 0, 0);
        for document in self.documents().take(range.end).skip(range.start) {
            (end, count, document_bytes) = (end_of(document), count + 1, document_bytes + document.len());
        }
        Self { bytes: self.bytes.slice(start..end), count, document_bytes, ..self.clone() }
    }

    /// The documents back to back, if that is how they already lie.
    pub fn as_stream(&self) -> Option<&Bytes> {
        (!self.keyed).then_some(&self.bytes)
    }

    /// Appends the documents to `out`, back to back.
    pub fn append_to(&self, out: &mut Vec<u8>) {
        out.reserve(self.document_bytes);
        self.documents().for_each(|document| out.extend_from_slice(document));
    }
}

/// Prefetches `bytes`. Walking the documents would take one cache miss after another, since each offset
/// depends on the previous length. These reads are independent, so their misses overlap.
fn pull_into_cache(bytes: &[u8]) {
    std::hint::black_box(bytes.iter().step_by(CACHE_LINE_BYTES).fold(0, |sum, byte| sum ^ byte));
}
