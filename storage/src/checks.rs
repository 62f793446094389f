//! Dated reports of verifications and drills.

use serde::{Deserialize, Serialize};
use tidemark_model::Result;

use crate::format::keys::Key;
use crate::id::random_name;
use crate::{BackupId, Repository};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CheckKind {
    Verify,
    Drill,
}

/// One run of `verify` or `drill`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Check {
    pub kind: CheckKind,
    pub at: jiff::Timestamp,
    pub seconds: f64,
    pub documents: u64,
    pub passed: Vec<BackupId>,
    pub failed: Vec<BackupId>,
    pub problems: Vec<String>,
}

/// The newest check of one kind that covered a backup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LastCheck {
    /// When it ran.
    pub at: jiff::Timestamp,
    /// Whether the backup passed.
    pub ok: bool,
    /// How long the whole run took.
    pub seconds: f64,
}

impl Repository {
    pub async fn record_check(&self, check: &Check) -> Result<()> {
        self.create(&Key::Check(random_name()), check).await?;
        self.refresh_index().await;
        Ok(())
    }
}
