//! One collection's documents, from the state into the target.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::TryStreamExt;
use tidemark_cluster::target::{Insert, InsertBuilder, Inserted, Target};
use tidemark_model::query::{Value, ValueSet};
use tidemark_model::{Context, Error, Reservation, Result, raw};
use tidemark_storage::Consistency;
use tokio_util::task::AbortOnDropHandle;

use super::documents::Documents;
use super::journal::Journal;
use super::journal::{Position, Stage};
use super::merge;
use super::step::{Start, Step};
use super::tuning::INSERT_DOCUMENTS_MAX;
use crate::apply::describe_id;

const EXAMPLES_MAX: usize = 10;
/// Bounds the memory of `_id`s that wait to be looked up in the backup.
const UNPROVED_IDS_MAX: usize = 200_000;

/// What became of a collection's documents.
#[derive(Default)]
pub(super) struct Loaded {
    pub documents: u64,
    pub bytes: u64,
    /// The updates that put back empty timestamps.
    pub updated: u64,
    /// The documents that a cap's `max` pushed out again.
    pub evicted: u64,
    pub already_present: u64,
    pub clashes: LeftOut,
    pub problems: Vec<String>,
}

/// Documents that the target did not store, for one kind of reason.
#[derive(Default)]
pub(super) struct LeftOut {
    pub count: u64,
    pub examples: Vec<String>,
}

/// What became of one insert.
#[derive(Default)]
struct Sent {
    loaded: Loaded,
    refused: LeftOut,
    /// The documents whose `_id` the target held before any attempt to store them.
    doubled: LeftOut,
    /// The `_id`s that the target held. The backup may have them twice.
    unproved: Vec<Value>,
}

struct Load {
    work: Arc<Loading>,
    step: Arc<Step>,
    /// The inserts in flight, oldest first, each with the position at its end.
    under_way: VecDeque<(AbortOnDropHandle<Result<Sent>>, Position)>,
    all: Sent,
    /// An `_id` that the backup holds twice.
    repeated: Option<String>,
}

pub(super) async fn load(work: Arc<Loading>, step: Arc<Step>) -> Result<Loaded> {
    let (stage, skipped) = match &step.start {
        Start::Resume { entry, is_checked: true } => (entry.stage, entry.position),
        _ => (Stage::Loading, Position::default()),
    };
    let loaded = Loaded { documents: skipped.documents, bytes: skipped.bytes, ..Loaded::default() };
    work.context.progress(skipped.documents, skipped.bytes);
    if stage != Stage::Loading {
        return Ok(loaded);
    }
    let _memory = work.documents.reserve(&step).await;
    let all = Sent { loaded, ..Sent::default() };
    Load { work, step, under_way: VecDeque::new(), all, repeated: None }.run(skipped).await
}

impl Load {
    async fn run(mut self, skipped: Position) -> Result<Loaded> {
        let mut batches = self.work.documents.of(&self.step);
        let mut position = Position::default();
        let mut insert = self.begin_insert();
        let recorded = self.step.resumed().map_or(skipped, |entry| entry.position);
        let changed = || {
            Error::failed("the backup gives other documents than it did before the restore stopped")
                .with_hint("start over with --drop, and without --resume")
        };
        while let Some(batch) = batches.try_next().await? {
            if self.work.documents.transform.is_some() {
                self.step.observe(&batch)?;
            }
            for document in batch.documents() {
                if position.documents >= skipped.documents {
                    let is_full = insert.len() == INSERT_DOCUMENTS_MAX
                        || insert.bytes_with(document) > self.work.documents.limits.insert_bytes;
                    if is_full && !insert.is_empty() {
                        self.send(insert.finish()?, position).await?;
                        insert = self.begin_insert();
                    }
                    insert.push(document);
                }
                position.advance(document);
                if position.documents == recorded.documents && position != recorded {
                    return Err(changed());
                }
            }
        }
        if position.documents < recorded.documents {
            return Err(changed());
        }
        if !insert.is_empty() {
            self.send(insert.finish()?, position).await?;
        }
        while !self.under_way.is_empty() {
            self.await_oldest().await?;
        }
        self.find_repeats().await?;
        if self.is_whole() {
            self.work.journal.update(self.step.namespace(), |entry| {
                (entry.stage, entry.position) = (Stage::Indexing, position)
            });
        }
        let max = self.step.cap.and_then(|cap| cap.documents);
        self.all.loaded.evicted = max.map_or(0, |max| self.all.loaded.documents.saturating_sub(max));
        self.all.loaded.problems = self.problems();
        Ok(self.all.loaded)
    }

