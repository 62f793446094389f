//! Each replica set's exact contents at a point, orphans included.

use std::collections::HashMap;
use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tidemark_model::{
    Batch, Budget, CollectionId, Context, Error, Layout, Namespace, Point, Purpose, Reservation, Result,
    Selection, SetRole, raw,
};
use tidemark_oplog::{Bounds, FoldOutput, Folded, FoldedCollection, Window};
use tidemark_storage::{
    Activity, CollectionCopy, Consistency, FrameRef, Manifest, Origin, Plan, Repository, SetCopy, Timeline,
    Wanted,
};

use super::entries::{self, blocking};
use super::markers::{self, Markers};
use crate::routing::DdlSpan;

const SETS_AT_ONCE: usize = 8;
/// How many copies of a folded document are in memory: in the oplog's block, before and after an update, in
/// its batch, and in the insert or frame being filled.
const FOLD_COPIES: usize = 5;

/// The memory beyond its buffers that a fold of `fold_bytes` can need. One huge document overflows
/// every buffer, and updates can make any folded document that large.
pub fn fold_overflow(fold_bytes: u64) -> usize {
    FOLD_COPIES * fold_bytes.min(raw::DOCUMENT_BYTES_MAX as u64) as usize
}

pub struct Sets {
    pub repository: Repository,
    pub manifest: Arc<Manifest>,
    pub point: Option<Point>,
    /// The selections of the saved oplog that was folded in.
    followed: Vec<Selection>,
    /// Where each collection was written after the mark.
    written: HashMap<CollectionId, Vec<Place>>,
    /// In the manifest's order.
    pub folded: Vec<Arc<Folded>>,
    markers: Vec<Markers>,
    _memory: Reservation,
}

/// One collection on one replica set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub set: usize,
    pub position: usize,
}

impl Sets {
    /// Folds to the wanted point. The latest is moved back out of a cluster-wide DDL operation;
    /// any other point inside one is refused.
    pub async fn open(
        repository: &Repository,
        timeline: &Timeline,
        wanted: &Wanted,
        mark: Option<Point>,
        selection: &Selection,
        context: &Context,
    ) -> Result<(Self, Plan, Activity)> {
        let mut plan = timeline.plan(wanted, selection)?;
        let id = plan.base.id.clone();
        let activity = repository.begin_activity("read", vec![id.clone()]).await;
        let manifest = Arc::new(repository.manifest(&id).await?);
        let mut may_move = wanted.is_latest();
        loop {
            let manifest = Arc::clone(&manifest);
            let sets = Self::fold(repository, manifest, Some(&plan), mark, selection, context).await?;
            let Some(point) = plan.point else { return Ok((sets, plan, activity)) };
            let Some(span) = sets.span_around(point, &sets.markers, selection, context).await? else {
                return Ok((sets, plan, activity));
            };
            if !std::mem::take(&mut may_move) || plan.base.point.is_some_and(|base| span.before < base) {
                let whole = timeline
                    .plan(&plan.wanted_at(plan.range.as_ref().map_or(point, |range| range.to)), selection)?;
                let markers = sets.markers_of(&whole, context).await?;
                return Err(sets
                    .span_around(point, &markers, selection, context)
                    .await?
                    .unwrap_or(span)
                    .refusal(point));
            }
            context.notice(format!(
                "The saved oplog ends inside a cluster-wide change of {}; using {}, just before it",
                span.namespace, span.before
            ));
            plan = timeline.plan(&plan.wanted_at(span.before), selection)?;
        }
    }

