//! Waiting for a state instead of a time.

use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `probe` yields a value. Panics, naming `what`, after two minutes.
pub async fn wait_for<T, F: Future<Output = Option<T>>>(what: &str, mut probe: impl FnMut() -> F) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = probe().await {
            return value;
        }
        let waited = started.elapsed();
        assert!(waited < PATIENCE, "waited {PATIENCE:?} in vain for {what}");
        tokio::time::sleep((waited / 8).clamp(Duration::from_millis(10), Duration::from_millis(250))).await;
    }
}

/// Polls until `condition` holds. Panics, naming `what`, after two minutes.
pub async fn wait_until<F: Future<Output = bool>>(what: &str, mut condition: impl FnMut() -> F) {
    wait_for(what, || {
        let holds = condition();
        async { holds.await.then_some(()) }
    })
    .await;
}
