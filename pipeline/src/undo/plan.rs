//! Everything that is decided and checked before an undo changes its target.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use tidemark_cluster::target::Alteration;
use tidemark_history::between::{Between, DocumentChange};
use tidemark_history::log::ChangeKind;
use tidemark_model::query::Query;
use tidemark_model::{Context, Error, Moment, Namespace, Result};
use tidemark_storage::Wanted;

use super::batch::{EXAMPLES_MAX, Merger, Tally};
use super::catalog::{Catalog, Merged, refusal};
use super::conflicts::ConflictsFile;
use super::merge::Scope;
use super::{UndoOptions, UndoReport, UndoneCollection, documents};
use crate::apply::{Counts, Spool, Spooled, Writer};
use crate::in_place::{
    Expiries, ExpiryNotes, InPlace, Request, changed_accounts, check_renames, read_changes, wanted_as,
};
use crate::restore::{Restore, RestoreOptions, RestoreReport, some_of};

/// An undo that has passed its checks and has changed nothing yet.
pub struct Undo {
    pub(super) place: InPlace,
    pub(super) options: UndoOptions,
    pub(super) catalog: Catalog,
    /// One for each of `catalog.merged`. The collection numbers in `changes` are the same positions.
    pub(super) alterations: Vec<Alteration>,
    pub(super) changes: Spooled,
    pub(super) reload: Option<Restore>,
    /// The state that dropped collections are loaded from.
    before: Wanted,
    /// The report without the documents, which each pass counts again.
    pub(super) outline: UndoReport,
    report: UndoReport,
}

impl Undo {
    /// With `counts`, the report has the documents and conflicts, which costs a reading of them.
    ///
    /// Cancel it through `context`. Dropping the future early can leave a scratch collection.
    pub async fn plan(
        request: Request<'_>,
        options: &UndoOptions,
        counts: bool,
        context: &Context,
    ) -> Result<Self> {
        options.validate()?;
        options.conflicts_file.as_deref().map(ConflictsFile::check_absent).transpose()?;
        let mut plan = context.interruptible(Box::pin(Self::draft(request, options, context))).await?;
        plan.reload = plan.plan_load(&plan.catalog.reloaded, context).await?;
        let merged = plan.catalog.merged.iter().zip(&plan.alterations);
        let new: Vec<_> =
            merged.filter(|(_, change)| change.adds_anything()).map(|(merged, _)| &merged.wanted).collect();
        plan.place.prove(&plan.written(), &new, context).await?;
        let tallies = context.interruptible(Box::pin(plan.survey(counts, context))).await?;
        plan.check_survey(&tallies).await?;
        plan.outline.warnings.iter().for_each(|warning| context.warn(warning));
        plan.report = plan.report_of(tallies, plan.reload.iter().map(Restore::report));
        plan.report.reloaded.extend(plan.catalog.displaced.iter().cloned());
        Ok(plan)
    }

    /// What [`run`](Self::run) would do, if nothing else wrote until then.
    pub fn report(&self) -> &UndoReport {
        &self.report
    }

    pub(super) async fn plan_load(&self, names: &[Namespace], context: &Context) -> Result<Option<Restore>> {
        let UndoOptions { expire, writers, .. } = self.options;
        let load = RestoreOptions { expire, writers, ..Default::default() };
        self.place.plan_load(names, self.before.clone(), load, context).await
    }

