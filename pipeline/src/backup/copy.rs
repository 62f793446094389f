//! Reads a set's collections into frames, and keeps the checkpoint's positions in step with them.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tidemark_cluster::scan::{self, Order, Part, Process, READ_BYTES_MAX, ReadAt, Reader, Size};
use tidemark_cluster::{Member, ReplicaSet, catalog, code};
use tidemark_model::{Batch, Cause, CollectionSpec, Error, ErrorKind, Result};
use tidemark_storage::{FrameRef, PendingFrame};

use super::Resources;
use super::checkpoint::{Checkpoint, Copying, PartCopy};
use super::resources::BATCH_BYTES;

/// Reading a small collection costs mostly its round trip, so several are read at once.
const LOOKS_AT_ONCE: usize = 8;
const READERS_MIN: usize = 4;
const READERS_MAX: usize = 16;
/// From this rescan on, a collection is read by `_id`, so that a server that keeps restarting is copied too.
const RESCANS_UNTIL_BY_ID: u32 = 2;
const HEAD_START_BYTES_MIN: u64 = 16 << 20;

#[derive(Clone)]
pub(super) struct Copier {
    resources: Resources,
    set: ReplicaSet,
    progress: Arc<Mutex<Checkpoint>>,
}

impl Copier {
    pub fn new(resources: Resources, set: ReplicaSet, checkpoint: Checkpoint) -> Self {
        Self { resources, set, progress: Arc::new(Mutex::new(checkpoint)) }
    }

    pub fn progress(&self) -> MutexGuard<'_, Checkpoint> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Copies all that is left, and returns the member that it ended on.
    pub async fn run(&self) -> Result<Member> {
        let mut backoff = self.set.connection().backoff();
        let mut host = None;
        let mut furthest = (0, 0);
        loop {
            let error = match self.run_on_one_member(&mut host).await {
                Ok(member) => return Ok(member),
                Err(error) => error,
            };
            let reached = self.rescans_and_frames();
            if reached > furthest {
                furthest = reached;
                backoff.reset();
            }
            backoff.wait(error).await?;
        }
    }

    /// A measure of progress that only grows. Rescans compare first, since each discards frames; a collection
    /// has only a few of them.
    fn rescans_and_frames(&self) -> (u32, usize) {
        let progress = self.progress();
        let frames = progress.collections.iter().flat_map(Copying::parts).map(|part| part.frames.len());
        (progress.collections.iter().map(|collection| collection.rescans).sum(), frames.sum())
    }

    async fn run_on_one_member(&self, last_host: &mut Option<String>) -> Result<Member> {
        let member = self.choose_member(last_host.as_deref()).await?;
        *last_host = Some(member.host.clone());
        let unseen = self.forget_lost_positions(&member).await?;
        if !unseen.is_empty() {
            let looks = unseen.into_iter().map(|index| self.clone().look(member.clone(), index));
            run_tasks(looks.collect(), LOOKS_AT_ONCE).await?;
        }
        let (parts, bytes) = self.parts_left();
        if !parts.is_empty() {
            self.resources.expect(bytes);
            let readers =
                std::thread::available_parallelism().map_or(1, usize::from).clamp(READERS_MIN, READERS_MAX);
            let reads = parts.into_iter().map(|(index, part)| self.clone().read(member.clone(), index, part));
            run_tasks(reads.collect(), readers).await?;
        }
        Ok(member)
    }

    /// Prefers the member on which the scan positions are valid, as long as it may be read from.
    async fn choose_member(&self, last_host: Option<&str>) -> Result<Member> {
        let mut members = self.set.fit_members().await?;
        let progress = self.progress();
        let hosts = || progress.collections.iter().flat_map(Copying::left).filter_map(Part::host);
        members.sort_by_key(|member| {
            (hosts().any(|host| host != member.host), Some(member.host.as_str()) != last_host)
        });
        Ok(members.swap_remove(0))
    }

    /// Returns the collections that need a first read, including those whose scan must start again.
    async fn forget_lost_positions(&self, member: &Member) -> Result<Vec<usize>> {
        let has_record_ids =
            self.progress().collections.iter().flat_map(Copying::left).any(|left| left.host().is_some());
        if has_record_ids {
            let process = Process::of(&member.connection).await?;
            for collection in &mut self.progress().collections {
                if collection.left().any(|left| !left.holds_on(&process)) {
                    let name = &collection.spec.namespace;
                    self.resources.context.notice(format!("copying {name} again, from {}", member.host));
                    collection.parts = None;
                    collection.rescans += 1;
                }
            }
        }
        let progress = self.progress();
        Ok((0..progress.collections.len())
            .filter(|&index| progress.collections[index].parts.is_none())
            .collect())
    }

