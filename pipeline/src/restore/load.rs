//! One collection's documents, from the state into the target.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::{Stream, StreamExt, TryStreamExt};
use tidemark_cluster::target::{Insert, InsertBuilder, Inserted};
use tidemark_model::{Batch, Budget, Error, Reservation, Result, raw};
use tokio_util::task::AbortOnDropHandle;

use super::journal::{Position, Stage};
use super::run::Work;
use super::step::Step;
use super::tuning::INSERT_DOCUMENTS_MAX;
use crate::query::{Value, ValueSet};

const CLASH_EXAMPLES_MAX: usize = 10;
/// Bounds the memory of `_id`s that wait for their proof.
const UNPROVED_IDS_MAX: usize = 200_000;

/// What became of a collection's documents.
#[derive(Default)]
pub(super) struct Loaded {
    pub documents: u64,
    pub bytes: u64,
    pub already_present: u64,
    pub clashes: u64,
    pub clash_examples: Vec<String>,
}

/// What became of one insert.
struct Sent {
    loaded: Loaded,
    /// The `_id`s that were taken for copies from an earlier attempt, if they could be repeats instead.
    unproved: Vec<Value>,
}

struct Load {
    work: Arc<Work>,
    step: Arc<Step>,
    reader_bytes: usize,
    /// Oldest first, each with the position at its end.
    under_way: VecDeque<(AbortOnDropHandle<Result<Sent>>, Position)>,
    unproved: Vec<Value>,
    loaded: Loaded,
}

pub(super) async fn load(work: Arc<Work>, step: Arc<Step>) -> Result<Loaded> {
    let (stage, skipped) = step.resumed().unwrap_or((Stage::Loading, Position::default()));
    let loaded = Loaded { documents: skipped.documents, bytes: skipped.bytes, ..Loaded::default() };
    work.context.progress(skipped.documents, skipped.bytes);
    if stage != Stage::Loading {
        return Ok(loaded);
    }
    let bytes = usize::try_from(step.bytes).unwrap_or(usize::MAX);
    let reader_bytes = work.limits.reader_bytes(bytes);
    // Beside what is read, there is the insert being filled, and a huge document overflows both.
    let document_bytes = (step.bytes / step.documents.max(1)) as usize;
    let _memory = work
        .limits
        .reading
        .reserve(reader_bytes + bytes.min(work.limits.insert_bytes) + 2 * document_bytes)
        .await;
    let load = Load { work, step, reader_bytes, under_way: VecDeque::new(), unproved: Vec::new(), loaded };
    load.run(skipped).await
}

impl Load {
    async fn run(mut self, skipped: Position) -> Result<Loaded> {
        let (mut batches, mut position, mut insert) =
            (self.batches(), Position::default(), self.begin_insert());
        let changed = || {
            Error::failed("the backup gives other documents than it did before the restore stopped")
                .with_hint("start over with --drop, and without --resume")
        };
        while let Some(batch) = batches.try_next().await? {
            for document in batch.documents() {
                if position.documents < skipped.documents {
                    position.advance(document);
                    if position.documents == skipped.documents && position != skipped {
                        return Err(changed());
                    }
                    continue;
                }
                let is_full = insert.len() == INSERT_DOCUMENTS_MAX
                    || insert.bytes_with(document) > self.work.limits.insert_bytes;
                if is_full && !insert.is_empty() {
                    self.send(insert.finish()?, position).await?;
                    insert = self.begin_insert();
                }
                insert.push(document);
                position.advance(document);
            }
        }
        if position.documents < skipped.documents {
            return Err(changed());
        }
        if !insert.is_empty() {
            self.send(insert.finish()?, position).await?;
        }
        while !self.under_way.is_empty() {
            self.settle_oldest().await?;
        }
        self.prove_no_repeats().await?;
        self.work.journal.update(self.step.namespace(), |entry| {
            (entry.stage, entry.position) = (Stage::Indexing, position)
        });
        Ok(self.loaded)
    }

    /// The documents to restore, after the query and the transform.
    fn batches(&self) -> impl Stream<Item = Result<Batch>> + Send + Unpin + use<> {
        let (work, step) = (Arc::clone(&self.work), Arc::clone(&self.step));
        self.work.state.read(step.index, Budget::new(self.reader_bytes)).map(move |batch| {
            let mut batch = batch?;
            if let Some(query) = &work.query {
                batch = query.filter(&batch)?;
            }
            if let Some(transform) = &work.transform {
                batch = transform.apply(&step.source, &batch)?;
            }
            Ok(batch)
        })
    }

    fn begin_insert(&self) -> InsertBuilder {
        let capacity = (self.step.bytes + 8 * self.step.documents).min(self.work.limits.insert_bytes as u64);
        self.work.target.begin_insert(self.step.namespace(), self.step.bypass_validation, capacity as usize)
    }

