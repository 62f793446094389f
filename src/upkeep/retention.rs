//! Which backups stay.

use serde::Serialize;

use crate::{BackupId, Context, Period, PruneOptions, PruneReport, Repository, Result};

/// A backup that was deleted.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeleteReport {
    /// Its id, as the one item.
    pub removed: Vec<BackupId>,
    /// The time that no other backup can restore.
    pub lost: Vec<Period>,
}

impl Repository {
    /// Deletes the backups and oplog that no rule keeps, merges small oplog segments, and removes
    /// what has been deleted or abandoned for long enough. It is safe beside any other work.
    pub async fn prune(&self, options: &PruneOptions, context: &Context) -> Result<PruneReport> {
        let prune = context.interruptible(Box::pin(self.storage.prune(options, context)));
        if options.dry_run {
            return prune.await;
        }
        let removed = |report: &PruneReport| {
            let ids: Vec<_> = report.removed.iter().map(|verdict| verdict.id.to_string()).collect();
            format!("removed {}", if ids.is_empty() { "no backup".into() } else { ids.join(", ") })
        };
        self.storage.audited("prune", "what no rule keeps".into(), prune, removed).await
    }

    /// Deletes a backup for good. A later prune frees its space.
    ///
    /// It is refused if the backup is pinned, or if no other takes its place. That one is read back first.
    pub async fn delete(&self, id: &BackupId, context: &Context) -> Result<DeleteReport> {
        self.delete_backup(id, false, context).await
    }

    /// As [`delete`](Self::delete), even if it is the last good backup or an unfinished restore needs it.
    pub async fn delete_even_if_last(&self, id: &BackupId, context: &Context) -> Result<DeleteReport> {
        self.delete_backup(id, true, context).await
    }

    /// Keeps a backup from being pruned or deleted.
    pub async fn pin(&self, id: &BackupId, context: &Context) -> Result<()> {
        context.interruptible(self.storage.set_pinned(id, true, context)).await
    }

    /// Undoes [`pin`](Self::pin).
    pub async fn unpin(&self, id: &BackupId, context: &Context) -> Result<()> {
        context.interruptible(self.storage.set_pinned(id, false, context)).await
    }

    async fn delete_backup(
        &self,
        id: &BackupId,
        even_if_last: bool,
        context: &Context,
    ) -> Result<DeleteReport> {
        let delete = context.interruptible(Box::pin(self.storage.delete(id, even_if_last, context)));
        let lost = self.storage.audited("delete", format!("backup {id}"), delete, |_| "done".into()).await?;
        Ok(DeleteReport { removed: vec![id.clone()], lost })
    }

    /// Who restored, exported, deleted, undid or rewound what, oldest first. It has only what was done
    /// with credentials that may write to the repository.
    pub async fn audit_records(&self, context: &Context) -> Result<Vec<crate::AuditRecord>> {
        context.interruptible(self.storage.audit_records()).await
    }
}
