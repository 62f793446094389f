//! The documents of one point: a backup's copy, folded with the oplog and cut to what each shard owned.

mod assemble;
mod deleted;
pub mod entries;
pub(crate) mod markers;
mod part;
mod repeats;
pub(crate) mod sets;
mod stream;
pub(crate) mod walk;

use std::sync::Arc;

use bson::RawDocumentBuf;
use futures::stream::{BoxStream, StreamExt};
use tidemark_model::{
    Batch, Budget, CollectionSpec, Context, Error, Point, Result, Selection, Sharding, raw,
};
use tidemark_oplog::{Keys, push_key};
use tidemark_storage::{Activity, FrameRef, Manifest, Repository, Timeline, Wanted};

use crate::log::gone;
use assemble::Share;
pub use part::Part;
pub use repeats::RepeatedIds;
pub use sets::fold_overflow;
use sets::{Place, Sets};
use walk::{Source, Walk};

/// Every selected collection as it was at one point. Clones share it.
///
/// While it lives, it holds up to a quarter of its context's memory, and a prune leaves its data alone.
#[derive(Clone)]
pub struct State(Arc<Inner>);

struct Inner {
    deployment: String,
    sets: Arc<Sets>,
    /// Set if only the documents deleted after it are wanted.
    deleted_after: Option<Point>,
    collections: Vec<StateCollection>,
    /// For each collection.
    shares: Vec<Vec<Share>>,
    omissions: Vec<String>,
    context: Context,
    _activity: Option<Activity>,
}

#[derive(Clone, Debug)]
pub struct StateCollection {
    pub spec: CollectionSpec,
    pub sharding: Option<Sharding>,
    /// Each as `createSearchIndexes` takes it, as of when the backup began.
    pub search_indexes: Vec<RawDocumentBuf>,
    /// An estimate unless `is_count_exact`: even 0 does not then mean that there are none.
    pub documents: u64,
    pub bytes: u64,
    pub is_count_exact: bool,
}

impl Inner {
    async fn assemble(
        deployment: String,
        sets: Sets,
        selection: &Selection,
        activity: Option<Activity>,
        context: &Context,
    ) -> Result<Self> {
        let mut omissions = Vec::new();
        let (collections, shares) =
            assemble::collections(&sets, selection, &mut omissions, context).await?.into_iter().unzip();
        Ok(Self {
            deployment,
            sets: Arc::new(sets),
            deleted_after: None,
            collections,
            shares,
            omissions,
            context: context.clone(),
            _activity: activity,
        })
    }
}

fn require_matches(selection: &Selection, known: &[StateCollection], point: Option<Point>) -> Result<()> {
    selection.require_matches(known.iter().map(|collection| &collection.spec.namespace)).map_err(|error| {
        match point {
            Some(point) => error.context(format!("at {point}")),
            None => error,
        }
    })
}

impl State {
    /// Reads the oplog up to the wanted point once. Refuses a point that is not covered or not safe,
    /// and an include that matches nothing.
    pub async fn open(
        repository: &Repository,
        wanted: Wanted,
        selection: &Selection,
        context: &Context,
    ) -> Result<Self> {
        context
            .interruptible(async {
                let timeline = repository.timeline().await?;
                let state =
                    Self::open_marked(repository, &timeline, &wanted, None, selection, context).await?;
                timeline.check_not_half_written(
                    &state.manifest().group.deployment,
                    state.point(),
                    selection,
                )?;
                state.require_matches(&timeline, selection).await?;
                Ok(state)
            })
            .await
    }

    /// If an include matches nothing because of a drop, the refusal says when that was.
    async fn require_matches(&self, timeline: &Timeline, selection: &Selection) -> Result<()> {
        let Inner { sets, collections, context, .. } = &*self.0;
        let Err(refusal) = require_matches(selection, collections, self.point()) else { return Ok(()) };
        let include = selection.unmatched(collections.iter().map(|collection| &collection.spec.namespace));
        let (Some(include), Some(point)) = (include, self.point()) else { return Err(refusal) };
        let deployment = &sets.manifest.group.deployment;
        match Box::pin(gone::explain(&sets.repository, timeline, deployment, point, &include, context)).await
        {
            Ok(Some(hint)) => Err(refusal.with_hint(hint)),
            _ => Err(refusal),
        }
    }

