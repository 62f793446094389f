//! Carries out a plan: drop, create, load, build indexes, add users.
//!
//! Creation runs ahead of the loads, and a collection's indexes are built while others load.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use bson::{RawArrayBuf, rawdoc};
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures::future::{join_all, try_join};
use futures::{StreamExt, TryStreamExt, stream};
use tidemark_cluster::target::{Account, Index, Target};
use tidemark_model::{CollectionId, Context, Error, ErrorKind, Namespace, Result};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::journal::{Journal, Stage};
use super::load::{Loaded, load};
use super::step::{Start, Step};
use super::tuning::{BUILDS_AT_ONCE, COLLECTIONS_AT_ONCE, Limits, NAMES_PER_LISTING, creations_per_record};
use super::{Restore, RestoreReport, Transform};
use crate::query::Query;
use crate::spread::Spreader;
use crate::state::State;

/// What the tasks of one restore share.
pub(super) struct Work {
    pub state: State,
    pub target: Target,
    pub spreader: Option<Spreader>,
    pub query: Option<Query>,
    pub transform: Option<Transform>,
    pub limits: Limits,
    pub journal: Journal,
    pub context: Context,
}

impl Restore {
    pub async fn run(self) -> Result<RestoreReport> {
        let Self { work, steps, accounts, mut report } = self;
        let mut steps: Vec<Arc<Step>> = steps.into_iter().map(Arc::new).collect();
        // The largest first, so that their index builds overlap the rest.
        steps.sort_by_key(|step| Reverse(step.bytes));
        let work = Arc::new(work);
        if !report.dropped.is_empty() {
            let needed: Vec<usize> = steps.iter().map(|step| step.index).collect();
            work.context.interruptible(work.state.check_frames(&needed)).await?;
        }

        let journalled = async {
            work.journal.save().await;
            tokio::select! {
                outcome = work.write(&steps, &accounts) => outcome,
                never = work.journal.save_regularly() => match never {},
            }
        };
        let mut loaded = match work.context.interruptible(journalled).await {
            Ok(loaded) => loaded,
            Err(error) => return Err(work.stop(error).await),
        };
        work.journal.remove().await;

        let mut total = Loaded::default();
        for collection in &mut report.collections {
            let loaded = loaded.remove(&collection.namespace).unwrap_or_default();
            (collection.documents, collection.bytes) = (loaded.documents, loaded.bytes);
            total.add(loaded);
        }
        let Loaded { documents, bytes, already_present, clashes, clash_examples } = total;
        Ok(RestoreReport {
            dry_run: false,
            documents,
            bytes,
            already_present,
            clashes,
            clash_examples,
            ..report
        })
    }
}

impl Work {
    async fn write(
        self: &Arc<Self>,
        steps: &[Arc<Step>],
        accounts: &[Account],
    ) -> Result<HashMap<Namespace, Loaded>> {
        self.drop_replaced(steps).await?;

        let is_whole = self.query.is_none() && self.transform.is_none();
        self.context.phase("restoring", if is_whole { steps.iter().map(|step| step.bytes).sum() } else { 0 });
        let (created, to_load) = unbounded();
        let mut builds = JoinSet::new();
        let ((), loaded) =
            try_join(self.create_all(steps, created), self.load_all(to_load, &mut builds)).await?;

        if steps.iter().any(|step| !step.later_indexes().is_empty()) {
            self.context.phase("building indexes", 0);
        }
        // An index that cannot be built holds up neither the others nor the users.
        let mut failures = Vec::new();
        while let Some(built) = builds.join_next().await {
            failures.extend(built?);
        }
        self.check_not_replaced(steps).await?;
        if !accounts.is_empty() {
            self.target
                .restore_accounts(accounts)
                .await
                .map_err(|error| error.context("cannot restore the users"))?;
        }
        let Some(failure) = failures.pop() else { return Ok(loaded) };
        failures.iter().for_each(|other| self.context.warn(other));
        Err(failure.context("every document is restored, but not every index"))
    }

    async fn stop(&self, error: Error) -> Error {
        self.journal.save().await;
        let next = if self.journal.is_saved() { "; the same command with --resume continues it" } else { "" };
        self.context.warn(format!("the restore is unfinished, and the target may hold a part of it{next}"));
        match error.kind() {
            // These two promise that nothing was changed.
            ErrorKind::Refused | ErrorKind::Usage => error.with_kind(ErrorKind::Failed),
            _ => error,
        }
    }

    async fn drop_replaced(&self, steps: &[Arc<Step>]) -> Result<()> {
        let replaced =
            steps.iter().filter(|step| matches!(step.start, Start::Replace(_))).map(|step| step.namespace());
        // Older servers can refuse `system.js`, and then nothing else should be gone.
        let (scripts, others): (Vec<_>, Vec<_>) = replaced.partition(|name| name.collection() == "system.js");
        for names in [scripts, others] {
            let drops: Vec<_> = names.into_iter().map(|name| self.target.drop_collection(name)).collect();
            stream::iter(drops).buffer_unordered(COLLECTIONS_AT_ONCE).try_collect::<()>().await?;
        }
        Ok(())
    }

