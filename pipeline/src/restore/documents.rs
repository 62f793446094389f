//! The documents that a restore loads, and a first reading of them where the plan depends on them.

use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use tidemark_history::state::State;
use tidemark_model::query::Query;
use tidemark_model::{Batch, Budget, Context, Error, ErrorKind, Reservation, Result, raw};
use tidemark_oplog::retain;

use super::Transform;
use super::step::Step;
use super::tuning::{COLLECTIONS_AT_ONCE, Limits};

/// How often a folded document is in memory: in the oplog's block, before and after an update, in its
/// batch, and in the insert being filled.
const FOLD_COPIES: usize = 5;

pub(super) struct Documents {
    pub state: State,
    pub query: Option<Arc<Query>>,
    pub transform: Option<Transform>,
    pub limits: Limits,
}

impl Documents {
    /// The memory to hold while a collection is read and its inserts are filled.
    pub async fn reserve(&self, step: &Step) -> Reservation {
        let insert_bytes = self.bytes_read(step).min(self.limits.insert_bytes);
        // One huge document overflows every buffer. Updates can make any folded document that large.
        let overflow = match self.state.fold_bytes(step.index) {
            Some(_) => FOLD_COPIES * self.bytes_read(step).min(raw::DOCUMENT_BYTES_MAX),
            None => {
                let stored = &self.state.collections()[step.index];
                2 * (stored.bytes / stored.documents.max(1)) as usize
            }
        };
        self.limits.reading.reserve(self.reader_bytes(step) + insert_bytes + overflow).await
    }

    /// Its copy, and what the oplog wrote to it.
    fn bytes_read(&self, step: &Step) -> usize {
        let bytes = self.state.fold_bytes(step.index).unwrap_or(self.state.collections()[step.index].bytes);
        usize::try_from(bytes).unwrap_or(usize::MAX)
    }

    fn reader_bytes(&self, step: &Step) -> usize {
        self.limits.reader_bytes(self.bytes_read(step))
    }

    /// After the query, and before the transform.
    fn chosen(&self, step: &Step) -> BoxStream<'static, Result<Batch>> {
        let query = self.query.clone().filter(|_| step.holds_user_documents());
        let last_writes = step.last_writes.clone();
        let choose = move |batch: Result<Batch>| {
            let mut batch = batch?;
            if let Some(writes) = &last_writes {
                batch = retain(batch, |document| writes.was_deleted_last(document))?;
            }
            query.as_ref().map_or(Ok(batch.clone()), |query| query.filter(&batch))
        };
        // The caller has reserved these bytes. A part would not wait for them.
        self.state.read(step.index, Budget::new(self.reader_bytes(step))).map(choose).boxed()
    }

    /// As they are inserted.
    pub fn of(&self, step: &Step) -> BoxStream<'static, Result<Batch>> {
        let Some(transform) = self.transform.clone().filter(|_| step.holds_user_documents()) else {
            return self.chosen(step);
        };
        let source = step.source.clone();
        self.chosen(step).map(move |batch| transform.apply(&source, &batch?)).boxed()
    }

    /// Reads the collections that `is_wanted` with the memory that their load will have. That gives
    /// exact counts and the oldest dates, and shows that the fold and its temporary files work.
    pub async fn read_ahead(
        &self,
        steps: &mut [Step],
        is_wanted: impl Fn(&Step) -> bool,
        context: &Context,
    ) -> Result<()> {
        let wanted: Vec<&mut Step> =
            steps.iter_mut().filter(|step| !step.spec.is_view() && is_wanted(step)).collect();
        if wanted.is_empty() {
            return Ok(());
        }
        context.phase("reading ahead", 0);
        let reads: Vec<_> = wanted.into_iter().map(|step| self.measure(step, context)).collect();
        stream::iter(reads).buffer_unordered(COLLECTIONS_AT_ONCE).try_collect().await
    }

    async fn measure(&self, step: &mut Step, context: &Context) -> Result<()> {
        let _memory = self.reserve(step).await;
        let failure = |error: Error| {
            let kind = if error.kind() == ErrorKind::Failed { ErrorKind::Refused } else { error.kind() };
            error.with_kind(kind).context(format!("cannot read {}", step.source.logical()))
        };
        let (mut batches, mut documents, mut bytes) = (self.chosen(step), 0, 0);
        while let Some(batch) = batches.try_next().await.map_err(failure)? {
            step.observe(&batch)?;
            documents += batch.len() as u64;
            bytes += batch.document_bytes() as u64;
            context.progress(batch.len() as u64, batch.document_bytes() as u64);
        }
        (step.documents, step.bytes, step.was_read) = (documents, bytes, true);
        Ok(())
    }
}
