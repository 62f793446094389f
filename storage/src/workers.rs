//! The process's threads for compression and encryption: one a core for each priority.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use crossbeam_channel::Sender;
use tidemark_model::priority::lower_this_thread;
use tidemark_model::{Error, Result};
use tokio::sync::oneshot;

type Job = Box<dyn FnOnce() + Send>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Priority {
    /// For records and the oplog, which must keep up however busy the machine is.
    Normal,
    /// For documents.
    Bulk,
}

static NORMAL_JOBS: LazyLock<Sender<Job>> = LazyLock::new(|| start_threads(Priority::Normal));
static BULK_JOBS: LazyLock<Sender<Job>> = LazyLock::new(|| start_threads(Priority::Bulk));

/// The queue is unbounded, so that a send never blocks an async task. Callers bound it by reserving each
/// job's memory from a budget.
fn start_threads(priority: Priority) -> Sender<Job> {
    let (jobs, queue) = crossbeam_channel::unbounded::<Job>();
    let name = if priority == Priority::Bulk { "tidemark-codec" } else { "tidemark-record" };
    for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
        let queue = queue.clone();
        let work = move || {
            if priority == Priority::Bulk {
                lower_this_thread();
            }
            queue.iter().for_each(|job| drop(catch_unwind(AssertUnwindSafe(job))));
        };
        if let Err(error) = std::thread::Builder::new().name(name.into()).spawn(work) {
            tracing::warn!(%error, "cannot start a compression thread");
        }
    }
    jobs
}

/// A job that cannot be run is dropped, which closes its reply channel.
pub(crate) fn start(priority: Priority, job: impl FnOnce() + Send + 'static) {
    let jobs = if priority == Priority::Bulk { &BULK_JOBS } else { &NORMAL_JOBS };
    let _ = jobs.send(Box::new(job));
}

/// Starts `work` at once, whether or not the result is awaited yet.
pub(crate) fn run<T: Send + 'static, F: FnOnce() -> Result<T> + Send + 'static>(
    work: F,
) -> impl Future<Output = Result<T>> + Send + use<T, F> {
    run_at(Priority::Normal, work)
}

/// As [`run`], at low priority.
pub(crate) fn run_bulk<T: Send + 'static, F: FnOnce() -> Result<T> + Send + 'static>(
    work: F,
) -> impl Future<Output = Result<T>> + Send + use<T, F> {
    run_at(Priority::Bulk, work)
}

fn run_at<T: Send + 'static, F: FnOnce() -> Result<T> + Send + 'static>(
    priority: Priority,
    work: F,
) -> impl Future<Output = Result<T>> + Send + use<T, F> {
    let (reply, result) = oneshot::channel();
    start(priority, move || {
        if !reply.is_closed() {
            let _ = reply.send(work());
        }
    });
    async { result.await.unwrap_or_else(|_| Err(Error::failed("a compression thread ended early"))) }
}
