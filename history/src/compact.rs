//! A new full backup from an old one and the saved oplog, with no server.
//!
//! It keeps each replica set's own contents, orphans and routing included: a chunk that a shard does
//! not own at the point may be its own a moment later.

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tidemark_model::{Batch, Budget, Context, Error, OpTime, Point, Result, Selection};
use tidemark_oplog::{is_saved, retain};
use tidemark_storage::{
    BackupId, CollectionCopy, FrameRef, FrameWriter, Manifest, Origin, Plan, Repository, SetCopy, SetOplog,
    Wanted,
};

use crate::state::entries;
use crate::state::sets::{Place, Sets};

/// Smaller batches are joined, or each compaction would leave smaller frames than the one before.
const FRAME_BYTES_MIN: usize = 1 << 20;
/// The least memory with which one more collection is worth folding beside the others.
const STREAM_BYTES_MIN: usize = 24 << 20;
const STREAMS_MAX: usize = 8;

/// Returns the base itself if the wanted point is its own.
pub async fn compact(repository: &Repository, wanted: &Wanted, context: &Context) -> Result<Manifest> {
    let (started, everything) = (jiff::Timestamp::now(), Selection::default());
    let open = async {
        Sets::open(repository, &repository.timeline().await?, wanted, None, &everything, context).await
    };
    let (sets, plan, _reading) = context.interruptible(open).await?;
    let Some(point) = plan.point.filter(|_| plan.base.is_base()) else {
        return Err(Error::refused(format!("backup {} has no oplog to fold into it", plan.base.id))
            .with_hint("compact needs a backup made with --consistency oplog; choose one with --backup ID"));
    };
    if plan.point == plan.base.point {
        context.notice(format!(
            "Backup {} is already at that point; `tidemark follow` saves the oplog that leads further",
            plan.base.id
        ));
        return Ok(Manifest::clone(&sets.manifest));
    }

    let id = BackupId::generate();
    let _writing = repository.begin_activity("compact", vec![id.clone()]).await;
    let writer = repository.frame_writer(&id, context.budget().part(1, 4));
    let written = context.interruptible(write_sets(&sets, &plan, point, &writer, context)).await;
    if written.is_err() {
        // If this fails too, a prune clears the packs after its grace period.
        let _ = repository.abandon(&id).await;
    }
    let base = &sets.manifest;
    let manifest = Manifest {
        id,
        group: base.group.clone(),
        label: base.label.clone(),
        layout: base.layout,
        origin: Origin::Compaction,
        consistency: base.consistency,
        point: Some(point),
        server_version: base.server_version.clone(),
        started,
        finished: jiff::Timestamp::now(),
        taken: None,
        order: None,
        note: None,
        sets: written?,
        omissions: base.omissions.clone(),
        layer: None,
    };
    repository.publish(&manifest).await?;
    Ok(manifest)
}

async fn write_sets(
    sets: &Sets,
    plan: &Plan,
    point: Point,
    writer: &FrameWriter,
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
    context.phase("compacting", places.iter().map(|&place| sets.estimate(place).1).sum());
    let budget = context.budget().part(1, 2);
    let streams = (budget.bytes() / STREAM_BYTES_MIN).clamp(1, STREAMS_MAX);
    let writes: Vec<_> = places
        .into_iter()
        .map(|place| write_collection(sets, place, writer, budget.part(1, streams), context))
        .collect();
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
    writer: &FrameWriter,
    budget: Budget,
    context: &Context,
) -> Result<(Place, CollectionCopy)> {
    let progress = context.clone();
    let documents = (sets.read(place, sets.present(place), budget))
        .inspect_ok(move |batch| progress.progress(batch.len() as u64, batch.document_bytes() as u64));
    let frames = write_frames(documents.boxed(), writer).await?;
    let copy = CollectionCopy::new(sets.collection(place).spec.clone(), frames);
    Ok((place, CollectionCopy { search_indexes: sets.search_indexes(place).to_vec(), ..copy }))
}

/// From the oldest transaction open at the point to the end of the last segment that was needed.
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
    let Some(own) = &set.oplog else { return Ok(None) };
    let (mut span, segments) = (own.span, plan.segments(&set.name));
    span.after = span.after.max(needed_after);
    for segment in segments {
        (span.last, span.settled) =
            (span.last.max(segment.span.last), span.settled.max(segment.span.settled));
    }
    let segments: Vec<_> =
        segments.iter().filter(|segment| segment.span.last > span.after).cloned().collect();
    let stored = match own.span.last > span.after {
        true => entries::read(&sets.repository, set, &segments, budget),
        false => sets.repository.read_segments(segments, budget.clone()),
    };
    let mut last = span.after.point;
    let needed = stored.map(move |batch| {
        retain(batch?, |entry| {
            let at = OpTime::of(entry)?.point;
            let is_new = at > last;
            last = last.max(at);
            Ok(is_new)
        })
    });
    Ok(Some(SetOplog { copy_start: point, span, frames: write_frames(needed.boxed(), writer).await? }))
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
