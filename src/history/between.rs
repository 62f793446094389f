use std::fmt;

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tidemark_history::between::{self, ChangeBatch};
use tidemark_history::diff::{self, ChangedDocument, DiffOptions, DiffReport};
use tidemark_history::versions::{self, HistoryOptions, Version};

use super::state::{State, interruptible};
use crate::{Context, Namespace, Repository, Result, Selection};

/// The changes from one state to another: the first, with them applied, is the second.
///
/// While it or one of its streams lives, it holds up to half of the context's memory, and a prune
/// leaves its data alone.
#[derive(Clone)]
pub struct Between {
    changes: between::Between,
    selection: Selection,
    context: Context,
}

impl Repository {
    /// Opens the changes between two states, to be read with no server.
    ///
    /// ```no_run
    /// use futures::TryStreamExt;
    /// use tidemark::{Context, DiffEnd, DiffOptions, Namespace, Repository};
    ///
    /// # async fn run(repository: Repository) -> tidemark::Result<()> {
    /// let options = DiffOptions::new("1h ago".parse::<DiffEnd>()?, "latest".parse::<DiffEnd>()?);
    /// let between = repository.between(&options, &Context::default()).await?;
    /// let mut orders = between.documents(&Namespace::new("shop", "orders"));
    /// while let Some(order) = orders.try_next().await? {
    ///     println!("{:?} became {:?}", order.before, order.after);
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub async fn between(&self, options: &DiffOptions, context: &Context) -> Result<Between> {
        let changes = diff::open(&self.storage, options, context).await?;
        Ok(Between { changes, selection: options.selection.clone(), context: context.clone() })
    }

    /// Counts what differs between two states.
    pub async fn diff(&self, options: &DiffOptions, context: &Context) -> Result<DiffReport> {
        self.between(options, context).await?.report().await
    }

    /// Every version of one document, oldest first, from the first restorable point at which it existed.
    pub async fn history(
        &self,
        options: &HistoryOptions,
        context: &Context,
    ) -> Result<BoxStream<'static, Result<Version>>> {
        versions::versions(&self.storage, options, context).await
    }
}

impl Between {
    /// The state that the changes start from.
    pub fn before(&self) -> State {
        State::new(self.changes.before().clone(), self.selection.clone(), &self.context)
    }

    /// The state that the changes lead to.
    pub fn after(&self) -> State {
        State::new(self.changes.after().clone(), self.selection.clone(), &self.context)
    }

    /// The collections and views that may differ, sorted: each under its name after the changes, or
    /// before them if it was dropped. All others are the same in both states.
    pub fn namespaces(&self) -> Vec<Namespace> {
        let mut names: Vec<_> =
            self.changes.collections().iter().map(|changed| changed.namespace().logical()).collect();
        names.dedup();
        names
    }

    /// Each document that differs in one of [`namespaces`](Self::namespaces), once, byte for byte. A
    /// time series yields its buckets. Where a collection was renamed over another, the documents of
    /// the dropped one come first, as deletes.
    ///
    /// Each stream holds up to half of the context's memory.
    pub fn documents(&self, namespace: &Namespace) -> BoxStream<'static, Result<ChangedDocument>> {
        let name = namespace.logical();
        let all = self.changes.collections();
        let indexes: Vec<_> =
            (0..all.len()).filter(|&index| all[index].namespace().logical() == name).collect();
        let Self { changes, context, .. } = self.clone();
        let batches =
            stream::iter(indexes).flat_map(move |index| changes.read(index, context.budget().part(1, 2)));
        let unpack = move |batch: ChangeBatch| {
            stream::iter(
                batch.changes().map(|change| diff::changed_document(&name, change)).collect::<Vec<_>>(),
            )
        };
        interruptible(batches.boxed(), &self.context).map_ok(unpack).try_flatten().boxed()
    }

    /// Counts the changes, and names the paths and definitions that differ.
    pub async fn report(&self) -> Result<DiffReport> {
        self.context.interruptible(Box::pin(diff::report(&self.changes, None, &self.context))).await
    }

    /// As [`report`](Self::report), and hands each document that differs to `visit` on the way.
    pub async fn report_with(
        &self,
        mut visit: impl FnMut(ChangedDocument) -> Result<()> + Send,
    ) -> Result<DiffReport> {
        self.context
            .interruptible(Box::pin(diff::report(&self.changes, Some(&mut visit), &self.context)))
            .await
    }
}

impl fmt::Debug for Between {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Between").field("before", &self.before()).field("after", &self.after()).finish()
    }
}
