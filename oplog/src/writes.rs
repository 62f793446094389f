//! The writes of a window, sorted by collection and `_id`.
//!
//! Each write has a serial number. A transaction's writes are sorted in with the rest as soon as
//! they are read, which is their right place: until it ends, nothing else can write the same
//! documents. If it turns out not to count, its serial numbers are struck out.

use std::ops::Range;

use tidemark_model::sort::{Cursor, Scratch, Sorted, Sorter};
use tidemark_model::{Error, Point, Result, raw};

use crate::{Action, Operation, push_key};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Insert,
    Replace,
    Update,
    Delete,
    /// A delete that no user asked for.
    Cleanup,
}

#[derive(Clone, Copy)]
pub(crate) struct Write<'a> {
    pub kind: Kind,
    pub serial: u64,
    /// The document, the change, or the time of a delete.
    pub object: &'a [u8],
}

impl<'a> Write<'a> {
    #[inline]
    pub fn decode(value: &'a [u8]) -> Result<Self> {
        const KINDS: [Kind; 5] = [Kind::Insert, Kind::Replace, Kind::Update, Kind::Delete, Kind::Cleanup];
        let decoded = value.split_first_chunk().and_then(|(head, object)| {
            let head = u64::from_le_bytes(*head);
            Some(Self { kind: *KINDS.get(head as usize & 7)?, serial: head >> 3, object })
        });
        decoded.ok_or_else(|| Error::failed("a temporary file was changed after it was written"))
    }

    pub fn deleted_at(&self) -> Option<Point> {
        raw::Element { kind: raw::kind::TIMESTAMP, name: b"", value: self.object }.as_point()
    }
}

/// What a window did to one collection. Writes of aborted transactions count too, so it is an estimate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub writes: u64,
    pub inserts: u64,
    pub inserted_bytes: u64,
    pub deletes: u64,
    /// The size of all writes, of any kind.
    pub written_bytes: u64,
}

/// A set of serial numbers.
#[derive(Default)]
pub(crate) struct Serials(Vec<Range<u64>>);

impl Serials {
    pub fn add(&mut self, ranges: impl IntoIterator<Item = Range<u64>>) {
        self.0.extend(ranges.into_iter().filter(|range| !range.is_empty()));
    }

    fn sorted(mut self) -> Self {
        self.0.sort_unstable_by_key(|range| range.start);
        self
    }

    /// Valid only once the ranges are sorted.
    #[inline]
    pub fn contains(&self, serial: u64) -> bool {
        self.0
            .get(self.0.partition_point(|range| range.end <= serial))
            .is_some_and(|range| range.start <= serial)
    }
}

pub(crate) struct Recorder {
    sorter: Sorter,
    tallies: Vec<Tally>,
    key: Vec<u8>,
    /// The serial number of the next write.
    pub serial: u64,
    /// The time of the entry that is being read.
    pub now: Point,
    /// The writes that do not count.
    pub void: Serials,
    /// The writes that were read before the window's mark, and became visible after it.
    pub late: Serials,
    /// The first write that was read after the mark.
    pub first_marked: Option<u64>,
}

impl Recorder {
    pub fn new(scratch: &Scratch, memory_bytes: usize) -> Self {
        Self {
            sorter: Sorter::new(scratch, memory_bytes),
            tallies: Vec::new(),
            key: Vec::new(),
            serial: 0,
            now: Point::MIN,
            void: Serials::default(),
            late: Serials::default(),
            first_marked: None,
        }
    }

    #[inline]
    pub fn record(&mut self, collection: usize, operation: &Operation<'_>) -> Result<()> {
        if self.tallies.len() <= collection {
            self.tallies.resize(collection + 1, Tally::default());
        }
        let tally = &mut self.tallies[collection];
        let object = operation.object;
        tally.writes += 1;
        tally.written_bytes += object.len() as u64;
        let now = (u64::from(self.now.seconds()) << 32 | u64::from(self.now.increment())).to_le_bytes();
        let (kind, object) = match operation.action {
            Action::Insert => {
                tally.inserts += 1;
                tally.inserted_bytes += object.len() as u64;
                (Kind::Insert, object)
            }
            Action::Delete => {
                tally.deletes += 1;
                (if operation.is_migration { Kind::Cleanup } else { Kind::Delete }, &now[..])
            }
            // The server's own test: a replacement may well have a field called `$v`.
            _ if raw::field(object, "_id")?.is_some() => (Kind::Replace, object),
            _ => (Kind::Update, object),
        };
        self.key.clear();
        push_key(operation.document_id()?, &mut self.key)?;
        let head = self.serial << 3 | kind as u64;
        self.serial += 1;
        self.sorter.push(collection as u32, &self.key, &head.to_le_bytes(), object)
    }

    pub fn finish(self) -> Result<Writes> {
        Ok(Writes {
            sorted: self.sorter.finish()?,
            tallies: self.tallies,
            void: self.void.sorted(),
            late: self.late.sorted(),
            first_marked: self.first_marked.unwrap_or(self.serial),
        })
    }
}

pub(crate) struct Writes {
    sorted: Sorted,
    tallies: Vec<Tally>,
    pub void: Serials,
    late: Serials,
    first_marked: u64,
}

impl Writes {
    pub fn of(&self, collection: usize) -> Result<Cursor> {
        self.sorted.read(collection as u32)
    }

    pub fn tally(&self, collection: usize) -> Tally {
        self.tallies.get(collection).copied().unwrap_or_default()
    }

    pub fn is_after_mark(&self, serial: u64) -> bool {
        serial >= self.first_marked || self.late.contains(serial)
    }

    pub fn held_bytes(&self) -> usize {
        self.sorted.held_bytes()
    }

    pub fn has_spilled(&self) -> bool {
        self.sorted.has_spilled()
    }
}