    /// Plans all but the loads, without writing.
    async fn draft(request: Request<'_>, options: &UndoOptions, context: &Context) -> Result<Self> {
        let (from, to) = options.moments()?;
        let from = Wanted::new(None, Some(from)).of(options.deployment.clone());
        let place = InPlace::open(request, &from, &options.selection).await?;
        place.move_past(Some(to)).await?;
        let now = place.save_oplog(context).await?;
        let deployment = Some(place.deployment.clone());
        let to = Wanted::new(None, Some(if to == Moment::Latest { Moment::At(now) } else { to }))
            .of(deployment.clone());
        let between =
            Between::open(&place.repository, from.of(deployment), to, &options.selection, context).await?;
        let before = between.before();
        let Some((from, to)) = before.point().zip(between.after().point()) else {
            return Err(Error::refused(
                "a backup at one of the two moments has no point, so what changed is unknown",
            )
            .with_hint("choose moments in a range that `tidemark list` shows"));
        };
        let timeline = place.repository.timeline().await?;
        for point in [from, to] {
            timeline.check_not_half_written(&place.group.deployment, Some(point), &options.selection)?;
        }
        check_renames(&between, &place, &options.selection, context).await?;
        let mut catalog = Catalog::new(&between, &place, options).await?;
        let changes = spool(&between, &catalog.merged, &place, options, context).await?;

        let mut notes = ExpiryNotes::default();
        let clock = if options.expire { None } else { Some(place.target.clock().await?) };
        for merged in &mut catalog.merged {
            if let Some(end) = &between.collections()[merged.index].before {
                merged.expiries.observe_state(before, end.index, context).await?;
            }
            if !options.expire {
                merged.expiries.observe_live(&place.target, &merged.spec.namespace).await?;
            }
            notes.hold(
                merged.expiries.added.iter(),
                &mut merged.wanted,
                Some(&merged.live),
                clock,
                place.target.connection().version(),
            )?;
            catalog.problems.extend(merged.keep_unique_indexes());
            merged.expiries = Arc::new(Expiries::new(&merged.live, &merged.wanted));
        }
        let alterations: Vec<_> = catalog.merged.iter().map(Merged::alteration).collect::<Result<_>>()?;
        notes.omissions.extend(changed_accounts(&between, &options.selection, context).await?);
        let outline = UndoReport {
            deployment: place.deployment.clone(),
            target: place.target.connection().label().into(),
            from,
            to,
            dry_run: true,
            reverted: 0,
            overwritten: 0,
            already_reverted: 0,
            conflicts: 0,
            conflict_examples: Vec::new(),
            collections: Vec::new(),
            reloaded: Vec::new(),
            definitions: definitions(&catalog, &alterations),
            expiry_commands: notes.commands,
            omissions: [before.omissions(), &catalog.omissions, &notes.omissions].concat(),
            warnings: notes.warnings,
            problems: catalog.problems.iter().cloned().chain(fixed_options(&catalog, &alterations)).collect(),
        };
        let options = options.clone();
        let report = outline.clone();
        let plan = Self {
            place,
            options,
            catalog,
            alterations,
            changes,
            reload: None,
            before: wanted_as(before),
            outline,
            report,
        };
        plan.check_rights()?;
        Ok(plan)
    }

    /// The names under which it may change anything.
    fn written(&self) -> Vec<Namespace> {
        let Catalog { merged, reloaded, dropped_views, created_views, renames, .. } = &self.catalog;
        let is_changed = |position: &usize| {
            self.changes.counts(*position).total() > 0 || !self.alterations[*position].is_empty()
        };
        let merged =
            (0..merged.len()).filter(is_changed).map(|position| merged[position].spec.namespace.logical());
        let others =
            created_views.iter().map(|view| &view.namespace).chain(renames.iter().map(|(from, _)| from));
        others.chain(reloaded).chain(dropped_views).cloned().chain(merged).collect()
    }

    fn check_rights(&self) -> Result<()> {
        let (place, catalog) = (&self.place, &self.catalog);
        place.check_within(&self.written())?;
        catalog
            .displaced
            .iter()
            .try_for_each(|name| place.require(&["createCollection", "createIndex", "insert"], name))?;
        catalog.dropped_views.iter().try_for_each(|name| place.require(&["dropCollection"], name))?;
        catalog
            .created_views
            .iter()
            .try_for_each(|view| place.require(&["createCollection"], &view.namespace))?;
        for name in catalog.renames.iter().flat_map(|(from, to)| [from, to]) {
            place.require(&["renameCollectionSameDB"], name)?;
        }
        for (position, (merged, alteration)) in catalog.merged.iter().zip(&self.alterations).enumerate() {
            let mut actions = alteration.actions();
            if self.changes.counts(position).total() > 0 {
                actions.extend(["find", "insert", "update", "remove"]);
            }
            place.require(&actions, &merged.spec.namespace)?;
        }
        Ok(())
    }

