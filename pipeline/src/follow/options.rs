//! What a follower is asked for, and what it reports.

use std::time::Duration;

use derive_setters::Setters;
use serde::{Deserialize, Serialize};
use tidemark_model::{Point, Selection};

/// What a follower saves, and for how long.
#[derive(Clone, Debug, Serialize, Deserialize, Setters)]
#[setters(prefix = "with_", strip_option)]
#[serde(default)]
#[non_exhaustive]
pub struct FollowOptions {
    /// The name for a deployment that the repository does not know yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deployment: Option<String>,
    /// The collections whose oplog is saved. That oplog continues every backup, for the collections in both.
    pub selection: Selection,
    /// The longest that an entry is held before it is saved. The default is 10 seconds.
    pub interval: Duration,
    /// Catch up with the present and return.
    pub once: bool,
}

impl Default for FollowOptions {
    fn default() -> Self {
        Self {
            deployment: None,
            selection: Selection::default(),
            interval: Duration::from_secs(10),
            once: false,
        }
    }
}

/// The oplog that was saved.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FollowReport {
    /// The name of the deployment that it is of.
    pub deployment: String,
    /// The entries that were worth storing.
    pub entries: u64,
    /// Their size.
    pub bytes: u64,
    /// The point through which every replica set was saved, if any was.
    pub point: Option<Point>,
}
