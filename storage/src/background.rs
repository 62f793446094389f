//! Tasks that clean up after their owner is gone.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio_util::task::TaskTracker;

const PATIENCE: Duration = Duration::from_secs(5);

static TASKS: LazyLock<TaskTracker> = LazyLock::new(TaskTracker::new);

pub(crate) fn spawn<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
    TASKS.spawn(task)
}

/// Waits, for five seconds at most, until work that has ended has cleaned up in its repositories.
///
/// Call it before the process exits. What is left without it does no harm, and a prune clears it.
pub async fn wait_for_background() {
    TASKS.close();
    let _ = tokio::time::timeout(PATIENCE, TASKS.wait()).await;
}
