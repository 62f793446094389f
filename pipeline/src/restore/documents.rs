//! The documents that a restore loads, and a first reading of them where the plan depends on them.

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use tidemark_history::masking::Counts;
use tidemark_history::state::{Part, State, fold_overflow};
use tidemark_model::{Batch, Budget, Context, Error, ErrorKind, Reservation, Result};

use super::Transform;
use super::step::Step;
use super::tuning::{COLLECTIONS_AT_ONCE, Limits};

pub(super) struct Documents {
    pub state: State,
    /// Set where other processes load the rest.
    pub part: Option<Part>,
    pub transform: Option<Transform>,
    pub limits: Limits,
}

impl Documents {
    /// The memory to hold while a collection is read and its inserts are filled.
    pub async fn reserve(&self, step: &Step) -> Reservation {
        let insert_bytes = self.bytes_read(step).min(self.limits.insert_bytes);
        let overflow = match self.state.fold_bytes(step.index) {
            Some(bytes) => fold_overflow(bytes),
            None => {
                let stored = &self.state.collections()[step.index];
                2 * (stored.bytes / stored.documents.max(1)) as usize
            }
        };
        // A filter and a mask each copy the batch that they work on.
        let copies = if step.rules.is_some() { 2 * insert_bytes } else { 0 };
        self.limits.reading.reserve(self.reader_bytes(step) + insert_bytes + overflow + copies).await
    }

    /// The size of the collection's copy, plus what the oplog wrote to it.
    fn bytes_read(&self, step: &Step) -> usize {
        let bytes = self.state.fold_bytes(step.index).unwrap_or(self.state.collections()[step.index].bytes);
        usize::try_from(bytes).unwrap_or(usize::MAX)
    }

    fn reader_bytes(&self, step: &Step) -> usize {
        self.limits.reader_bytes(self.bytes_read(step))
    }

    /// The documents before the filters, the masks and the transform.
    fn stored(&self, step: &Step, part: Option<Part>) -> BoxStream<'static, Result<Batch>> {
        // The caller has already reserved these bytes, so they get a separate budget.
        let budget = Budget::new(self.reader_bytes(step));
        match part {
            Some(part) => self.state.read_part(step.index, part, budget),
            None => self.state.read(step.index, budget),
        }
    }

    /// The documents as they are inserted.
    pub fn of(&self, step: &Step) -> BoxStream<'static, Result<Batch>> {
        self.finished(step, self.part)
    }

    /// The documents to search for a duplicate of an `_id` from [`of`](Self::of).
    pub fn around(&self, step: &Step) -> BoxStream<'static, Result<Batch>> {
        self.finished(step, self.part.filter(|_| !step.may_repeat_ids))
    }

    fn finished(&self, step: &Step, part: Option<Part>) -> BoxStream<'static, Result<Batch>> {
        let mut batches = self.stored(step, part);
        if let Some(rules) = step.rules.clone() {
            batches = batches.map(move |batch| rules.apply(batch?, &mut Counts::default())).boxed();
        }
        let Some(transform) = self.transform.clone().filter(|_| step.holds_user_documents()) else {
            return batches;
        };
        let source = step.source.clone();
        batches.map(move |batch| transform.apply(&source, &batch?)).boxed()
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
        let name = step.source.logical();
        let failure = |error: Error| {
            let kind = if error.kind() == ErrorKind::Failed { ErrorKind::Refused } else { error.kind() };
            error.with_kind(kind).context(format!("cannot read {name}"))
        };
        // Computing pseudonyms is needed only where sizes (for a cap) or dates (for an expiry) matter.
        let needs_values = step.spec.is_capped() || !step.expiry.is_empty() || !step.target_expiry.is_empty();
        let mut batches = self.stored(step, None);
        (step.documents, step.bytes) = (0, 0);
        while let Some(batch) = batches.try_next().await.map_err(failure)? {
            context.progress(batch.len() as u64, batch.document_bytes() as u64);
            let (documents, bytes) = match &step.rules {
                Some(rules) if !needs_values => rules.count(batch, &mut step.counts)?,
                rules => {
                    let batch = match rules {
                        Some(rules) => rules.apply(batch, &mut step.counts)?,
                        None => batch,
                    };
                    step.observe(&batch)?;
                    (batch.len(), batch.document_bytes())
                }
            };
            step.documents += documents as u64;
            step.bytes += bytes as u64;
        }
        step.was_read = true;
        Ok(())
    }
}
