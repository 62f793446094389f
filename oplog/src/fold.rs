//! Joins one collection's copy with its writes.
//!
//! Documents that the filter rules out pass at once. The others are sorted by `_id`, as the writes
//! are, and the two are then read side by side. The order of what comes out, and its division into
//! batches, depend on the input alone.

use std::sync::Arc;

use tidemark_model::sort::{Cursor, Scratch, Sorter};
use tidemark_model::{Batch, Error, Namespace, Result, raw};

use crate::filter::Filter;
use crate::writes::{Kind, Write, Writes};
use crate::{Folded, FoldedCollection, apply_update, push_key};

/// A batch ends with the document that takes it past this size.
const BATCH_BYTES: usize = 2 << 20;
/// In a capped collection, what the window inserted comes after all that the copy holds.
const RANK_OF_FIRST_WRITE: u64 = 1 << 63;

/// Which documents a fold yields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Yield {
    /// Those that exist at the point.
    Present,
    /// Those that a user deleted after the mark and that are still gone at the point, as they last were.
    Deleted,
    /// The first of each `_id`, from a copy of so many documents that has no oplog to explain repeats.
    Distinct(u64),
}

/// The first half of a fold: every batch of the copy goes through [`sift`](Self::sift).
pub struct Fold {
    rules: Rules,
    filter: Filter,
    /// The documents that may have writes, each after its rank in the copy.
    candidates: Sorter,
    /// For a capped collection: the finished documents, by rank.
    ranked: Option<Sorter>,
    rank: u64,
    key: Vec<u8>,
}

struct Rules {
    namespace: Namespace,
    number: usize,
    wanted: Yield,
    is_capped: bool,
    writes: Arc<Writes>,
}

impl Fold {
    pub(crate) fn new(
        folded: &Folded,
        of: &FoldedCollection,
        wanted: Yield,
        memory_bytes: usize,
    ) -> Result<Self> {
        let keys = match wanted {
            Yield::Distinct(documents) => documents,
            _ if of.copy.is_some() => of.tally.writes,
            _ => 0,
        };
        let mut filter = Filter::for_keys(keys);
        if keys > 0 {
            let mut writes = folded.writes.of(of.number)?;
            while let Some(key) = writes.key() {
                filter.insert(key);
                writes.advance()?;
            }
        }
        // A clustered collection is in order of `_id`, capped or not.
        let is_capped = of.spec.is_capped() && !of.spec.is_clustered();
        let sorter = |scratch: &Scratch| Sorter::new(scratch, memory_bytes / (1 + usize::from(is_capped)));
        let (namespace, writes) = (of.spec.namespace.clone(), Arc::clone(&folded.writes));
        Ok(Self {
            rules: Rules { namespace, number: of.number, wanted, is_capped, writes },
            filter,
            candidates: sorter(&folded.scratch),
            ranked: is_capped.then(|| sorter(&folded.scratch)),
            rank: 0,
            key: Vec::new(),
        })
    }

    /// Returns the documents that are already final: `batch` itself, if that is all of them.
    pub fn sift(&mut self, batch: Batch) -> Result<Batch> {
        retain(batch, |document| self.passes(document))
    }

    #[inline]
    fn passes(&mut self, document: &[u8]) -> Result<bool> {
        self.rank += 1;
        self.key.clear();
        // Old capped collections hold documents with no `_id`, which no write can name.
        if let Some(id) = raw::field(document, "_id")? {
            push_key(id, &mut self.key)?;
            let is_candidate = match self.rules.wanted {
                Yield::Distinct(_) => self.filter.insert(&self.key),
                _ => self.filter.may_contain(&self.key),
            };
            if is_candidate {
                return self
                    .candidates
                    .push(0, &self.key, &self.rank.to_be_bytes(), document)
                    .map(|()| false);
            }
            if let Yield::Distinct(_) = self.rules.wanted {
                self.candidates.push(0, &self.key, &[], &[])?;
            }
        }
        match &mut self.ranked {
            _ if self.rules.wanted == Yield::Deleted => Ok(false),
            Some(ranked) => ranked.push(0, &self.rank.to_be_bytes(), &[], document).map(|()| false),
            None => Ok(true),
        }
    }