    /// Folds to the point of `plan`, or without one to the backup's own. Writes after `mark`
    /// are tracked separately.
    pub async fn fold(
        repository: &Repository,
        manifest: Arc<Manifest>,
        plan: Option<&Plan>,
        mark: Option<Point>,
        selection: &Selection,
        context: &Context,
    ) -> Result<Self> {
        let point = plan.map_or(manifest.point, |plan| plan.point);
        let count = manifest.sets.len();
        let scratch = entries::scratch(repository, context)?;
        let budget = context.budget();
        if manifest.sets.iter().any(|set| set.oplog.is_some()) {
            context.phase("reading the oplog", 0);
        }
        let (scratch, budget) = (&scratch, &budget);
        let folds: Vec<_> = (manifest.sets.iter())
            .map(|set| async move {
                let copy_start = set.oplog.as_ref().map_or(Point::MIN, |oplog| oplog.copy_start);
                let point = point.unwrap_or(Point::MAX);
                let bounds = Bounds { copy_start, mark: mark.unwrap_or(point), point };
                let specs = set.collections.iter().map(|copy| &copy.spec);
                let sorting = budget.part(1, 2 * count);
                let window = Window::new(specs, bounds, selection, scratch, sorting.bytes());
                let segments = plan.map_or(&[][..], |plan| plan.segments(&set.name));
                let tail = plan.map_or(&[][..], |plan| plan.tail(&set.name)).to_vec();
                let reading = budget.part(1, 4 * count.min(SETS_AT_ONCE));
                let stored = entries::read(repository, set, segments, &reading)
                    .chain(repository.read_frames(tail, reading))
                    .boxed();
                let read = async {
                    let (window, markers) =
                        entries::feed(stored, (window, Markers::new(set)), take, context).await?;
                    Ok::<_, Error>((Arc::new(blocking(move || window.finish()).await?), markers))
                };
                read.await.map_err(|error| error.context(format!("cannot fold the oplog of {}", set.name)))
            })
            .collect();
        let (folded, markers): (Vec<Arc<Folded>>, _) =
            stream::iter(folds).buffered(SETS_AT_ONCE).try_collect().await?;
        let mut written = HashMap::<_, Vec<_>>::new();
        for (set, folded) in folded.iter().enumerate() {
            for (position, collection) in folded.collections.iter().enumerate() {
                if let Some(id) = collection.spec.id.filter(|_| collection.is_written_after_mark) {
                    written.entry(id).or_default().push(Place { set, position });
                }
            }
        }
        // A finished oplog window keeps up to half of its memory.
        let held_bytes: usize = folded.iter().map(|folded| folded.held_bytes()).sum();
        let held_kib = held_bytes.min(budget.bytes() / 4).div_ceil(1 << 10);
        let _memory = budget.part(held_kib, budget.bytes() >> 10).reserve(usize::MAX).await;
        let followed = plan.map(|plan| plan.selections.clone()).unwrap_or_default();
        Ok(Self {
            repository: repository.clone(),
            manifest,
            point,
            followed,
            written,
            folded,
            markers,
            _memory,
        })
    }

    async fn span_around(
        &self,
        point: Point,
        markers: &[Markers],
        selection: &Selection,
        context: &Context,
    ) -> Result<Option<DdlSpan>> {
        Ok(markers::spans(&self.repository, &self.manifest, markers, selection, context).await?.around(point))
    }

    async fn markers_of(&self, plan: &Plan, context: &Context) -> Result<Vec<Markers>> {
        let mut all = Vec::new();
        for set in &self.manifest.sets {
            let stored =
                entries::read(&self.repository, set, plan.segments(&set.name), &context.budget().part(1, 4));
            let take = |markers: &mut Markers, batch: &Batch| markers.accept(batch).map(|()| false);
            all.push(entries::feed(stored, Markers::new(set), take, context).await?);
        }
        Ok(all)
    }

    /// Whether both the copy and all of the saved oplog include this collection.
    pub fn holds(&self, name: &Namespace) -> bool {
        self.followed.iter().chain([&self.manifest.group.selection]).all(|saved| saved.contains(name))
    }

    pub fn places(&self) -> Vec<Place> {
        let of_set =
            |set: usize| (0..self.folded[set].collections.len()).map(move |position| Place { set, position });
        (0..self.folded.len()).flat_map(of_set).collect()
    }

    /// Where a collection was written after the mark: among the places that hold it at the point, and
    /// on shards that have given all its chunks away since.
    pub fn written_after_mark(
        &self,
        id: Option<CollectionId>,
        held: impl Iterator<Item = Place>,
    ) -> Vec<Place> {
        let mut places = id.and_then(|id| self.written.get(&id)).cloned().unwrap_or_default();
        for place in held {
            if self.collection(place).is_written_after_mark && !places.contains(&place) {
                places.push(place);
            }
        }
        places
    }

