//! Which of S3's failures are tried again, and what the others mean.

use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use tidemark_model::{Cause, Error, ErrorKind, Result};

use super::S3Store;
use crate::format::keys::Key;
use crate::store::link::{Attempts, Link};

/// The error codes for invalid credentials, as opposed to missing permissions.
const BAD_CREDENTIALS: [&str; 6] = [
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "ExpiredToken",
    "InvalidToken",
    "InvalidTokenId",
    "TokenRefreshRequired",
];
const CREDENTIALS_HINT: &str = "check the credentials: AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, with AWS_SESSION_TOKEN for temporary ones, or the profile";

impl S3Store {
    /// Sends a request that carries `sent_bytes`, and retries temporary failures.
    pub(super) async fn send<T, E, F>(&self, sent_bytes: usize, request: impl Fn() -> F) -> Result<T>
    where
        E: std::error::Error + ProvideErrorMetadata + 'static,
        F: Future<Output = Result<T, SdkError<E, HttpResponse>>>,
    {
        let mut attempts = self.0.link.attempts();
        loop {
            // Boxed, since the SDK's futures are large.
            let error = match self.reply(&mut attempts, sent_bytes, Box::pin(request())).await {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            attempts.again_after(error).await?;
        }
    }

    pub(super) async fn reply<T, E: std::error::Error + ProvideErrorMetadata + 'static>(
        &self,
        attempts: &mut Attempts<'_>,
        sent_bytes: usize,
        request: impl Future<Output = Result<T, SdkError<E, HttpResponse>>>,
    ) -> Result<T> {
        let probe = || async {
            let request = self.client().head_object().bucket(&self.0.location.bucket);
            drop(request.key(self.path(&Key::Marker.to_string())).send().await);
        };
        let (client, link) = (&self.0.client, &self.0.link);
        let (error, is_about_login) = {
            let reply = attempts.reply(sent_bytes, request, probe).await?;
            let status = reply
                .as_ref()
                .map_or_else(|error| error.raw_response().map(|raw| raw.status().as_u16()), |_| Some(200));
            if status.is_some() {
                link.note_answer();
            }
            if matches!(status, Some(200 | 404)) {
                client.note_login();
            }
            let refusal = match reply {
                Ok(reply) => return Ok(reply),
                Err(refusal) => refusal,
            };
            let error = explain(&refusal, link);
            // A reply to HEAD has no error code, so retry once with fresh credentials to find the cause.
            let is_unexplained =
                matches!(status, Some(400 | 403)) && refusal.code().is_none() && attempts.is_first();
            let is_about_login = error.hint() == Some(CREDENTIALS_HINT) || is_unexplained;
            (error, is_about_login)
        };
        if !is_about_login || !client.has_logged_in() {
            return Err(error);
        }
        // Credentials that once worked are being rotated, and the new ones may come a little later.
        client.reload().await;
        Err(error.with_kind(ErrorKind::Unavailable))
    }
}

pub fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut causes: Vec<String> =
        std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string).collect();
    causes.dedup();
    causes.join(": ")
}

fn explain<E: std::error::Error + ProvideErrorMetadata + 'static>(
    error: &SdkError<E, HttpResponse>,
    link: &Link,
) -> Error {
    let SdkError::ServiceError(refusal) = error else {
        let causes = causes(error);
        if causes.contains("credential") {
            return Error::new(ErrorKind::Denied, format!("found no AWS credentials: {causes}"))
                .with_hint(CREDENTIALS_HINT);
        }
        return if matches!(error, SdkError::ConstructionFailure(_)) {
            Error::failed(causes)
        } else {
            link.unreachable(causes)
        };
    };
    let status = refusal.raw().status().as_u16();
    let code = error.code().unwrap_or_default();
    let said = format!("S3 answered {status} {code} {}", error.message().unwrap_or_default());
    let of = |kind| Error::new(kind, said.trim_end());
    let region = refusal.raw().headers().get("x-amz-bucket-region").unwrap_or("the bucket's region");
    match (status, code) {
        (_, "NoSuchBucket") => of(ErrorKind::Failed).with_hint("check the bucket's name; Tidemark does not create buckets"),
        (301 | 307, _) | (_, "AuthorizationHeaderMalformed" | "IllegalLocationConstraintException") => {
            of(ErrorKind::Failed).with_hint(format!("set AWS_REGION to {region}"))
        }
        (_, "InvalidObjectState") => of(ErrorKind::Refused).with_hint(
            "the object is archived: bring the backup's objects back with `aws s3api restore-object`, and keep lifecycle rules from archiving the repository",
        ),
        (_, "RequestTimeTooSkewed") => of(ErrorKind::Failed).with_hint("set this machine's clock"),
        _ if BAD_CREDENTIALS.contains(&code) => of(ErrorKind::Denied).with_hint(CREDENTIALS_HINT),
        (401 | 403, _) => of(ErrorKind::Denied).with_hint(
            "reading needs s3:ListBucket and s3:GetObject; writing also s3:PutObject, s3:AbortMultipartUpload and s3:DeleteObject",
        ),
        (404, _) => of(ErrorKind::NotFound),
        (412, _) => of(ErrorKind::AlreadyExists),
        (416, _) => of(ErrorKind::Failed).with_cause(Cause::PastTheEnd),
        (501, _) => of(ErrorKind::Failed)
            .with_hint("this server lacks a feature: check ?sse=, or try ?checksums=false or ?conditional_writes=false"),
        (507, _) => of(ErrorKind::Failed).with_hint("free some space on the server, for example with `tidemark prune`"),
        // A completion can fail after its status of 200 has been sent.
        (200 | 408 | 409 | 429 | 500.., _) | (_, "RequestTimeout" | "IncompleteBody" | "BadDigest") => link.unreachable(said),
        _ => of(ErrorKind::Failed),
    }
}
