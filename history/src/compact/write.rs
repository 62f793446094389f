//! Stores each replica set's folded contents, and the oplog that a later fold needs beside them.

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tidemark_model::{Batch, Budget, Context, EntryDigest, OpTime, Point, Result};
use tidemark_oplog::{is_saved, no_op};
use tidemark_storage::{BackupId, CollectionCopy, FrameRef, FrameWriter, Plan, SetCopy, SetOplog};

use super::changed::Changed;
use crate::state::sets::{Place, Sets};
use crate::state::{entries, fold_overflow};

/// Smaller batches are joined, or each compaction would leave smaller frames than the one before.
const FRAME_BYTES_MIN: usize = 1 << 20;
/// The least memory with which one more collection is worth folding beside the others.
const STREAM_BYTES_MIN: usize = 24 << 20;
const STREAMS_MAX: usize = 8;

/// Which documents are stored again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    Everything,
    /// Only changed documents; the others stay in the base's frames. The sets must have been
    /// folded with the earliest mark.
    Changes,
}

/// Writes into the packs of the backup `id`.
pub async fn write_sets(
    sets: &Sets,
    plan: &Plan,
    point: Point,
    id: &BackupId,
    extent: Extent,
    context: &Context,
) -> Result<Vec<SetCopy>> {
    let mut places = Vec::new();
    for place in sets.places() {
        let name = &sets.collection(place).spec.namespace;
        if is_saved(&sets.manifest.group.selection, name.database(), name.collection())
            && sets.is_whole(place, context)?
        {
            places.push(place);
        }
    }
    match extent {
        Extent::Everything => {
            context.phase("compacting", places.iter().map(|&place| sets.estimate(place).1).sum())
        }
        Extent::Changes => context.phase("storing the changes", 0),
    }
    let writer = &sets.repository.frame_writer(id, context.budget().part(1, 4));
    let budget = context.budget().part(1, 2);
    let streams = (budget.bytes() / STREAM_BYTES_MIN).clamp(1, STREAMS_MAX);
    // A stream that folds waits until there is room for its largest possible document too.
    let room = &Budget::new(budget.bytes());
    let streams_budget = &budget;
    let write = move |place| async move {
        let is_folded = sets.collection(place).tally.writes > 0;
        let overflow = if is_folded { fold_overflow(sets.fold_bytes(place)) } else { 0 };
        let _room = room.reserve(room.bytes() / streams + overflow).await;
        write_collection(sets, place, extent, writer, streams_budget.part(1, streams), context).await
    };
    let writes: Vec<_> = places.into_iter().map(write).collect();
    let mut written: Vec<_> = stream::iter(writes).buffer_unordered(streams).try_collect().await?;
    written.sort_by(|(_, a), (_, b)| a.spec.namespace.cmp(&b.spec.namespace));

    let mut copies = Vec::new();
    for (set, folded) in sets.manifest.sets.iter().zip(&sets.folded) {
        let oplog = write_oplog(sets, set, plan, folded.needed_after, point, writer, &budget).await?;
        copies.push(SetCopy { name: set.name.clone(), role: set.role, collections: Vec::new(), oplog });
    }
    written.into_iter().for_each(|(place, copy)| copies[place.set].collections.push(copy));
    writer.flush().await?;
    Ok(copies)
}

async fn write_collection(
    sets: &Sets,
    place: Place,
    extent: Extent,
    writer: &FrameWriter,
    budget: Budget,
    context: &Context,
) -> Result<(Place, CollectionCopy)> {
    let (mut frames, documents) = match extent {
        Extent::Changes if sets.collection(place).tally.writes == 0 => {
            (sets.frames(place).to_vec(), stream::empty().boxed())
        }
        Extent::Changes if Changed::can_express(sets, place) => {
            let Changed { kept, documents } = Changed::find(sets, place, &budget, context).await?;
            (kept, documents)
        }
        _ => (Vec::new(), sets.read(place, sets.present(place), budget)),
    };
    let progress = context.clone();
    let documents = documents
        .inspect_ok(move |batch| progress.progress(batch.len() as u64, batch.document_bytes() as u64));
    frames.extend(write_frames(documents.boxed(), writer).await?);
    let copy = CollectionCopy::new(sets.collection(place).spec.clone(), frames);
    Ok((place, CollectionCopy { search_indexes: sets.search_indexes(place).to_vec(), ..copy }))
}

/// From the oldest transaction open at the point to the end of the oplog that was needed.
/// It ends where a segment does, since capture can resume only after an entry that it has seen.
async fn write_oplog(
    sets: &Sets,
    set: &SetCopy,
    plan: &Plan,
    needed_after: OpTime,
    point: Point,
    writer: &FrameWriter,
    budget: &Budget,
) -> Result<Option<SetOplog>> {
    let Some(mut span) = plan.span(&set.name) else { return Ok(None) };
    span.after = span.after.max(needed_after);
    let segments = plan.segments(&set.name);
    let segments: Vec<_> =
        segments.iter().filter(|segment| segment.span.last >= span.after).cloned().collect();
    let tail = sets.repository.read_frames(plan.tail(&set.name).to_vec(), budget.clone());
    let stored = entries::read(&sets.repository, set, &segments, budget).chain(tail);
    let mut later = LaterEntries { last: span.after.point, has_begun: false, digest: None };
    let batches = stored.map(Some).chain(stream::iter([None]));
    let needed = batches.map(move |batch| later.of(batch.transpose()?.as_ref()));
    Ok(Some(SetOplog { copy_start: point, span, frames: write_frames(needed.boxed(), writer).await? }))
}

/// Picks the entries after a point, each once. The last digest before them goes first, since the next backup
/// uses it to prove that the server has the same history.
struct LaterEntries {
    last: Point,
    has_begun: bool,
    digest: Option<(OpTime, EntryDigest)>,
}

impl LaterEntries {
    /// Pass `None` after the last batch.
    fn of(&mut self, batch: Option<&Batch>) -> Result<Batch> {
        let mut out = Vec::new();
        for entry in batch.into_iter().flat_map(Batch::documents) {
            let time = OpTime::of(entry)?;
            if time.point > self.last {
                self.begin(&mut out);
                self.last = time.point;
                out.extend_from_slice(entry);
            } else if let Some(digest) = EntryDigest::stored_in(entry).filter(|_| !self.has_begun) {
                self.digest = Some((time, digest));
            }
        }
        if batch.is_none() {
            self.begin(&mut out);
        }
        Batch::from_stream(out)
    }

    fn begin(&mut self, out: &mut Vec<u8>) {
        self.has_begun = true;
        if let Some((time, digest)) = self.digest.take() {
            digest.store(&no_op(time), out);
        }
    }
}

async fn write_frames(
    mut batches: BoxStream<'static, Result<Batch>>,
    writer: &FrameWriter,
) -> Result<Vec<FrameRef>> {
    let (mut pending, mut gathered) = (Vec::new(), Vec::new());
    while let Some(batch) = batches.try_next().await? {
        if gathered.is_empty() && batch.document_bytes() >= FRAME_BYTES_MIN {
            pending.push(writer.write(batch).await?);
            continue;
        }
        batch.append_to(&mut gathered);
        if gathered.len() >= FRAME_BYTES_MIN {
            pending.push(writer.write(Batch::from_stream(std::mem::take(&mut gathered))?).await?);
        }
    }
    if !gathered.is_empty() {
        pending.push(writer.write(Batch::from_stream(gathered)?).await?);
    }
    futures::future::try_join_all(pending).await
}
