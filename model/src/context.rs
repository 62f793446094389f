//! What a caller gives an operation: a memory budget, a temporary folder, an event listener and cancellation.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::text::escaped;
use crate::{Budget, Error, ErrorKind, Result};

const MEMORY_BYTES_DEFAULT: usize = 256 << 20;

/// Something that running work reports.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A new part of the work began; progress counts from zero again.
    #[non_exhaustive]
    Phase {
        /// A few words, such as "copying".
        name: &'static str,
        /// An estimate of the bytes to go through, or 0 if there is none.
        total_bytes: u64,
    },
    /// More was done since the last such event.
    #[non_exhaustive]
    Progress {
        /// Documents handled.
        documents: u64,
        /// Bytes handled.
        bytes: u64,
    },
    /// Something worth knowing.
    Notice(String),
    /// Something that may need action.
    Warning(String),
}

/// The settings that every operation shares. Clones share the memory, the listener and the cancellation.
#[derive(Clone)]
pub struct Context {
    budget: Budget,
    temp_dir: PathBuf,
    listener: Arc<dyn Fn(Event) + Send + Sync>,
    cancellation: CancellationToken,
}

impl Default for Context {
    fn default() -> Self {
        Self {
            budget: Budget::new(MEMORY_BYTES_DEFAULT),
            temp_dir: std::env::temp_dir(),
            listener: Arc::new(|_| ()),
            cancellation: CancellationToken::new(),
        }
    }
}

impl Context {
    /// Sets a new budget for all buffers of the operations that use this context. The default is 256 MiB.
    #[must_use]
    pub fn with_memory(mut self, bytes: usize) -> Self {
        self.budget = Budget::new(bytes);
        self
    }

    /// Sets where data that exceeds the budget is spilled.
    #[must_use]
    pub fn with_temp_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.temp_dir = folder.into();
        self
    }

    /// Sets the callback for events. It is called from any thread and must not block.
    #[must_use]
    pub fn with_listener(mut self, listener: impl Fn(Event) + Send + Sync + 'static) -> Self {
        self.listener = Arc::new(listener);
        self
    }

    /// Stops the work that uses this context, which then fails with [`ErrorKind::Interrupted`].
    pub fn cancel(&self) {
        self.cancellation.cancel();
    }

    /// A context that is cancelled with this one, and can also be cancelled alone.
    #[must_use]
    pub fn child(&self) -> Self {
        Self { cancellation: self.cancellation.child_token(), ..self.clone() }
    }
}

/// Methods for Tidemark's own crates.
#[doc(hidden)]
impl Context {
    /// The whole budget. Each stage takes a part of it.
    pub fn budget(&self) -> Budget {
        self.budget.clone()
    }

    pub fn temp_dir(&self) -> &Path {
        &self.temp_dir
    }

    pub fn emit(&self, event: Event) {
        (self.listener)(event);
    }

    pub fn phase(&self, name: &'static str, total_bytes: u64) {
        self.emit(Event::Phase { name, total_bytes });
    }

    pub fn progress(&self, documents: u64, bytes: u64) {
        self.emit(Event::Progress { documents, bytes });
    }

    pub fn notice(&self, text: impl Display) {
        self.emit(Event::Notice(escaped(text)));
    }

    pub fn warn(&self, text: impl Display) {
        self.emit(Event::Warning(escaped(text)));
    }

    /// A warning, and below it the fix, which may have several lines.
    pub fn warn_with_hint(&self, text: impl Display, hint: Option<impl Display>) {
        let hint = hint.map(|hint| format!("\nhint: {hint}")).unwrap_or_default();
        self.emit(Event::Warning(escaped(text) + &hint));
    }

    /// A context that is not cancelled with this one.
    pub fn detached(&self) -> Self {
        Self { cancellation: CancellationToken::new(), ..self.clone() }
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancellation.is_cancelled()
    }

    pub async fn cancelled(&self) {
        self.cancellation.cancelled().await;
    }

    /// Runs `work`, and drops it if the context is cancelled first.
    pub async fn interruptible<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = self.cancellation.run_until_cancelled(work).await;
        outcome.unwrap_or_else(|| Err(Error::new(ErrorKind::Interrupted, "interrupted")))
    }
}