    /// The largest collection comes first, so that no long scan is left to run alone at the end.
    fn parts_left(&self) -> (Vec<(usize, usize)>, u64) {
        let progress = self.progress();
        let mut parts = Vec::new();
        let mut bytes = 0;
        for (index, collection) in progress.collections.iter().enumerate() {
            let before = parts.len();
            let unfinished = collection.parts().enumerate().filter(|(_, part)| part.left.is_some());
            parts.extend(unfinished.map(|(part, _)| (index, part)));
            if parts.len() > before {
                let done: u64 =
                    collection.parts().flat_map(|part| &part.frames).map(|frame| frame.bytes).sum();
                bytes += collection.size.bytes.saturating_sub(done);
            }
        }
        parts.sort_by_key(|&(index, _)| Reverse(progress.collections[index].size.bytes));
        (parts, bytes)
    }

    fn subject(&self, member: &Member, index: usize) -> (CollectionSpec, ReadAt) {
        let progress = self.progress();
        let spec = progress.collections[index].spec.clone();
        let at = progress.read_at.for_collection(&spec, &member.connection);
        (spec, at)
    }

    /// Copies a small collection, or splits a large one.
    async fn look(self, member: Member, index: usize) -> Result<()> {
        let (spec, at) = self.subject(&member, index);
        let rescans = self.progress().collections[index].rescans;
        let order = if rescans < RESCANS_UNTIL_BY_ID { Order::Fastest } else { Order::Id };
        let look = async || {
            let mut reservation = self.resources.reads.reserve(READ_BYTES_MAX).await;
            let (batch, is_all) = scan::first_look(&member, &spec, at).await?;
            let seen = Size { documents: batch.len() as u64, bytes: batch.document_bytes() as u64 };
            if !is_all {
                drop((batch, reservation));
                let (size, parts) =
                    scan::split(&member, &spec, at, seen, self.resources.batch_bytes(), order).await?;
                let parts = parts.into_iter().map(|part| PartCopy { frames: Vec::new(), left: Some(part) });
                return Ok((size, parts.collect()));
            }
            reservation.shrink_to(batch.held_bytes());
            self.resources.reserve_for(batch.document_bytes()).await;
            let pending = self.write(batch.with_reservation(reservation)).await?;
            Ok((
                seen,
                vec![PartCopy { frames: self.await_frame(pending).await?.into_iter().collect(), left: None }],
            ))
        };
        let (size, parts) = self.keep_trying(&member, index, look).await?.unwrap_or_default();
        let mut progress = self.progress();
        progress.seen = progress.seen.max(member.connection.newest_seen());
        (progress.collections[index].size, progress.collections[index].parts) = (size, Some(parts));
        Ok(())
    }

    async fn read(self, member: Member, index: usize, part: usize) -> Result<()> {
        let (spec, at) = self.subject(&member, index);
        let size = self.progress().collections[index].size;
        let record = |change: &mut dyn FnMut(&mut PartCopy)| {
            let mut progress = self.progress();
            progress.seen = progress.seen.max(member.connection.newest_seen());
            progress.collections[index]
                .parts
                .iter_mut()
                .filter_map(|parts| parts.get_mut(part))
                .for_each(change);
        };
        // A capped collection's scan starts where its documents are evicted, and fails if eviction
        // overtakes it. It then reads this many bytes at full speed, and waits for the rate limit later.
        let head_start = AtomicU64::new(0);
        let read = async || {
            let mut left = None;
            record(&mut |part| left = part.left.clone());
            let Some(left) = left else { return Ok(()) };
            let unpaced_bytes = head_start.load(Ordering::Relaxed);
            let batch_bytes = if unpaced_bytes > 0 { BATCH_BYTES } else { self.resources.batch_bytes() };
            let documents = batch_bytes / (size.bytes / size.documents.max(1)).max(1);
            let mut reader = Reader::new(&member, &spec, at, left, documents.max(1) as u32)?;
            if !reader.can_resume() {
                record(&mut |part| part.frames.clear());
            }
            // One batch behind, so that the next is fetched while the last is compressed.
            let mut behind: Option<(Option<PendingFrame>, Option<Part>)> = None;
            let mut bytes_read = 0;
            loop {
                let mut reservation = self.resources.reads.reserve(READ_BYTES_MAX).await;
                let batch = reader.next().await;
                reservation.shrink_to(batch.iter().flatten().map(Batch::held_bytes).sum());
                if let Some((pending, left)) = behind.take() {
                    let mut frame = self.await_frame(pending).await?;
                    record(&mut |part| {
                        part.frames.extend(frame.take());
                        part.left = left.clone();
                    });
                }
                if reader.is_position_lost() {
                    record(&mut |part| part.left.iter_mut().for_each(Part::invalidate));
                }
                if batch.as_ref().is_err_and(|error| error.server_code() == Some(code::CAPPED_POSITION_LOST))
                {
                    head_start.fetch_max((4 * bytes_read).max(HEAD_START_BYTES_MIN), Ordering::Relaxed);
                }
                let Some(batch) = batch? else { return Ok(()) };
                bytes_read += batch.document_bytes() as u64;
                if bytes_read < unpaced_bytes && reader.left().is_some() {
                    self.resources.charge(batch.document_bytes());
                } else {
                    self.resources.reserve_for(batch.document_bytes()).await;
                }
                behind =
                    Some((self.write(batch.with_reservation(reservation)).await?, reader.left().cloned()));
            }
        };
        if self.keep_trying(&member, index, read).await?.is_none() {
            record(&mut |part| part.left = None);
        }
        Ok(())
    }

