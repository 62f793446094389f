//! Import from mongodump's files, and export to those and to Extended JSON.

use tidemark_dump::{export, import};

use crate::restore::audit_outcome;
use crate::{
    BackupReport, Context, ExportOptions, ExportReport, ExportTarget, ImportOptions, ImportSource,
    Repository, Result,
};

impl Repository {
    /// Writes a state for mongorestore or mongoimport. It needs no server.
    ///
    /// It replaces no file, and a path gets its content only once that is whole.
    pub async fn export(
        &self,
        target: ExportTarget,
        options: &ExportOptions,
        context: &Context,
    ) -> Result<ExportReport> {
        let export = Box::pin(export(&self.storage, target, options, context));
        let outcome = |report: &ExportReport| audit_outcome(report.documents, &report.backup, report.point);
        self.storage.audited("export", options.selection.to_string(), export, outcome).await
    }

    /// Makes a backup of a mongodump archive or directory, plain or compressed with gzip or zstd.
    ///
    /// A dump that is damaged or cut short is [`ErrorKind::Damaged`](crate::ErrorKind::Damaged),
    /// and leaves no backup.
    pub async fn import(
        &self,
        source: ImportSource,
        options: &ImportOptions,
        context: &Context,
    ) -> Result<BackupReport> {
        self.report_of(&import(&self.storage, source, options, context).await?).await
    }
}
