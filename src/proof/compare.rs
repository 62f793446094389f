use serde::Serialize;
use tidemark_history::state::State;
use tidemark_pipeline::compare::{Compared, Comparer};
use tidemark_storage::Wanted;

use crate::{BackupId, Context, Deployment, Difference, Point, Repository, Result, VerifyOptions};

/// How a deployment differs from a state.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// Whether it does not.
    pub ok: bool,
    /// The name of the deployment that the state is of.
    pub deployment: String,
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
    /// What could not be compared at the point.
    pub omissions: Vec<String>,
}

impl Repository {
    /// Compares a state with what `deployment` holds now, or held at the point: collections, options,
    /// indexes, and every byte of every document. Users and roles are left out. It writes to
    /// neither side.
    pub async fn compare(
        &self,
        deployment: &Deployment,
        options: &VerifyOptions,
        context: &Context,
    ) -> Result<Comparison> {
        let VerifyOptions { deployment: name, backup, to, selection, ignore_expiry, at_point } = options;
        let wanted = Wanted::new(backup.clone(), *to).of(name.clone());
        let state = State::open(&self.storage, wanted, selection, context).await?;
        let connection = &deployment.connection;
        let comparer =
            Comparer { state: &state, connection, selection, ignore_expiry: *ignore_expiry, context };
        let compare = async {
            comparer.require_visible().await?;
            if *at_point { comparer.run_at_point(&deployment.source).await } else { comparer.run().await }
        };
        let Compared { collections, documents, differences, omissions } =
            context.interruptible(compare).await?;
        Ok(Comparison {
            ok: differences.is_empty(),
            deployment: state.deployment().into(),
            backup: state.manifest().id.clone(),
            point: state.point(),
            collections,
            documents,
            differences,
            omissions: [state.omissions(), &omissions].concat(),
        })
    }
}
