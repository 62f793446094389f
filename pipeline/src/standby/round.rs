//! Applies one stretch of oplog to the target.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use tidemark_cluster::target::Destination;
use tidemark_history::feed::{Feed, Reach, Stretch, Touched, touched_documents};
use tidemark_history::masking::Rules;
use tidemark_model::{CollectionId, Definition, Error, Layout, Namespace, Renames, Result, Version};
use tidemark_storage::Plan;

use super::StandbyReport;
use super::catalog::{self, Kept};
use super::documents::Documents;
use super::edits::Edits;
use super::foreign::Expected;
use super::masks::check_masks;
use super::position::{Position, start_over};
use super::setting::{LazyState, Setting};
use crate::apply::{Spool, Writer};
use crate::restore::RestoreOptions;

const PROBLEMS_SHOWN: usize = 5;
/// With no oplog to apply, the target's own oplog is still checked this often.
const IDLE_CHECK: Duration = Duration::from_secs(1);

/// A loaded standby. After an error, it must be opened again.
pub(super) struct Rounds<'a> {
    setting: &'a Setting<'a>,
    pub position: Position,
    pub catalog: Vec<Kept>,
    feed: Feed,
    rules: Rules,
    checked: Option<Instant>,
}

impl<'a> Rounds<'a> {
    pub async fn open(setting: &'a Setting<'a>, position: Position) -> Result<Self> {
        let Setting { repository, options, control, context, .. } = setting;
        context.phase("applying the oplog", 0);
        Ok(Self {
            setting,
            catalog: Kept::all(position.catalog(control).await?, &options.renames)?,
            feed: Feed::new(repository, &options.selection, position.point, &position.needed_after),
            rules: Rules::new(None, &options.masking, repository, &position.salt)?,
            position,
            checked: None,
        })
    }

    /// Refuses if another client has written to the target. Unless `is_due`, a recent check counts.
    pub async fn check_untouched(&mut self, is_due: bool) -> Result<()> {
        if is_due || self.checked.is_none_or(|checked| checked.elapsed() > IDLE_CHECK) {
            let mut nothing = Expected { own: self.own_names(&[]), ..Expected::default() };
            self.check(&mut nothing).await?;
            self.position.save(&self.setting.control).await?;
        }
        Ok(())
    }

    async fn check(&mut self, expected: &mut Expected) -> Result<()> {
        let Setting { oplogs, control, .. } = self.setting;
        self.position.checked = oplogs.check(&self.position.checked, expected, &start_over(control)).await?;
        self.checked = Some(Instant::now());
        Ok(())
    }

    /// `None` if the whole target is the standby's.
    fn own_names(&self, new: &[Kept]) -> Option<HashSet<Namespace>> {
        let options = self.setting.options;
        let is_whole = options.selection.is_everything() && options.renames == Renames::default();
        (!is_whole)
            .then(|| self.catalog.iter().chain(new).map(|kept| kept.target.namespace.logical()).collect())
    }

