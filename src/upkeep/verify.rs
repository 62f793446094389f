//! Reading back what is stored.

use derive_setters::Setters;
use serde::{Deserialize, Serialize};
use tidemark_history::state::{RepeatedIds, State};
use tidemark_pipeline::compare::Comparer;
use tidemark_storage::{Verified, Wanted};

use crate::{
    BackupId, Comparison, Context, Deployment, ErrorKind, Moment, Period, Problem, Repository, Result,
    Selection,
};

/// What [`Repository::verify`] reads, and what it or [`Repository::compare`] compares with a deployment.
#[derive(Clone, Debug, Default, Serialize, Deserialize, Setters)]
#[setters(prefix = "with_", strip_option)]
#[serde(default)]
#[non_exhaustive]
pub struct VerifyOptions {
    /// The name of the deployment to compare, where the repository holds several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deployment: Option<String>,
    /// Only this backup, without the saved oplog.
    pub backup: Option<BackupId>,
    /// The point to compare. The default is the backup's, or else the latest.
    pub to: Option<Moment>,
    /// The collections to compare.
    pub selection: Selection,
    /// Take no notice of expiry (TTL), for a deployment that was restored without it.
    pub ignore_expiry: bool,
    /// Read the deployment as it was at the state's point, so that later writes are no difference.
    /// It must be the state's source, and still have its snapshot of that point.
    pub at_point: bool,
}

/// What a verification found.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct VerifyReport {
    /// Whether nothing is damaged, missing or different.
    pub ok: bool,
    /// The objects that are damaged or missing, and the backups that repeat an `_id`.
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
        // A server keeps a snapshot for minutes, and reading a repository can take hours.
        let early = match against.filter(|_| options.at_point) {
            Some(deployment) => match self.compare(deployment, options, context).await {
                Err(error) if error.kind() != ErrorKind::Damaged => return Err(error),
                compared => Some(compared),
            },
            None => None,
        };
        let repeats = RepeatedIds { repository: &self.storage, context };
        let verify = self.storage.verify_with(options.backup.as_ref(), Some(&repeats), context);
        let Verified { problems, gaps, backups, objects, bytes } = context.interruptible(verify).await?;
        let is_readable = problems.iter().all(|problem| problem.is_in_content);
        let comparison = match (against.filter(|_| is_readable), early) {
            (Some(_), Some(compared)) => Some(compared?),
            (Some(deployment), None) => Some(self.compare(deployment, options, context).await?),
            (None, _) => None,
        };
        let ok = problems.is_empty() && comparison.as_ref().is_none_or(|comparison| comparison.ok);
        Ok(VerifyReport { ok, problems, gaps, backups, objects, bytes, comparison })
    }

    /// Compares a state with what `deployment` holds now, or held at the point: collections, options,
    /// indexes, and every byte of every document. Users and roles are left out. It writes to
    /// neither side.
    pub async fn compare(
        &self,
        deployment: &Deployment,
        options: &VerifyOptions,
        context: &Context,
    ) -> Result<Comparison> {
        let VerifyOptions { deployment: name, backup, to, selection, ignore_expiry, at_point } = options;
        let wanted = Wanted::new(backup.clone(), *to).of(name.clone());
        let state = State::open(&self.storage, wanted, selection, context).await?;
        let connection = &deployment.connection;
        let comparer =
            Comparer { state: &state, connection, selection, ignore_expiry: *ignore_expiry, context };
        let compare = async {
            comparer.require_visible().await?;
            if *at_point { comparer.run_at_point(&deployment.source).await } else { comparer.run().await }
        };
        context.interruptible(compare).await
    }
}
