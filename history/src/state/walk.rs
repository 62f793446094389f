//! Walks through some `_id`s of one collection, and gives their documents at an earlier and a later point.
//!
//! Each replica set's copy is read once for both points, and only the documents that may have one
//! of the `_id`s are kept. Differences, undeletes and lookups all rest on this.

use std::future::ready;
use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tidemark_model::sort::{Cursor, Scratch, Sorter};
use tidemark_model::{Batch, Budget, Context, Error, Reservation, Result, raw};
use tidemark_oplog::{Keys, Lookup, push_key};
use tidemark_storage::FrameRef;
use xxhash_rust::xxh3::xxh3_128;

use super::entries::{self, blocking};
use super::sets::{Place, Sets};
use crate::routing::Ownership;

/// Filtering is several times as fast as decoding, so a few threads keep up with all the decoders.
const FILTERS_AT_ONCE: usize = 4;
/// With more keys, most frames' filters give a false positive, so checking them saves little.
const FILTERED_KEYS_MAX: u64 = 8192;
const FILTERED_KEY_BYTES_MAX: u64 = 1 << 20;
/// A batch ends with the `_id` that takes it past this size.
const BATCH_BYTES: usize = 1 << 20;

/// One replica set's part of a collection at one point.
pub struct Source {
    pub sets: Arc<Sets>,
    pub place: Place,
    pub ownership: Option<Arc<Ownership>>,
}

impl Source {
    /// Equal for the sources of one backup that start from the same frames.
    fn copy(&self) -> (usize, Option<usize>) {
        (self.place.set, self.sets.collection(self.place).copy)
    }

    /// The copied documents that may have one of `keys`.
    async fn candidates(
        &self,
        keys: &Arc<Keys>,
        budget: Budget,
    ) -> Result<BoxStream<'static, Result<Batch>>> {
        let frames = frames_holding(&self.sets, self.place, keys).await?;
        let keys = Arc::clone(keys);
        let filter = move |batch| {
            let keys = Arc::clone(&keys);
            blocking(move || keys.candidates(batch))
        };
        let filtered =
            self.sets.repository.read_frames(frames, budget).map_ok(filter).try_buffered(FILTERS_AT_ONCE);
        Ok(super::stream::filled(filtered))
    }
}

/// The frames of a copy that may hold one of `keys`, in their order.
pub async fn frames_holding(sets: &Sets, place: Place, keys: &Arc<Keys>) -> Result<Vec<FrameRef>> {
    let frames = sets.frames(place).to_vec();
    let keys = Arc::clone(keys);
    match blocking(move || keys.list(FILTERED_KEYS_MAX, FILTERED_KEY_BYTES_MAX)).await? {
        Some(few) => sets.repository.frames_holding(frames, few).await,
        None => Ok(frames),
    }
}

/// The places where a collection was written after the mark.
pub struct Written {
    pub sets: Arc<Sets>,
    pub places: Vec<Place>,
}

struct Reader {
    lookup: Lookup,
    ownership: Option<Arc<Ownership>>,
}

pub struct Walk {
    keys: Cursor,
    key: Vec<u8>,
    earlier: Vec<Reader>,
    later: Vec<Reader>,
    _sorting: Budget,
}

impl Walk {
    /// A walk through the `_id`s that were `written`. It takes seven eighths of `budget`.
    pub async fn of_written(
        written: Written,
        earlier: Vec<Source>,
        later: Vec<Source>,
        context: Context,
        budget: Budget,
    ) -> Result<Self> {
        let Written { sets, places } = written;
        let scratch = entries::scratch(&sets.repository, &context)?;
        let budget = budget.part(7, 8);
        let sorting = budget.part(1, 8);
        let memory_bytes = sorting.bytes();
        let (keys, scratch) = blocking(move || {
            let collections: Vec<_> =
                places.iter().map(|place| (&*sets.folded[place.set], place.position)).collect();
            Ok((Keys::written(&collections, &scratch, memory_bytes)?, scratch))
        })
        .await?;
        Self::open(keys, earlier, later, scratch, budget).await
    }

