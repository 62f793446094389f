//! The process's threads for compression and encryption, one a core.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use crossbeam_channel::Sender;
use tidemark_model::{Error, Result};
use tokio::sync::oneshot;

type Job = Box<dyn FnOnce() + Send>;

/// Unbounded, so that a send never blocks an async task: callers pay for their jobs from a budget.
static JOBS: LazyLock<Sender<Job>> = LazyLock::new(|| {
    let (jobs, queue) = crossbeam_channel::unbounded::<Job>();
    for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
        let queue = queue.clone();
        let work = move || queue.iter().for_each(|job| drop(catch_unwind(AssertUnwindSafe(job))));
        if let Err(error) = std::thread::Builder::new().name("tidemark-codec".into()).spawn(work) {
            tracing::warn!(%error, "cannot start a compression thread");
        }
    }
    jobs
});

/// A job that cannot be run is dropped, and so is whatever it would have replied on.
pub(crate) fn start(job: impl FnOnce() + Send + 'static) {
    let _ = JOBS.send(Box::new(job));
}

/// Starts `work` at once, whether or not the result is awaited yet.
pub(crate) fn run<T: Send + 'static, F: FnOnce() -> Result<T> + Send + 'static>(
    work: F,
) -> impl Future<Output = Result<T>> + Send + use<T, F> {
    let (reply, result) = oneshot::channel();
    start(move || {
        if !reply.is_closed() {
            let _ = reply.send(work());
        }
    });
    async { result.await.unwrap_or_else(|_| Err(Error::failed("a compression thread ended early"))) }
}
