//! Carries out a plan: drop, create, load, build indexes, turn on expiry, add users.
//!
//! Creation runs ahead of the loads, and a collection's indexes are built while others load. What
//! goes wrong with one collection holds up no other.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bson::{RawArrayBuf, rawdoc};
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures::future::{join_all, try_join};
use futures::{StreamExt, TryStreamExt, stream};
use tidemark_cluster::target::is_about_content;
use tidemark_history::naming;
use tidemark_model::{
    Account, CollectionSpec, Context, Definition, Error, ErrorKind, Expiry, Index, Namespace, Result,
};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::journal::{Journal, Record};
use super::load::{Loaded, Loading, load};
use super::role::Task;
use super::step::{Start, Step};
use super::stretch::Stretch;
use super::tuning::{BUILDS_AT_ONCE, COLLECTIONS_AT_ONCE, NAMES_PER_LISTING, creations_per_record};
use super::{Restore, RestoreReport};
use crate::apply::Counts;
use crate::presplit::Presplitter;

/// What the tasks of one restore share.
struct Work {
    loading: Arc<Loading>,
    presplitter: Option<Presplitter>,
    /// Whether expiry is turned on even where it is due.
    expires: bool,
    task: Task,
    outcome: Mutex<Outcome>,
}

struct Outcome {
    report: RestoreReport,
    /// The collections that could not be made or loaded to their end.
    unfinished: HashSet<Namespace>,
    /// The first failure that is not the fault of the backup's content.
    failure: Option<Error>,
}

impl Restore {
    /// A report that is not complete is no error: all else was restored.
    pub async fn run(self, context: &Context) -> Result<RestoreReport> {
        let (report, work) = self.perform(context).await?;
        // Once a problem is put right, `--resume` can do the rest.
        if report.problems.is_empty() {
            work.loading.journal.remove().await
        } else {
            work.loading.journal.save().await
        }
        Ok(report)
    }

    /// For one task of a restore in parts. Also returns the collections that the task worked on.
    pub(super) async fn run_task(self, context: &Context) -> Result<(RestoreReport, Record)> {
        let (report, work) = self.perform(context).await?;
        Ok((report, work.loading.journal.record()))
    }

    async fn perform(self, context: &Context) -> Result<(RestoreReport, Arc<Work>)> {
        let Self {
            repository,
            marked,
            target,
            options,
            documents,
            presplitter,
            record,
            key,
            task,
            steps,
            accounts,
            report,
            ..
        } = self;
        let mut steps: Vec<Arc<Step>> = steps.into_iter().map(Arc::new).collect();
        // The largest first, so that their index builds overlap the rest.
        steps.sort_by_key(|step| Reverse(step.bytes));
        if !report.dropped.is_empty() {
            let unread: Vec<usize> =
                steps.iter().filter(|step| !step.was_read).map(|step| step.index).collect();
            context.interruptible(documents.state.check_frames(&unread)).await?;
        }
        let begin = async {
            let Some(target) = &marked else { return Ok(None) };
            Ok(Box::pin(Stretch::begin(&repository, target, task, &report, context)).await)
        };
        let stretch = context.interruptible(begin).await?;
        let journal = Journal::new(&repository, key, record, context);
        let work = Arc::new(Work {
            loading: Arc::new(Loading { documents, target, journal, context: context.clone() }),
            presplitter,
            expires: options.expire,
            task,
            outcome: Mutex::new(Outcome { report, unfinished: HashSet::new(), failure: None }),
        });

        let journalled = async {
            work.loading.journal.save().await;
            tokio::select! {
                outcome = work.do_task(&steps, &accounts) => outcome,
                never = work.loading.journal.save_regularly() => match never {},
            }
        };
        let planned_warnings: HashSet<String> = work.outcome().report.warnings.iter().cloned().collect();
        let report = match context.interruptible(journalled).await {
            Ok(loaded) => work.sum_up(loaded),
            Err(error) => return Err(work.stop(error).await),
        };
        if let Some(stretch) = stretch {
            stretch.end().await;
        }
        report
            .warnings
            .iter()
            .filter(|new| !planned_warnings.contains(*new))
            .for_each(|new| context.warn(new));
        Ok((report, work))
    }
}

