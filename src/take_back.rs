//! Taking changes back on the deployment itself.

use std::fmt;

use tidemark_cluster::target::explain_missing_majority;
use tidemark_pipeline::in_place::Request;
use tidemark_pipeline::rewind::Rewind;
use tidemark_pipeline::undo::Undo;

use crate::agent::exclusively;
use crate::{Context, Deployment, Repository, Result, RewindOptions, RewindReport, UndoOptions, UndoReport};

/// An undo that has passed every check and has changed nothing yet.
pub struct UndoPlan {
    undo: Undo,
    target: Deployment,
}

/// A rewind that has passed every check and has changed nothing yet.
pub struct RewindPlan {
    rewind: Rewind,
    target: Deployment,
}

impl Repository {
    /// Takes back the changes between two points on `target`, which may be in use, and keeps all other
    /// writes. It saves the oplog first, and refuses a target that the repository is not of.
    ///
    /// An error of the kind [`Refused`](crate::ErrorKind::Refused) means that nothing was changed. A
    /// conflict with a later write is no error: see [`UndoReport::is_complete`].
    ///
    /// ```no_run
    /// use tidemark::{Context, Deployment, Repository, Selection, UndoOptions};
    ///
    /// # async fn run(repository: Repository, production: Deployment) -> tidemark::Result<()> {
    /// let mut options = UndoOptions::default();
    /// options.between = Some(("40m ago".parse()?, "35m ago".parse()?));
    /// options.selection = Selection::new(&["shop.items"], &[])?;
    /// options.fields = vec!["price.net".into()];
    /// let report = repository.undo(&production, &options, &Context::default()).await?;
    /// println!("{} reverted, {} conflicts", report.reverted, report.conflicts);
    /// # Ok(())
    /// # }
    /// ```
    pub async fn undo(
        &self,
        target: &Deployment,
        options: &UndoOptions,
        context: &Context,
    ) -> Result<UndoReport> {
        if options.dry_run {
            return Ok(self.plan_undo(target, options, context).await?.report().clone());
        }
        let work = |context: Context| async move {
            let undo = Box::pin(Undo::plan(self.in_place(target), options, false, &context)).await?;
            undo.run(&context).await
        };
        locked(target, "undo", context, work).await
    }

    /// Does all that [`undo`](Self::undo) does before its first change, and counts the documents and the
    /// conflicts, so that a caller can show the plan and then run it. Cancel it through `context`.
    pub async fn plan_undo(
        &self,
        target: &Deployment,
        options: &UndoOptions,
        context: &Context,
    ) -> Result<UndoPlan> {
        let undo = Box::pin(Undo::plan(self.in_place(target), options, true, context)).await?;
        Ok(UndoPlan { undo, target: target.clone() })
    }

    /// Puts the selected collections of `target` back, or forward, to a point, and writes only what
    /// differs. It saves the oplog first. It refuses a target that the repository is not of, and one
    /// where other clients write to the selection.
    ///
    /// An error of the kind [`Refused`](crate::ErrorKind::Refused) means that nothing was changed. After
    /// any other, the same call finishes the work. See also [`RewindReport::is_complete`].
    pub async fn rewind(
        &self,
        target: &Deployment,
        options: &RewindOptions,
        context: &Context,
    ) -> Result<RewindReport> {
        if options.dry_run {
            return Ok(self.plan_rewind(target, options, context).await?.report().clone());
        }
        let work = |context: Context| async move {
            Rewind::plan(self.in_place(target), options, &context).await?.run(&context).await
        };
        locked(target, "rewind", context, work).await
    }

    /// Does all that [`rewind`](Self::rewind) does before its first change, so that a caller can show the
    /// plan and then run it. Cancel it through `context`.
    pub async fn plan_rewind(
        &self,
        target: &Deployment,
        options: &RewindOptions,
        context: &Context,
    ) -> Result<RewindPlan> {
        let rewind = Box::pin(Rewind::plan(self.in_place(target), options, context)).await?;
        rewind.check_nobody_writes(context).await?;
        Ok(RewindPlan { rewind, target: target.clone() })
    }

    fn in_place<'a>(&'a self, target: &'a Deployment) -> Request<'a> {
        // An agent's own URI does not restrict a job. The submitter's URI was checked when the
        // job was queued.
        let database = target.database().filter(|_| target.control_database.is_some());
        Request { repository: &self.storage, target: &target.source, database }
    }
}

impl UndoPlan {
    /// What [`run`](Self::run) would do, if nothing else wrote until then.
    pub fn report(&self) -> &UndoReport {
        self.undo.report()
    }

    /// Takes the changes back. Each document is merged with what is live by then.
    pub async fn run(self, context: &Context) -> Result<UndoReport> {
        let Self { undo, target } = self;
        locked(&target, "undo", context, |context| async move { undo.run(&context).await }).await
    }
}

impl RewindPlan {
    /// What [`run`](Self::run) would do.
    pub fn report(&self) -> &RewindReport {
        self.rewind.report()
    }

    /// Rewinds. It refuses if anything has written to the selection since the plan.
    pub async fn run(self, context: &Context) -> Result<RewindReport> {
        let Self { rewind, target } = self;
        locked(&target, "rewind", context, |context| async move { rewind.run(&context).await }).await
    }
}

impl fmt::Debug for UndoPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("UndoPlan").field(self.report()).finish()
    }
}

impl fmt::Debug for RewindPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RewindPlan").field(self.report()).finish()
    }
}

/// Runs `work` under the agents' lock.
async fn locked<T, F: Future<Output = Result<T>>>(
    target: &Deployment,
    command: &str,
    context: &Context,
    work: impl FnOnce(Context) -> F,
) -> Result<T> {
    match exclusively(target, command, context, work).await {
        Err(error) => Err(explain_missing_majority(&target.connection, error).await),
        done => done,
    }
}
