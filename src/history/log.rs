use futures::stream::BoxStream;
use serde::{Deserialize, Serialize};
use tidemark_pipeline::log::{self, Change, ChangeKind, Filter, Interval};

use crate::{BackupId, Context, Moment, Repository, Result, Selection};

/// Which changes [`Repository::log`] finds. The default is all of them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct LogOptions {
    /// The collections that they were made to.
    pub selection: Selection,
    /// What they did; empty for anything.
    pub kinds: Vec<ChangeKind>,
    /// Their document's `_id`: Extended JSON, a bare word, or `ObjectId("…")` or `UUID("…")`.
    pub id: Option<String>,
    /// The first point that counts.
    pub since: Option<Moment>,
    /// The last point that counts.
    pub until: Option<Moment>,
    /// A backup of the deployment and selection whose oplog is meant, where there are several.
    pub backup: Option<BackupId>,
}

impl LogOptions {
    fn filter(&self) -> Filter {
        let Self { selection, kinds, id, since, until, backup } = self.clone();
        Filter { selection, kinds, id, since, until, backup }
    }
}

impl Repository {
    /// Searches the restorable time for the changes that clients made, oldest first.
    pub async fn log(
        &self,
        options: &LogOptions,
        context: &Context,
    ) -> Result<BoxStream<'static, Result<Change>>> {
        log::changes(&self.storage, &options.filter(), context).await
    }

    /// Counts what [`log`](Self::log) finds, in up to about 40 intervals of equal length.
    pub async fn log_summary(&self, options: &LogOptions, context: &Context) -> Result<Vec<Interval>> {
        log::summary(&self.storage, &options.filter(), context).await
    }
}