    /// All sources must be of one backup.
    pub async fn open(
        keys: Keys,
        earlier: Vec<Source>,
        later: Vec<Source>,
        scratch: Scratch,
        budget: Budget,
    ) -> Result<Self> {
        let keys = Arc::new(keys);
        let sorting = budget.part(3, 8);
        let mut sorter = Sorter::new(&scratch, sorting.bytes());
        let reading = budget.part(1, 2);
        let mut copies = Vec::new();
        let sources: Vec<&Source> = earlier.iter().chain(&later).collect();
        for source in sources {
            if !keys.is_empty() && !copies.contains(&source.copy()) {
                let candidates = source.candidates(&keys, reading.clone()).await?;
                sorter = sort_by_id(candidates, sorter, copies.len() as u32, &[]).await?;
                copies.push(source.copy());
            }
        }
        blocking(move || {
            let sorted = sorter.finish()?;
            let reader = |source: Source| -> Result<Reader> {
                let group = copies.iter().position(|&copy| copy == source.copy()).unwrap_or_default();
                let Source { sets, place, ownership } = source;
                let lookup = sets.folded[place.set].lookup(place.position, sorted.read(group as u32)?)?;
                Ok(Reader { lookup, ownership })
            };
            Ok(Self {
                keys: keys.cursor()?,
                key: Vec::new(),
                earlier: earlier.into_iter().map(&reader).collect::<Result<_>>()?,
                later: later.into_iter().map(&reader).collect::<Result<_>>()?,
                _sorting: sorting,
            })
        })
        .await
    }

    /// Goes to the next `_id`, and returns whether there is one.
    pub fn advance(&mut self) -> Result<bool> {
        let Some(key) = self.keys.key() else { return Ok(false) };
        key.clone_into(&mut self.key);
        while self.keys.key() == Some(&self.key) {
            self.keys.advance()?;
        }
        for reader in self.earlier.iter_mut().chain(&mut self.later) {
            reader.lookup.seek(&self.key)?;
        }
        Ok(true)
    }

    pub fn key(&self) -> &[u8] {
        &self.key
    }

    /// The documents that clients saw at the earlier point.
    pub fn earlier(&self) -> Result<Vec<&[u8]>> {
        owned(&self.earlier)
    }

    /// The documents that clients saw at the later point.
    pub fn later(&self) -> Result<Vec<&[u8]>> {
        owned(&self.later)
    }

    /// What the last of the users' deletes after the mark removed, on whichever shard.
    pub fn last_deleted(&self) -> Option<&[u8]> {
        let deleted = self.later.iter().filter_map(|reader| reader.lookup.deleted());
        deleted.max_by_key(|&(at, _)| at).map(|(_, document)| document)
    }
}

fn owned(readers: &[Reader]) -> Result<Vec<&[u8]>> {
    let mut documents = Vec::new();
    for Reader { lookup, ownership } in readers {
        if let Some(document) = lookup.document()
            && ownership.as_ref().map_or(Ok(true), |ownership| ownership.owns(document))?
        {
            documents.push(document);
        }
    }
    Ok(documents)
}

/// Puts each document into `group` under its key, with `head` as a prefix of the value.
pub async fn sort_by_id(
    mut batches: BoxStream<'static, Result<Batch>>,
    mut sorter: Sorter,
    group: u32,
    head: &'static [u8],
) -> Result<Sorter> {
    while let Some(batch) = batches.try_next().await? {
        sorter = blocking(move || {
            let mut key = Vec::new();
            for document in batch.documents() {
                set_key(document, &mut key)?;
                sorter.push(group, &key, head, document)?;
            }
            Ok(sorter)
        })
        .await?;
    }
    Ok(sorter)
}

/// Old capped collections hold documents with no `_id`. Their whole content is used as the key.
pub fn set_key(document: &[u8], key: &mut Vec<u8>) -> Result<()> {
    key.clear();
    match raw::field(document, "_id")? {
        Some(id) => push_key(id, key)?,
        None => key.extend([0].into_iter().chain(xxh3_128(document).to_be_bytes())),
    }
    Ok(())
}

/// Calls `step` on what `open` gives until it returns false, on a thread that may block, and yields
/// what it wrote in pieces that count against `budget`. No piece is empty.
pub fn pieces<T: Send + 'static>(
    open: impl Future<Output = Result<T>> + Send + 'static,
    step: impl Fn(&mut T, &mut Vec<u8>) -> Result<bool> + Copy + Send + 'static,
    budget: Budget,
) -> BoxStream<'static, Result<(Vec<u8>, Reservation)>> {
    let fill = move |mut source: T| {
        blocking(move || {
            let mut piece = Vec::new();
            while piece.len() < BATCH_BYTES && step(&mut source, &mut piece)? {}
            piece.shrink_to_fit();
            Ok((!piece.is_empty()).then_some((piece, source)))
        })
    };
    let filled = stream::once(open).and_then(move |source| ready(Ok(stream::try_unfold(source, fill))));
    let reserve = move |piece: Vec<u8>| {
        let budget = budget.clone();
        async move {
            let reservation = budget.reserve(piece.len()).await;
            Ok::<_, Error>((piece, reservation))
        }
    };
    filled.try_flatten().and_then(reserve).boxed()
}
