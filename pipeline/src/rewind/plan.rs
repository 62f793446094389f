//! Everything that is decided and checked before a rewind changes its target.

use std::collections::HashSet;

use tidemark_cluster::target::Alteration;
use tidemark_history::between::Between;
use tidemark_history::state::State;
use tidemark_model::{Context, Error, Namespace, Point, Purpose, Result};
use tidemark_storage::Wanted;

use super::catalog::{Catalog, Kept, WRITES};
use super::{RewindOptions, RewindReport, RewoundCollection, others};
use crate::apply::{Counts, Spool, Spooled};
use crate::in_place::{
    Expiries, ExpiryNotes, InPlace, Request, changed_accounts, check_renames, read_changes, wanted_as,
};
use crate::restore::{Restore, RestoreOptions, some_of};

pub(super) const COMMAND: &str = "rewind";

/// A rewind that has passed its checks and has changed nothing yet.
pub struct Rewind {
    pub(super) place: InPlace,
    pub(super) options: RewindOptions,
    /// The point of the state that the changes apply to.
    pub(super) now: Point,
    /// The collections that a stopped restore or rewind left half written.
    pub(super) unfinished: Vec<Namespace>,
    pub(super) catalog: Catalog,
    /// One for each of `catalog.kept`. The collection numbers in `changes` are the same positions.
    pub(super) alterations: Vec<Alteration>,
    pub(super) changes: Spooled,
    pub(super) reload: Option<Restore>,
    pub(super) report: RewindReport,
}

impl Rewind {
    /// Cancel it through `context`. Dropping the future early can leave a scratch collection.
    pub async fn plan(request: Request<'_>, options: &RewindOptions, context: &Context) -> Result<Self> {
        options.validate()?;
        let (mut plan, at_point) =
            context.interruptible(Box::pin(Self::draft(request, options, context))).await?;
        let load = RestoreOptions {
            drop: true,
            expire: options.expire,
            writers: options.writers,
            ..Default::default()
        };
        plan.reload = plan.place.plan_load(&plan.catalog.reloaded, at_point, load, context).await?;
        let kept = plan.catalog.kept.iter().zip(&plan.alterations);
        let new: Vec<_> =
            kept.filter(|(_, change)| change.adds_anything()).map(|(kept, _)| &kept.wanted).collect();
        // Planning a reload has already checked that a majority acknowledges writes.
        if plan.reload.is_none() || !new.is_empty() {
            plan.place.prove(&plan.written(), &new, context).await?;
        }
        plan.report.warnings.iter().for_each(|warning| context.warn(warning));
        if let Some(reload) = plan.reload.as_ref().map(Restore::report) {
            let report = &mut plan.report;
            report.reloaded = reload.collections.iter().map(|loaded| loaded.namespace.clone()).collect();
            let new: Vec<_> =
                reload.omissions.iter().filter(|new| !report.omissions.contains(new)).cloned().collect();
            report.omissions.extend(new);
            report.warnings.extend(reload.warnings.iter().cloned());
            report.expiry_commands.extend(reload.expiry_commands.iter().cloned());
        }
        Ok(plan)
    }

    /// What [`run`](Self::run) would do.
    pub fn report(&self) -> &RewindReport {
        &self.report
    }

    /// Refuses if anything has written to the selection since the plan began.
    pub async fn check_nobody_writes(&self, context: &Context) -> Result<()> {
        let search = others::writes_since(&self.place, self.now, &self.options.selection, context);
        let writes = context.interruptible(Box::pin(search)).await?;
        if writes.is_empty() {
            return Ok(());
        }
        Err(Error::refused(format!("other clients are writing to {}", some_of(&Vec::from_iter(writes.keys())))).with_hint(
            "stop them, or leave those collections out with --exclude; `tidemark undo` works beside them. If an expiry (TTL) was deleting, run the rewind again",
        ))
    }

    /// The names under which it changes anything.
    pub(super) fn written(&self) -> Vec<Namespace> {
        let Catalog { dropped, renames, kept, reloaded } = &self.catalog;
        let is_changed = |position: &usize| {
            self.changes.counts(*position).total() > 0 || !self.alterations[*position].is_empty()
        };
        let kept =
            (0..kept.len()).filter(is_changed).map(|position| kept[position].wanted.namespace.logical());
        let renamed = renames.iter().flat_map(|(from, to)| [from, to]);
        let mut names: Vec<_> = dropped.iter().chain(reloaded).chain(renamed).cloned().chain(kept).collect();
        names.sort();
        names.dedup();
        names
    }

