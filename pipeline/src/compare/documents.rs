//! Compares two streams of documents that come in any order and may not fit in memory.
//!
//! A first pass sums the documents' hashes on each side, in groups by `_id`. If all sums agree,
//! that is all. If not, a second pass looks at each `_id` of the groups that differ.

use std::collections::BTreeMap;

use futures::TryStreamExt;
use futures::stream::BoxStream;
use tidemark_model::json::describe;
use tidemark_model::{Batch, Result, raw};
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

const GROUPS: std::ops::RangeInclusive<u64> = 256..=1 << 16;
const DOCUMENTS_PER_GROUP: u64 = 8;
/// What one `_id` costs in the second pass at most, its description included.
const SUSPECT_BYTES: usize = 512;
const EXAMPLES_MAX: usize = 10;

pub type Documents<'a> = BoxStream<'a, Result<Batch>>;

/// Some documents, as a count and a sum of hashes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Sum {
    count: u64,
    hashes: u128,
}

impl Sum {
    fn add(&mut self, hash: u128) {
        (self.count, self.hashes) = (self.count + 1, self.hashes.wrapping_add(hash));
    }
}

/// One side, after the first pass.
pub struct Summary {
    groups: Vec<Sum>,
    /// A hash that depends on the order.
    sequence: u128,
}

/// The hash of a document's `_id`, and the `_id`. A document without one goes by its whole content.
fn key_of(document: &[u8]) -> Result<(u128, Option<raw::Element<'_>>)> {
    let id = raw::field(document, "_id")?;
    Ok((id.map_or_else(|| xxh3_128(document), |id| xxh3_128_with_seed(id.value, id.kind.into())), id))
}

fn group_of(key: u128, groups: usize) -> usize {
    key as usize % groups
}

impl Summary {
    /// Both sides must give the same `estimate` of the number of documents.
    pub async fn of(mut documents: Documents<'_>, estimate: u64) -> Result<Self> {
        let groups = (estimate / DOCUMENTS_PER_GROUP).clamp(*GROUPS.start(), *GROUPS.end()) as usize;
        let mut summary = Self { groups: vec![Sum::default(); groups], sequence: 0 };
        while let Some(batch) = documents.try_next().await? {
            for document in batch.documents() {
                let hash = xxh3_128(document);
                summary.groups[group_of(key_of(document)?.0, groups)].add(hash);
                summary.sequence = xxh3_128([summary.sequence, hash].map(u128::to_le_bytes).as_flattened());
            }
        }
        Ok(summary)
    }

    pub fn count(&self) -> u64 {
        self.groups.iter().map(|group| group.count).sum()
    }

    pub fn has_same_documents(&self, other: &Self) -> bool {
        self.groups == other.groups
    }

    pub fn has_same_order(&self, other: &Self) -> bool {
        self.sequence == other.sequence
    }
}

/// The `_id`s that differ in one way.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Finding {
    pub count: u64,
    /// The first few, as Extended JSON.
    pub ids: Vec<String>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Findings {
    pub missing: Finding,
    pub changed: Finding,
    pub extra: Finding,
    /// Whether more differ than memory could tell apart, so that the counts are lower bounds.
    pub is_partial: bool,
}

struct Suspect {
    id: String,
    /// What the backup holds under this `_id`, and what the deployment does.
    sides: [Sum; 2],
}

/// The second pass.
pub struct Suspects {
    group_differs: Vec<bool>,
    by_key: BTreeMap<u128, Suspect>,
    capacity: usize,
    /// Keys from this one on were discarded to save memory. Every key below it has been seen in full.
    given_up_from: Option<u128>,
}

impl Suspects {
    pub fn new(expected: &Summary, found: &Summary, memory_bytes: usize) -> Self {
        Self {
            group_differs: expected.groups.iter().zip(&found.groups).map(|(a, b)| a != b).collect(),
            by_key: BTreeMap::new(),
            capacity: (memory_bytes / SUSPECT_BYTES).max(EXAMPLES_MAX),
            given_up_from: None,
        }
    }

    pub async fn examine(mut self, expected: Documents<'_>, found: Documents<'_>) -> Result<Findings> {
        for (side, mut documents) in [expected, found].into_iter().enumerate() {
            while let Some(batch) = documents.try_next().await? {
                batch.documents().try_for_each(|document| self.note(side, document))?;
            }
        }
        let mut findings = Findings { is_partial: self.given_up_from.is_some(), ..Findings::default() };
        for Suspect { id, sides: [expected, found] } in self.by_key.into_values() {
            let finding = match found.count.cmp(&expected.count) {
                std::cmp::Ordering::Less => &mut findings.missing,
                std::cmp::Ordering::Greater => &mut findings.extra,
                std::cmp::Ordering::Equal if found == expected => continue,
                std::cmp::Ordering::Equal => &mut findings.changed,
            };
            finding.count += found.count.abs_diff(expected.count).max(1);
            if finding.ids.len() < EXAMPLES_MAX {
                finding.ids.push(id);
            }
        }
        Ok(findings)
    }

    fn note(&mut self, side: usize, document: &[u8]) -> Result<()> {
        let (key, id) = key_of(document)?;
        let group = group_of(key, self.group_differs.len());
        // Ordered by group, so that what is kept is whole groups, each of which holds a difference.
        let key = (group as u128) << 112 | key >> 16;
        if !self.group_differs[group] || self.given_up_from.is_some_and(|limit| key >= limit) {
            return Ok(());
        }
        let new = || Suspect { id: id.map_or_else(|| "none".into(), describe), sides: Default::default() };
        self.by_key.entry(key).or_insert_with(new).sides[side].add(xxh3_128(document));
        if self.by_key.len() > self.capacity {
            self.given_up_from = self.by_key.pop_last().map(|(key, _)| key);
        }
        Ok(())
    }
}
