//! Keeping a second deployment at the latest point.

use tidemark_pipeline::standby::standby;

use crate::{Context, Deployment, Error, Repository, Result, StandbyOptions, StandbyReport};

impl Repository {
    /// Restores into an empty `target`, and then keeps it at the latest point from this repository
    /// alone. A later call goes on where the last one ended.
    ///
    /// With the default options it runs until `context` is cancelled, and waits out any outage. It fails
    /// at a gap in the oplog, at a fork, and at a write to the target that was not its own.
    pub async fn standby(
        &self,
        target: &Deployment,
        options: &StandbyOptions,
        context: &Context,
    ) -> Result<StandbyReport> {
        let control = target
            .control_database
            .as_deref()
            .ok_or_else(|| Error::usage("an agent cannot run a standby"))?;
        let work =
            Box::pin(standby(&self.storage, &target.source, control, target.database(), options, context));
        let what = format!("{} on {}", options.selection, target.label());
        let outcome = |report: &StandbyReport| {
            format!("{} at {}", if report.promoted { "promoted" } else { "left" }, report.point)
        };
        self.storage.audited("standby", what, work, outcome).await
    }
}
