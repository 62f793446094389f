//! What a restore did, or would do.

use serde::Serialize;
use tidemark_model::{Namespace, Point};
use tidemark_storage::{BackupId, Consistency};

/// The result of a restore. Before it runs, and for a dry run, the counts are estimates from the backup.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RestoreReport {
    /// The backup that the restore starts from.
    pub backup: BackupId,
    /// The moment restored; `None` for a backup that is not of one moment.
    pub point: Option<Point>,
    /// How exactly the backup shows one moment.
    pub consistency: Consistency,
    /// The target's replica set name, or else its first host.
    pub target: String,
    /// Whether this is only a plan.
    pub dry_run: bool,
    /// The documents restored, with those of the run that was resumed. A time series counts in buckets.
    pub documents: u64,
    /// Their size as BSON.
    pub bytes: u64,
    /// The collections and views restored, by name.
    pub collections: Vec<RestoredCollection>,
    /// What `drop` removes from the target.
    pub dropped: Vec<DroppedCollection>,
    /// Collections that only the target has. They stay.
    pub target_only: Vec<Namespace>,
    /// With `only_missing`: documents left out because the target holds their `_id`.
    pub already_present: u64,
    /// With `only_missing`: documents that are missing, and that a unique index refused.
    pub clashes: u64,
    /// The server's words on the first few clashes.
    pub clash_examples: Vec<String>,
    /// With `users`: what became of the backup's users and roles.
    pub accounts: RestoredAccounts,
    /// With `no_expiry`: the mongosh commands that add the expiry.
    pub expiry_commands: Vec<String>,
    /// What the source had and the target does not get.
    pub omissions: Vec<String>,
}

/// One collection or view of a restore.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RestoredCollection {
    /// Its name on the target.
    pub namespace: Namespace,
    /// Its name in the backup.
    pub source: Namespace,
    /// The documents restored.
    pub documents: u64,
    /// Their size as BSON.
    pub bytes: u64,
}

/// A collection or view of the target that is replaced.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DroppedCollection {
    /// Its name.
    pub namespace: Namespace,
    /// The server's estimate; `None` if the user may not read it.
    pub documents: Option<u64>,
}

/// Users and roles, each written as `user NAME@DATABASE` or `role NAME@DATABASE`.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct RestoredAccounts {
    /// Those that the target lacked.
    pub added: Vec<String>,
    /// Those that `drop` sets back to the backup's password and rights.
    pub replaced: Vec<String>,
    /// Those that stay as the target has them.
    pub kept: Vec<String>,
}
