//! The link to an object store: how long a request may take, and how long it is tried again.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tidemark_model::{Backoff, Error, Result};
use tokio::time::{Instant, sleep, timeout};

/// A server that has never answered is more likely a wrong address than an outage.
const RETRY_UNANSWERED_FOR: Duration = Duration::from_secs(4);
/// A request that is held up for less is not worth a warning.
const WARN_AFTER: Duration = Duration::from_secs(5);
const OPTION_MAX: Duration = Duration::from_secs(86_400);

/// The assumed bandwidth until a higher one is measured: 1 Mbit/s.
const SLOW_BYTES_PER_SECOND: f64 = 125_000.0;
/// A smaller upload says more about latency and buffers than about the link.
const MEASURED_BYTES_MIN: usize = 1 << 20;
/// Links vary, and uploads do not get equal shares of them.
const RATE_MARGIN: f64 = 4.0;
const TICK: Duration = Duration::from_millis(100);
/// A probe queues behind the uploads that fill the link.
const PROBE_LIMIT_MIN: Duration = Duration::from_secs(5);

/// The options `timeout` and `retry_for` of a location.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How long the server may be silent.
    pub timeout: Duration,
    /// How long a request is tried again after its first failure.
    pub retry_for: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self { timeout: Duration::from_secs(20), retry_for: Duration::from_secs(180) }
    }
}

impl Limits {
    /// Sets the option `name`, and says whether it is one of these.
    pub fn set(&mut self, name: &str, value: &str) -> Result<bool> {
        let duration = || {
            let duration =
                tidemark_model::parse_duration(value).ok().filter(|&duration| duration <= OPTION_MAX);
            duration.ok_or_else(|| {
                Error::usage(format!("the option {name} must be a duration of at most a day, such as 30s"))
            })
        };
        match name {
            "timeout" => self.timeout = duration()?.max(TICK),
            "retry_for" => self.retry_for = duration()?,
            _ => return Ok(false),
        }
        Ok(true)
    }
}

/// What all requests to one store share.
pub struct Link {
    pub limits: Limits,
    location: String,
    /// What to check when the store does not answer.
    hint: &'static str,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    answered: bool,
    is_held_up: bool,
    uploads: u32,
    /// The rate of the last large upload, a lower bound on the link's bandwidth.
    bytes_per_second: f64,
}

impl Link {
    pub fn new(location: &str, limits: Limits, hint: &'static str) -> Self {
        Self { limits, location: location.into(), hint, state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn attempts(&self) -> Attempts<'_> {
        Attempts { link: self, began: Instant::now(), backoff: Backoff::default(), timeouts: 0 }
    }

    /// Notes that the server has answered, if only with a refusal.
    pub fn note_answer(&self) {
        self.state().answered = true;
    }

    /// A retryable error for a store that did not answer.
    pub fn unreachable(&self, cause: impl std::fmt::Display) -> Error {
        Error::unavailable(cause).with_hint(self.hint)
    }

    /// Waits for the next bytes of a download.
    pub async fn next_bytes<T>(&self, next: impl Future<Output = T>) -> Result<T> {
        timeout(self.limits.timeout, next).await.map_err(|_| self.unreachable("the download stalled"))
    }

    /// Sleeps as long as sending `bytes` should take, with the bandwidth shared among all uploads.
    ///
    /// Progress cannot be observed, since the system takes megabytes into its socket buffers at once.
    async fn time_to_send(&self, bytes: usize, timeouts: u32) {
        let mut left = bytes as f64;
        while left > 0.0 {
            sleep(TICK).await;
            let state = self.state();
            let rate = match timeouts {
                0 => SLOW_BYTES_PER_SECOND.max(state.bytes_per_second / RATE_MARGIN),
                _ => SLOW_BYTES_PER_SECOND / f64::from(1 << (timeouts - 1).min(8)),
            };
            left -= rate * TICK.as_secs_f64() / f64::from(state.uploads.max(1));
        }
    }
}

/// Counts an upload while it is under way.
struct Uploading<'a>(&'a Link);

impl<'a> Uploading<'a> {
    fn on(link: &'a Link) -> Self {
        link.state().uploads += 1;
        Self(link)
    }
}

impl Drop for Uploading<'_> {
    fn drop(&mut self) {
        self.0.state().uploads -= 1;
    }
}

/// The failures of one request so far.
pub struct Attempts<'a> {
    link: &'a Link,
    began: Instant,
    backoff: Backoff,
    timeouts: u32,
}

impl Attempts<'_> {
    /// Waits for the reply to a request that carries `sent_bytes`. The outer error is a timeout.
    ///
    /// While those bytes may be on their way, the small request `probe` tells a slow link from a dead one.
    pub async fn reply<T, E, P: Future<Output = ()>>(
        &mut self,
        sent_bytes: usize,
        request: impl Future<Output = Result<T, E>>,
        probe: impl Fn() -> P,
    ) -> Result<Result<T, E>> {
        let link = self.link;
        let began = Instant::now();
        let limit = self.link.limits.timeout;
        let _uploading = (sent_bytes > 0).then(|| Uploading::on(link));
        let timeouts = self.timeouts;
        let overdue = async {
            link.time_to_send(sent_bytes, timeouts).await;
            sleep(limit).await;
        };
        let silent = async {
            sleep(limit).await;
            // Boxed, since the clients' futures are large.
            while timeout(limit.max(PROBE_LIMIT_MIN), Box::pin(probe())).await.is_ok() {
                sleep(limit).await;
            }
        };
        tokio::select! {
            biased;
            reply = request => {
                if reply.is_ok() && sent_bytes >= MEASURED_BYTES_MIN {
                    link.state().bytes_per_second = sent_bytes as f64 / began.elapsed().as_secs_f64();
                }
                if reply.is_ok() && std::mem::take(&mut link.state().is_held_up) {
                    tracing::info!("{} answers again", link.location);
                }
                return Ok(reply);
            }
            () = overdue => self.timeouts += 1,
            () = silent, if sent_bytes > 0 => {}
        }
        Err(link.unreachable(format!("no answer in {:.1?}", began.elapsed())))
    }

    #[cfg(feature = "s3")]
    pub fn is_first(&self) -> bool {
        !self.backoff.is_failing()
    }

    /// Pauses before the next attempt, or gives `error` back if there is to be none.
    pub async fn again_after(&mut self, error: Error) -> Result<()> {
        let retry_for = match self.link.state().answered {
            true => self.link.limits.retry_for,
            false => self.link.limits.retry_for.min(RETRY_UNANSWERED_FOR),
        };
        self.backoff.set_limit(retry_for);
        let is_slow = error.is_retryable() && self.began.elapsed() >= WARN_AFTER;
        if is_slow && !std::mem::replace(&mut self.link.state().is_held_up, true) {
            tracing::warn!(%error, "{} is held up; trying on", self.link.location);
        }
        self.backoff.wait(error).await
    }
}