    /// Whether every document so far was stored. Once false, the journal stops advancing, so that a resumed
    /// restore hits the problem again.
    fn is_whole(&self) -> bool {
        self.all.refused.count == 0 && self.all.doubled.count == 0 && self.repeated.is_none()
    }

    fn begin_insert(&self) -> InsertBuilder {
        let capacity =
            (self.step.bytes + 8 * self.step.documents).min(self.work.documents.limits.insert_bytes as u64);
        self.work.target.begin_insert(self.step.namespace(), self.step.bypass_validation, capacity as usize)
    }

    async fn send(&mut self, insert: Insert, end: Position) -> Result<()> {
        // Insert in order for a capped collection, and where a lookup of an `_id` must see the
        // earlier inserts.
        let is_ordered = self.step.spec.is_capped() || (self.step.looks_first && self.step.may_repeat_ids);
        let writers = if is_ordered { 1 } else { self.work.documents.limits.writers };
        if self.under_way.len() == writers {
            self.await_oldest().await?;
        }
        let memory =
            self.work.documents.limits.inserting.reserve(insert.document_bytes() * Insert::COPIES).await;
        let start = end.documents - insert.count() as u64;
        let task = tokio::spawn(send(Arc::clone(&self.work), Arc::clone(&self.step), insert, start, memory));
        self.under_way.push_back((AbortOnDropHandle::new(task), end));
        Ok(())
    }

    async fn await_oldest(&mut self) -> Result<()> {
        let Some((task, end)) = self.under_way.pop_front() else { return Ok(()) };
        let Sent { loaded, refused, doubled, unproved } = task.await??;
        self.all.loaded.add(loaded);
        self.all.refused.add(refused);
        self.all.doubled.add(doubled);
        // Retried inserts come one after another, so one search after the last covers them all.
        let was_sent_once = unproved.is_empty();
        if self.repeated.is_none() {
            self.all.unproved.extend(unproved);
        }
        if (was_sent_once && self.is_whole()) || self.all.unproved.len() > UNPROVED_IDS_MAX {
            self.find_repeats().await?;
            if self.is_whole() {
                self.work.journal.update(self.step.namespace(), |entry| entry.position = end);
            }
        }
        Ok(())
    }