    /// Goes towards the point of `plan`, and says whether it has got as near as it can. Sets
    /// `has_written` before its first change.
    pub async fn run(
        &mut self,
        plan: &Plan,
        reach: Reach,
        report: &mut StandbyReport,
        has_written: &mut bool,
    ) -> Result<bool> {
        let Setting { target, control, options, context, database, .. } = self.setting;
        let is_repeated = self.position.next.is_some();
        let memory = context.budget().part(1, 4);
        let stretch = context.interruptible(self.feed.read(plan, reach, &memory)).await?;
        let (point, is_last) = (stretch.point, stretch.is_last);
        let mut source = LazyState::new(self.setting, plan, point);
        let is_sharded = plan.base.layout == Layout::Sharded;
        let changed =
            catalog::after(&self.catalog, &stretch, is_sharded, &options.selection, &mut source).await?;
        let (new, mut edits) = match &changed {
            Some(changed) => {
                let new = Kept::all(changed.specs.clone(), &options.renames)?;
                check_masks(&self.catalog, &new, changed, &self.rules).map_err(|error| {
                    error.with_hint(format!(
                        "the standby needs other masks or an --exclude; {}",
                        start_over(control)
                    ))
                })?;
                let edits = Edits::between(&self.catalog, &new, changed, &self.rules, is_repeated)?;
                (Some(new), edits)
            }
            None => (None, Edits::default()),
        };
        let catalog = new.as_deref().unwrap_or(&self.catalog);
        let was_begun =
            |position: &usize| self.position.reloading.contains(&catalog[*position].source.namespace);
        edits.reloads.extend((0..catalog.len()).filter(was_begun));
        let mut expected =
            Expected { own: self.own_names(catalog), redefined: edits.names(catalog), ..Expected::default() };
        let has_work = is_repeated || changed.is_some() || stretch.operations().next().is_some();
        let _writing = context.interruptible(async { Ok(self.setting.round.lock().await) }).await?;
        if has_work {
            if !is_repeated {
                self.check(&mut Expected { own: self.own_names(&[]), ..Expected::default() }).await?;
            }
            let catalog = new.as_deref().unwrap_or(&self.catalog);
            if !is_repeated && changed.is_some() {
                edits.check_names_are_free(target, &self.catalog, catalog, *database).await?;
            }
            // Save on a repeat too: this majority write keeps the earlier attempt's writes from being rolled
            // back after they are read.
            self.position.next = Some(point);
            self.position.save(control).await?;
            *has_written = true;

            let alterations = edits.begin(target, catalog).await?;
            let writing = Writing { catalog, stretch: &stretch, is_repeated };
            let problems =
                Box::pin(self.write_documents(writing, &mut edits, &mut source, &mut expected, report))
                    .await?;
            drop((stretch, memory));
            if !problems.is_empty() {
                return Err(self.fail_for_good(problems).await);
            }
            for alteration in &alterations {
                target.finish_alteration(alteration).await?;
            }
            let reloads: Vec<&Kept> = edits.reloads.iter().map(|&position| &catalog[position]).collect();
            expected.reloaded = reloads.iter().map(|kept| kept.target.namespace.logical()).collect();
            if !reloads.is_empty() {
                self.position.reloading = reloads.iter().map(|kept| kept.source.namespace.clone()).collect();
                self.position.save(control).await?;
                self.reload(&reloads, &mut source, report).await?;
            }
        }
        self.check(&mut expected).await?;
        self.position.point = point;
        self.position.next = None;
        self.position.reloading.clear();
        self.position.needed_after = self.feed.needed_after();
        match changed.zip(new) {
            Some((changed, new)) => {
                self.position.save_with_catalog(control, changed.specs).await?;
                self.catalog = new;
            }
            None => self.position.save(control).await?,
        }
        Ok(is_last)
    }

