//! The place where backups are kept.

use std::sync::Arc;

use crate::{OpenOptions, Result, Store};

/// Backups and saved oplog, in a folder or an object store. Clones share it.
#[derive(Clone, Debug)]
pub struct Repository {
    pub(crate) storage: tidemark_storage::Repository,
}

impl Repository {
    /// Opens the repository in a folder, or at `s3://…`, `gs://…` or `az://…`.
    pub async fn open(location: &str, options: &OpenOptions) -> Result<Self> {
        Ok(Self { storage: tidemark_storage::Repository::open(location, options).await? })
    }

    /// Opens the repository on a store of the caller's.
    pub async fn on_store(store: Arc<dyn Store>, options: &OpenOptions) -> Result<Self> {
        Ok(Self { storage: tidemark_storage::Repository::on_store(store, options).await? })
    }

    /// Waits for the tidying that ended work leaves behind, such as aborting a failed upload. Call
    /// it before the process exits; what it would remove otherwise stays until the next prune.
    pub async fn settle() {
        tidemark_storage::settle().await;
    }

    /// Where it is, for messages. This holds no secret.
    pub fn location(&self) -> &str {
        self.storage.location()
    }

    /// Whether opening it created it.
    pub fn was_created(&self) -> bool {
        self.storage.was_created()
    }

    /// Whether it takes a password to open.
    pub fn is_encrypted(&self) -> bool {
        self.storage.is_encrypted()
    }
}
