//! Reading back what is stored.

use serde::{Deserialize, Serialize};
use tidemark_storage::Verified;

use crate::{BackupId, Context, Deployment, Moment, Period, Problem, Repository, Result, Selection};

/// What [`Repository::verify`] reads, and what it compares with a deployment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct VerifyOptions {
    /// Only this backup, without the saved oplog.
    pub backup: Option<BackupId>,
    /// The point to compare. The default is the backup's, or else the latest.
    pub to: Option<Moment>,
    /// The collections to compare.
    pub selection: Selection,
    /// As in a comparison.
    pub ignore_expiry: bool,
}

/// What a verification found.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct VerifyReport {
    /// Whether nothing is damaged, missing or different.
    pub ok: bool,
    /// The objects that are damaged or missing.
    pub problems: Vec<Problem>,
    /// Where no oplog was ever saved, as after a long stop of `follow`. That is no damage.
    pub gaps: Vec<Period>,
    /// The backups that were read.
    pub backups: u64,
    /// The objects that were read.
    pub objects: u64,
    /// Their size.
    pub bytes: u64,
}

impl Repository {
    /// Reads and checks every stored byte, and records the result unless it may only read. Then it
    /// compares with `against`. What it finds is in the report, and is no error.
    pub async fn verify(
        &self,
        options: &VerifyOptions,
        against: Option<&Deployment>,
        context: &Context,
    ) -> Result<VerifyReport> {
        if against.is_some() {
            return Err(crate::Error::usage("this build cannot compare with a deployment"));
        }
        let Verified { problems, gaps, backups, objects, bytes } =
            context.interruptible(self.storage.verify(options.backup.as_ref(), context)).await?;
        Ok(VerifyReport { ok: problems.is_empty(), problems, gaps, backups, objects, bytes })
    }
}
