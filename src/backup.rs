//! Taking a backup.

use serde::Serialize;
use tidemark_pipeline::backup::back_up;
use tidemark_storage::{Manifest, Timeline};

use crate::{BackupId, BackupOptions, Consistency, Context, Deployment, Point, Repository, Result};

/// A backup that was made.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BackupReport {
    /// Its name in the repository.
    pub id: BackupId,
    /// The name of the deployment that it is of, or `import`.
    pub deployment: String,
    /// The note that it was given.
    pub label: Option<String>,
    /// The moment that it restores; `None` with [`Consistency::None`].
    pub point: Option<Point>,
    /// How exactly it shows one moment.
    pub consistency: Consistency,
    /// Its collections and views.
    pub collections: u64,
    /// The documents that were copied. A restore also applies the oplog, and leaves out orphans.
    pub documents: u64,
    /// The size of those documents.
    pub bytes: u64,
    /// What it adds to the repository.
    pub stored_bytes: u64,
    /// The backup that it adds to, if it is incremental. Its other figures are of the whole state.
    pub parent: Option<BackupId>,
    /// How long it took to make.
    pub seconds: f64,
    /// What it could not save.
    pub omissions: Vec<String>,
    /// The backup before it, if that has over twice its documents. A prune keeps that one for 30 days.
    pub shrunk_from: Option<BackupId>,
}

impl BackupReport {
    pub(crate) fn of(manifest: &Manifest, timeline: &Timeline) -> Self {
        let summary = manifest.summary();
        Self {
            deployment: timeline.name_of(&summary.group.deployment).into(),
            shrunk_from: timeline.shrunk_from(&summary).map(|before| before.id.clone()),
            parent: summary.layer.map(|layer| layer.parent),
            label: summary.head.note,
            id: summary.head.id,
            point: summary.point,
            consistency: summary.head.consistency,
            collections: summary.collections,
            documents: summary.documents,
            bytes: summary.bytes,
            stored_bytes: summary.stored_bytes,
            seconds: summary.finished.duration_since(summary.head.started).as_secs_f64(),
            omissions: manifest.omissions.clone(),
        }
    }
}

impl Repository {
    pub(crate) async fn report_of(&self, manifest: &Manifest) -> Result<BackupReport> {
        Ok(BackupReport::of(manifest, &self.storage.timeline().await?))
    }

    /// Takes a backup of `source`. It exists, whole, once this returns, and not before.
    pub async fn backup(
        &self,
        source: &Deployment,
        options: &BackupOptions,
        context: &Context,
    ) -> Result<BackupReport> {
        let work = |context| async move { self.take_backup(source, options, &context).await };
        crate::agent::exclusively(source, "backup", context, work).await
    }

    async fn take_backup(
        &self,
        source: &Deployment,
        options: &BackupOptions,
        context: &Context,
    ) -> Result<BackupReport> {
        let (manifest, before) = Box::pin(back_up(&self.storage, &source.source, options, context)).await?;
        let report = BackupReport::of(&manifest, &before);
        if let Some(earlier) = &report.shrunk_from {
            context.warn(format!(
                "this backup has under half the documents of {earlier}, which therefore stays for 30 days"
            ));
        }
        Ok(report)
    }
}