    /// Skips two checks, for a standby, which passes through every point: an include may match nothing by
    /// now, and a restore or a rewind may have been writing to the source.
    pub async fn open_unchecked(
        repository: &Repository,
        wanted: &Wanted,
        selection: &Selection,
        context: &Context,
    ) -> Result<Self> {
        let open = async {
            Self::open_marked(repository, &repository.timeline().await?, wanted, None, selection, context)
                .await
        };
        context.interruptible(open).await
    }

    /// With a `mark`, the state also knows what was written after that point.
    pub(crate) async fn open_marked(
        repository: &Repository,
        timeline: &Timeline,
        wanted: &Wanted,
        mark: Option<Point>,
        selection: &Selection,
        context: &Context,
    ) -> Result<Self> {
        let (sets, plan, activity) =
            Sets::open(repository, timeline, wanted, mark, selection, context).await?;
        Ok(Self(Arc::new(Inner::assemble(plan.deployment, sets, selection, Some(activity), context).await?)))
    }

    /// Only the documents that users deleted after `from` and that are still gone at `to`, each as
    /// it last was. Collections that are capped, or gone at `to`, are left out.
    pub async fn open_deleted(
        repository: &Repository,
        deployment: Option<String>,
        from: Point,
        to: Point,
        selection: &Selection,
        context: &Context,
    ) -> Result<Self> {
        if from >= to {
            return Err(Error::usage(format!("{from} is not before {to}"))
                .with_hint("give a point before the delete, then one after it; `tidemark log` shows both"));
        }
        context
            .interruptible(async {
                let timeline = repository.timeline().await?;
                let wanted = timeline.plan(&Wanted::at(from).of(deployment), selection)?.wanted_at(to);
                let (sets, plan, activity) =
                    Sets::open(repository, &timeline, &wanted, Some(from), selection, context).await?;
                let mut inner =
                    Inner::assemble(plan.deployment, sets, selection, Some(activity), context).await?;
                require_matches(selection, &inner.collections, inner.sets.point)?;
                let all = inner.collections.into_iter().zip(inner.shares);
                (inner.collections, inner.shares) = all
                    .filter_map(|(collection, shares)| deleted::narrow(&inner.sets, collection, shares))
                    .unzip();
                inner.deleted_after = Some(from);
                Ok(Self(Arc::new(inner)))
            })
            .await
    }

    /// A backup at its own point, whether or not it has been published.
    pub async fn of_manifest(repository: &Repository, manifest: Manifest, context: &Context) -> Result<Self> {
        context
            .interruptible(async {
                let selection = Selection::default();
                let manifest = Arc::new(manifest);
                let sets = Sets::fold(repository, manifest, None, None, &selection, context).await?;
                Ok(Self(Arc::new(Inner::assemble(String::new(), sets, &selection, None, context).await?)))
            })
            .await
    }

    /// `None` for a backup that is not of one moment.
    pub fn point(&self) -> Option<Point> {
        self.0.sets.point
    }

    /// The name of the deployment that it is a state of. Empty for a backup that is not published.
    pub fn deployment(&self) -> &str {
        &self.0.deployment
    }

    /// For a state of deleted documents, the point after which they were deleted.
    pub fn deleted_after(&self) -> Option<Point> {
        self.0.deleted_after
    }

    /// The backup that the state starts from.
    pub fn manifest(&self) -> &Manifest {
        &self.0.sets.manifest
    }

    /// The selected collections and views, sorted by name. Users and roles are included
    /// whatever the selection.
    pub fn collections(&self) -> &[StateCollection] {
        &self.0.collections
    }

    /// What the state leaves out, besides the omissions of its backup.
    pub fn omissions(&self) -> &[String] {
        &self.0.omissions
    }

