//! Runs bulk work at low priority, so that a server on the same machine gets the processor first.
//!
//! Only threads of Tidemark's own are lowered, since a process without privileges cannot raise one
//! again. The caller's runtime keeps its priority, and with it leases, heartbeats and the oplog's reader.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, Ordering};

use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;

/// The nice value of the lowest priority, which bulk work has by default.
pub const NICE_MAX: u8 = 19;

static BULK_NICE: AtomicU8 = AtomicU8::new(NICE_MAX);

/// Only this runtime's blocking thread pool is used.
static BULK: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_current_thread().thread_name("tidemark-bulk").on_thread_start(lower_this_thread).build()
});

/// Sets the nice value of the threads that compress, decompress and fold, from 0 to the default of 19.
///
/// Call it before any work, since threads that have started keep theirs. It has an effect only on Linux.
pub fn set_bulk_nice(nice: u8) {
    BULK_NICE.store(nice.min(NICE_MAX), Ordering::Relaxed);
}

/// Permanently lowers the calling thread, and the threads that it starts, to the priority of bulk work.
pub fn lower_this_thread() {
    // Other systems have one nice value for the whole process.
    #[cfg(target_os = "linux")]
    {
        use rustix::process::{getpriority_process, setpriority_process};

        let nice = i32::from(BULK_NICE.load(Ordering::Relaxed));
        if getpriority_process(None).is_ok_and(|current| current < nice) {
            // A sandbox may forbid this, which affects only scheduling.
            let _ = setpriority_process(None, nice);
        }
    }
}

/// As [`tokio::task::spawn_blocking`], on a thread of low priority.
pub fn spawn_bulk<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    match &*BULK {
        Ok(runtime) => runtime.spawn_blocking(work),
        Err(_) => tokio::task::spawn_blocking(work),
    }
}
