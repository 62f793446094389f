use derive_setters::Setters;
use serde::{Deserialize, Serialize};
use tidemark_history::compact::compact;
use tidemark_storage::Wanted;

use crate::{BackupId, BackupReport, Context, Moment, Repository, Result};

/// What [`Repository::compact`] starts from, and where it ends.
#[derive(Clone, Debug, Default, Serialize, Deserialize, Setters)]
#[setters(prefix = "with_", strip_option)]
#[serde(default)]
#[non_exhaustive]
pub struct CompactOptions {
    /// The name of the deployment, where the repository holds several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deployment: Option<String>,
    /// The backup to start from. The default is the newest that reaches the point.
    pub backup: Option<BackupId>,
    /// The new backup's point. The default is the latest that can be restored.
    pub to: Option<Moment>,
}

impl Repository {
    /// Makes a new full backup from a backup and the saved oplog, with no server. It does not depend
    /// on either of them afterwards.
    ///
    /// If it would start from a full backup that is at that point already, it reports that one.
    pub async fn compact(&self, options: &CompactOptions, context: &Context) -> Result<BackupReport> {
        let wanted = Wanted::new(options.backup.clone(), Some(options.to.unwrap_or(Moment::Latest)));
        self.report_of(&compact(&self.storage, &wanted.of(options.deployment.clone()), context).await?).await
    }
}