    async fn send(&mut self, insert: Insert, end: Position) -> Result<()> {
        // In a capped collection the order is data.
        let writers = if self.step.spec.is_capped() { 1 } else { self.work.limits.writers };
        if self.under_way.len() == writers {
            self.settle_oldest().await?;
        }
        let memory = self.work.limits.inserting.reserve(insert.document_bytes() * Insert::COPIES).await;
        let task = tokio::spawn(send(Arc::clone(&self.work), Arc::clone(&self.step), insert, memory));
        self.under_way.push_back((AbortOnDropHandle::new(task), end));
        Ok(())
    }

    async fn settle_oldest(&mut self) -> Result<()> {
        let Some((task, end)) = self.under_way.pop_front() else { return Ok(()) };
        let Sent { loaded, unproved } = task.await??;
        self.loaded.add(loaded);
        // Doubts come in runs, and one proof at the end of a run serves them all.
        let is_run_over = unproved.is_empty();
        self.unproved.extend(unproved);
        if is_run_over || self.unproved.len() > UNPROVED_IDS_MAX {
            self.prove_no_repeats().await?;
            self.work.journal.update(self.step.namespace(), |entry| entry.position = end);
        }
        Ok(())
    }

    /// An `_id` that the target already held was ours from an earlier attempt, unless the backup
    /// has it twice. The target cannot be asked, so this reads the collection again.
    async fn prove_no_repeats(&mut self) -> Result<()> {
        if self.unproved.is_empty() {
            return Ok(());
        }
        let mut is_seen = vec![false; self.unproved.len()];
        let (ids, mut batches) = (ValueSet::new(std::mem::take(&mut self.unproved)), self.batches());
        while let Some(batch) = batches.try_next().await? {
            for document in batch.documents() {
                let position = raw::field(document, "_id")?.and_then(|id| ids.position(id));
                if position.is_some_and(|position| std::mem::replace(&mut is_seen[position], true)) {
                    return Err(repeated_id(&self.step, document));
                }
            }
        }
        Ok(())
    }
}

async fn send(work: Arc<Work>, step: Arc<Step>, insert: Insert, _memory: Reservation) -> Result<Sent> {
    let is_resumed = step.resumed().is_some();
    if is_resumed {
        insert.check_repeatable()?;
    }
    let Inserted { present, clashes, was_repeated } = work.target.insert(step.namespace(), &insert).await?;
    let is_present = |position: &usize| present.binary_search(position).is_ok();
    let is_left_out = |position: &usize| {
        step.merges
            && (is_present(position) || clashes.binary_search_by_key(position, |clash| clash.0).is_ok())
    };
    let stored = || {
        insert
            .documents()
            .enumerate()
            .filter(|(position, _)| !is_left_out(position))
            .map(|(_, document)| document)
    };

    let mut sent = Sent {
        loaded: Loaded {
            documents: insert.count() as u64,
            bytes: insert.document_bytes() as u64,
            ..Loaded::default()
        },
        unproved: Vec::new(),
    };
    if step.merges {
        sent.loaded = Loaded {
            documents: stored().count() as u64,
            bytes: stored().map(|document| document.len() as u64).sum(),
            already_present: present.len() as u64,
            clashes: clashes.len() as u64,
            clash_examples: clashes.iter().take(CLASH_EXAMPLES_MAX).map(|clash| clash.1.clone()).collect(),
        };
    } else if let Some((_, words)) = clashes.first() {
        return Err(Error::failed(format!("a unique index refused a document: {words}")));
    } else if !present.is_empty() {
        for (_, document) in insert.documents().enumerate().filter(|(position, _)| is_present(position)) {
            if !was_repeated && !is_resumed {
                return Err(repeated_id(&step, document));
            }
            if step.may_repeat_ids {
                sent.unproved.extend(raw::field(document, "_id")?.map(Value::new));
            }
        }
    }
    work.target.restore_empty_timestamps(step.namespace(), stored(), step.bypass_validation).await?;
    work.context.progress(insert.count() as u64, insert.document_bytes() as u64);
    Ok(sent)
}

fn repeated_id(step: &Step, document: &[u8]) -> Error {
    let id =
        bson::RawDocument::from_bytes(document).ok().and_then(|document| document.get("_id").ok().flatten());
    let id = id.and_then(|id| bson::Bson::try_from(id).ok()).map(|id| id.into_relaxed_extjson().to_string());
    let id: String = id.unwrap_or_default().chars().take(200).collect();
    if step.may_repeat_ids {
        Error::failed(format!("the _id {id} repeats, as it may across shards, and the target cannot hold both documents")).with_hint(
            "restore onto shards that keep them apart, split them with --query and --rename, or keep one of each with --only-missing",
        )
    } else {
        Error::failed(format!("the target already holds the _id {id}")).with_hint(
            "keep other writers away during a restore; a backup that is not of one moment can also hold an _id twice, and --only-missing keeps one",
        )
    }
}

impl Loaded {
    pub fn add(&mut self, other: Self) {
        self.documents += other.documents;
        self.bytes += other.bytes;
        self.already_present += other.already_present;
        self.clashes += other.clashes;
        self.clash_examples.extend(other.clash_examples);
        self.clash_examples.truncate(CLASH_EXAMPLES_MAX);
    }
}
