//! Carries out a plan: merge the documents, set definitions back, and load the dropped collections.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use tidemark_model::{Context, ErrorKind, Result};

use super::batch::Tally;
use super::conflicts::ConflictsFile;
use super::{Undo, UndoReport, documents};
use crate::apply::Writer;
use crate::in_place::tolerate;

impl Undo {
    /// A report that is not complete is no error: all else was taken back.
    pub async fn run(self, context: &Context) -> Result<UndoReport> {
        let repository = self.place.repository.clone();
        let UndoReport { deployment, from, to, .. } = &self.outline;
        let what = format!("{} of {deployment}, from {from} to {to}", self.options.selection);
        let outcome = |report: &UndoReport| {
            format!(
                "documents reverted: {}, definitions: {}, conflicts: {}",
                report.reverted,
                report.definitions.len(),
                report.conflicts
            )
        };
        repository.audited("undo", what, Box::pin(self.check_and_write(context)), outcome).await
    }

    async fn check_and_write(mut self, context: &Context) -> Result<UndoReport> {
        context.interruptible(self.check_still_holds()).await?;
        let file = self.create_file()?;
        Box::pin(self.write(file, context)).await.map_err(|error| {
            context.warn("the undo is unfinished; the same command finishes it");
            error.after_a_write()
        })
    }

    /// The target may have changed since the plan was made, as during a confirmation prompt.
    async fn check_still_holds(&self) -> Result<()> {
        match &self.reload {
            Some(reload) => reload.check_still_holds().await,
            None => Ok(()),
        }
    }

    async fn write(&mut self, file: Option<Arc<ConflictsFile>>, context: &Context) -> Result<UndoReport> {
        // First, since an application that writes to such a name makes a plain collection under it.
        let mut loads = Vec::new();
        if let Some(reload) = self.reload.take() {
            loads.push(Box::pin(reload.run(context)).await?);
        }
        let (tallies, mut problems) =
            context.interruptible(Box::pin(self.change_in_place(file, context))).await?;
        // A load can be planned only once its name is free.
        match self.plan_load(&self.catalog.displaced, context).await {
            Ok(None) => {}
            Ok(Some(reload)) => loads.push(Box::pin(reload.run(context)).await?),
            Err(error) if error.kind() == ErrorKind::Refused => {
                problems.push(format!("{error}; run the undo again"))
            }
            Err(error) => return Err(error),
        }
        let mut report = self.report_of(tallies, loads.iter());
        report.problems.extend(problems);
        Ok(UndoReport { dry_run: false, ..report })
    }

    async fn change_in_place(
        &self,
        file: Option<Arc<ConflictsFile>>,
        context: &Context,
    ) -> Result<(Vec<(usize, Tally)>, Vec<String>)> {
        let (target, catalog) = (&self.place.target, &self.catalog);
        context.phase("taking back", self.changes.bytes());
        let writer = Writer::new(&self.place.repository, target, self.options.writers, context);
        let merges: Vec<_> = (0..catalog.merged.len())
            .map(|position| self.merge_one(position, &writer, file.as_ref()))
            .collect();
        let merged: Vec<_> =
            stream::iter(merges).buffer_unordered(Writer::COLLECTIONS_AT_ONCE).try_collect().await?;
        let (tallies, problems): (Vec<_>, Vec<_>) = merged.into_iter().unzip();
        let mut problems = problems.concat();
        for (from, to) in &catalog.renames {
            tolerate(target.rename(from, to).await, &mut problems)?;
        }
        for name in &catalog.dropped_views {
            tolerate(target.drop_collection(name).await, &mut problems)?;
        }
        for view in &catalog.created_views {
            tolerate(target.create(view, &[]).await.map(drop), &mut problems)?;
        }
        Ok((tallies, problems))
    }

    async fn merge_one(
        &self,
        position: usize,
        writer: &Writer,
        file: Option<&Arc<ConflictsFile>>,
    ) -> Result<((usize, Tally), Vec<String>)> {
        let merger = self.merger(position, writer, file);
        let alteration = &self.alterations[position];
        writer.target.begin_alteration(alteration).await?;
        let tally = documents::take_back(&merger, &self.changes, position).await;
        let tally = tally.map_err(|error| {
            error.context(format!("cannot undo in {}", merger.destination.namespace.logical()))
        })?;
        let mut problems = Vec::new();
        tolerate(writer.target.finish_alteration(alteration).await, &mut problems)?;
        Ok(((position, tally), problems))
    }
}
