//! Keeps expiry (TTL) from deleting the documents that come back.

use futures::TryStreamExt;
use tidemark_cluster::target::{Target, is_modifiable};
use tidemark_history::state::State;
use tidemark_model::{Batch, Context, Definition, Expiry, Namespace, Result, Version};

/// The expiries that a collection is to have.
pub(crate) struct Expiries {
    /// The expiries that it has already. Only the documents that are written need checking against them.
    pub kept: Vec<Expiry>,
    pub added: Vec<Expiry>,
}

/// What the user is told of expiry.
#[derive(Default)]
pub(crate) struct ExpiryNotes {
    pub omissions: Vec<String>,
    pub commands: Vec<String>,
    pub warnings: Vec<String>,
}

impl Expiries {
    pub fn new(live: &Definition, wanted: &Definition) -> Self {
        let own = Expiry::all_of(live);
        let identity =
            |expiry: &Expiry| (expiry.index.as_ref().map(|index| index.name.clone()), expiry.seconds);
        let is_kept = |expiry: &Expiry| own.iter().any(|own| identity(own) == identity(expiry));
        let (kept, added) = Expiry::all_of(wanted).into_iter().partition(is_kept);
        Self { kept, added }
    }

    pub fn observe_written<'a>(&self, documents: impl Iterator<Item = &'a [u8]>) -> Result<()> {
        if self.kept.is_empty() {
            return Ok(());
        }
        let batch = Batch::from_stream(Vec::from_iter(documents).concat())?;
        self.kept.iter().try_for_each(|expiry| expiry.observe(&batch))
    }

    /// Checks all documents of the collection at `index` of `state` against each added expiry.
    pub async fn observe_state(&self, state: &State, index: usize, context: &Context) -> Result<()> {
        if self.added.is_empty() {
            return Ok(());
        }
        let mut batches = state.read(index, context.budget().part(1, 4));
        while let Some(batch) = batches.try_next().await? {
            self.added.iter().try_for_each(|expiry| expiry.observe(&batch))?;
        }
        Ok(())
    }

    /// Checks the collection's live documents, which include later writes, against each added expiry.
    pub async fn observe_live(&self, target: &Target, namespace: &Namespace) -> Result<()> {
        if self.added.is_empty() {
            return Ok(());
        }
        let scan = || async {
            let mut cursor = target.scan(namespace).await?;
            while let Some(batch) = cursor.next().await? {
                self.added.iter().try_for_each(|expiry| expiry.observe(&batch))?;
            }
            Ok(())
        };
        target.connection().backoff().retry(scan).await
    }
}

impl ExpiryNotes {
    /// Takes out of `wanted` each of `expiries` that is due at `now`. With no `now`, all stay on.
    /// Where `live` has an expiry in the same place, that one stays, so that no index is built again.
    pub fn hold<'a>(
        &mut self,
        expiries: impl Iterator<Item = &'a Expiry>,
        wanted: &mut Definition,
        live: Option<&Definition>,
        now: Option<i64>,
        server: Version,
    ) -> Result<()> {
        let name = wanted.namespace.clone();
        for expiry in expiries {
            if !now.is_some_and(|now| expiry.is_due(now)) {
                self.warnings.extend(expiry.warning(&name));
                continue;
            }
            let what = expiry.describe(&name);
            self.omissions.push(format!("{what}: it would delete documents at once, and is held off"));
            self.commands.extend(expiry.commands(&name, server)?);
            match &expiry.index {
                None => wanted.expiry = live.and_then(|live| live.expiry),
                Some(held) => {
                    for index in wanted.indexes.iter_mut().filter(|index| index.name == held.name) {
                        let mut own = live.iter().flat_map(|live| &live.indexes);
                        *index = match own.find(|own| own.name == held.name && is_modifiable(own, held)) {
                            Some(own) => own.clone(),
                            None => held.without_expiry()?,
                        };
                    }
                }
            }
        }
        Ok(())
    }
}
