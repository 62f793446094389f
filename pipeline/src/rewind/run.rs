//! Carries out a plan: drop, rename, change in place, load, and see that nobody else wrote.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};
use tidemark_cluster::target::Alteration;
use tidemark_model::{Context, Namespace, Result};
use tidemark_storage::WriteStretch;

use super::catalog::Kept;
use super::others::{self, Writes};
use super::plan::COMMAND;
use super::{Rewind, RewindReport};
use crate::apply::{Applied, Writer};
use crate::in_place::tolerate;

impl Rewind {
    /// A report that is not complete is no error: all else was put back.
    pub async fn run(self, context: &Context) -> Result<RewindReport> {
        let repository = self.place.repository.clone();
        let what =
            format!("{} of {}, to {}", self.options.selection, self.report.deployment, self.report.point);
        let outcome = |report: &RewindReport| {
            let state = if report.is_complete() { "done" } else { "incomplete" };
            format!("{state}; a rewind to {} takes it back", report.before)
        };
        repository.audited(COMMAND, what, Box::pin(self.check_and_write(context)), outcome).await
    }

    async fn check_and_write(mut self, context: &Context) -> Result<RewindReport> {
        self.check_nobody_writes(context).await?;
        self.report.dry_run = false;
        let collections =
            BTreeSet::from_iter(self.written().into_iter().chain(self.unfinished.iter().cloned()));
        if collections.is_empty() {
            return Ok(self.report);
        }
        let RewindReport { point, before, .. } = self.report;
        let stretch = WriteStretch::new(
            &self.place.group.deployment,
            COMMAND,
            Some(point),
            Vec::from_iter(collections),
            self.now,
        );
        context.interruptible(self.place.repository.record_writes(&stretch)).await?;
        context.notice(format!("A rewind to {before} takes this one back"));
        match Box::pin(self.write_and_check(stretch, context)).await {
            Ok(()) => Ok(self.report),
            Err(error) => {
                context.warn(format!(
                    "the rewind is unfinished; the same command finishes it, and a rewind to {before} takes it back"
                ));
                Err(error.after_a_write())
            }
        }
    }

    async fn write_and_check(&mut self, mut stretch: WriteStretch, context: &Context) -> Result<()> {
        let mut own = BTreeMap::<Namespace, Writes>::new();
        let redefined =
            self.catalog.renames.iter().flat_map(|(from, to)| [from, to]).chain(&self.catalog.dropped);
        for name in redefined.chain(&self.report.reloaded) {
            own.entry(name.clone()).or_default().changes_definition = true;
        }
        let applied = context.interruptible(Box::pin(self.change_in_place(context))).await?;
        for ((kept, alteration), applied) in self.catalog.kept.iter().zip(&self.alterations).zip(applied) {
            let writes = own.entry(kept.wanted.namespace.logical()).or_default();
            writes.documents = applied.counts;
            writes.changes_definition |= !alteration.is_empty();
            self.report.leave_out(&kept.wanted.namespace.logical(), applied.refused);
            self.report.problems.extend(applied.problems);
        }
        if let Some(reload) = self.reload.take() {
            let report = &mut self.report;
            let loaded = Box::pin(reload.run(context)).await?;
            for collection in loaded.collections {
                own.entry(collection.namespace).or_default().documents = collection.writes;
            }
            report.problems.extend(loaded.problems);
            add_new(&mut report.omissions, loaded.omissions);
            add_new(&mut report.warnings, loaded.warnings);
            add_new(&mut report.expiry_commands, loaded.expiry_commands);
        }
        let check = async {
            stretch.after = Some(self.place.now().await?);
            self.place.repository.record_writes(&stretch).await?;
            let seen = others::writes_since(&self.place, self.now, &self.options.selection, context).await?;
            Ok((others::unexplained(&own, &seen), self.check_definitions().await?))
        };
        let (foreign, unlike) = context.interruptible(Box::pin(check)).await?;
        self.report.problems.extend(foreign.into_iter().chain(unlike));
        Ok(())
    }

    /// Returns what became of each collection that is kept.
    async fn change_in_place(&self, context: &Context) -> Result<Vec<Applied>> {
        let target = &self.place.target;
        context.phase("rewinding", self.changes.bytes());
        let drops: Vec<_> = self.catalog.dropped.iter().map(|name| target.drop_collection(name)).collect();
        stream::iter(drops).buffer_unordered(Writer::COLLECTIONS_AT_ONCE).try_collect::<()>().await?;
        for (from, to) in &self.catalog.renames {
            target.rename(from, to).await?;
        }
        let writer = Writer::new(&self.place.repository, target, self.options.writers, context);
        let changes: Vec<_> =
            (0..self.catalog.kept.len()).map(|position| self.change_one(position, &writer)).collect();
        let mut applied: Vec<(usize, Applied)> =
            stream::iter(changes).buffer_unordered(Writer::COLLECTIONS_AT_ONCE).try_collect().await?;
        applied.sort_by_key(|(position, _)| *position);
        Ok(applied.into_iter().map(|(_, applied)| applied).collect())
    }

    async fn change_one(&self, position: usize, writer: &Writer) -> Result<(usize, Applied)> {
        let (Kept { destination, .. }, alteration) =
            (&self.catalog.kept[position], &self.alterations[position]);
        // With an index still in the way, documents would be refused or expired.
        writer.target.begin_alteration(alteration).await?;
        let applied = writer.overwrite(&self.changes, position, destination).await;
        let mut applied = applied
            .map_err(|error| error.context(format!("cannot rewind {}", destination.namespace.logical())))?;
        tolerate(writer.target.finish_alteration(alteration).await, &mut applied.problems)?;
        Ok((position, applied))
    }

    /// The oplog does not say who ran a command. So where the rewind ran some, this checks the
    /// resulting definitions.
    async fn check_definitions(&self) -> Result<Vec<String>> {
        let mut problems = Vec::new();
        let is_taken_again = |name: &&Namespace| self.catalog.renames.iter().any(|(_, to)| to == *name);
        for name in self.catalog.dropped.iter().filter(|name| !is_taken_again(name)) {
            if self.place.definition_of(name).await?.is_some() {
                problems.push(format!("{name}: another client created it again during the rewind"));
            }
        }
        for (kept, _) in
            self.catalog.kept.iter().zip(&self.alterations).filter(|(_, change)| !change.is_empty())
        {
            let name = kept.wanted.namespace.logical();
            match self.place.definition_of(&kept.wanted.namespace).await? {
                None => problems.push(format!("{name}: another client dropped it during the rewind")),
                Some(live) => {
                    let steps = Alteration::between(&live, &kept.wanted, None)?.steps;
                    problems.extend(
                        steps.iter().map(|step| {
                            format!("{name} is not defined as at the point: it remains to {step}")
                        }),
                    );
                }
            }
        }
        Ok(problems)
    }
}

fn add_new(lines: &mut Vec<String>, more: Vec<String>) {
    let new: Vec<String> = more.into_iter().filter(|line| !lines.contains(line)).collect();
    lines.extend(new);
}
