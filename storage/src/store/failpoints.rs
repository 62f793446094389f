//! Crashes on request, for the tests of what a crash leaves behind. Only debug builds have this.
//!
//! With `TIDEMARK_FAILPOINT=before:N` or `after:N`, the process aborts just before or just after its
//! Nth change to any store takes effect.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt};
use tidemark_model::Result;

use super::{ObjectInfo, Pieces, Store};

static CHANGES: AtomicU64 = AtomicU64::new(0);

/// `store` itself, unless a failpoint is set.
pub fn wrap(store: Arc<dyn Store>) -> Arc<dyn Store> {
    match std::env::var("TIDEMARK_FAILPOINT") {
        Ok(failpoint) => Arc::new(FailingStore { store, failpoint }),
        Err(_) => store,
    }
}

struct FailingStore {
    store: Arc<dyn Store>,
    failpoint: String,
}

/// One change to a store.
#[derive(Clone)]
struct StoreChange {
    failpoint: String,
    number: u64,
    what: String,
}

impl FailingStore {
    fn step(&self, verb: &str, key: &str) -> StoreChange {
        let number = CHANGES.fetch_add(1, Ordering::Relaxed) + 1;
        StoreChange { failpoint: self.failpoint.clone(), number, what: format!("{verb} {key}") }
    }
}

impl StoreChange {
    fn pass(&self, side: &str) {
        if self.failpoint == format!("{side}:{}", self.number) {
            tracing::error!("failpoint {side} {}", self.what);
            std::process::abort();
        }
    }

    async fn around<T>(self, change: impl Future<Output = T>) -> T {
        self.pass("before");
        let outcome = change.await;
        self.pass("after");
        outcome
    }
}

#[async_trait]
impl Store for FailingStore {
    fn location(&self) -> &str {
        self.store.location()
    }

    async fn create(&self, key: &str, content: Bytes) -> Result<()> {
        self.step("create", key).around(self.store.create(key, content)).await
    }

    /// Crashes at the end of the pieces: the last moment before the upload takes effect,
    /// with the most left behind.
    async fn upload(&self, key: &str, pieces: Pieces) -> Result<()> {
        let step = self.step("upload", key);
        let at_end = step.clone();
        let end = stream::poll_fn(move |_| {
            at_end.pass("before");
            Poll::Ready(None)
        });
        let outcome = self.store.upload(key, pieces.chain(end).boxed()).await;
        step.pass("after");
        outcome
    }

    fn piece_bytes(&self) -> Option<usize> {
        self.store.piece_bytes()
    }

    async fn read(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        self.store.read(key, range).await
    }

    fn list<'a>(&'a self, prefix: &'a str) -> BoxStream<'a, Result<ObjectInfo>> {
        self.store.list(prefix)
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.step("delete", key).around(self.store.delete(key)).await
    }

    async fn locked_until(&self, key: &str) -> Result<Option<jiff::Timestamp>> {
        self.store.locked_until(key).await
    }

    async fn deleted(&self, prefix: &str) -> Result<Vec<(String, Bytes)>> {
        self.store.deleted(prefix).await
    }

    async fn clear_uploads(&self, before: jiff::Timestamp) -> Result<u64> {
        self.step("clear", "uploads").around(self.store.clear_uploads(before)).await
    }
}