    async fn write(&self, batch: Batch) -> Result<Option<PendingFrame>> {
        if batch.is_empty() {
            return Ok(None);
        }
        self.resources.writer.write(batch).await.map(Some).map_err(exhausted)
    }

    async fn await_frame(&self, pending: Option<PendingFrame>) -> Result<Option<FrameRef>> {
        let Some(pending) = pending else { return Ok(None) };
        let frame = pending.await.map_err(exhausted)?;
        self.resources.count(frame.documents, frame.bytes);
        Ok(Some(frame))
    }

    /// Repeats `work` while only its cursor fails. `None` means that the collection was dropped.
    async fn keep_trying<T, F: Future<Output = Result<T>>>(
        &self,
        member: &Member,
        index: usize,
        work: impl Fn() -> F,
    ) -> Result<Option<T>> {
        let mut backoff = member.connection.backoff();
        let read_at = self.progress().read_at;
        let spec = &self.progress().collections[index].spec.clone();
        let failure = loop {
            let error = match work().await {
                Ok(done) => return Ok(Some(done)),
                Err(error) => error,
            };
            let error = match error.server_code() {
                Some(lost) if code::CURSOR_LOST.contains(&lost) => error,
                Some(code::NAMESPACE_NOT_FOUND) if catalog::exists(&member.connection, spec).await? => {
                    error.with_kind(ErrorKind::Unavailable)
                }
                Some(code::NAMESPACE_NOT_FOUND) if !matches!(read_at, ReadAt::Snapshot(_)) => {
                    if read_at != ReadAt::Local {
                        self.confirm_drop(member, spec).await?;
                    }
                    self.progress().collections[index].is_dropped = true;
                    return Ok(None);
                }
                Some(code::NAMESPACE_NOT_FOUND | code::SNAPSHOT_TOO_OLD | code::SNAPSHOT_UNAVAILABLE) => {
                    break error.with_hint(SNAPSHOT_HINT);
                }
                _ => break error,
            };
            // Occasional lost cursors in a long scan must not add up to the retry limit.
            backoff.forget_old_failures();
            if let Err(error) = backoff.wait(error).await {
                break exhausted(error);
            }
        };
        Err(failure.context(format!("cannot copy {}", spec.namespace)))
    }

    async fn confirm_drop(&self, member: &Member, spec: &CollectionSpec) -> Result<()> {
        // The catalog shows a drop that can yet be rolled back. Once confirmed, the saved oplog has it.
        let write = self.set.newest_write(member).await?;
        member.confirm(write).await?;
        if catalog::exists(&member.connection, spec).await? {
            return Err(Error::unavailable(format!("the drop of {} was rolled back", spec.namespace)));
        }
        let mut progress = self.progress();
        progress.seen = progress.seen.max(write.point);
        Ok(())
    }
}

const SNAPSHOT_HINT: &str = "a snapshot lasts for the server's minSnapshotHistoryWindowInSeconds, and a change to a \
                             collection or its indexes can end it; use --consistency oplog, or raise that parameter";

/// Marks an error whose retries are used up, as a store's are, so that it is not retried again.
fn exhausted(error: Error) -> Error {
    if error.is_retryable() { error.with_cause(Cause::RetriesExhausted) } else { error }
}

/// Runs each on a task of its own, in order. When this returns, none of them is still running.
async fn run_tasks(
    work: Vec<impl Future<Output = Result<()>> + Send + 'static>,
    at_once: usize,
) -> Result<()> {
    let mut waiting = work.into_iter();
    let mut running = tokio::task::JoinSet::new();
    loop {
        while running.len() < at_once
            && let Some(next) = waiting.next()
        {
            running.spawn(next);
        }
        let Some(outcome) = running.join_next().await else { return Ok(()) };
        if let Err(error) = outcome? {
            running.shutdown().await;
            return Err(error);
        }
    }
}
