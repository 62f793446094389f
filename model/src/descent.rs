//! Telling one history from another. A clone or a reverted disk can repeat a timestamp and a term.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::raw::{self, kind};
use crate::{OpTime, Point, Result};

/// The fields that every member of a replica set logs alike.
const DIGESTED: [&[u8]; 7] = [b"ts", b"t", b"wall", b"op", b"ns", b"o", b"o2"];
/// The first field of a stored entry that has its digest.
const FIELD: &[u8] = b"digest";

/// A hash of the oplog entry at a point, as the server logged it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryDigest {
    pub point: Point,
    pub hash: i64,
}

impl EntryDigest {
    /// The digest of an entry as the server sent it.
    pub fn of(entry: &[u8]) -> Result<Self> {
        let mut hash = 0;
        for field in raw::elements(entry) {
            let field = field?;
            if DIGESTED.contains(&field.name) {
                hash ^= xxh3_64_with_seed(field.value, xxh3_64(field.name));
            }
        }
        Ok(Self { point: OpTime::of(entry)?.point, hash: hash as i64 })
    }

    /// The digest that an entry was stored with, if any.
    pub fn stored_in(entry: &[u8]) -> Option<Self> {
        let first = raw::elements(entry).next()?.ok().filter(|first| first.name == FIELD)?;
        Some(Self { point: OpTime::of(entry).ok()?.point, hash: first.as_integer()? })
    }

    /// Appends the entry `stored` to `out`, with this digest in front of its fields.
    pub fn store(self, stored: &[u8], out: &mut Vec<u8>) {
        let start = raw::open_document(out);
        raw::push_element(out, kind::INT64, FIELD, &self.hash.to_le_bytes());
        out.extend_from_slice(stored.get(4..stored.len().saturating_sub(1)).unwrap_or_default());
        raw::close_document(out, start);
    }
}

/// The newest oplog entry that a repository knows of one replica set.
#[derive(Clone, Copy, Debug)]
pub struct KnownEntry {
    pub last: OpTime,
    /// The digest of the newest entry at or before `last` that was stored with one.
    pub digest: Option<EntryDigest>,
}

/// Whether a server's history goes on from a [`KnownEntry`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Descent {
    /// Its oplog has the entry.
    Proven,
    /// Its oplog does not reach that time, or may not be read.
    Unknown,
    /// Its history has diverged from the repository's.
    Forked,
}
