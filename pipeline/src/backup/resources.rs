//! What the replica sets of one backup share within a process.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tidemark_model::{Budget, Context};
use tidemark_storage::{BackupId, FrameWriter, Repository};
use tokio::time::Instant;

/// Large enough to hide a round trip and to compress well, small enough to keep every core busy.
pub(super) const BATCH_BYTES: u64 = 4 << 20;
const BATCH_BYTES_MIN: u64 = 16 << 10;

/// One memory budget, one writer and one rate limit. Clones share them.
#[derive(Clone)]
pub struct Resources {
    pub(super) repository: Repository,
    pub(super) writer: FrameWriter,
    pub(super) oplog_writer: FrameWriter,
    pub(super) reads: Budget,
    pub(super) context: Context,
    pace: Option<Arc<Pace>>,
    bytes_left: Arc<AtomicU64>,
}

struct Pace {
    bytes_per_second: u64,
    /// The earliest time at which the rate limit allows the next read.
    next_read_at: Mutex<Instant>,
}

impl Resources {
    /// `limit_rate` is in bytes of BSON a second.
    pub fn new(repository: &Repository, id: &BackupId, limit_rate: Option<u64>, context: &Context) -> Self {
        // The last eighth is for the oplog: its frames, and the replies of its cursors.
        let budget = context.budget();
        let pace = |rate: u64| {
            Arc::new(Pace { bytes_per_second: rate.max(1), next_read_at: Mutex::new(Instant::now()) })
        };
        let writer = repository.frame_writer(id, budget.part(3, 8));
        Self {
            repository: repository.clone(),
            oplog_writer: writer.for_oplog(budget.part(1, 32)),
            writer,
            reads: budget.part(4, 8),
            context: context.clone(),
            pace: limit_rate.map(pace),
            bytes_left: Arc::default(),
        }
    }

    /// The same resources, with progress going to `context`.
    #[must_use]
    pub fn reporting_to(&self, context: &Context) -> Self {
        Self { context: context.clone(), bytes_left: Arc::default(), ..self.clone() }
    }

    /// How much one read asks for. Under a limit it is less, so that the load stays even.
    pub(super) fn batch_bytes(&self) -> u64 {
        self.pace
            .as_ref()
            .map_or(BATCH_BYTES, |pace| (pace.bytes_per_second / 16).clamp(BATCH_BYTES_MIN, BATCH_BYTES))
    }

    /// Counts `bytes` that have just been read against the rate limit, and returns the time to wait until.
    pub(super) fn charge(&self, bytes: usize) -> Option<Instant> {
        let pace = self.pace.as_ref()?;
        let mut next_read_at = pace.next_read_at.lock().unwrap_or_else(PoisonError::into_inner);
        let cost = Duration::from_secs_f64(bytes as f64 / pace.bytes_per_second as f64);
        *next_read_at = Instant::now().max(*next_read_at + cost);
        Some(*next_read_at)
    }

    /// Waits until the rate limit allows for `bytes` that have just been read.
    pub(super) async fn reserve_for(&self, bytes: usize) {
        if let Some(until) = self.charge(bytes) {
            tokio::time::sleep_until(until).await;
        }
    }

    /// Restarts the progress report, with a total of `bytes` plus what the other sets have left.
    pub(super) fn expect(&self, bytes: u64) {
        self.context
            .phase("copying large collections", self.bytes_left.fetch_add(bytes, Ordering::Relaxed) + bytes);
    }

    pub(super) fn count(&self, documents: u64, bytes: u64) {
        self.bytes_left.update(Ordering::Relaxed, Ordering::Relaxed, |left| left.saturating_sub(bytes));
        self.context.progress(documents, bytes);
    }
}
