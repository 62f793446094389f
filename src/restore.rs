//! Restoring into a deployment.

use tidemark_pipeline::restore::Restore;

use crate::{Context, Deployment, Repository, RestoreOptions, RestoreReport, Result};

impl Repository {
    /// Restores into `target`; by default the latest state that the backups and the saved oplog give.
    ///
    /// An error of the kind [`Refused`](crate::ErrorKind::Refused) means that nothing was changed.
    pub async fn restore(
        &self,
        target: &Deployment,
        options: &RestoreOptions,
        context: &Context,
    ) -> Result<RestoreReport> {
        let work = |context: Context| async move {
            let plan = async {
                let target_id = target.connection.backoff().retry(|| target.source.deployment_id()).await?;
                Restore::plan(&self.storage, &target.connection, &target_id, options, &context).await
            };
            let restore = context.interruptible(Box::pin(plan)).await?;
            if options.dry_run { Ok(restore.report().clone()) } else { restore.run().await }
        };
        match options.dry_run {
            true => Box::pin(work(context.clone())).await,
            false => crate::agent::exclusively(target, "restore", context, work).await,
        }
    }
}
