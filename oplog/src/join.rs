//! Reads the copied documents of one collection and its writes side by side, in order of key.

use std::sync::Arc;

use tidemark_model::sort::Cursor;
use tidemark_model::{Error, Namespace, Point, Result};
use xxhash_rust::xxh3::xxh3_64;

use crate::writes::{Kind, Write, Writes};
use crate::{Folded, FoldedCollection, apply_update};

/// In a capped collection, what the window inserted comes after all that the copy holds.
const RANK_OF_FIRST_WRITE: u64 = 1 << 63;

pub(crate) struct Rules {
    namespace: Namespace,
    number: usize,
    pub is_capped: bool,
    /// The index and the count of [`FoldOutput::Part`](crate::FoldOutput::Part).
    pub part: Option<(u32, u32)>,
    writes: Arc<Writes>,
}

impl Rules {
    pub fn new(folded: &Folded, of: &FoldedCollection) -> Self {
        Self {
            namespace: of.spec.namespace.clone(),
            number: of.number,
            // A clustered collection is in order of `_id`, capped or not.
            is_capped: of.spec.is_capped() && !of.spec.is_clustered(),
            part: None,
            writes: Arc::clone(&folded.writes),
        }
    }
}

pub(crate) struct Join {
    rules: Rules,
    copies: Cursor,
    writes: Cursor,
    key: Vec<u8>,
    pub document: Vec<u8>,
    /// When a user deleted `document`, if that was after the mark and its last write.
    deleted: Option<Point>,
    spare: Vec<u8>,
}

impl Join {
    pub fn new(rules: Rules, copies: Cursor) -> Result<Self> {
        Ok(Self {
            writes: rules.writes.of(rules.number)?,
            rules,
            copies,
            key: Vec::new(),
            document: Vec::new(),
            deleted: None,
            spare: Vec::new(),
        })
    }

    /// Leaves the next document in `self.document`, and returns its rank.
    pub fn next(&mut self) -> Result<Option<u64>> {
        while let Some(key) = [self.copies.key(), self.writes.key()].into_iter().flatten().min() {
            self.key.clear();
            self.key.extend_from_slice(key);
            let copied = self.take_copy()?;
            let rank = self.apply_writes(copied).map_err(|error| error.context(&self.rules.namespace))?;
            if rank.is_some() {
                return Ok(rank);
            }
        }
        Ok(None)
    }

    /// A scan can meet one `_id` twice. Either will do, since the window then holds its insert.
    fn take_copy(&mut self) -> Result<Option<u64>> {
        let mut rank = None;
        // An empty value stands for a document that has already been output.
        if let Some((head, document)) = self.copies.value_of(&self.key)?.and_then(<[u8]>::split_first_chunk) {
            rank = Some(u64::from_be_bytes(*head));
            self.document.clear();
            self.document.extend_from_slice(document);
        }
        while self.copies.key() == Some(&self.key) {
            self.copies.advance()?;
        }
        Ok(rank)
    }

    /// `rank` is `None` while the document does not exist.
    fn apply_writes(&mut self, mut rank: Option<u64>) -> Result<Option<u64>> {
        let (mut is_unexplained, mut needs_copy) = (false, true);
        self.deleted = None;
        while let Some(value) = self.writes.value_of(&self.key)? {
            let write = Write::decode(value)?;
            let Write { kind, serial, object } = write;
            let is_void = self.rules.writes.void.contains(serial);
            needs_copy &= is_void || kind == Kind::Update;
            match kind {
                _ if is_void => {}
                Kind::Insert | Kind::Replace => {
                    rank = rank.filter(|_| kind == Kind::Replace).or(Some(RANK_OF_FIRST_WRITE + serial));
                    is_unexplained = false;
                    self.deleted = None;
                    self.document.clear();
                    self.document.extend_from_slice(object);
                }
                Kind::Update if rank.is_none() => is_unexplained = true,
                Kind::Update => {
                    self.spare.clear();
                    apply_update(&self.document, object, &mut self.spare)?;
                    std::mem::swap(&mut self.document, &mut self.spare);
                }
                Kind::Delete | Kind::Cleanup => {
                    let counts = kind == Kind::Delete && self.rules.writes.is_after_mark(serial);
                    self.deleted = rank.take().filter(|_| counts).and_then(|_| write.deleted_at());
                    is_unexplained = false;
                }
            }
            self.writes.advance()?;
        }
        match self.rules.part {
            // Another part may have the copy.
            Some(_) if needs_copy => return Ok(rank),
            Some((index, count)) if xxh3_64(&self.key) % u64::from(count) != u64::from(index) => {
                return Ok(None);
            }
            _ => {}
        }
        // Before feature version 5.0, a capped collection's evictions are not logged.
        if is_unexplained && !self.rules.is_capped {
            return Err(Error::damaged("the oplog updates a document that the backup does not hold")
                .with_hint("the copy missed it: restore from another backup, and take a new one"));
        }
        Ok(rank)
    }
}

/// Folds single documents of one collection, which are asked for in order of key.
pub struct Lookup {
    join: Join,
    rank: Option<u64>,
}

impl Lookup {
    pub(crate) fn new(rules: Rules, copies: Cursor) -> Result<Self> {
        Ok(Self { join: Join::new(rules, copies)?, rank: None })
    }

    /// Goes to `key`, which must be above the one before.
    pub fn seek(&mut self, key: &[u8]) -> Result<()> {
        let join = &mut self.join;
        for cursor in [&mut join.copies, &mut join.writes] {
            while cursor.key().is_some_and(|at| at < key) {
                cursor.advance()?;
            }
        }
        key.clone_into(&mut join.key);
        let copied = join.copies.value_of(key)?;
        let rank = copied.map(|_| 0);
        copied.unwrap_or_default().clone_into(&mut join.document);
        let rank = join.apply_writes(rank).map_err(|error| error.context(&join.rules.namespace))?;
        self.rank = rank;
        Ok(())
    }

    /// The document, if it exists at the point.
    pub fn document(&self) -> Option<&[u8]> {
        self.rank.map(|_| &self.join.document[..])
    }

    /// The document's order among those that the window inserted. A document from the copy has 0.
    pub fn rank(&self) -> Option<u64> {
        self.rank
    }

    /// If a user deleted it after the mark and it is still gone: when, and what it last was.
    pub fn deleted(&self) -> Option<(Point, &[u8])> {
        self.join.deleted.map(|at| (at, &self.join.document[..]))
    }
}