    pub(super) fn merger(
        &self,
        position: usize,
        writer: &Writer,
        file: Option<&Arc<ConflictsFile>>,
    ) -> Arc<Merger> {
        let Merged { spec, destination, expiries, .. } = &self.catalog.merged[position];
        Arc::new(Merger {
            writer: writer.clone(),
            destination: destination.clone(),
            scope: scope_of(&self.catalog.merged[position], &self.options),
            // A bucket that was changed later holds other clients' measurements.
            overwrites: self.options.overwrites() && !spec.is_time_series(),
            has_transactions: !spec.is_time_series() && !spec.is_capped(),
            expiries: Arc::clone(expiries),
            file: file.cloned(),
        })
    }

    pub(super) fn create_file(&self) -> Result<Option<Arc<ConflictsFile>>> {
        self.options
            .conflicts_file
            .as_deref()
            .map(|path| ConflictsFile::create(path).map(Arc::new))
            .transpose()
    }

    /// Merges without writing: every collection if `is_whole`, and else those that may have to be refused.
    async fn survey(&self, is_whole: bool, context: &Context) -> Result<Vec<(usize, Tally)>> {
        let file = if self.options.dry_run { self.create_file()? } else { None };
        let writer = Writer::new(&self.place.repository, &self.place.target, self.options.writers, context);
        let mut surveys = Vec::new();
        for (position, merged) in self.catalog.merged.iter().enumerate() {
            if is_whole || merged.spec.is_capped() || !merged.expiries.kept.is_empty() {
                let merger = self.merger(position, &writer, file.as_ref());
                surveys.push(async move {
                    Ok((position, documents::survey(&merger, &self.changes, position).await?))
                });
            }
        }
        context.phase("comparing with the live documents", if is_whole { self.changes.bytes() } else { 0 });
        stream::iter(surveys).buffer_unordered(Writer::COLLECTIONS_AT_ONCE).try_collect().await
    }

    async fn check_survey(&mut self, tallies: &[(usize, Tally)]) -> Result<()> {
        let now = self.place.target.clock().await?;
        let mut due = Vec::new();
        for (position, tally) in tallies {
            let Merged { spec, expiries, .. } = &self.catalog.merged[*position];
            if spec.is_capped() && tally.reverted.inserted > 0 {
                return Err(refusal(
                    &spec.namespace,
                    "it is capped, so old documents would push out new ones",
                ));
            }
            due.extend(
                expiries
                    .kept
                    .iter()
                    .filter(|expiry| expiry.is_due(now))
                    .map(|expiry| expiry.describe(&spec.namespace)),
            );
            self.outline
                .warnings
                .extend(expiries.kept.iter().filter_map(|expiry| expiry.warning(&spec.namespace)));
        }
        if due.is_empty() || self.options.expire {
            return Ok(());
        }
        Err(Error::refused(format!("the target would delete documents that come back at once, by {}", some_of(&due)))
            .with_hint("drop or lengthen that expiry first, leave the collection out with --exclude, or accept the deletes with --expire"))
    }

    /// The outline, with what became of the documents of `catalog.merged` and of the dropped collections.
    pub(super) fn report_of<'a>(
        &self,
        mut tallies: Vec<(usize, Tally)>,
        loads: impl Iterator<Item = &'a RestoreReport>,
    ) -> UndoReport {
        let mut report = self.outline.clone();
        tallies.sort_by_key(|(position, _)| *position);
        for (position, tally) in tallies {
            let Counts { inserted, updated, deleted } = tally.reverted;
            let namespace = self.catalog.merged[position].spec.namespace.logical();
            let conflicts = tally.conflicts;
            if tally.reverted.total() + conflicts > 0 {
                report.collections.push(UndoneCollection {
                    namespace,
                    inserted,
                    updated,
                    deleted,
                    conflicts,
                });
            }
            report.reverted += tally.reverted.total();
            report.overwritten += tally.overwritten;
            report.already_reverted += tally.already_reverted;
            report.conflicts += conflicts;
            report.conflict_examples.extend(tally.examples);
        }
        report.conflict_examples.truncate(EXAMPLES_MAX);
        for loaded in loads {
            for collection in &loaded.collections {
                let (namespace, inserted) = (collection.namespace.clone(), collection.documents);
                report.reloaded.push(namespace.clone());
                report.collections.push(UndoneCollection {
                    namespace,
                    inserted,
                    updated: 0,
                    deleted: 0,
                    conflicts: 0,
                });
            }
            report.reverted += loaded.documents;
            report.expiry_commands.extend(loaded.expiry_commands.iter().cloned());
            report.omissions.extend(loaded.omissions.iter().cloned());
            report.warnings.extend(loaded.warnings.iter().cloned());
            report.problems.extend(loaded.problems.iter().cloned());
        }
        report
    }
}