    /// Plans all but the loads, without writing. Also returns the state that they are to load.
    async fn draft(
        request: Request<'_>,
        options: &RewindOptions,
        context: &Context,
    ) -> Result<(Self, Wanted)> {
        let place = InPlace::open(request, &options.wanted(), &options.selection).await?;
        place.move_past(options.to).await?;
        let now = place.save_oplog(context).await?;
        let wanted = options.wanted().of(Some(place.deployment.clone()));
        let between =
            Between::open(&place.repository, place.wanted_at(now), wanted, &options.selection, context)
                .await?;
        let at_point = between.after();
        let point = at_point.point().ok_or_else(|| {
            Error::refused(format!("backup {} is not of one moment", at_point.manifest().id))
                .with_hint("`tidemark restore --drop` loads it as it is")
        })?;
        let timeline = place.repository.timeline().await?;
        timeline.check_not_half_written(&place.group.deployment, Some(point), &options.selection)?;
        let unfinished = timeline.writes_around(&place.group.deployment, now, &options.selection);
        // A repeated rewind reports the point before the first run, not the half-written state that it left.
        let first_run =
            unfinished.iter().find(|stretch| stretch.command == COMMAND && stretch.goal == Some(point));
        let before = first_run.map_or(now, |stretch| stretch.before);
        let unfinished = unfinished.into_iter().flat_map(|stretch| stretch.collections).collect();
        check_renames(&between, &place, &options.selection, context).await?;
        let mut catalog = Catalog::new(&between, &place)?;
        let (changes, expiries) = spool(&between, &catalog.kept, &place, context).await?;

        let mut notes = ExpiryNotes::default();
        let clock = if options.expire { None } else { Some(place.target.clock().await?) };
        for (kept, expiries) in catalog.kept.iter_mut().zip(&expiries) {
            expiries.observe_state(at_point, kept.index_at_point, context).await?;
            let all = expiries.kept.iter().chain(&expiries.added);
            notes.hold(all, &mut kept.wanted, None, clock, place.target.connection().version())?;
        }
        let alterations: Vec<_> = catalog.kept.iter().map(Kept::alteration).collect::<Result<_>>()?;
        if let Some(stuck) = alterations.iter().position(|alteration| alteration.fixed_option.is_some()) {
            let name = catalog.kept[stuck].wanted.namespace.logical();
            return Err(Error::refused(format!(
                "the expiry (TTL) of {name} would delete documents that come back, and cannot be taken off the index of its shard key"
            ))
            .with_hint("accept the deletes with --expire, or use `tidemark restore --drop`"));
        }
        notes.omissions.extend(changed_accounts(&between, &options.selection, context).await?);
        let report = RewindReport {
            deployment: place.deployment.clone(),
            target: place.target.connection().label().into(),
            point,
            before,
            dry_run: true,
            documents: 0,
            collections: Vec::new(),
            reloaded: Vec::new(),
            dropped: catalog.dropped.clone(),
            definitions: catalog.renames.iter().map(|(from, to)| format!("rename {from} to {to}")).collect(),
            expiry_commands: notes.commands,
            omissions: [&at_point.manifest().omissions, at_point.omissions(), &notes.omissions].concat(),
            warnings: notes.warnings,
            problems: Vec::new(),
        };
        let options = options.clone();
        let mut plan =
            Self { place, options, now, unfinished, catalog, alterations, changes, reload: None, report };
        plan.describe();
        plan.check_rights()?;
        // What is dropped must be able to come back, and what is loaded must be readable.
        let Catalog { dropped, reloaded, .. } = &plan.catalog;
        check_frames(between.before(), dropped.iter().chain(reloaded)).await?;
        check_frames(at_point, reloaded.iter()).await?;
        Ok((plan, wanted_as(at_point)))
    }

    fn describe(&mut self) {
        for (position, (kept, alteration)) in self.catalog.kept.iter().zip(&self.alterations).enumerate() {
            let namespace = kept.wanted.namespace.logical();
            let counts = self.changes.counts(position);
            self.report.definitions.extend(alteration.steps.iter().cloned());
            if alteration.lists_defaults {
                self.report.omissions.push(format!(
                    "the exact options of {namespace}: the server goes on listing the defaults of validationLevel and validationAction"
                ));
            }
            if counts.total() > 0 {
                let Counts { inserted, updated, deleted } = counts;
                self.report.documents += counts.total();
                self.report.collections.push(RewoundCollection { namespace, inserted, updated, deleted });
            }
        }
    }

    fn check_rights(&self) -> Result<()> {
        let (place, catalog) = (&self.place, &self.catalog);
        place.check_within(&self.written())?;
        catalog.dropped.iter().try_for_each(|name| place.require(&["dropCollection"], name))?;
        for name in catalog.renames.iter().flat_map(|(from, to)| [from, to]) {
            place.require(&["renameCollectionSameDB"], name)?;
        }
        for (position, (kept, alteration)) in catalog.kept.iter().zip(&self.alterations).enumerate() {
            let mut actions = alteration.actions();
            let counts = self.changes.counts(position);
            if counts.total() > 0 {
                actions.extend(WRITES);
            }
            if kept.destination.bypass_validation && counts.inserted + counts.updated > 0 {
                actions.push("bypassDocumentValidation");
            }
            place.require(&actions, &kept.wanted.namespace)?;
        }
        Ok(())
    }
}

/// Reads the changes of `kept`, and checks the documents that come back against each collection's expiry.
async fn spool(
    between: &Between,
    kept: &[Kept],
    place: &InPlace,
    context: &Context,
) -> Result<(Spooled, Vec<Expiries>)> {
    let expiries: Vec<_> = kept.iter().map(|kept| Expiries::new(&kept.live, &kept.wanted)).collect();
    let mut spool = Spool::new(&place.repository, context.budget().part(1, 4), context)?;
    let indexes = kept.iter().map(|kept| kept.index).collect();
    read_changes(between, indexes, context, |position, batch| {
        expiries[position].observe_written(batch.changes().filter_map(|change| change.after))?;
        let destination = &kept[position].destination;
        batch
            .changes()
            .try_for_each(|change| spool.push_or_move(position, destination, change.before, change.after))
    })
    .await?;
    Ok((spool.finish().await?, expiries))
}

async fn check_frames(state: &State, names: impl Iterator<Item = &Namespace>) -> Result<()> {
    let names: HashSet<&Namespace> = names.collect();
    let specs = state.collections().iter().map(|collection| &collection.spec).enumerate();
    let named = specs
        .filter(|(_, spec)| spec.purpose() == Purpose::Data && names.contains(&spec.namespace.logical()));
    let indexes: Vec<usize> = named.map(|(index, _)| index).collect();
    if indexes.is_empty() { Ok(()) } else { state.check_frames(&indexes).await }
}
