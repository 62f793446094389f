//! Retries of requests to a server or a store that failed for a temporary reason.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::Instant;

use crate::{Error, Result};

/// Long enough for an election or a restart.
const LIMIT_DEFAULT: Duration = Duration::from_secs(90);
/// With its jitter, no pause is longer than this.
const PAUSE_MAX: Duration = Duration::from_secs(2);
const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(20))
    .with_max_delay(Duration::from_secs(1))
    .with_jitter()
    .without_max_times();

/// Pauses between the tries of one request, and gives up when it has failed for too long.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    limit: Duration,
    failing_since: Option<Instant>,
    failures: u8,
    last_try: Option<Instant>,
}

impl Default for Backoff {
    fn default() -> Self {
        Self::for_up_to(LIMIT_DEFAULT)
    }
}

impl Backoff {
    pub fn for_up_to(limit: Duration) -> Self {
        Self { limit, failing_since: None, failures: 0, last_try: None }
    }

    pub fn limit(&self) -> Duration {
        self.limit
    }

    pub fn set_limit(&mut self, limit: Duration) {
        self.limit = limit;
    }

    /// Sleeps before the next try, or returns `error` if it is not retryable or the time limit has passed.
    pub async fn wait(&mut self, error: Error) -> Result<()> {
        if !error.is_retryable() || self.limit.is_zero() {
            return Err(error);
        }
        let failing_for = self.failing_since.get_or_insert_with(Instant::now).elapsed();
        if failing_for > self.limit {
            return Err(error.context(format!("gave up after {} s", failing_for.as_secs())));
        }
        tracing::debug!(%error, "trying again");
        tokio::time::sleep(PAUSES.build().nth(self.failures.into()).unwrap_or(PAUSE_MAX)).await;
        self.failures = self.failures.saturating_add(1);
        self.last_try = Some(Instant::now());
        Ok(())
    }

    /// Call it after progress: the pauses and the time limit start over.
    pub fn reset(&mut self) {
        *self = Self::for_up_to(self.limit);
    }

    /// Resets if the last try ran longer than the longest pause. For work that fails at once when it is
    /// stuck, a long try means progress.
    pub fn forget_old_failures(&mut self) {
        if self.last_try.is_some_and(|began| began.elapsed() > PAUSE_MAX) {
            self.reset();
        }
    }

    pub fn is_failing(&self) -> bool {
        self.failing_since.is_some()
    }

    pub async fn retry<T, F: Future<Output = Result<T>>>(
        mut self,
        mut attempt: impl FnMut() -> F,
    ) -> Result<T> {
        loop {
            match attempt().await {
                Err(error) => self.wait(error).await?,
                done => return done,
            }
        }
    }
}
