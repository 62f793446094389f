use serde::{Deserialize, Serialize};
use tidemark_pipeline::compare::{Compared, Comparer};
use tidemark_pipeline::state::State;
use tidemark_storage::Wanted;

use crate::{BackupId, Context, Deployment, Difference, Moment, Point, Repository, Result, Selection};

/// What [`Repository::compare`] compares. The default is the latest state, whole.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct CompareOptions {
    /// The backup to start from.
    pub backup: Option<BackupId>,
    /// The moment to compare. With `backup`, the default is that backup's own point.
    pub to: Option<Moment>,
    /// The collections to compare, on both sides.
    pub selection: Selection,
    /// Take no notice of expiry (TTL), for a deployment that was restored without it.
    pub ignore_expiry: bool,
}

/// How a deployment differs from a state.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// Whether it does not.
    pub ok: bool,
    /// The backup that the state starts from.
    pub backup: BackupId,
    /// The state's moment; `None` if that backup has no point.
    pub point: Option<Point>,
    /// The collections and views that both have.
    pub collections: u64,
    /// The documents that the state has in those.
    pub documents: u64,
    /// By collection.
    pub differences: Vec<Difference>,
}

impl Repository {
    /// Compares a state with what `deployment` holds now: collections, options, indexes, and every
    /// byte of every document. Users and roles are left out. It writes to neither side.
    pub async fn compare(
        &self,
        deployment: &Deployment,
        options: &CompareOptions,
        context: &Context,
    ) -> Result<Comparison> {
        let CompareOptions { backup, to, selection, ignore_expiry } = options;
        let state = State::open(&self.storage, Wanted::new(backup.clone(), *to), selection, context).await?;
        let connection = &deployment.connection;
        let comparer =
            Comparer { state: &state, connection, selection, ignore_expiry: *ignore_expiry, context };
        let Compared { collections, documents, differences } = context.interruptible(comparer.run()).await?;
        Ok(Comparison {
            ok: differences.is_empty(),
            backup: state.manifest().id.clone(),
            point: state.point(),
            collections,
            documents,
            differences,
        })
    }
}