    /// An `_id` that the target already held came from an earlier attempt or another writer, unless
    /// the backup has it twice. The target cannot tell, so this reads the collection again.
    async fn find_repeats(&mut self) -> Result<()> {
        if self.all.unproved.is_empty() {
            return Ok(());
        }
        let mut is_seen = vec![false; self.all.unproved.len()];
        let ids = ValueSet::new(std::mem::take(&mut self.all.unproved));
        let mut batches = self.work.documents.around(&self.step);
        while let Some(batch) = batches.try_next().await? {
            for document in batch.documents() {
                let position = raw::field(document, "_id")?.and_then(|id| ids.position(id));
                if position.is_some_and(|position| std::mem::replace(&mut is_seen[position], true)) {
                    self.repeated = Some(describe_id(document));
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    fn problems(&self) -> Vec<String> {
        let (name, Sent { loaded, refused, doubled, .. }) = (self.step.namespace().logical(), &self.all);
        let mut problems: Vec<String> = refused
            .examples
            .iter()
            .map(|example| format!("{name}: the target refused the document with {example}"))
            .collect();
        if refused.count > refused.examples.len() as u64 {
            problems.push(format!("{name}: the target refused {} documents in all", refused.count));
        }
        let count = doubled.count.max(1);
        if let Some(id) = &self.repeated {
            let claims_a_point = self.work.documents.state.manifest().consistency != Consistency::None;
            let meaning = match (self.step.may_repeat_ids, claims_a_point) {
                (true, _) => {
                    "That can be right across shards: restore onto shards that keep them apart, or split them with --query and --rename"
                }
                (_, true) => {
                    "Its copy went wrong, and may also have lost documents: compare with another backup, and take a new one"
                }
                _ => "It is not of one moment, and met the document twice",
            };
            problems.push(format!("{name}: the backup holds the _id {id} twice, and of each repeated _id one document is restored ({count} left out). {meaning}"));
        } else if let Some(id) = doubled.examples.first() {
            problems.push(format!("{name}: another writer stored {count} of the backup's _ids first, such as {id}, and its documents stay"));
        }
        if self.step.cap.is_some_and(|cap| loaded.bytes > cap.bytes && loaded.documents > 1) {
            problems.push(format!(
                "{name}: its {} bytes are above its cap, so the oldest documents were pushed out",
                loaded.bytes
            ));
        }
        problems
    }
}

/// `start` counts the collection's documents before those of `insert`.
async fn send(
    work: Arc<Loading>,
    step: Arc<Step>,
    mut insert: Insert,
    start: u64,
    _memory: Reservation,
) -> Result<Sent> {
    let count = insert.count() as u64;
    let bytes = insert.document_bytes() as u64;
    let mut sent = Sent::default();
    if step.resumed().is_some() {
        insert.check_repeatable()?;
    }
    if step.looks_first {
        insert = merge::without_held(&work.target, &step, &insert).await?;
        sent.loaded.already_present = count - insert.count() as u64;
    }
    let Inserted { present, clashes, refused, was_repeated } = match insert.count() {
        0 => Inserted::default(),
        _ => work.target.insert(step.namespace(), &insert).await?,
    };
    (sent.loaded.documents, sent.loaded.bytes) = (insert.count() as u64, insert.document_bytes() as u64);
    let mut left_out = Vec::new();
    if !(present.is_empty() && clashes.is_empty() && refused.is_empty()) {
        let recorded = step.resumed().map_or(0, |entry| entry.position.documents);
        for (position, document) in insert.documents().enumerate() {
            let words = |list: &[(usize, String)]| {
                Some(list[list.binary_search_by_key(&position, |item| item.0).ok()?].1.clone())
            };
            match (words(&clashes), words(&refused)) {
                (Some(words), _) if step.merges => sent.loaded.clashes.note(|| words),
                (Some(words), _) | (_, Some(words)) => {
                    sent.refused.note(|| format!("the _id {}: {words}", describe_id(document)))
                }
                _ if present.binary_search(&position).is_err() => continue,
                _ if step.merges => sent.loaded.already_present += 1,
                _ if start + (position as u64) < recorded => continue,
                _ => {
                    sent.unproved.extend(raw::field(document, "_id")?.map(Value::new));
                    if was_repeated || step.resumed().is_some() {
                        continue;
                    }
                    sent.doubled.note(|| describe_id(document));
                }
            }
            left_out.push(position);
            sent.loaded.documents -= 1;
            sent.loaded.bytes -= document.len() as u64;
        }
    }
    let stored =
        insert.documents().enumerate().filter(|(position, _)| left_out.binary_search(position).is_err());
    sent.loaded.updated = work
        .target
        .restore_empty_timestamps(
            step.namespace(),
            stored.map(|(_, document)| document),
            step.bypass_validation,
        )
        .await?;
    work.context.progress(count, bytes);
    Ok(sent)
}

impl Loaded {
    pub fn add(&mut self, other: Self) {
        self.documents += other.documents;
        self.bytes += other.bytes;
        self.updated += other.updated;
        self.evicted += other.evicted;
        self.already_present += other.already_present;
        self.clashes.add(other.clashes);
        self.problems.extend(other.problems);
    }
}

impl LeftOut {
    fn note(&mut self, example: impl FnOnce() -> String) {
        self.count += 1;
        if self.examples.len() < EXAMPLES_MAX {
            self.examples.push(example());
        }
    }

    fn add(&mut self, other: Self) {
        self.count += other.count;
        self.examples.extend(other.examples);
        self.examples.truncate(EXAMPLES_MAX);
    }
}

/// What the loads of one restore share.
pub(super) struct Loading {
    pub documents: Documents,
    pub target: Target,
    pub journal: Journal,
    pub context: Context,
}
