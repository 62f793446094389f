use serde::{Deserialize, Serialize};
use tidemark_pipeline::dump::{ImportSettings, import};

use crate::{BackupReport, Context, ImportSource, Repository, Result, Selection};

/// What [`Repository::import`] takes from a dump.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ImportOptions {
    /// The collections to take.
    pub selection: Selection,
    /// Leave out the oplog of a dump that was made with `--oplog`. The backup then has no point.
    pub ignore_oplog: bool,
}

impl Repository {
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
        let settings =
            ImportSettings { selection: options.selection.clone(), ignore_oplog: options.ignore_oplog };
        Ok(BackupReport::of(&import(&self.storage, source, &settings, context).await?))
    }
}
