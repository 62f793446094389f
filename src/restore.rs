//! Restoring into a deployment.

use std::fmt;

use tidemark_cluster::target::{Target, explain_missing_majority};
use tidemark_pipeline::restore::{Request, Restore, restore_part};

use crate::agent::exclusively;
use crate::{BackupId, Context, Deployment, Error, Point, Repository, RestoreOptions, RestoreReport, Result};

/// A restore that has passed every check and has changed nothing yet. Its state is fixed.
///
/// While it lives, it holds up to a quarter of its context's memory, and a prune leaves its data alone.
pub struct RestorePlan {
    restore: Restore,
    target: Deployment,
    is_shared: bool,
    audit: Audit,
}

/// What the repository records of a restore that gets past its plan.
struct Audit {
    storage: tidemark_storage::Repository,
    what: String,
}

impl Audit {
    fn of(repository: &Repository, target: &Deployment, options: &RestoreOptions) -> Self {
        let dropping = if options.drop { ", with --drop" } else { "" };
        let what = format!("{} into {}{dropping}", options.selection, target.label());
        Self { storage: repository.storage.clone(), what }
    }

    async fn record(self, restore: impl Future<Output = Result<RestoreReport>>) -> Result<RestoreReport> {
        let outcome = |report: &RestoreReport| {
            let problems = if report.is_complete() { "" } else { ", with problems" };
            audit_outcome(report.documents, &report.backup, report.point) + problems
        };
        self.storage.audited("restore", self.what, restore, outcome).await
    }
}

pub(crate) fn audit_outcome(documents: u64, backup: &BackupId, point: Option<Point>) -> String {
    let at = point.map(|point| format!(" at {point}")).unwrap_or_default();
    format!("{documents} documents from backup {backup}{at}")
}

impl Repository {
    /// Restores into `target`; by default the latest state that the backups and the saved oplog give.
    ///
    /// An error of the kind [`Refused`](crate::ErrorKind::Refused) means that nothing was changed. A
    /// document or an index that the target refuses stops nothing else, and is no error: see
    /// [`RestoreReport::is_complete`].
    pub async fn restore(
        &self,
        target: &Deployment,
        options: &RestoreOptions,
        context: &Context,
    ) -> Result<RestoreReport> {
        if options.dry_run {
            return Ok(self.plan_restore(target, options, context).await?.report().clone());
        }
        let audit = Audit::of(self, target, options);
        if let Some(part) = options.part {
            // The parts run side by side, so none can hold the agents' lock.
            return audit.record(Box::pin(restore_part(self.request(target, options), part, context))).await;
        }
        let work = |context: Context| async move {
            let restore = Restore::plan(self.request(target, options), &context).await?;
            audit.record(Box::pin(restore.run(&context))).await
        };
        target.restoring(context, work).await
    }

    /// Does all that [`restore`](Self::restore) does before its first change, so that a caller can
    /// show the plan and then run it. `dry_run` plays no part here.
    ///
    /// Definitions are tried on scratch collections of `target`. Cancel it through `context`, which
    /// lets it drop them.
    pub async fn plan_restore(
        &self,
        target: &Deployment,
        options: &RestoreOptions,
        context: &Context,
    ) -> Result<RestorePlan> {
        let restore = Box::pin(Restore::plan(self.request(target, options), context)).await?;
        Ok(RestorePlan {
            restore,
            target: target.clone(),
            is_shared: options.part.is_some(),
            audit: Audit::of(self, target, options),
        })
    }

    pub(crate) fn request<'a>(&'a self, target: &'a Deployment, options: &'a RestoreOptions) -> Request<'a> {
        // An agent's own URI does not restrict a job. The submitter's URI was checked when the
        // job was queued.
        let database = target.database().filter(|_| target.control_database.is_some());
        Request { repository: &self.storage, target: &target.source, options, database, state: None }
    }
}

impl RestorePlan {
    /// What [`run`](Self::run) would do.
    pub fn report(&self) -> &RestoreReport {
        self.restore.report()
    }

    /// Restores. It refuses if a collection that it writes to has come or been replaced since the plan.
    pub async fn run(self, context: &Context) -> Result<RestoreReport> {
        let Self { restore, target, is_shared, audit } = self;
        if is_shared {
            return Err(Error::usage("the parts of a restore agree on their plan by themselves")
                .with_hint("call Repository::restore"));
        }
        let work = |context: Context| async move {
            context.interruptible(restore.check_still_holds()).await?;
            audit.record(Box::pin(restore.run(&context))).await
        };
        target.restoring(context, work).await
    }
}

impl fmt::Debug for RestorePlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RestorePlan").field(self.report()).finish()
    }
}

impl Deployment {
    /// Runs a restore's `work` under the agents' lock.
    pub(crate) async fn restoring<T, F: Future<Output = Result<T>>>(
        &self,
        context: &Context,
        work: impl FnOnce(Context) -> F,
    ) -> Result<T> {
        match exclusively(self, "restore", context, work).await {
            Err(error) => Err(explain_missing_majority(&self.connection, error).await),
            done => done,
        }
    }

    /// The database that the URI names, other than `admin`. A restore writes to no other.
    pub fn database(&self) -> Option<&str> {
        Target::named_database(&self.connection)
    }
}
