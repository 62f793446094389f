//! What differs between two states.
//!
//! The state at one end, with these changes applied, is the state at the other.

mod batch;
mod collections;
mod documents;

use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt};
use tidemark_model::{Budget, Context, Error, Moment, Result, Selection};
use tidemark_storage::{Plan, Repository, Timeline, Wanted};

pub use batch::{ChangeBatch, DocumentChange};
pub use collections::{ChangedCollection, End};

use crate::state::State;
use crate::state::walk::Walk;
use collections::Method;
use documents::Pairing;

/// The changes from one state to another. Clones share it.
///
/// While it lives, it holds up to half of its context's memory, and a prune leaves its data alone.
#[derive(Clone)]
pub struct Between(Arc<Inner>);

struct Inner {
    before: State,
    after: State,
    /// Whether `before` is the later state.
    is_backward: bool,
    collections: Vec<ChangedCollection>,
    context: Context,
}

impl Between {
    /// `from` may be later than `to`. Refuses what [`State::open`] does, except that an include need
    /// match at only one end.
    pub async fn open(
        repository: &Repository,
        from: Wanted,
        to: Wanted,
        selection: &Selection,
        context: &Context,
    ) -> Result<Self> {
        context.interruptible(Box::pin(Self::open_ends(repository, from, to, selection, context))).await
    }

    async fn open_ends(
        repository: &Repository,
        from: Wanted,
        to: Wanted,
        selection: &Selection,
        context: &Context,
    ) -> Result<Self> {
        let timeline = repository.timeline().await?;
        let deployment = from.deployment.clone().or_else(|| to.deployment.clone());
        let plan = |wanted: Wanted| {
            let wanted = if wanted.deployment.is_some() { wanted } else { wanted.of(deployment.clone()) };
            timeline.plan(&wanted, selection).map(|plan| (wanted, plan))
        };
        let (from, to) = (plan(from)?, plan(to)?);
        // Two backups that are named explicitly can be compared even if they are of different deployments.
        if from.1.deployment != to.1.deployment && (from.0.backup.is_none() || to.0.backup.is_none()) {
            return Err(Error::refused(format!(
                "the first point is of the deployment {}, and the second of {}",
                from.1.deployment, to.1.deployment
            ))
            .with_hint("choose one with --deployment; `tidemark list` shows the points of each"));
        }
        let is_backward = to.1.point < from.1.point;
        let ((earlier, earlier_plan), (later, later_plan)) =
            if is_backward { (to, from) } else { (from, to) };

        let earlier = State::open_marked(repository, &timeline, &earlier, None, selection, context).await?;
        let continued = continued(&timeline, &earlier_plan, &later, &later_plan, selection);
        let mark = earlier.point().filter(|_| continued.is_some());
        let later = continued.unwrap_or(later);
        let later = State::open_marked(repository, &timeline, &later, mark, selection, context).await?;
        let all = earlier.collections().iter().chain(later.collections());
        selection.require_matches(all.map(|collection| &collection.spec.namespace))?;

        // The latest point may have moved back, out of a cluster-wide DDL operation.
        let is_continued = mark.is_some() && mark <= later.point();
        let mut collections = collections::changed(&earlier, &later, is_continued)?;
        if is_backward {
            collections
                .iter_mut()
                .for_each(|changed| std::mem::swap(&mut changed.before, &mut changed.after));
        }
        collections.sort_by_cached_key(|changed| (changed.namespace().logical(), !changed.is_dropped()));
        let (before, after) = if is_backward { (later, earlier) } else { (earlier, later) };
        Ok(Self(Arc::new(Inner { before, after, is_backward, collections, context: context.clone() })))
    }

    /// The state that the changes start from.
    pub fn before(&self) -> &State {
        &self.0.before
    }

    /// The state that the changes lead to.
    pub fn after(&self) -> &State {
        &self.0.after
    }

    /// By name: the users' collections and views that were written to, or whose definition differs.
    pub fn collections(&self) -> &[ChangedCollection] {
        &self.0.collections
    }

    /// Each document of a collection that differs, once. They come in order of key, unless the
    /// collection exists at only one end. No batch is empty.
    ///
    /// Each stream needs a `budget` of its own. Batches count against it until they are dropped.
    pub fn read(&self, index: usize, budget: Budget) -> BoxStream<'static, Result<ChangeBatch>> {
        let Inner { before, after, is_backward, collections, context } = &*self.0;
        let changed = &collections[index];
        let whole = |state: &State, end: &End| state.read(end.index, budget.part(1, 2));
        let mut ends = changed.after.iter().chain(&changed.before);
        let pairing = Pairing::new(ends.find_map(|end| end.collection.sharding.as_ref()));
        let changes = match (&changed.before, &changed.after, changed.method) {
            (_, _, Method::Nothing) | (None, None, _) => stream::empty().boxed(),
            (Some(old), None, _) => documents::of_one_end(whole(before, old), true, budget.part(1, 2)),
            (None, Some(new), _) => documents::of_one_end(whole(after, new), false, budget.part(1, 2)),
            (Some(old), Some(new), Method::Written) => {
                let mut ends = [(before, old.index), (after, new.index)];
                if *is_backward {
                    ends.reverse();
                }
                let [earlier, later] = ends.map(|(state, index)| state.sources(index));
                let written = ends[1].0.written_after_mark(ends[1].1);
                let walk = Walk::of_written(written, earlier, later, context.clone(), budget.clone());
                documents::of_walk(walk, pairing, *is_backward, budget.part(1, 8))
            }
            (Some(old), Some(new), Method::Whole) => {
                let ends = [(before.clone(), old.index), (after.clone(), new.index)];
                documents::of_both_ends(ends, pairing, context.clone(), budget.clone())
            }
        };
        // Keep both states alive, so that a prune leaves their data alone.
        let kept = self.clone();
        changes
            .inspect(move |_| {
                let _kept = &kept;
            })
            .boxed()
    }
}

/// The later state as it follows from the earlier one's backup, if the saved oplog leads there.
fn continued(
    timeline: &Timeline,
    earlier: &Plan,
    later: &Wanted,
    later_plan: &Plan,
    selection: &Selection,
) -> Option<Wanted> {
    let point = earlier.point.and(later_plan.point)?;
    let is_chosen = later.backup.as_ref().is_some_and(|named| *named != earlier.base.id);
    let to = if later.is_latest() { Moment::Latest } else { Moment::At(point) };
    let wanted = Wanted::new(Some(earlier.base.id.clone()), Some(to));
    (!is_chosen && timeline.plan(&wanted, selection).ok()?.point == Some(point)).then_some(wanted)
}
