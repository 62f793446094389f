//! What a layer stores of one collection: the documents that changed, and where their old versions lie.

use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tidemark_model::sort::{Cursor, Sorted, Sorter};
use tidemark_model::{Batch, Budget, Context, Error, Result, raw};
use tidemark_oplog::{Folded, Keys, push_key};
use tidemark_storage::FrameRef;

use crate::state::entries::{self, blocking};
use crate::state::sets::{Place, Sets};
use crate::state::walk;

/// A batch ends with the document that takes it past this size.
const BATCH_BYTES: usize = 4 << 20;

/// The group numbers in both sorters. In the sorter of old versions, both groups are sorted by key.
const DOCUMENTS: u32 = 0;
const LOCATIONS: u32 = 1;

pub struct Changed {
    /// The base's frames, without the documents that were changed or deleted.
    pub kept: Vec<FrameRef>,
    /// The new and the changed ones. For a capped collection they are in order, and follow all that is kept.
    pub documents: BoxStream<'static, Result<Batch>>,
}

/// Where a document of the base lies. As bytes, locations sort in the base's order.
struct Location {
    frame: u32,
    position: u32,
    bytes: u32,
}

impl Location {
    fn encode(&self) -> [[u8; 4]; 3] {
        [self.frame, self.position, self.bytes].map(u32::to_be_bytes)
    }

    fn decode(encoded: &[u8]) -> Result<Self> {
        let (&[frame, position, bytes], []) = encoded.as_chunks() else {
            return Err(Error::failed("a temporary file was changed after it was written"));
        };
        let [frame, position, bytes] = [frame, position, bytes].map(u32::from_be_bytes);
        Ok(Self { frame, position, bytes })
    }
}

impl Changed {
    /// Whether a layer can hold the changes. A capped collection's order must be kept, and an updated
    /// document would lose its position.
    pub fn can_express(sets: &Sets, place: Place) -> bool {
        let tally = sets.collection(place).tally;
        let has_updates = tally.writes > tally.inserts + tally.deletes;
        !(sets.frames(place).is_empty() || has_updates && is_ordered(&sets.folded[place.set], place))
    }

    pub async fn find(sets: &Sets, place: Place, budget: &Budget, context: &Context) -> Result<Self> {
        let scratch = entries::scratch(&sets.repository, context)?;
        let sorting = budget.part(1, 2);
        // A finished sort keeps half of its memory, so these three never hold more than all of it.
        let memory_bytes = sorting.bytes() / 2;
        let folded = Arc::clone(&sets.folded[place.set]);
        let keys_scratch = scratch.clone();
        let written = move || Keys::written(&[(&*folded, place.position)], &keys_scratch, memory_bytes);
        let keys = Arc::new(blocking(written).await?);

        let frames = sets.frames(place).to_vec();
        let holding = walk::frames_holding(sets, place, &keys).await?;
        let mut rest = holding.iter().peekable();
        let numbers: Vec<u32> = (0..)
            .zip(&frames)
            .filter_map(|(number, frame)| rest.next_if_eq(&frame).map(|_| number))
            .collect();
        let mut batches = sets.repository.read_frames(holding, budget.part(1, 2));
        let mut old = Sorter::new(&scratch, memory_bytes);
        for frame in numbers {
            let batch = batches.try_next().await?.ok_or_else(|| Error::failed("a frame was not read"))?;
            context.progress(0, batch.document_bytes() as u64);
            let keys = Arc::clone(&keys);
            old = blocking(move || collect_candidates(&batch, frame, &keys, &mut old).map(|()| old)).await?;
        }

        let folded = Arc::clone(&sets.folded[place.set]);
        let new = Sorter::new(&scratch, memory_bytes);
        let (kept, documents) = blocking(move || {
            let new = join(&folded, place, &keys, &old.finish()?, new)?;
            Ok((without(&frames, new.read(LOCATIONS)?)?, new.read(DOCUMENTS)?))
        })
        .await?;
        let next = |(mut documents, sorting): (Cursor, Budget)| {
            blocking(move || Ok(next_batch(&mut documents)?.map(|batch| (batch, (documents, sorting)))))
        };
        Ok(Self { kept, documents: stream::try_unfold((documents, sorting), next).boxed() })
    }
}

/// A clustered collection is in order of `_id`, capped or not.
fn is_ordered(folded: &Folded, place: Place) -> bool {
    let spec = &folded.collections[place.position].spec;
    spec.is_capped() && !spec.is_clustered()
}

/// Adds the documents of one frame that may have been written.
fn collect_candidates(batch: &Batch, frame: u32, keys: &Keys, old: &mut Sorter) -> Result<()> {
    let mut key = Vec::new();
    for (position, document) in (0..).zip(batch.documents()) {
        let Some(id) = raw::field(document, "_id")? else { continue };
        key.clear();
        push_key(id, &mut key)?;
        if keys.may_contain(&key) {
            let location = Location { frame, position, bytes: document.len() as u32 };
            old.push(DOCUMENTS, &key, &[], document)?;
            old.push(LOCATIONS, &key, &[], location.encode().as_flattened())?;
        }
    }
    Ok(())
}

/// Folds each written document. Gives those that differ, and the locations that they supersede.
fn join(folded: &Folded, place: Place, keys: &Keys, old: &Sorted, mut new: Sorter) -> Result<Sorted> {
    let is_ordered = is_ordered(folded, place);
    let mut lookup = folded.lookup(place.position, old.read(DOCUMENTS)?)?;
    let (mut documents, mut locations) = (old.read(DOCUMENTS)?, old.read(LOCATIONS)?);
    let mut written = keys.cursor()?;
    while let Some(key) = written.key() {
        lookup.seek(key)?;
        for cursor in [&mut documents, &mut locations] {
            while cursor.key().is_some_and(|at| at < key) {
                cursor.advance()?;
            }
        }
        // A full backup's scan can have met one `_id` twice. At most one of the two stays.
        let mut is_kept = false;
        while let Some(location) = locations.value_of(key)? {
            if !is_kept && !is_ordered && documents.value_of(key)? == lookup.document() {
                is_kept = true;
            } else {
                new.push(LOCATIONS, location, &[], &[])?;
            }
            documents.advance()?;
            locations.advance()?;
        }
        if let Some((rank, document)) = lookup.rank().zip(lookup.document()).filter(|_| !is_kept) {
            let rank = rank.to_be_bytes();
            new.push(DOCUMENTS, if is_ordered { &rank } else { key }, &[], document)?;
        }
        written.advance()?;
    }
    new.finish()
}

fn without(frames: &[FrameRef], mut locations: Cursor) -> Result<Vec<FrameRef>> {
    let mut kept = Vec::new();
    for (number, frame) in (0..).zip(frames) {
        let mut gone = Vec::new();
        while let Some(location) = locations.key().map(Location::decode).transpose()?
            && location.frame == number
        {
            gone.push((location.position.into(), location.bytes.into()));
            locations.advance()?;
        }
        kept.extend(frame.without(&gone));
    }
    Ok(kept)
}

fn next_batch(documents: &mut Cursor) -> Result<Option<Batch>> {
    let mut out = Vec::new();
    while out.len() < BATCH_BYTES
        && let Some((_, document)) = documents.record()?
    {
        out.extend_from_slice(document);
        documents.advance()?;
    }
    (!out.is_empty()).then(|| Batch::from_stream(out)).transpose()
}
