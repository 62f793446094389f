//! The place where backups are kept.

use std::sync::Arc;

use crate::{OpenOptions, Result, Store};

/// Backups and saved oplog, in a folder or an object store. Clones share it.
#[derive(Clone, Debug)]
pub struct Repository {
    pub(crate) storage: tidemark_storage::Repository,
    /// The query of the location that it was opened by, which agents pass on to each other.
    pub(crate) store_options: String,
}

impl Repository {
    /// Opens the repository in a folder, or at `s3://…`, `gs://…` or `az://…`.
    pub async fn open(location: &str, options: &OpenOptions) -> Result<Self> {
        let storage = tidemark_storage::Repository::open(location, options).await?;
        let query = location.find('?').filter(|_| storage.location().contains("://"));
        Ok(Self { storage, store_options: query.map_or("", |start| &location[start..]).into() })
    }

    /// Opens the repository on a store of the caller's.
    pub async fn on_store(store: Arc<dyn Store>, options: &OpenOptions) -> Result<Self> {
        Ok(Self {
            storage: tidemark_storage::Repository::on_store(store, options).await?,
            store_options: String::new(),
        })
    }

    /// Waits for the tidying that ended work leaves behind, such as aborting a failed upload. Call
    /// it before the process exits; what it would remove otherwise stays until the next prune.
    pub async fn wait_for_background() {
        tidemark_storage::wait_for_background().await;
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
