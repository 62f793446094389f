//! The changes that wait to be written, in memory or in temporary files.

use std::collections::HashMap;
use std::ops::AddAssign;
use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt};
use tidemark_cluster::target::Destination;
use tidemark_history::state::entries::{self, blocking};
use tidemark_model::sort::{Cursor, Sorted, Sorter};
use tidemark_model::{Batch, Budget, Context, Result};
use tidemark_storage::Repository;

/// Small enough that a change of some thousand documents is shared among the connections.
const BATCH_CHANGES_MAX: usize = 1000;
/// Stands for a document that does not exist. One that does has an `_id`.
const ABSENT: &[u8] = &[5, 0, 0, 0, 0];

/// What a change does to the target, in the order in which the kinds are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Delete,
    Update,
    Insert,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts {
    pub inserted: u64,
    pub updated: u64,
    pub deleted: u64,
}

impl Counts {
    pub fn total(self) -> u64 {
        self.inserted + self.updated + self.deleted
    }

    pub fn count(&mut self, kind: Kind) {
        match kind {
            Kind::Delete => self.deleted += 1,
            Kind::Update => self.updated += 1,
            Kind::Insert => self.inserted += 1,
        }
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.inserted += other.inserted;
        self.updated += other.updated;
        self.deleted += other.deleted;
    }
}

/// Collects the changes of many collections, each under a number that the caller chooses.
pub(crate) struct Spool {
    sorter: Sorter,
    counts: HashMap<usize, Counts>,
    bytes: u64,
    budget: Budget,
}

/// The changes of a finished [`Spool`]. Clones share them.
#[derive(Clone)]
pub(crate) struct Spooled {
    sorted: Arc<Sorted>,
    counts: Arc<HashMap<usize, Counts>>,
    bytes: u64,
    _budget: Budget,
}

impl Spool {
    pub fn new(repository: &Repository, budget: Budget, context: &Context) -> Result<Self> {
        let sorter = Sorter::new(&entries::scratch(repository, context)?, budget.bytes());
        Ok(Self { sorter, counts: HashMap::new(), bytes: 0, budget })
    }

    /// Adds what [`Writer::overwrite`](super::Writer::overwrite) needs to turn `old` into `new`.
    pub fn push(
        &mut self,
        collection: usize,
        destination: &Destination,
        old: Option<&[u8]>,
        new: Option<&[u8]>,
    ) -> Result<()> {
        if let (Some(old), Some(new)) = (old, new)
            && destination.can_update(old, new)?
        {
            return self.push_pair(collection, Kind::Update, None, Some(new));
        }
        old.map_or(Ok(()), |old| self.push_pair(collection, Kind::Delete, Some(old), None))?;
        new.map_or(Ok(()), |new| self.push_pair(collection, Kind::Insert, None, Some(new)))
    }

    /// As [`push`](Self::push), but a document whose shard key changes is moved in a transaction. So it
    /// stays if its new shard refuses it.
    pub fn push_or_move(
        &mut self,
        collection: usize,
        destination: &Destination,
        old: Option<&[u8]>,
        new: Option<&[u8]>,
    ) -> Result<()> {
        match old.zip(new) {
            Some((from, to)) if !destination.has_same_shard_key(from, to)? => {
                self.push_pair(collection, Kind::Update, old, new)
            }
            _ => self.push(collection, destination, old, new),
        }
    }

    /// Adds both documents as they are.
    pub fn push_pair(
        &mut self,
        collection: usize,
        kind: Kind,
        old: Option<&[u8]>,
        new: Option<&[u8]>,
    ) -> Result<()> {
        let old = old.unwrap_or(ABSENT);
        let new = new.unwrap_or(ABSENT);
        self.counts.entry(collection).or_default().count(kind);
        self.bytes += (old.len() + new.len()) as u64;
        // The sort is stable, so under one key the changes keep their order.
        self.sorter.push(group(collection, kind), &[0], old, new)
    }

    pub async fn finish(self) -> Result<Spooled> {
        let Self { sorter, counts, bytes, budget } = self;
        let sorted = Arc::new(blocking(move || sorter.finish()).await?);
        Ok(Spooled { sorted, counts: Arc::new(counts), bytes, _budget: budget })
    }
}

impl Spooled {
    pub fn counts(&self, collection: usize) -> Counts {
        self.counts.get(&collection).copied().unwrap_or_default()
    }

    /// The size of all its batches together.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Batches for [`pairs`], of up to `batch_bytes` unless one change is larger.
    pub fn read(
        &self,
        collection: usize,
        kind: Kind,
        batch_bytes: usize,
    ) -> BoxStream<'static, Result<Batch>> {
        let Counts { inserted, updated, deleted } = self.counts(collection);
        if [deleted, updated, inserted][kind as usize] == 0 {
            return stream::empty().boxed();
        }
        let sorted = Arc::clone(&self.sorted);
        let next = move |cursor: Option<Cursor>| {
            let sorted = Arc::clone(&sorted);
            blocking(move || {
                let mut cursor = cursor.map_or_else(|| sorted.read(group(collection, kind)), Ok)?;
                let mut bytes = Vec::new();
                let mut count = 0;
                while let Some((_, pair)) = cursor.record()? {
                    if count == BATCH_CHANGES_MAX || (count > 0 && bytes.len() + pair.len() > batch_bytes) {
                        break;
                    }
                    bytes.extend_from_slice(pair);
                    count += 1;
                    cursor.advance()?;
                }
                (count > 0).then(|| Ok((Batch::from_stream(bytes)?, Some(cursor)))).transpose()
            })
        };
        stream::try_unfold(None, next).boxed()
    }
}

fn group(collection: usize, kind: Kind) -> u32 {
    3 * collection as u32 + kind as u32
}

/// The old and the new document of each change in a batch of [`Spooled::read`].
pub(crate) fn pairs(batch: &Batch) -> impl Iterator<Item = (Option<&[u8]>, Option<&[u8]>)> {
    let mut documents =
        batch.documents().map(|document| Some(document).filter(|document| *document != ABSENT));
    std::iter::from_fn(move || documents.next().zip(documents.next()))
}
