//! Trying again, for a while, what failed for a passing reason.

use std::time::{Duration, Instant};

use tidemark_model::{Error, ErrorKind, Result};

/// Long enough for an election or a restart.
const LIMIT_DEFAULT: Duration = Duration::from_secs(90);
const PAUSE_FIRST: Duration = Duration::from_millis(20);
const PAUSE_MAX: Duration = Duration::from_secs(2);

/// The patience left for one run of failures.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    limit: Duration,
    failing_since: Option<Instant>,
    pause: Duration,
    last_try: Option<Instant>,
}

impl Default for Backoff {
    fn default() -> Self {
        Self::for_up_to(LIMIT_DEFAULT)
    }
}

impl Backoff {
    pub fn for_up_to(limit: Duration) -> Self {
        Self { limit, failing_since: None, pause: PAUSE_FIRST, last_try: None }
    }

    pub fn limit(&self) -> Duration {
        self.limit
    }

    /// Pauses before the next try, or returns `error` if it will not pass or has lasted too long.
    pub async fn wait(&mut self, error: Error) -> Result<()> {
        if error.kind() != ErrorKind::Unavailable {
            return Err(error);
        }
        let failing_for = self.failing_since.get_or_insert_with(Instant::now).elapsed();
        if failing_for > self.limit {
            return Err(error.context(format!("gave up after {} s", failing_for.as_secs())));
        }
        tracing::debug!(%error, "trying again");
        tokio::time::sleep(self.pause).await;
        self.pause = (self.pause * 2).min(PAUSE_MAX);
        self.last_try = Some(Instant::now());
        Ok(())
    }

    /// Notes progress: the next failure starts a new run.
    pub fn reset(&mut self) {
        *self = Self::for_up_to(self.limit);
    }

    /// Counts a try that lasted as progress, for work that fails at once when it cannot go on.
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