impl Work {
    fn outcome(&self) -> MutexGuard<'_, Outcome> {
        self.outcome.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notes a failure that concerns one collection, and passes on one that would fail all others too.
    fn tolerate<T>(&self, result: Result<T>) -> Result<Option<T>> {
        let error = match result {
            Err(error) if !matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Interrupted) => error,
            other => return other.map(Some),
        };
        let mut outcome = self.outcome();
        if is_about_content(&error) || outcome.failure.is_some() {
            let hint = error.hint().map(|hint| format!("; {hint}")).unwrap_or_default();
            outcome.report.problems.push(format!("{error}{hint}"));
        } else {
            outcome.failure = Some(error);
        }
        Ok(None)
    }

    async fn do_task(
        self: &Arc<Self>,
        steps: &[Arc<Step>],
        accounts: &[Account],
    ) -> Result<HashMap<Namespace, Loaded>> {
        let loaded = match self.task {
            Task::Whole | Task::Finish => self.write(steps, accounts).await?,
            Task::Prepare => {
                self.drop_replaced(steps).await?;
                self.create_all(steps, unbounded().0).await?;
                HashMap::new()
            }
            Task::Load(part) => {
                let total: u64 = steps.iter().map(|step| step.bytes).sum();
                self.loading.context.phase("restoring", total / u64::from(part.count()));
                let (queue, to_load) = unbounded();
                steps.iter().for_each(|step| drop(queue.unbounded_send(Arc::clone(step))));
                drop(queue);
                let loaded = self.load_all(to_load, None).await?;
                self.check_not_replaced(steps, &self.identify(steps).await?)?;
                loaded
            }
        };
        let mut outcome = self.outcome();
        let Some(failure) = outcome.failure.take() else { return Ok(loaded) };
        let problems =
            outcome.report.problems.iter().chain(loaded.values().flat_map(|loaded| &loaded.problems));
        problems.for_each(|problem| self.loading.context.warn(problem));
        Err(failure)
    }

    async fn write(
        self: &Arc<Self>,
        steps: &[Arc<Step>],
        accounts: &[Account],
    ) -> Result<HashMap<Namespace, Loaded>> {
        self.drop_replaced(steps).await?;

        let total = steps.iter().map(|step| step.bytes).sum();
        self.loading
            .context
            .phase("restoring", if self.loading.documents.transform.is_none() { total } else { 0 });
        let (created, to_load) = unbounded();
        let mut builds = JoinSet::new();
        let turns = Arc::new(Semaphore::new(BUILDS_AT_ONCE));
        let ((), loaded) =
            try_join(self.create_all(steps, created), self.load_all(to_load, Some((&mut builds, &turns))))
                .await?;

        if steps.iter().any(|step| !step.later_indexes().is_empty() || !step.expiry.is_empty()) {
            self.loading.context.phase("building indexes", 0);
        }
        while let Some(built) = builds.join_next().await {
            built??;
        }
        let unfinished = self.outcome().unfinished.clone();
        let whole: Vec<_> =
            steps.iter().filter(|step| !unfinished.contains(step.namespace())).cloned().collect();
        let found = self.identify(&whole).await?;
        self.check_not_replaced(&whole, &found)?;
        let looks: Vec<_> = whole
            .iter()
            .filter(|_| !self.expires)
            .map(|step| self.check_new_expiry(step, found.get(step.namespace())))
            .collect();
        stream::iter(looks).buffer_unordered(COLLECTIONS_AT_ONCE).try_collect::<()>().await?;
        let expiring: Vec<_> = whole
            .iter()
            .filter(|step| !step.expiry.is_empty())
            .map(|step| self.start_expiry(step, &turns))
            .collect();
        stream::iter(expiring).buffer_unordered(BUILDS_AT_ONCE).try_collect::<()>().await?;
        for step in &whole {
            self.start_search_indexes(step).await?;
        }
        if !accounts.is_empty() {
            let restored = self.loading.target.restore_accounts(accounts).await;
            let problems =
                self.tolerate(restored.map_err(|error| error.context("cannot restore the users")))?;
            self.outcome().report.problems.extend(problems.unwrap_or_default());
        }
        Ok(loaded)
    }

    fn sum_up(&self, mut loaded: HashMap<Namespace, Loaded>) -> RestoreReport {
        let mut report = self.outcome().report.clone();
        let mut total = Loaded::default();
        for collection in &mut report.collections {
            let loaded = loaded.remove(&collection.namespace).unwrap_or_default();
            (collection.documents, collection.bytes) = (loaded.documents, loaded.bytes);
            collection.writes =
                Counts { inserted: loaded.documents, updated: loaded.updated, deleted: loaded.evicted };
            total.add(loaded);
        }
        let Loaded { documents, bytes, already_present, clashes, problems, .. } = total;
        report.problems.extend(problems);
        (report.clashes, report.clash_examples) = (clashes.count, clashes.examples);
        RestoreReport { dry_run: false, documents, bytes, already_present, ..report }
    }

    async fn stop(&self, error: Error) -> Error {
        self.loading.journal.save().await;
        let next = match self.task {
            Task::Whole if self.loading.journal.is_saved() => "; the same command with --resume continues it",
            Task::Load(_) | Task::Finish => "; the same command continues it",
            _ => "",
        };
        self.loading
            .context
            .warn(format!("the restore is unfinished, and the target may hold a part of it{next}"));
        error.after_a_write()
    }

    async fn drop_replaced(&self, steps: &[Arc<Step>]) -> Result<()> {
        let replaced =
            steps.iter().filter(|step| matches!(step.start, Start::Replace(_))).map(|step| step.namespace());
        // Older servers can refuse to drop `system.js`, so it goes first, while nothing else
        // has been dropped.
        let (scripts, others): (Vec<_>, Vec<_>) = replaced.partition(|name| name.collection() == "system.js");
        for name in scripts {
            self.loading.target.drop_collection(name).await?;
        }
        let drops: Vec<_> = others.into_iter().map(|name| self.drop_one(name)).collect();
        stream::iter(drops).buffer_unordered(COLLECTIONS_AT_ONCE).try_collect().await
    }

    async fn drop_one(&self, name: &Namespace) -> Result<()> {
        if self.tolerate(self.loading.target.drop_collection(name).await)?.is_none() {
            self.outcome().unfinished.insert(name.clone());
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
        let undropped = self.outcome().unfinished.clone();
        let due: Vec<_> =
            steps.iter().filter(|step| !undropped.contains(step.namespace())).cloned().collect();
        let mut creations = stream::iter(due).map(spawn).buffer_unordered(COLLECTIONS_AT_ONCE).boxed();
        let (made, groups) = unbounded();
        let make = async move {
            while let Some(step) = creations.next().await {
                // The receiver is gone only after an error, which ends the restore.
                let _ = step??.map(|step| made.unbounded_send(step));
            }
            Ok(())
        };
        let record = async move {
            let mut groups = groups.chunks(creations_per_record(steps.len()));
            while let Some(group) = groups.next().await {
                let new: Vec<_> = group.iter().filter(|step| step.resumed().is_none()).cloned().collect();
                let mut ids = self.identify(&new).await?;
                for step in new.iter().filter(|step| !step.spec.is_view()) {
                    let id = ids
                        .remove(step.namespace())
                        .and_then(|spec| spec.id)
                        .ok_or_else(|| replaced(step))?;
                    self.loading.journal.add(step.namespace().clone(), id);
                }
                self.loading.journal.save().await;
                for step in group.into_iter().filter(|step| !step.spec.is_view()) {
                    let _ = created.unbounded_send(step);
                }
            }
            Ok(())
        };
        try_join(make, record).await.map(drop)
    }

    /// `None` if it could not be made.
    async fn create(self: Arc<Self>, step: Arc<Step>) -> Result<Option<Arc<Step>>> {
        let name = step.namespace();
        let failure = |error: Error| error.context(format!("no document of {} was restored", name.logical()));
        if self.tolerate(self.define(&step).await.map_err(failure))?.is_none() {
            self.outcome().unfinished.insert(name.clone());
            return Ok(None);
        }
        if let (Some(presplitter), Some(sharding)) = (&self.presplitter, &step.sharding) {
            // Unsharded documents are better than none, and a resumed restore tries again.
            let omitted =
                self.tolerate(presplitter.presplit(name, &step.spec, sharding, &self.loading.context).await)?;
            self.outcome().report.omissions.extend(omitted.flatten());
        }
        Ok(Some(step))
    }

    async fn define(&self, step: &Step) -> Result<()> {
        let name = step.namespace();
        if step.is_created() {
            let target = &self.loading.target;
            let indexes = step.first_indexes();
            // Indexes create a plain collection by themselves, which saves a wait for the majority.
            let is_made = step.definition.is_plain()
                && !indexes.is_empty()
                && match target.create_indexes(name, &indexes).await {
                    Err(error) if !is_about_content(&error) => return Err(error),
                    built => built.is_ok(),
                };
            let added = match step.start {
                _ if is_made => None,
                Start::Replace(_) => target.create_anew(&step.definition, &[]).await?,
                _ => target.create(&step.definition, &[]).await?,
            };
            if !is_made && !indexes.is_empty() {
                // A failed index must not stop the documents from loading.
                self.build(name, indexes, &Semaphore::new(1)).await?;
            }
            if let Some(index) = added {
                self.outcome().report.omissions.push(format!(
                    "the exact indexes of {}: the server added {index}, which this user may not drop",
                    name.logical()
                ));
            }
        } else if matches!(step.start, Start::Empty) {
            // A conflict with the target's own indexes must not stop the documents from loading.
            self.build(name, step.first_indexes(), &Semaphore::new(1)).await?;
        }
        match step.cap.filter(|_| step.final_cap.is_some()) {
            Some(cap) => self.loading.target.set_cap(name, cap.bytes, cap.documents).await,
            None => Ok(()),
        }
    }

    async fn load_all(
        self: &Arc<Self>,
        steps: UnboundedReceiver<Arc<Step>>,
        mut builds: Option<(&mut JoinSet<Result<()>>, &Arc<Semaphore>)>,
    ) -> Result<HashMap<Namespace, Loaded>> {
        let work = Arc::clone(self);
        let spawn = move |step: Arc<Step>| {
            let task =
                AbortOnDropHandle::new(tokio::spawn(load(Arc::clone(&work.loading), Arc::clone(&step))));
            async move { (step, task.await) }
        };
        let mut loads = steps.map(spawn).buffer_unordered(COLLECTIONS_AT_ONCE).boxed();
        let mut all = HashMap::new();
        while let Some((step, loaded)) = loads.next().await {
            let name = step.namespace().logical();
            let Some(loaded) =
                self.tolerate(loaded?.map_err(|error| error.context(format!("cannot restore {name}"))))?
            else {
                self.outcome().unfinished.insert(step.namespace().clone());
                continue;
            };
            all.insert(name, loaded);
            if let Some((builds, turns)) = &mut builds {
                builds.spawn(Arc::clone(self).finish(step, Arc::clone(turns)));
            }
        }
        Ok(all)
    }

    /// Builds the remaining indexes, and lowers a cap that was raised.
    async fn finish(self: Arc<Self>, step: Arc<Step>, turns: Arc<Semaphore>) -> Result<()> {
        if !step.is_defined_here() {
            return Ok(());
        }
        let mut builds = Vec::new();
        for indexes in step.later_indexes() {
            builds.push(self.build(step.namespace(), indexes, &turns));
        }
        join_all(builds).await.into_iter().collect::<Result<()>>()?;
        if let Some(cap) = step.final_cap {
            self.tolerate(self.loading.target.set_cap(step.namespace(), cap.bytes, cap.documents).await)?;
        }
        Ok(())
    }

    /// An application that starts during the load can add an expiry of its own.
    async fn check_new_expiry(&self, step: &Step, spec: Option<&CollectionSpec>) -> Result<()> {
        let Some(spec) = spec else { return Ok(()) };
        let Some(Some(found)) = self.tolerate(self.loading.target.with_indexes(spec).await)? else {
            return Ok(());
        };
        let known = step
            .target_expiry
            .iter()
            .filter_map(|expiry| expiry.index.as_ref())
            .chain(&step.definition.indexes);
        let is_known =
            |index: &Index| known.clone().any(|own| own.name == index.name && own.expiry() == index.expiry());
        let mut added = Expiry::all_of(&Definition::new(&found)?);
        added.retain(|expiry| expiry.index.as_ref().is_some_and(|index| !is_known(index)));
        if added.is_empty() {
            return Ok(());
        }
        let _memory = self.loading.documents.reserve(step).await;
        let mut batches = self.loading.documents.of(step);
        while let Some(batch) = batches.try_next().await? {
            added.iter().try_for_each(|expiry| expiry.observe(&batch))?;
        }
        let now = self.loading.target.clock().await?;
        for expiry in added.iter().filter(|expiry| expiry.is_due(now)) {
            let name = expiry.describe(step.namespace());
            self.outcome()
                .report
                .problems
                .push(format!("{name} was added during the restore, and deletes restored documents"));
        }
        Ok(())
    }

    /// Documents can have come due since the plan was made, so the clock is read again.
    async fn start_expiry(&self, step: &Step, turns: &Semaphore) -> Result<()> {
        let name = step.namespace();
        let now = self.loading.target.clock().await?;
        let mut indexes = Vec::new();
        for expiry in &step.expiry {
            let is_held = expiry.is_due(now) && !self.expires;
            if is_held {
                let report = &mut self.outcome().report;
                let on = expiry.describe(name);
                report.warnings.retain(|warning| !warning.starts_with(&format!("{on} deletes")));
                report.note_held(expiry, name, false, self.loading.target.connection().version())?;
            }
            match &expiry.index {
                Some(index) => indexes.push(if is_held { index.without_expiry()? } else { index.clone() }),
                None if is_held => {}
                None => drop(self.tolerate(self.loading.target.set_expiry(name, expiry.seconds).await)?),
            }
        }
        self.build(name, indexes.iter().collect(), turns).await
    }

    async fn start_search_indexes(&self, step: &Step) -> Result<()> {
        for index in &step.search_indexes {
            let name = naming::search_index(index, step.namespace());
            let created = self.loading.target.create_search_index(step.namespace(), index).await;
            match self.tolerate(created.map_err(|error| error.context(format!("cannot make {name}"))))? {
                Some(true) => self
                    .outcome()
                    .report
                    .warnings
                    .push(format!("{name} is still being built, and gives no results until then")),
                Some(false) => self
                    .outcome()
                    .report
                    .omissions
                    .push(format!("{name}: the target keeps its own of that name")),
                None => {}
            }
        }
        Ok(())
    }

    async fn build(&self, namespace: &Namespace, indexes: Vec<&Index>, turns: &Semaphore) -> Result<()> {
        let _turn = turns.acquire().await;
        match self.loading.target.create_indexes(namespace, &indexes).await {
            // One index fails the whole command, so the others get a build of their own.
            Err(error) if indexes.len() > 1 && error.kind() == ErrorKind::Failed => {
                for index in indexes {
                    self.tolerate(self.loading.target.create_indexes(namespace, &[index]).await)?;
                }
                Ok(())
            }
            outcome => self.tolerate(outcome).map(drop),
        }
    }

    /// The collections of `steps` as the target lists them now, without views.
    async fn identify(&self, steps: &[Arc<Step>]) -> Result<HashMap<Namespace, CollectionSpec>> {
        let mut listings = Vec::new();
        for steps in steps.chunks(NAMES_PER_LISTING) {
            let mut names: BTreeMap<&str, RawArrayBuf> = BTreeMap::new();
            for name in steps.iter().map(|step| step.namespace()) {
                let listed = names.entry(name.database()).or_default();
                listed.push(name.collection());
                // A server with no collection for the buckets lists only the time series.
                if name.is_buckets() {
                    listed.push(name.logical().collection());
                }
            }
            let list = |(database, names)| {
                self.loading.target.collections(database, rawdoc! { "name": { "$in": names } })
            };
            listings.extend(names.into_iter().map(list));
        }
        let specs: Vec<_> = stream::iter(listings).buffer_unordered(COLLECTIONS_AT_ONCE).try_concat().await?;
        Ok(specs
            .into_iter()
            .filter(|spec| spec.id.is_some())
            .map(|spec| (spec.namespace.clone(), spec))
            .collect())
    }

    /// An insert recreates a dropped collection, so every insert can succeed and documents still be missing.
    fn check_not_replaced(
        &self,
        steps: &[Arc<Step>],
        found: &HashMap<Namespace, CollectionSpec>,
    ) -> Result<()> {
        let is_other = |step: &&Arc<Step>| {
            found.get(step.namespace()).and_then(|spec| spec.id)
                != self.loading.journal.id_of(step.namespace())
        };
        steps.iter().find(is_other).map_or(Ok(()), |step| Err(replaced(step)))
    }
}

fn replaced(step: &Step) -> Error {
    Error::failed(format!("{} was dropped or replaced during the restore", step.namespace().logical()))
        .with_hint("keep other clients away from the target, and run again with --resume --drop")
}
