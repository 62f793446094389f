//! What a backup is asked for.

use derive_setters::Setters;
use serde::{Deserialize, Serialize};
use tidemark_model::{Error, Result, Selection};
use tidemark_storage::Consistency;

/// What a backup copies, and how.
#[derive(Clone, Debug, Default, Serialize, Deserialize, Setters)]
#[setters(prefix = "with_", strip_option)]
#[serde(default)]
#[non_exhaustive]
pub struct BackupOptions {
    /// The name for a deployment that the repository does not know yet. The default is its replica
    /// set's name, made unique.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deployment: Option<String>,
    /// A note that listings show.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// The collections to copy.
    pub selection: Selection,
    /// Fail unless exactly this is possible. The default is the strongest that the deployment and
    /// the user's rights allow.
    pub consistency: Option<Consistency>,
    /// The most bytes of BSON to read in a second.
    pub limit_rate: Option<u64>,
    /// Continue the newest unfinished backup with these options from its last checkpoint.
    pub resume: bool,
    /// Store only what changed since the last backup of the same selection, which the oplog tells.
    /// Where that is not possible, a full backup is taken.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub incremental: bool,
    /// Do not read back what an incremental backup uses of earlier ones. Their damage then goes unseen.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub trust_parent: bool,
}

impl BackupOptions {
    /// Fails for options that contradict each other.
    pub fn validate(&self) -> Result<()> {
        if self.incremental && self.consistency.is_some_and(|asked| asked != Consistency::Oplog) {
            return Err(Error::usage(
                "an incremental backup is made from the oplog, so it has no other consistency",
            )
            .with_hint("leave out --consistency or --incremental"));
        }
        Ok(())
    }
}
