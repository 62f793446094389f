//! Joins one collection's copy with its writes.
//!
//! Documents that the filter rules out pass at once. The others are sorted by `_id`, as the writes
//! are, and the two are then read side by side. The order of what comes out, and its division into
//! batches, depend on the input alone.

use tidemark_model::sort::{Cursor, Scratch, Sorter};
use tidemark_model::{Batch, Result, raw};

use crate::filter::Filter;
use crate::join::{Join, Rules};
use crate::{Folded, FoldedCollection, push_key};

/// A batch ends with the document that takes it past this size.
const BATCH_BYTES: usize = 2 << 20;

/// Which documents a fold yields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FoldOutput {
    /// Those that exist at the point.
    Present,
    /// The first of each `_id`, from a copy of so many documents that has no oplog to explain repeats.
    Distinct(u64),
    /// Those that exist at the point, from one of `count` parts of the copy. A document that the window
    /// inserted or replaced needs no copy, and goes to the part whose `index` the hash of its `_id` gives.
    Part { index: u32, count: u32 },
}

/// The first half of a fold: every batch of the copy goes through [`pass_untouched`](Self::pass_untouched).
pub struct Fold {
    rules: Rules,
    wanted: FoldOutput,
    filter: Filter,
    /// The documents that may have writes, each prefixed with its rank in the copy.
    candidates: Sorter,
    /// For a capped collection: the finished documents, by rank.
    ranked: Option<Sorter>,
    rank: u64,
    key: Vec<u8>,
}

impl Fold {
    pub(crate) fn new(
        folded: &Folded,
        of: &FoldedCollection,
        wanted: FoldOutput,
        memory_bytes: usize,
    ) -> Result<Self> {
        let keys = match wanted {
            FoldOutput::Distinct(documents) => documents,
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
        let mut rules = Rules::new(folded, of);
        if let FoldOutput::Part { index, count } = wanted {
            rules.part = Some((index, count));
        }
        let is_capped = rules.is_capped;
        let sorter = |scratch: &Scratch| Sorter::new(scratch, memory_bytes / (1 + usize::from(is_capped)));
        Ok(Self {
            rules,
            wanted,
            filter,
            candidates: sorter(&folded.scratch),
            ranked: is_capped.then(|| sorter(&folded.scratch)),
            rank: 0,
            key: Vec::new(),
        })
    }

    /// Returns the documents that are already final: `batch` itself, if that is all of them.
    pub fn pass_untouched(&mut self, batch: Batch) -> Result<Batch> {
        retain(batch, |document| self.passes(document))
    }

    #[inline]
    fn passes(&mut self, document: &[u8]) -> Result<bool> {
        self.rank += 1;
        self.key.clear();
        // Old capped collections hold documents with no `_id`, which no write can name.
        if let Some(id) = raw::field(document, "_id")? {
            push_key(id, &mut self.key)?;
            let is_candidate = match self.wanted {
                FoldOutput::Distinct(_) => self.filter.insert(&self.key),
                _ => self.filter.may_contain(&self.key),
            };
            if is_candidate {
                return self
                    .candidates
                    .push(0, &self.key, &self.rank.to_be_bytes(), document)
                    .map(|()| false);
            }
            if let FoldOutput::Distinct(_) = self.wanted {
                self.candidates.push(0, &self.key, &[], &[])?;
            }
        }
        match &mut self.ranked {
            Some(ranked) => ranked.push(0, &self.rank.to_be_bytes(), &[], document).map(|()| false),
            None => Ok(true),
        }
    }

    /// Ends the copy.
    pub fn finish(self) -> Result<MergedDocuments> {
        let mut join = Join::new(self.rules, self.candidates.finish()?.read(0)?)?;
        let Some(mut ranked) = self.ranked else {
            return Ok(MergedDocuments(Remainder::Joined(Box::new(join))));
        };
        while let Some(rank) = join.next()? {
            ranked.push(0, &rank.to_be_bytes(), &[], &join.document)?;
        }
        Ok(MergedDocuments(Remainder::Ranked(ranked.finish()?.read(0)?)))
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

/// The second half of a fold: the documents that [`Fold::pass_untouched`] held back, and the new ones.
pub struct MergedDocuments(Remainder);

enum Remainder {
    Joined(Box<Join>),
    Ranked(Cursor),
}

impl MergedDocuments {
    pub fn next_batch(&mut self) -> Result<Option<Batch>> {
        let mut out = Vec::new();
        while out.len() < BATCH_BYTES {
            match &mut self.0 {
                Remainder::Joined(join) => {
                    if join.next()?.is_none() {
                        break;
                    }
                    out.extend_from_slice(&join.document);
                }
                Remainder::Ranked(cursor) => {
                    let Some((_, document)) = cursor.record()? else { break };
                    out.extend_from_slice(document);
                    cursor.advance()?;
                }
            }
        }
        (!out.is_empty()).then(|| Batch::from_stream(out)).transpose()
    }
}
