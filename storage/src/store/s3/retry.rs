//! Which of S3's failures are tried again, for how long, and what the others mean.

use std::sync::atomic::Ordering;
use std::time::Duration;

use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use tidemark_model::{Error, ErrorKind, Result};
use tokio::time::Instant;

use super::S3Store;

const PAUSE_FIRST: Duration = Duration::from_millis(50);
const PAUSE_MAX: Duration = Duration::from_secs(5);
/// A server that has never answered is more likely a wrong address than an outage.
const RETRY_UNANSWERED_FOR: Duration = Duration::from_secs(4);
const UPLOAD_BYTES_PER_SECOND_MIN: f64 = (1 << 20) as f64;

/// The failures of one request so far.
pub struct Attempts<'a> {
    store: &'a S3Store,
    first_failure: Option<Instant>,
    pause: Duration,
    timeouts: u32,
}

impl<'a> Attempts<'a> {
    pub fn new(store: &'a S3Store) -> Self {
        Self { store, first_failure: None, pause: PAUSE_FIRST, timeouts: 0 }
    }

    /// Waits for one reply. Each timeout doubles the next one's time, in case the link is only slow.
    pub async fn reply<T, E: std::error::Error + ProvideErrorMetadata + 'static>(
        &mut self,
        sent_bytes: usize,
        request: impl Future<Output = Result<T, SdkError<E, HttpResponse>>>,
    ) -> Result<T> {
        let sending = Duration::from_secs_f64(sent_bytes as f64 / UPLOAD_BYTES_PER_SECOND_MIN);
        let limit = self.store.0.location.timeout + sending * (1 << self.timeouts.min(8));
        let Ok(reply) = tokio::time::timeout(limit, request).await else {
            self.timeouts += 1;
            return Err(unreachable(format!("no answer in {limit:.1?}")));
        };
        let answered = reply.as_ref().map_or_else(|error| error.raw_response().is_some(), |_| true);
        let answered_before = self.store.0.answered.fetch_or(answered, Ordering::Relaxed);
        reply.map_err(|error| explain(&error, answered_before))
    }

    /// Pauses before the next attempt, or gives `error` back if there is to be none.
    pub async fn again_after(&mut self, error: Error) -> Result<()> {
        let retry_for = match self.store.0.answered.load(Ordering::Relaxed) {
            true => self.store.0.location.retry_for,
            false => self.store.0.location.retry_for.min(RETRY_UNANSWERED_FOR),
        };
        let failing_for = self.first_failure.get_or_insert_with(Instant::now).elapsed();
        if error.kind() != ErrorKind::Unavailable || failing_for >= retry_for {
            return Err(error);
        }
        tracing::debug!(%error, store = self.store.0.shown, "trying again");
        tokio::time::sleep(self.pause.mul_f64(rand::random_range(0.5..1.0))).await;
        self.pause = PAUSE_MAX.min(self.pause * 2);
        Ok(())
    }
}

impl S3Store {
    /// Sends a request that carries `sent_bytes` until it is answered for good.
    pub(super) async fn send<T, E, F>(&self, sent_bytes: usize, request: impl Fn() -> F) -> Result<T>
    where
        E: std::error::Error + ProvideErrorMetadata + 'static,
        F: Future<Output = Result<T, SdkError<E, HttpResponse>>>,
    {
        let mut attempts = Attempts::new(self);
        loop {
            // Boxed, since the SDK's futures are large.
            let error = match attempts.reply(sent_bytes, Box::pin(request())).await {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            attempts.again_after(error).await?;
        }
    }
}

pub fn unreachable(cause: impl std::fmt::Display) -> Error {
    Error::unavailable(cause).with_hint("check the network, AWS_ENDPOINT_URL and the server's health")
}

pub fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut causes: Vec<String> =
        std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string).collect();
    causes.dedup();
    causes.join(": ")
}

fn explain<E: std::error::Error + ProvideErrorMetadata + 'static>(
    error: &SdkError<E, HttpResponse>,
    answered_before: bool,
) -> Error {
    let SdkError::ServiceError(refusal) = error else {
        let causes = causes(error);
        // Credentials that once worked are being renewed, which may succeed later.
        if causes.contains("credential") && !answered_before {
            return Error::new(ErrorKind::Denied, format!("found no AWS credentials: {causes}"))
                .with_hint("set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE");
        }
        return if matches!(error, SdkError::ConstructionFailure(_)) {
            Error::failed(causes)
        } else {
            unreachable(causes)
        };
    };
    let (status, code) = (refusal.raw().status().as_u16(), error.code().unwrap_or_default());
    let said = format!("S3 answered {status} {code} {}", error.message().unwrap_or_default());
    let of = |kind| Error::new(kind, said.trim_end());
    let region = refusal.raw().headers().get("x-amz-bucket-region").unwrap_or("the bucket's region");
    match (status, code) {
        (_, "NoSuchBucket") => of(ErrorKind::Failed).with_hint("check the bucket's name; Tidemark does not create buckets"),
        (301 | 307, _) | (_, "AuthorizationHeaderMalformed" | "IllegalLocationConstraintException") => {
            of(ErrorKind::Failed).with_hint(format!("set AWS_REGION to {region}"))
        }
        (_, "InvalidObjectState") => of(ErrorKind::Failed).with_hint("the object is archived: have S3 restore it first"),
        (_, "RequestTimeTooSkewed") => of(ErrorKind::Failed).with_hint("set this machine's clock"),
        (_, "InvalidAccessKeyId" | "SignatureDoesNotMatch" | "ExpiredToken" | "InvalidToken") => {
            of(ErrorKind::Denied).with_hint("check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE")
        }
        (401 | 403, _) => of(ErrorKind::Denied).with_hint(
            "reading needs s3:ListBucket and s3:GetObject; writing also s3:PutObject, s3:AbortMultipartUpload and s3:DeleteObject",
        ),
        (404, _) => of(ErrorKind::NotFound),
        (412, _) => of(ErrorKind::AlreadyExists),
        (416, _) => of(ErrorKind::Failed).with_server_code(416),
        (501, _) => of(ErrorKind::Failed)
            .with_hint("this server lacks a feature: check ?sse=, or try ?checksums=false or ?conditional_writes=false"),
        (507, _) => of(ErrorKind::Failed).with_hint("free some space on the server, for example with `tidemark prune`"),
        // A completion can fail after its status of 200 has been sent.
        (200 | 408 | 409 | 429 | 500.., _) | (_, "RequestTimeout" | "IncompleteBody" | "BadDigest") => unreachable(said),
        _ => of(ErrorKind::Failed),
    }
}
