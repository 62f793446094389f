//! The one error type. It has a kind, a message, and perhaps a hint and a source.

use std::fmt::{self, Display};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::text::escaped;

/// A result whose failure is Tidemark's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in the terms that a caller can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The work failed, and no other kind says more.
    Failed,
    /// An option or argument is wrong.
    Usage,
    /// Stored data is damaged or missing, or differs from what it was compared with.
    Damaged,
    /// The work was refused before anything was changed.
    Refused,
    /// The caller cancelled the work.
    Interrupted,
    /// A server or store did not answer, or asked to be tried again.
    Unavailable,
    /// A login failed, or a right is missing.
    Denied,
    /// The thing asked for does not exist.
    NotFound,
    /// The thing to be created exists.
    AlreadyExists,
}

/// A failure, with its cause and, where there is one, its fix. It never holds a secret.
#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

/// Boxed, since every field that is read from a document comes in a `Result`.
#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    hint: Option<String>,
    cause: Option<Cause>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

/// What code inside Tidemark needs to know of a failure, beyond its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// A MongoDB server refused a command with this code.
    Server(i32),
    /// A store was asked for a range that starts at or past the end of an object.
    PastTheEnd,
    /// The request was retried for as long as it may be, so no caller should retry it again.
    RetriesExhausted,
}

impl Error {
    /// An error of `kind` whose cause is `message`. Line breaks and escape codes in it are escaped.
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self(Box::new(Details { kind, message: escaped(message), hint: None, cause: None, source: None }))
    }

    /// An error of kind [`ErrorKind::Failed`].
    pub fn failed(message: impl Display) -> Self {
        Self::new(ErrorKind::Failed, message)
    }

    /// An error of kind [`ErrorKind::Usage`].
    pub fn usage(message: impl Display) -> Self {
        Self::new(ErrorKind::Usage, message)
    }

    /// An error of kind [`ErrorKind::Damaged`].
    pub fn damaged(message: impl Display) -> Self {
        Self::new(ErrorKind::Damaged, message)
    }

    /// An error of kind [`ErrorKind::Refused`].
    pub fn refused(message: impl Display) -> Self {
        Self::new(ErrorKind::Refused, message)
    }

    /// An error of kind [`ErrorKind::Unavailable`].
    pub fn unavailable(message: impl Display) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    /// Adds lines below the cause, each escaped as the cause is.
    #[must_use]
    #[doc(hidden)]
    pub fn with_lines(mut self, lines: impl IntoIterator<Item = impl Display>) -> Self {
        self.0.message.extend(lines.into_iter().map(|line| format!("\n{}", escaped(line))));
        self
    }

    /// Says what the user can do about it.
    #[must_use]
    pub fn with_hint(mut self, hint: impl Display) -> Self {
        self.0.hint = Some(hint.to_string());
        self
    }

    /// Changes the kind, where the caller knows better what the failure means.
    #[must_use]
    #[doc(hidden)]
    pub fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    #[must_use]
    #[doc(hidden)]
    pub fn with_cause(mut self, cause: Cause) -> Self {
        self.0.cause = Some(cause);
        self
    }

    /// For an error after the first write, since `Refused` and `Usage` promise that nothing was changed.
    #[must_use]
    #[doc(hidden)]
    pub fn after_a_write(self) -> Self {
        match self.kind() {
            ErrorKind::Refused | ErrorKind::Usage => self.with_kind(ErrorKind::Failed),
            _ => self,
        }
    }

    /// Keeps the underlying error, for [`source`](std::error::Error::source). It must hold no secret.
    #[must_use]
    pub fn with_source(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.0.source = Some(Arc::new(source));
        self
    }

    /// Prefixes the message with what was being done.
    #[must_use]
    pub fn context(mut self, doing: impl Display) -> Self {
        self.0.message = format!("{}: {}", escaped(doing), self.0.message);
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What the user can do about it.
    pub fn hint(&self) -> Option<&str> {
        self.0.hint.as_deref()
    }

    /// The error code, if a MongoDB server refused a command.
    pub fn server_code(&self) -> Option<i32> {
        match self.0.cause {
            Some(Cause::Server(code)) => Some(code),
            _ => None,
        }
    }

    #[doc(hidden)]
    pub fn cause_is(&self, cause: Cause) -> bool {
        self.0.cause == Some(cause)
    }

    #[doc(hidden)]
    pub fn is_retryable(&self) -> bool {
        self.kind() == ErrorKind::Unavailable && !self.cause_is(Cause::RetriesExhausted)
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

impl From<bson::error::Error> for Error {
    fn from(error: bson::error::Error) -> Self {
        Self::failed(format!("unexpected BSON: {error}")).with_source(error)
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::failed(format!("a background task ended early: {error}")).with_source(error)
    }
}