fn scope_of(merged: &Merged, options: &UndoOptions) -> Scope {
    if merged.spec.is_time_series() { Scope::Whole } else { Scope::Paths(options.fields.clone()) }
}

/// Reads the chosen changes of `merged`.
async fn spool(
    between: &Between,
    merged: &[Merged],
    place: &InPlace,
    options: &UndoOptions,
    context: &Context,
) -> Result<Spooled> {
    let query = options.query.as_deref().map(Query::parse).transpose()?;
    let is_narrowed = !options.fields.is_empty()
        || ![ChangeKind::Insert, ChangeKind::Update, ChangeKind::Delete]
            .iter()
            .all(|kind| options.wants(*kind));
    let takes_documents =
        [ChangeKind::Insert, ChangeKind::Update, ChangeKind::Delete].iter().any(|kind| options.wants(*kind));
    for Merged { spec, .. } in merged.iter().filter(|merged| between.collections()[merged.index].may_differ) {
        query.as_ref().map_or(Ok(()), |query| query.check_applies(spec))?;
        // An insert or a delete of a measurement is mostly an update of its bucket.
        if spec.is_time_series() && is_narrowed && takes_documents {
            return Err(refusal(
                &spec.namespace.logical(),
                "--field and --op cannot look into a time series",
            ));
        }
    }
    let mut unmet: Vec<&String> = options.fields.iter().collect();
    let mut is_chosen = |merged: &Merged, DocumentChange { before, after, .. }: DocumentChange<'_>| {
        let changed = &between.collections()[merged.index];
        let is_of_kind = match (before, after) {
            (None, _) => options.wants(ChangeKind::Insert),
            (_, None) if changed.is_dropped() || changed.is_replaced => {
                options.wants(ChangeKind::Delete) || options.takes_definitions()
            }
            (_, None) => options.wants(ChangeKind::Delete),
            _ if options.fields.is_empty() => options.wants(ChangeKind::Update),
            (Some(before), Some(after)) => {
                let paths = scope_of(merged, options).paths(before, after)?;
                unmet.retain(|field| !paths.iter().any(|change| change.is_at(field)));
                !paths.is_empty()
            }
        };
        let Some(query) = query.as_ref().filter(|_| is_of_kind) else { return Ok(is_of_kind) };
        let matches =
            |document: Option<&[u8]>| document.map_or(Ok(false), |document| query.matches(document));
        Ok::<_, Error>(matches(before)? || matches(after)?)
    };
    let mut spool = Spool::new(&place.repository, context.budget().part(1, 4), context)?;
    read_changes(between, merged.iter().map(|merged| merged.index).collect(), context, |position, batch| {
        for change in batch.changes() {
            if is_chosen(&merged[position], change)? {
                documents::push(&mut spool, position, change.before, change.after)?;
            }
        }
        Ok(())
    })
    .await?;
    if let Some(field) = unmet.first() {
        return Err(Error::refused(format!(
            "--field {field} matches nothing that was updated between the two points"
        ))
        .with_hint("names are case-sensitive; `tidemark diff` lists the paths that changed"));
    }
    spool.finish().await
}

fn definitions(catalog: &Catalog, alterations: &[Alteration]) -> Vec<String> {
    let steps = alterations.iter().flat_map(|alteration| alteration.steps.iter().cloned());
    let renames = catalog.renames.iter().map(|(from, to)| format!("rename {from} to {to}"));
    let dropped = catalog.dropped_views.iter().map(|name| format!("drop the view {name}"));
    let created = catalog.created_views.iter().map(|view| format!("create the view {}", view.namespace));
    steps.chain(renames).chain(dropped).chain(created).collect()
}

fn fixed_options<'a>(catalog: &'a Catalog, alterations: &'a [Alteration]) -> impl Iterator<Item = String> {
    catalog.merged.iter().zip(alterations).filter_map(|(merged, alteration)| {
        let option = alteration.fixed_option.as_ref()?;
        let name = merged.spec.namespace.logical();
        Some(format!("the option {option} of {name} cannot be set back in place; `tidemark rewind` loads the collection again"))
    })
}