    /// Returns what the target refused, or lacked.
    async fn write_documents(
        &self,
        Writing { catalog, stretch, is_repeated }: Writing<'_>,
        edits: &mut Edits,
        source: &mut LazyState<'_>,
        expected: &mut Expected,
        report: &mut StandbyReport,
    ) -> Result<Vec<String>> {
        let Setting { repository, target, options, context, .. } = self.setting;
        let touched: HashMap<CollectionId, Vec<Touched<'_>>> = touched_documents(stretch)?;
        let mut spool = Spool::new(repository, context.budget().part(1, 8), context)?;
        let reading = context.budget().part(1, 8);
        let mut collections = Vec::new();
        for (position, kept) in catalog.iter().enumerate() {
            let Some(touched) = kept.source.id.and_then(|id| touched.get(&id)) else { continue };
            if edits.reloads.contains(&position) {
                continue;
            }
            // A validator is changed after the documents, so the old one counts too.
            let before =
                self.catalog.iter().find(|before| before.source.id == kept.source.id).unwrap_or(kept);
            let validates =
                Definition::new(&before.target)?.validates() || Definition::new(&kept.target)?.validates();
            let destination =
                Destination::new(&kept.target, target.shard_key(&kept.target.namespace).await?, validates);
            let mut documents =
                Documents::new(kept, position, destination, self.rules.of(&kept.source)?, is_repeated);
            documents.work_out(target, touched, &mut spool, &reading).await?;
            // Before MongoDB 6.0, a client cannot delete from a capped collection.
            let cannot_delete =
                documents.has_deletes && target.connection().version() < Version::new(6, 0, 0);
            if (documents.has_unknown() || cannot_delete) && kept.source.is_capped() {
                // Only a reload keeps the order of a capped collection.
                edits.reloads.insert(position);
                continue;
            } else if documents.has_unknown() {
                documents.look_up_unknown(source, &mut spool, &reading).await?;
            }
            if documents.has_empty_timestamps && !target.keeps_empty_timestamps() {
                // Such a server logs writes that cannot be told from another client's.
                edits.reloads.insert(position);
                continue;
            }
            collections.push(documents);
        }
        drop(reading);
        let mut problems: Vec<String> =
            collections.iter_mut().flat_map(|one| std::mem::take(&mut one.problems)).collect();
        if !problems.is_empty() {
            return Ok(problems);
        }
        let changes = spool.finish().await?;
        let writer = Writer::new(repository, target, options.writers, context);
        for group in collections.chunks(Writer::COLLECTIONS_AT_ONCE) {
            let writes: Vec<_> =
                group.iter().map(|one| writer.overwrite(&changes, one.position, &one.destination)).collect();
            for applied in try_join_all(writes).await? {
                report.inserted += applied.counts.inserted;
                report.updated += applied.counts.updated;
                report.deleted += applied.counts.deleted;
                problems.extend(applied.problems);
            }
        }
        for mut one in collections {
            let Some(appended) = one.append(target).await? else {
                edits.reloads.insert(one.position);
                continue;
            };
            report.inserted += appended;
            report.count(&one.kept.source.namespace, one.counts);
            let name = one.kept.target.namespace.logical();
            expected.capped.extend(one.kept.source.is_capped().then(|| name.clone()));
            expected.documents.insert(name, one.versions);
            problems.extend(one.problems);
        }
        Ok(problems)
    }

    async fn reload(
        &self,
        collections: &[&Kept],
        source: &mut LazyState<'_>,
        report: &mut StandbyReport,
    ) -> Result<()> {
        let options = RestoreOptions { drop: true, ..self.setting.options.for_restore() };
        let only: HashSet<_> = collections.iter().map(|kept| kept.source.namespace.clone()).collect();
        let restore = self
            .setting
            .plan_restore(&source.get().await?, &options, &self.position.salt, Some(only))
            .await?;
        if restore.report().collections.len() != collections.len() {
            return Err(Error::damaged("the oplog shows a collection that the backup does not lead to"));
        }
        self.setting.run_restore(restore, report).await?;
        self.setting.context.phase("applying the oplog", 0);
        for name in collections.iter().map(|kept| kept.target.namespace.logical()) {
            self.setting.context.notice(format!("Loaded {name} whole"));
            if !report.reloaded.contains(&name) {
                report.reloaded.push(name);
            }
        }
        Ok(())
    }

    /// Stops the standby permanently, since another attempt would mistake the wrong data for
    /// its own unfinished work.
    async fn fail_for_good(&mut self, mut problems: Vec<String>) -> Error {
        problems.truncate(PROBLEMS_SHOWN);
        let (control, failure) = (&self.setting.control, problems.join("; "));
        self.position.failure = Some(failure.clone());
        let unsaved = self
            .position
            .save(control)
            .await
            .err()
            .map(|error| format!(" (and {error})"))
            .unwrap_or_default();
        Error::failed(format!("the standby cannot go on: {failure}{unsaved}")).with_hint(start_over(control))
    }
}

/// The documents that a round has to write.
struct Writing<'a> {
    catalog: &'a [Kept],
    stretch: &'a Stretch,
    is_repeated: bool,
}