    /// Ends the copy.
    pub fn finish(self) -> Result<Rest> {
        let mut join = Join {
            copies: self.candidates.finish()?.read(0)?,
            writes: self.rules.writes.of(self.rules.number)?,
            rules: self.rules,
            key: self.key,
            document: Vec::new(),
            spare: Vec::new(),
        };
        let Some(mut ranked) = self.ranked else { return Ok(Rest(Source::Joined(Box::new(join)))) };
        while let Some(rank) = join.next()? {
            ranked.push(0, &rank.to_be_bytes(), &[], &join.document)?;
        }
        Ok(Rest(Source::Ranked(ranked.finish()?.read(0)?)))
    }
}

/// The documents for which `keeps` holds: `batch` itself, with no copy, if that is all of them.
pub fn retain(batch: Batch, mut keeps: impl FnMut(&[u8]) -> Result<bool>) -> Result<Batch> {
    let mut kept: Option<Vec<u8>> = None;
    for (position, document) in batch.documents().enumerate() {
        match (keeps(document)?, &mut kept) {
            (true, None) | (false, Some(_)) => {}
            (true, Some(kept)) => kept.extend_from_slice(document),
            (false, None) => {
                let mut earlier = Vec::with_capacity(batch.document_bytes() - document.len());
                batch.documents().take(position).for_each(|document| earlier.extend_from_slice(document));
                kept = Some(earlier);
            }
        }
    }
    let Some(mut kept) = kept else { return Ok(batch) };
    kept.shrink_to_fit();
    Batch::from_stream(kept)
}

/// The second half of a fold: the documents that [`Fold::sift`] held back, and the new ones.
pub struct Rest(Source);

enum Source {
    Joined(Box<Join>),
    Ranked(Cursor),
}

impl Rest {
    pub fn next_batch(&mut self) -> Result<Option<Batch>> {
        let mut out = Vec::new();
        while out.len() < BATCH_BYTES {
            match &mut self.0 {
                Source::Joined(join) => {
                    if join.next()?.is_none() {
                        break;
                    }
                    out.extend_from_slice(&join.document);
                }
                Source::Ranked(cursor) => {
                    let Some((_, document)) = cursor.record()? else { break };
                    out.extend_from_slice(document);
                    cursor.advance()?;
                }
            }
        }
        (!out.is_empty()).then(|| Batch::from_stream(out)).transpose()
    }
}

struct Join {
    rules: Rules,
    copies: Cursor,
    writes: Cursor,
    key: Vec<u8>,
    document: Vec<u8>,
    spare: Vec<u8>,
}

impl Join {
    /// Leaves the next document in `self.document`, and returns its rank.
    fn next(&mut self) -> Result<Option<u64>> {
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
        // An empty value stands for a document that has passed already.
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
        let (mut deleted, mut is_unexplained) = (None, false);
        while let Some(value) = self.writes.value_of(&self.key)? {
            let Write { kind, serial, object } = Write::decode(value)?;
            match kind {
                _ if self.rules.writes.void.contains(serial) => {}
                Kind::Insert | Kind::Replace => {
                    rank = rank.filter(|_| kind == Kind::Replace).or(Some(RANK_OF_FIRST_WRITE + serial));
                    (deleted, is_unexplained) = (None, false);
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
                    (deleted, is_unexplained) = (rank.take().filter(|_| counts), false);
                }
            }
            self.writes.advance()?;
        }
        // Before feature version 5.0, a capped collection's evictions are not logged.
        if is_unexplained && !self.rules.is_capped {
            return Err(Error::damaged("the oplog updates a document that the backup does not hold")
                .with_hint("the copy missed it: restore from another backup, and take a new one"));
        }
        Ok(if self.rules.wanted == Yield::Deleted { deleted } else { rank })
    }
}
