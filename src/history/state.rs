use std::fmt;

use bson::{RawBsonRef, RawDocumentBuf, raw::cstr};
use derive_setters::Setters;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use tidemark_history::state::StateCollection;
use tidemark_model::{Batch, CollectionSpec, raw};
use tidemark_storage::Wanted;

use crate::{BackupId, Context, Error, ErrorKind, Moment, Namespace, Point, Repository, Result, Selection};

/// Which point [`Repository::state`] opens. The default is all collections at the latest one.
#[derive(Clone, Debug, Default, Serialize, Deserialize, Setters)]
#[setters(prefix = "with_", strip_option)]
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

/// All that defines a collection or a view at one point, as the server gave it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Definition {
    /// Its name.
    pub namespace: Namespace,
    /// Whether it is a view, and so has no documents.
    pub is_view: bool,
    /// The `options` of `listCollections`. For a time series, those of its buckets.
    pub options: RawDocumentBuf,
    /// Each as `listIndexes` gives it. For a time series, those of its buckets.
    pub indexes: Vec<RawDocumentBuf>,
    /// Each as `createSearchIndexes` takes it, as of when the backup began.
    pub search_indexes: Vec<RawDocumentBuf>,
    /// The key pattern, if it is sharded.
    pub shard_key: Option<RawDocumentBuf>,
}

impl Repository {
    /// Opens what a restore would write, to be read with no server.
    ///
    /// ```no_run
    /// use futures::TryStreamExt;
    /// use tidemark::{Context, Namespace, Repository, StateOptions};
    ///
    /// # async fn run(repository: Repository) -> tidemark::Result<()> {
    /// let options = StateOptions::default().with_to("15m ago".parse()?);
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
        Ok(State::new(folded, selection, context))
    }
}

impl State {
    pub(super) fn new(
        folded: tidemark_history::state::State,
        selection: Selection,
        context: &Context,
    ) -> Self {
        Self { folded, selection, context: context.clone() }
    }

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

    /// The selected collections and views, sorted by name.
    pub fn definitions(&self) -> Vec<Definition> {
        let all = self.folded.collections().iter().filter(|one| self.selection.contains(&one.spec.namespace));
        let define = |collection: &StateCollection| Definition {
            namespace: collection.spec.namespace.logical(),
            is_view: collection.spec.is_view(),
            options: collection.spec.options.clone(),
            indexes: collection.spec.indexes.clone(),
            search_indexes: collection.search_indexes.clone(),
            shard_key: collection.sharding.as_ref().map(|sharding| sharding.key.clone()),
        };
        let mut definitions: Vec<_> = all.map(define).collect();
        definitions.sort_by(|a, b| a.namespace.cmp(&b.namespace));
        definitions
    }

    /// The documents of one of [`namespaces`](Self::namespaces) that have this `_id`: one at most,
    /// unless several shards hold it. Equal numbers are one `_id`, and no collation applies.
    pub async fn find(&self, namespace: &Namespace, id: RawBsonRef<'_>) -> Result<Vec<RawDocumentBuf>> {
        let mut holder = RawDocumentBuf::new();
        holder.append(cstr!("_id"), id);
        let id = raw::field(holder.as_bytes(), "_id")?.unwrap_or(raw::Element::NULL);
        let lookup = self.folded.lookup(self.position(namespace)?, id, self.context.budget().part(1, 2));
        self.context.interruptible(Box::pin(lookup)).await
    }

    /// Each document of one of [`namespaces`](Self::namespaces) once, byte for byte. Only those of a
    /// capped collection come in order. A time series yields its buckets.
    ///
    /// Each stream holds up to half of the context's memory.
    pub fn documents(&self, namespace: &Namespace) -> Result<BoxStream<'static, Result<RawDocumentBuf>>> {
        let batches = self.folded.read(self.position(namespace)?, self.context.budget().part(1, 2));
        let unpack = |batch: Batch| stream::iter(batch.documents().map(raw::to_owned).collect::<Vec<_>>());
        Ok(interruptible(batches, &self.context).map_ok(unpack).try_flatten().boxed())
    }

    fn position(&self, namespace: &Namespace) -> Result<usize> {
        let found = self.stored().find(|(_, spec)| spec.namespace.logical() == namespace.logical());
        found.map(|(index, _)| index).ok_or_else(|| {
            Error::new(
                ErrorKind::NotFound,
                format!("no selected collection is named {namespace} at this point"),
            )
        })
    }

    fn stored(&self) -> impl Iterator<Item = (usize, &CollectionSpec)> {
        let specs = self.folded.collections().iter().map(|collection| &collection.spec).enumerate();
        specs.filter(|(_, spec)| !spec.is_view() && self.selection.contains(&spec.namespace))
    }
}

/// Ends with an error once the context is cancelled.
pub(super) fn interruptible<T: Send + 'static>(
    items: BoxStream<'static, Result<T>>,
    context: &Context,
) -> BoxStream<'static, Result<T>> {
    let items = stream::try_unfold((items, context.clone()), |(mut items, context)| async move {
        let item = context.interruptible(items.try_next()).await?;
        Ok::<_, Error>(item.map(|item| (item, (items, context))))
    });
    items.boxed()
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("State").field("point", &self.point()).finish_non_exhaustive()
    }
}
