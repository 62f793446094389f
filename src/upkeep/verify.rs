//! Reading back what is stored.

use serde::{Deserialize, Serialize};
use tidemark_storage::Verified;

use crate::{
    BackupId, Comparison, Context, Deployment, Moment, Period, Problem, Repository, Result, Selection,
};

/// What [`Repository::verify`] reads, and what it or [`Repository::compare`] compares with a deployment.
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
    /// Take no notice of expiry (TTL), for a deployment that was restored without it.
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
    /// How the deployment compares, if one was given and nothing is damaged.
    pub comparison: Option<Comparison>,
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
        let Verified { problems, gaps, backups, objects, bytes } =
            context.interruptible(self.storage.verify(options.backup.as_ref(), context)).await?;
        let comparison = match against.filter(|_| problems.is_empty()) {
            Some(deployment) => Some(self.compare(deployment, options, context).await?),
            None => None,
        };
        let ok = problems.is_empty() && comparison.as_ref().is_none_or(|comparison| comparison.ok);
        Ok(VerifyReport { ok, problems, gaps, backups, objects, bytes, comparison })
    }
}
