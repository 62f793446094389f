//! An open repository, and the reading and writing of its small objects.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tidemark_model::{Error, ErrorKind, OpTime, Result};

use crate::format::cipher::Secrets;
use crate::format::keys::Key;
use crate::format::object;
use crate::format::slot::Slot;
use crate::{ObjectInfo, SpillKey, Store, workers};

/// How many small requests one operation has under way.
pub(crate) const REQUESTS_AT_ONCE: usize = 16;

/// Backups and saved oplog on one [`Store`]. Clones share it.
#[derive(Clone)]
pub struct Repository {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) secrets: Arc<Secrets>,
    pub(crate) id: Arc<str>,
    /// The name of the key file that opened it.
    pub(crate) key_file: Option<Arc<str>>,
    pub(crate) created: bool,
    pub(crate) written: Arc<Mutex<Written>>,
}

/// What this process wrote last, which saves asking the store.
#[derive(Default)]
pub(crate) struct Written {
    /// The serial of the newest checkpoint, by its place.
    pub checkpoints: HashMap<Slot, u64>,
    /// The end of the newest segment, by the folder that it is in.
    pub segments: HashMap<String, OpTime>,
}

/// An object of Tidemark's, as a listing found it.
#[derive(Clone, Debug)]
pub(crate) struct Listed {
    pub key: Key,
    pub info: ObjectInfo,
}

/// The content of an object whose key says everything else.
#[derive(Serialize, Deserialize)]
pub(crate) struct Stamp {
    at: jiff::Timestamp,
}

impl Stamp {
    pub fn now() -> Self {
        Self { at: jiff::Timestamp::now() }
    }
}

impl std::fmt::Debug for Repository {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Repository").field(&self.location()).finish()
    }
}

impl Repository {
    pub fn location(&self) -> &str {
        self.store.location()
    }

    /// Chosen at random when the repository is created. Its mirrors have the same.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Whether opening it created it.
    pub fn was_created(&self) -> bool {
        self.created
    }

    pub fn is_encrypted(&self) -> bool {
        self.secrets.master().is_some()
    }

    /// A new key for temporary files.
    pub fn spill_key(&self) -> Result<SpillKey> {
        SpillKey::generate()
    }

    pub(crate) fn written(&self) -> MutexGuard<'_, Written> {
        self.written.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn secrets_for(&self, key: &Key) -> Option<Arc<Secrets>> {
        (!key.is_public()).then(|| Arc::clone(&self.secrets))
    }

    /// The objects under `prefix`, sorted by key. Files that others put there are left out.
    pub(crate) async fn list(&self, prefix: &str) -> Result<Vec<Listed>> {
        let ours = |info: ObjectInfo| async { Ok(Key::parse(&info.key).map(|key| Listed { key, info })) };
        let mut listed: Vec<Listed> = self.store.list(prefix).try_filter_map(ours).try_collect().await?;
        listed.sort_unstable_by(|a, b| a.info.key.cmp(&b.info.key));
        Ok(listed)
    }

    pub(crate) async fn exists(&self, key: &Key) -> Result<bool> {
        Ok(if_found(self.store.read(&key.to_string(), None).await)?.is_some())
    }

    /// Writes a record unless its key exists, and says whether it did.
    pub(crate) async fn create(&self, key: &Key, record: &impl Serialize) -> Result<bool> {
        self.create_document(key, object::to_bson(record)?).await
    }

    pub(crate) async fn create_document(&self, key: &Key, document: Vec<u8>) -> Result<bool> {
        let name = key.to_string();
        let secrets = self.secrets_for(key);
        let content =
            workers::run(move || object::encode_record(&name, &document, secrets.as_deref())).await?;
        if self.create_object(key, content.clone()).await? {
            return Ok(true);
        }
        // A retry after a lost reply finds its own object. The random salt distinguishes
        // it from another writer's.
        Ok(self.store.read(&key.to_string(), None).await.is_ok_and(|found| found == content))
    }

    pub(crate) async fn create_object(&self, key: &Key, content: Bytes) -> Result<bool> {
        match self.store.create(&key.to_string(), content).await {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            result => result.map(|()| true),
        }
    }

    pub(crate) async fn stamp(&self, key: &Key) -> Result<()> {
        self.create(key, &Stamp::now()).await.map(drop)
    }

    /// Reads a record, or `None` if its key does not exist.
    pub(crate) async fn read<T: DeserializeOwned>(&self, key: &Key) -> Result<Option<T>> {
        let document = self.read_document(key).await?;
        document.map(|document| object::from_bson(&document).map_err(|error| damage(key, error))).transpose()
    }

    pub(crate) async fn read_document(&self, key: &Key) -> Result<Option<Vec<u8>>> {
        let name = key.to_string();
        let secrets = self.secrets_for(key);
        let Some(content) = if_found(self.store.read(&name, None).await)? else { return Ok(None) };
        let document = workers::run(move || object::decode_record(&name, &content, secrets.as_deref())).await;
        document.map(Some).map_err(|error| damage(key, error))
    }

    /// Removes objects that do no harm if they stay: the right to delete is not needed to back up.
    pub(crate) async fn tidy(&self, keys: Vec<Key>) {
        if let Err(error) = each(keys, |key| async move { self.store.delete(&key.to_string()).await }).await {
            tracing::debug!(%error, "objects that are no longer needed stay until the next prune");
        }
    }
}

/// Runs `request` on each item, several at once, and gives the results in the items' order.
pub(crate) fn each<'a, I: Send + 'a, T: Send + 'a, F: Future<Output = Result<T>> + Send + 'a>(
    items: Vec<I>,
    request: impl FnMut(I) -> F + Send + 'a,
) -> BoxFuture<'a, Result<Vec<T>>> {
    stream::iter(items).map(request).buffered(REQUESTS_AT_ONCE).try_collect().boxed()
}

pub(crate) fn if_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Names the object in an error about its content or its absence. Other errors pass unchanged.
pub(crate) fn damage(key: impl std::fmt::Display, error: Error) -> Error {
    let error = match error.kind() {
        ErrorKind::NotFound => Error::damaged(format!("{key} is missing")),
        ErrorKind::Damaged => error.context(format!("{key} is damaged")),
        _ => return error,
    };
    error.with_hint(
        "`tidemark verify` shows what is affected; `tidemark repair --from-repo MIRROR` heals it from a mirror",
    )
}

pub(crate) fn missing(key: impl std::fmt::Display) -> Error {
    damage(key, crate::store::not_found(""))
}

/// The marker or a key file is gone.
pub(crate) fn missing_key(what: impl std::fmt::Display) -> Error {
    missing(what).with_hint(
        "`tidemark repair` brings it back in an S3 bucket with versions; elsewhere, add --from-repo MIRROR",
    )
}