    /// Hands each collection on once the journal knows its UUID.
    async fn create_all(
        self: &Arc<Self>,
        steps: &[Arc<Step>],
        created: UnboundedSender<Arc<Step>>,
    ) -> Result<()> {
        let work = Arc::clone(self);
        let spawn = move |step| AbortOnDropHandle::new(tokio::spawn(Arc::clone(&work).create(step)));
        let mut creations =
            stream::iter(steps.to_vec()).map(spawn).buffer_unordered(COLLECTIONS_AT_ONCE).boxed();
        let (made, groups) = unbounded();
        let make = async move {
            while let Some(step) = creations.next().await {
                // The receiver is gone only after an error, which ends the restore.
                let _ = made.unbounded_send(step??);
            }
            Ok(())
        };
        let record = async move {
            let mut groups = groups.chunks(creations_per_record(steps.len()));
            while let Some(group) = groups.next().await {
                let new: Vec<_> = group.iter().filter(|step| step.resumed().is_none()).cloned().collect();
                let mut ids = self.identify(&new).await?;
                for step in new.iter().filter(|step| !step.spec.is_view()) {
                    let id = ids.remove(step.namespace()).ok_or_else(|| replaced(step))?;
                    self.journal.add(step.namespace().clone(), id);
                }
                self.journal.save().await;
                for step in group.into_iter().filter(|step| !step.spec.is_view()) {
                    let _ = created.unbounded_send(step);
                }
            }
            Ok(())
        };
        try_join(make, record).await.map(drop)
    }

    async fn create(self: Arc<Self>, step: Arc<Step>) -> Result<Arc<Step>> {
        match step.start {
            Start::InUse | Start::Resume(_) => return Ok(step),
            Start::Empty => self.target.create_indexes(step.namespace(), &step.first_indexes()).await?,
            Start::Absent | Start::Replace(_) => {
                let kept = self.target.create(&step.definition, &step.first_indexes()).await?;
                if let Some(index) = kept {
                    let name = step.namespace().logical();
                    self.context.warn(format!("the server gave {name} the index {index}, which the backup lacks and this user may not drop"));
                }
            }
        }
        if let (Some(spreader), Some(sharding)) = (&self.spreader, &step.sharding) {
            spreader.spread(step.namespace(), &step.spec, sharding, &self.context).await?;
        }
        Ok(step)
    }

    async fn load_all(
        self: &Arc<Self>,
        steps: UnboundedReceiver<Arc<Step>>,
        builds: &mut JoinSet<Vec<Error>>,
    ) -> Result<HashMap<Namespace, Loaded>> {
        let work = Arc::clone(self);
        let spawn = move |step: Arc<Step>| {
            let task = AbortOnDropHandle::new(tokio::spawn(load(Arc::clone(&work), Arc::clone(&step))));
            async move { (step, task.await) }
        };
        let mut loads = steps.map(spawn).buffer_unordered(COLLECTIONS_AT_ONCE).boxed();
        let (turns, mut all) = (Arc::new(Semaphore::new(BUILDS_AT_ONCE)), HashMap::new());
        while let Some((step, loaded)) = loads.next().await {
            let name = step.namespace().logical();
            let loaded = loaded?.map_err(|error| error.context(format!("cannot restore {name}")))?;
            all.insert(name, loaded);
            builds.spawn(Arc::clone(self).finish(step, Arc::clone(&turns)));
        }
        Ok(all)
    }

    /// Builds the remaining indexes and turns on expiry. Returns what failed.
    async fn finish(self: Arc<Self>, step: Arc<Step>, turns: Arc<Semaphore>) -> Vec<Error> {
        if !step.is_defined_here() || step.resumed().is_some_and(|(stage, _)| stage == Stage::Finished) {
            return Vec::new();
        }
        let mut builds = Vec::new();
        for indexes in step.later_indexes() {
            builds.push(self.build(step.namespace(), indexes, &turns));
        }
        let mut failures: Vec<Error> = join_all(builds).await.into_iter().flatten().collect();
        if let Some(seconds) = step.definition.expiry {
            failures.extend(self.target.set_expiry(step.namespace(), seconds).await.err());
        }
        if failures.is_empty() {
            self.journal.update(step.namespace(), |entry| entry.stage = Stage::Finished);
        }
        failures
    }

    async fn build(&self, namespace: &Namespace, indexes: Vec<&Index>, turns: &Semaphore) -> Vec<Error> {
        let _turn = turns.acquire().await;
        match self.target.create_indexes(namespace, &indexes).await {
            // One index fails the whole command, so the others get a build of their own.
            Err(error) if indexes.len() > 1 && error.kind() == ErrorKind::Failed => {
                let mut failures = Vec::new();
                for index in indexes {
                    failures.extend(self.target.create_indexes(namespace, &[index]).await.err());
                }
                failures
            }
            outcome => outcome.err().into_iter().collect(),
        }
    }

    /// The UUIDs that the collections of `steps` have on the target now.
    async fn identify(&self, steps: &[Arc<Step>]) -> Result<HashMap<Namespace, CollectionId>> {
        let mut names: BTreeMap<&str, RawArrayBuf> = BTreeMap::new();
        for step in steps {
            names.entry(step.namespace().database()).or_default().push(step.namespace().collection());
        }
        let mut listings = Vec::new();
        for (database, names) in names {
            listings.push(self.target.collections(database, rawdoc! { "name": { "$in": names } }));
        }
        let specs: Vec<_> = stream::iter(listings).buffer_unordered(COLLECTIONS_AT_ONCE).try_concat().await?;
        Ok(specs.into_iter().filter_map(|spec| Some((spec.namespace, spec.id?))).collect())
    }

    /// An insert makes a dropped collection anew, so every reply can be good and documents still be gone.
    async fn check_not_replaced(&self, steps: &[Arc<Step>]) -> Result<()> {
        for steps in steps.chunks(NAMES_PER_LISTING) {
            let ids = self.identify(steps).await?;
            if let Some(step) = steps
                .iter()
                .find(|step| ids.get(step.namespace()).copied() != self.journal.id_of(step.namespace()))
            {
                return Err(replaced(step));
            }
        }
        Ok(())
    }
}

fn replaced(step: &Step) -> Error {
    Error::failed(format!("{} was dropped or replaced during the restore", step.namespace().logical()))
        .with_hint("keep other clients away from the target, and run again with --resume --drop")
}