    /// Each document of a collection once; those of a capped one in order. The batches are the same
    /// on every run, whatever the memory, and none is empty.
    ///
    /// Each stream needs a `budget` of its own. Batches count against it until they are dropped.
    pub fn read(&self, index: usize, budget: Budget) -> BoxStream<'static, Result<Batch>> {
        if self.0.deleted_after.is_some() {
            return deleted::read(
                self.sources(index),
                self.written_after_mark(index),
                &self.0.context,
                budget,
            );
        }
        self.read_shares(index, None, budget)
    }

    /// As [`read`](Self::read), for one of several processes. Together they get each document once.
    pub fn read_part(&self, index: usize, part: Part, budget: Budget) -> BoxStream<'static, Result<Batch>> {
        // A capped collection must keep its order, so it is not divided.
        match self.0.collections[index].spec.is_capped() {
            true if part.gets(index as u64) => self.read(index, budget),
            true => futures::stream::empty().boxed(),
            false => self.read_shares(index, Some(part), budget),
        }
    }

    fn read_shares(
        &self,
        index: usize,
        part: Option<Part>,
        budget: Budget,
    ) -> BoxStream<'static, Result<Batch>> {
        let state = self.clone();
        let read_share = move |share: Share| {
            let sets = &state.0.sets;
            let turn = (index + share.place.set) as u64;
            let read = |budget| match part {
                Some(part) => part.read(sets, share.place, share.wanted, turn, budget),
                None => sets.read(share.place, share.wanted, budget),
            };
            match share.ownership {
                Some(ownership) => stream::owned(read(budget.part(3, 4)), ownership, budget.part(1, 4)),
                None => read(budget.clone()),
            }
        };
        futures::stream::iter(self.0.shares[index].clone()).flat_map(read_share).boxed()
    }

    /// The documents of a collection that have this `_id`: one at most, unless several shards own one.
    pub async fn lookup(
        &self,
        index: usize,
        id: raw::Element<'_>,
        budget: Budget,
    ) -> Result<Vec<RawDocumentBuf>> {
        let mut key = Vec::new();
        push_key(id, &mut key)?;
        let scratch = entries::scratch(&self.0.sets.repository, &self.0.context)?;
        let keys = Keys::one(&key, &scratch)?;
        let mut walk = Walk::open(keys, Vec::new(), self.sources(index), scratch, budget).await?;
        entries::blocking(move || {
            walk.advance()?;
            walk.later()?.into_iter().map(raw::to_owned).collect()
        })
        .await
    }

    pub(crate) fn sets(&self) -> &Arc<Sets> {
        &self.0.sets
    }

    pub(crate) fn places(&self, index: usize) -> impl Iterator<Item = Place> {
        self.0.shares[index].iter().map(|share| share.place)
    }

    pub(crate) fn sources(&self, index: usize) -> Vec<Source> {
        let source = |share: &Share| Source {
            sets: Arc::clone(&self.0.sets),
            place: share.place,
            ownership: share.ownership.clone(),
        };
        self.0.shares[index].iter().map(source).collect()
    }

    pub(crate) fn written_after_mark(&self, index: usize) -> walk::Written {
        let sets = Arc::clone(&self.0.sets);
        let places = sets.written_after_mark(self.0.collections[index].spec.id, self.places(index));
        walk::Written { sets, places }
    }

    /// Checks that every needed object exists and is long enough, without reading any.
    pub async fn check_present(&self) -> Result<()> {
        let frames: Vec<&FrameRef> = (0..self.0.shares.len()).flat_map(|index| self.frames(index)).collect();
        self.0.context.interruptible(self.0.sets.repository.check_present(frames)).await
    }

    /// Reads and checks every frame that these collections need.
    pub async fn check_frames(&self, indexes: &[usize]) -> Result<()> {
        let frames: Vec<FrameRef> = indexes.iter().flat_map(|&index| self.frames(index)).cloned().collect();
        entries::check_frames(&self.0.sets.repository, frames, &self.0.context).await
    }

    /// The bytes that a fold of the collection reads, which also bound the size of any of its documents.
    /// `None` if it needs no fold.
    pub fn fold_bytes(&self, index: usize) -> Option<u64> {
        let shares = &self.0.shares[index];
        let is_folded = shares.iter().any(|share| share.wanted.is_some());
        is_folded.then(|| shares.iter().map(|share| self.0.sets.fold_bytes(share.place)).sum())
    }

    fn frames(&self, index: usize) -> impl Iterator<Item = &FrameRef> {
        self.0.shares[index].iter().flat_map(|share| self.0.sets.frames(share.place))
    }
}
