//! Saving the oplog between backups.

use tidemark_pipeline::follow::follow;

use crate::{Context, Deployment, FollowOptions, FollowReport, Repository, Result};

impl Repository {
    /// Saves the oplog of `source`, from where the repository's ends, and waits out any outage.
    ///
    /// Cancelling `context` saves what is held and returns `Ok`. With `once`, it is an error if what
    /// was saved continues no backup.
    pub async fn follow(
        &self,
        source: &Deployment,
        options: &FollowOptions,
        context: &Context,
    ) -> Result<FollowReport> {
        follow(&self.storage, &source.source, options, context).await
    }
}
