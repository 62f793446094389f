//! Which of Google's and Azure's failures are tried again, and what the others mean.

use object_store::ObjectStoreExt;
use tidemark_model::{Cause, Error, ErrorKind, Result};

use super::CloudStore;
use crate::format::keys::Key;
use crate::store::link::Attempts;

/// Signs of a retention lock. Azure's deletes are batched, and the reply has the reason text but no code.
const RETAINED: [&str; 3] = ["is immutable", "RetentionPolicyNotMet", "ObjectUnderActiveHold"];

impl CloudStore {
    /// Sends a request that carries `sent_bytes`, and retries temporary failures.
    pub(super) async fn send<T, F>(&self, sent_bytes: usize, request: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let mut attempts = self.link.attempts();
        loop {
            let error = match self.reply(&mut attempts, sent_bytes, request()).await {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            attempts.again_after(error).await?;
        }
    }

    pub(super) async fn reply<T>(
        &self,
        attempts: &mut Attempts<'_>,
        sent_bytes: usize,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T> {
        let probe = || async { drop(self.objects.head(&self.path(&Key::Marker.to_string())).await) };
        let reply = attempts.reply(sent_bytes, request, probe).await?;
        if reply.as_ref().err().is_none_or(|error| status(error).is_some()) {
            self.link.note_answer();
        }
        reply.map_err(|error| self.explain(&error))
    }

    pub(super) fn explain(&self, error: &object_store::Error) -> Error {
        let said = without_queries(error);
        let of = |kind| Error::new(kind, &said);
        match status(error) {
            _ if RETAINED.iter().any(|reason| said.contains(reason)) => of(ErrorKind::Refused),
            _ if said.contains("BlobArchived") => {
                of(ErrorKind::Failed).with_hint("the blob is archived: have Azure rehydrate it first")
            }
            // The library's own refusal of an empty answer.
            None if said.contains("Wanted range starting at") => {
                of(ErrorKind::Failed).with_cause(Cause::PastTheEnd)
            }
            Some(416) => of(ErrorKind::Failed).with_cause(Cause::PastTheEnd),
            Some(401 | 403) => {
                of(ErrorKind::Denied).with_hint(format!("check {}, and the rights of that login", self.login))
            }
            Some(404) => of(ErrorKind::NotFound),
            Some(409 | 412) => of(ErrorKind::AlreadyExists),
            Some(408 | 429 | 500..) => self.link.unreachable(&said),
            None if matches!(error, object_store::Error::Generic { .. }) => self.link.unreachable(&said),
            _ => of(ErrorKind::Failed),
        }
    }
}

/// The HTTP status of a refusal. The library gives most of them only in words.
fn status(error: &object_store::Error) -> Option<i32> {
    use object_store::Error::{AlreadyExists, NotFound, PermissionDenied, Precondition, Unauthenticated};
    match error {
        NotFound { .. } => Some(404),
        AlreadyExists { .. } | Precondition { .. } => Some(412),
        PermissionDenied { .. } | Unauthenticated { .. } => Some(403),
        _ => error.to_string().split_once("code: ")?.1.get(..3)?.parse().ok(),
    }
}

/// An error quotes its request's URL, whose query may be a shared access signature.
pub fn without_queries(error: &impl std::fmt::Display) -> String {
    let text = error.to_string();
    let words = text.split_whitespace().map(|word| match word.split_once('?') {
        Some((url, _)) if url.contains("://") => url,
        _ => word,
    });
    words.collect::<Vec<_>>().join(" ")
}
