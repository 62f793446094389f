//! Saving the oplog between backups.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidemark_pipeline::follow::{FollowSettings, follow};

use crate::{Context, Deployment, Point, Repository, Result, Selection};

/// What [`Repository::follow`] saves, and for how long.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct FollowOptions {
    /// The selection of the backups that this oplog is to continue.
    pub selection: Selection,
    /// The longest that an entry is held before it is saved. The default is 10 seconds.
    pub interval: Duration,
    /// Catch up with the present and return.
    pub once: bool,
}

impl Default for FollowOptions {
    fn default() -> Self {
        Self { selection: Selection::default(), interval: Duration::from_secs(10), once: false }
    }
}

/// The oplog that was saved.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FollowReport {
    /// The entries that were worth storing.
    pub entries: u64,
    /// Their size.
    pub bytes: u64,
    /// The point through which every replica set was saved, if any was.
    pub point: Option<Point>,
}

impl Repository {
    /// Saves the oplog of `source`, from where the repository's ends, and waits out any outage.
    ///
    /// Cancelling `context` saves what is held and returns `Ok`.
    pub async fn follow(
        &self,
        source: &Deployment,
        options: &FollowOptions,
        context: &Context,
    ) -> Result<FollowReport> {
        let settings = FollowSettings { selection: options.selection.clone(), interval: options.interval };
        let followed = follow(&self.storage, &source.source, &settings, options.once, context).await?;
        Ok(FollowReport { entries: followed.entries, bytes: followed.bytes, point: followed.through })
    }
}
