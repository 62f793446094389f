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
        context.interruptible(self.storage.prune(options, context)).await
    }

    /// Deletes a backup for good. A later prune frees its space.
    ///
    /// It is refused if the backup is pinned, or if no other takes its place. That one is read back first.
    pub async fn delete(&self, id: &BackupId, context: &Context) -> Result<DeleteReport> {
        let lost = context.interruptible(self.storage.delete(id, false, context)).await?;
        Ok(DeleteReport { removed: vec![id.clone()], lost })
    }

    /// As [`delete`](Self::delete), even if it is the last good backup or an unfinished restore needs it.
    pub async fn delete_even_if_last(&self, id: &BackupId, context: &Context) -> Result<DeleteReport> {
        let lost = context.interruptible(self.storage.delete(id, true, context)).await?;
        Ok(DeleteReport { removed: vec![id.clone()], lost })
    }

    /// Keeps a backup from being pruned or deleted.
    pub async fn pin(&self, id: &BackupId, context: &Context) -> Result<()> {
        context.interruptible(self.storage.set_pinned(id, true, context)).await
    }

    /// Undoes [`pin`](Self::pin).
    pub async fn unpin(&self, id: &BackupId, context: &Context) -> Result<()> {
        context.interruptible(self.storage.set_pinned(id, false, context)).await
    }
}
