use serde::{Deserialize, Serialize};
use tidemark_dump::{ImportSettings, import};

use crate::backup::checked_label;
use crate::{BackupReport, Context, Error, ImportSource, Repository, Result, Selection};

/// What [`Repository::import`] takes from a dump.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ImportOptions {
    /// The collections to take.
    pub selection: Selection,
    /// Leave out the oplog of a dump that was made with `--oplog`. The backup then has no point.
    pub ignore_oplog: bool,
    /// When the dump was made. The default is the end of its oplog, or else the time of the import.
    pub taken: Option<jiff::Timestamp>,
    /// A note that listings show. A prune counts the imports of each label apart.
    pub label: Option<String>,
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
        if let Some(taken) = options.taken.filter(|&taken| taken > jiff::Timestamp::now()) {
            return Err(Error::usage(format!(
                "a dump cannot have been taken at {taken}, which is in the future"
            )));
        }
        let settings = ImportSettings {
            selection: options.selection.clone(),
            ignore_oplog: options.ignore_oplog,
            taken: options.taken,
            note: checked_label(options.label.as_deref())?,
        };
        self.report_of(&import(&self.storage, source, &settings, context).await?).await
    }
}
