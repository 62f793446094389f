use futures::stream::BoxStream;
use tidemark_history::log::{self, Change, Interval, LogOptions};

use crate::{Context, Repository, Result};

impl Repository {
    /// Searches the restorable time for the changes that clients made, oldest first.
    pub async fn log(
        &self,
        options: &LogOptions,
        context: &Context,
    ) -> Result<BoxStream<'static, Result<Change>>> {
        log::changes(&self.storage, options, context).await
    }

    /// Counts what [`log`](Self::log) finds, in up to about 40 intervals of equal length.
    pub async fn log_summary(&self, options: &LogOptions, context: &Context) -> Result<Vec<Interval>> {
        log::summary(&self.storage, options, context).await
    }
}
