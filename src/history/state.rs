use std::fmt;

use bson::RawDocumentBuf;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use tidemark_model::{Batch, CollectionSpec, raw};
use tidemark_storage::Wanted;

use crate::{BackupId, Context, Error, ErrorKind, Moment, Namespace, Point, Repository, Result, Selection};

/// Which point [`Repository::state`] opens. The default is all collections at the latest one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct StateOptions {
    /// The name of the deployment, where the repository holds several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deployment: Option<String>,
    /// The backup to start from; without `to`, at its own point.
    pub backup: Option<BackupId>,
    /// The point.
    pub to: Option<Moment>,
    /// The collections that will be read. The oplog of other databases then costs less.
    pub selection: Selection,
}

impl StateOptions {
    pub(crate) fn wanted(&self) -> Wanted {
        Wanted::new(self.backup.clone(), self.to).of(self.deployment.clone())
    }
}

/// The collections as they were at one point. While it or one of its streams lives, a prune leaves
/// their data alone.
#[derive(Clone)]
pub struct State {
    folded: tidemark_history::state::State,
    selection: Selection,
    context: Context,
}

impl Repository {
    /// Opens what a restore would write, to be read with no server.
    ///
    /// ```no_run
    /// use futures::TryStreamExt;
    /// use tidemark::{Context, Namespace, Repository, StateOptions};
    ///
    /// # async fn run(repository: Repository) -> tidemark::Result<()> {
    /// let mut options = StateOptions::default();
    /// options.to = Some("15m ago".parse()?);
    /// let state = repository.state(&options, &Context::default()).await?;
    /// let mut orders = state.documents(&Namespace::new("shop", "orders"))?;
    /// while let Some(order) = orders.try_next().await? {
    ///     println!("{:?}", order.get("_id")?);
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub async fn state(&self, options: &StateOptions, context: &Context) -> Result<State> {
        let (wanted, selection) = (options.wanted(), options.selection.clone());
        let folded = tidemark_history::state::State::open(&self.storage, wanted, &selection, context).await?;
        Ok(State { folded, selection, context: context.clone() })
    }
}

impl State {
    /// The name of the deployment that it is a state of.
    pub fn deployment(&self) -> &str {
        self.folded.deployment()
    }

    /// The backup that it starts from.
    pub fn backup(&self) -> &BackupId {
        &self.folded.manifest().id
    }

    /// `None` for a backup that is not of one moment.
    pub fn point(&self) -> Option<Point> {
        self.folded.point()
    }

    /// The selected collections, sorted. Views are not among them.
    pub fn namespaces(&self) -> Vec<Namespace> {
        let mut names: Vec<_> = self.stored().map(|(_, spec)| spec.namespace.logical()).collect();
        names.sort();
        names
    }

    /// Each document of one of [`namespaces`](Self::namespaces) once, byte for byte. Only those of a
    /// capped collection come in order. A time series yields its buckets.
    ///
    /// Each stream holds up to half of the context's memory.
    pub fn documents(&self, namespace: &Namespace) -> Result<BoxStream<'static, Result<RawDocumentBuf>>> {
        let found = self.stored().find(|(_, spec)| spec.namespace.logical() == namespace.logical());
        let (index, _) = found.ok_or_else(|| {
            Error::new(
                ErrorKind::NotFound,
                format!("no selected collection is named {namespace} at this point"),
            )
        })?;
        let context = self.context.clone();
        let batches = self.folded.read(index, context.budget().part(1, 2));
        let batches = stream::try_unfold((batches, context), |(mut batches, context)| async move {
            let batch = context.interruptible(batches.try_next()).await?;
            Ok::<_, Error>(batch.map(|batch| (batch, (batches, context))))
        });
        let unpack = |batch: Batch| stream::iter(batch.documents().map(raw::to_owned).collect::<Vec<_>>());
        Ok(batches.map_ok(unpack).try_flatten().boxed())
    }

    fn stored(&self) -> impl Iterator<Item = (usize, &CollectionSpec)> {
        let specs = self.folded.collections().iter().map(|collection| &collection.spec).enumerate();
        specs.filter(|(_, spec)| !spec.is_view() && self.selection.contains(&spec.namespace))
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("State").field("point", &self.point()).finish_non_exhaustive()
    }
}