    pub fn set(&self, place: Place) -> &SetCopy {
        &self.manifest.sets[place.set]
    }

    pub fn collection(&self, place: Place) -> &FoldedCollection {
        &self.folded[place.set].collections[place.position]
    }

    pub fn copy(&self, place: Place) -> Option<&CollectionCopy> {
        self.collection(place).copy.map(|position| &self.set(place).collections[position])
    }

    pub fn frames(&self, place: Place) -> &[FrameRef] {
        self.copy(place).map_or(&[], |copy| &copy.frames)
    }

    pub fn search_indexes(&self, place: Place) -> &[bson::RawDocumentBuf] {
        self.copy(place).map_or(&[], |copy| &copy.search_indexes)
    }

    /// The documents and their bytes: exact if nothing wrote to the collection.
    pub fn estimate(&self, place: Place) -> (u64, u64) {
        let frames = self.frames(place);
        let tally = self.collection(place).tally;
        let documents = frames.iter().map(|frame| frame.documents).sum::<u64>() + tally.inserts;
        let bytes = frames.iter().map(|frame| frame.bytes).sum::<u64>() + tally.inserted_bytes;
        let deleted = tally.deletes.min(documents);
        (documents - deleted, bytes - bytes / documents.max(1) * deleted)
    }

    /// All that a fold of the collection reads: its copy, and what the oplog wrote to it.
    pub fn fold_bytes(&self, place: Place) -> u64 {
        let copied: u64 = self.frames(place).iter().map(|frame| frame.bytes).sum();
        copied + self.collection(place).tally.written_bytes
    }

    /// How to get the documents that exist at the point; `None` if the frames hold just those.
    pub fn present(&self, place: Place) -> Option<FoldOutput> {
        let collection = self.collection(place);
        let manifest = &self.manifest;
        // Across shards, and so in a dump too, two documents can validly have the same `_id`.
        let may_repeat = (manifest.consistency, manifest.origin) == (Consistency::None, Origin::Server)
            && manifest.layout != Layout::Sharded
            && !collection.spec.is_capped()
            && self.frames(place).len() > 1;
        match collection.tally.writes {
            0 => may_repeat.then(|| FoldOutput::Distinct(self.estimate(place).0)),
            _ => Some(FoldOutput::Present),
        }
    }

    /// Whether the collection can be read whole. It is an error if users' data or its routing cannot.
    pub fn is_whole(&self, place: Place, context: &Context) -> Result<bool> {
        let FoldedCollection { spec, is_missing: true, .. } = self.collection(place) else { return Ok(true) };
        let name = spec.namespace.logical();
        let set = self.set(place);
        let lack = format!(
            "the oplog of {} changes {name}, but backup {} does not hold it",
            set.name, self.manifest.id
        );
        match spec.purpose() {
            Purpose::Data => Err(Error::damaged(lack)
                .with_hint(format!("the rest can be read with --exclude {}", name.as_argument()))),
            Purpose::Routing if set.role == SetRole::Config => Err(Error::damaged(lack)),
            Purpose::Auth => {
                context.warn(format!("{lack}, so it is left out"));
                Ok(false)
            }
            _ => Ok(false),
        }
    }

    /// If `wanted` is `None`, the frames are passed on without folding.
    pub fn read(
        &self,
        place: Place,
        wanted: Option<FoldOutput>,
        budget: Budget,
    ) -> BoxStream<'static, Result<Batch>> {
        let frames = self.frames(place).to_vec();
        match wanted {
            None => super::stream::filled(self.repository.read_frames(frames, budget)),
            Some(wanted) => {
                let copy = self.repository.read_frames(frames, budget.part(1, 4));
                super::stream::folded(
                    copy,
                    Arc::clone(&self.folded[place.set]),
                    place.position,
                    wanted,
                    &budget,
                )
            }
        }
    }
}

fn take((window, markers): &mut (Window, Markers), entries: &Batch) -> Result<bool> {
    window.accept(entries)?;
    markers.accept(entries)?;
    Ok(window.is_complete())
}
