//! Places that hold objects.

mod access;
#[cfg(any(feature = "gcs", feature = "azure"))]
mod cloud;
#[cfg(debug_assertions)]
mod failpoints;
mod folder;
#[cfg(any(feature = "s3", feature = "gcs", feature = "azure"))]
mod link;
mod memory;
mod path;
#[cfg_attr(not(target_os = "linux"), path = "no_ring.rs")]
mod ring;
#[cfg(feature = "s3")]
mod s3;
mod upload;

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use tidemark_model::{Error, ErrorKind, Result};

#[cfg(any(feature = "gcs", feature = "azure"))]
pub use cloud::CloudStore;
pub use folder::FolderStore;
pub use memory::MemoryStore;
#[cfg(feature = "s3")]
pub use s3::S3Store;
pub(crate) use upload::Upload;

/// The content of an object on its way to a store. An error means that it must not be stored.
pub type Pieces = BoxStream<'static, Result<Bytes>>;

/// What a listing says of one object.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ObjectInfo {
    /// The object's whole key.
    pub key: String,
    /// Its length.
    pub bytes: u64,
    /// When it was written, by the store's clock.
    pub modified: jiff::Timestamp,
    /// Whether it is in a class of storage from which it may have to be restored before a read.
    pub may_be_archived: bool,
}

impl ObjectInfo {
    /// Describes one object.
    pub fn new(key: impl Into<String>, bytes: u64, modified: jiff::Timestamp) -> Self {
        Self { key: key.into(), bytes, modified, may_be_archived: false }
    }
}

/// Holds objects by key. Implement it to keep a repository somewhere else.
///
/// Keys are ASCII words joined by `/`. An object appears whole or not at all, and is durable and
/// visible to every reader and listing once its write has returned. A store retries what is worth
/// retrying by itself, and reports a missing right as [`ErrorKind::Denied`].
#[async_trait]
pub trait Store: Send + Sync + 'static {
    /// Where the store is, for messages. It holds no secret.
    fn location(&self) -> &str;

    /// Writes an object unless it exists, which is [`ErrorKind::AlreadyExists`]. Of any number of
    /// callers at once, on any machines, exactly one succeeds.
    async fn create(&self, key: &str, content: Bytes) -> Result<()>;

    /// Writes or replaces an object as its pieces arrive.
    ///
    /// Each piece counts against the caller's memory until it is dropped, and the next may not come
    /// before that. So never keep one while only waiting for another.
    async fn upload(&self, key: &str, pieces: Pieces) -> Result<()>;

    /// The length that [`upload`](Self::upload) needs of every piece but the last, if it needs one.
    /// The last is then shorter, and may be empty.
    fn piece_bytes(&self) -> Option<usize> {
        None
    }

    /// Reads an object, or as much of a non-empty `range` as it has, which may be nothing. A
    /// missing object is [`ErrorKind::NotFound`].
    async fn read(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes>;

    /// Every object whose key starts with `prefix`, in any order. `prefix` is empty or ends in `/`.
    fn list<'a>(&'a self, prefix: &'a str) -> BoxStream<'a, Result<ObjectInfo>>;

    /// Those objects of [`list`](Self::list) whose keys sort after `after`. A standby calls it several
    /// times a second, so a store that can skip the others should.
    fn list_after<'a>(&'a self, prefix: &'a str, after: &'a str) -> BoxStream<'a, Result<ObjectInfo>> {
        self.list(prefix).try_filter(move |object| std::future::ready(object.key.as_str() > after)).boxed()
    }

    /// Removes an object if it exists. One that may not be removed yet is [`ErrorKind::Refused`].
    async fn delete(&self, key: &str) -> Result<()>;

    /// Until when a retention rule protects the object, in a store whose [`delete`](Self::delete)
    /// would only hide it. A prune leaves it alone until then.
    async fn locked_until(&self, _key: &str) -> Result<Option<jiff::Timestamp>> {
        Ok(None)
    }

    /// The keys that start with `prefix` and were deleted, each with its last content, in a store that
    /// keeps old versions. It is asked only for small objects.
    async fn deleted(&self, _prefix: &str) -> Result<Vec<(String, Bytes)>> {
        Ok(Vec::new())
    }

    /// Removes what uploads that began before `before` and never ended left behind, and counts them.
    async fn clear_uploads(&self, _before: jiff::Timestamp) -> Result<u64> {
        Ok(0)
    }
}

/// The store at a folder's path, or at `s3://bucket/prefix`. Nothing is created.
pub async fn open_store(location: &str) -> Result<Arc<dyn Store>> {
    let store = store_at(location).await;
    #[cfg(debug_assertions)]
    let store = store.map(failpoints::wrap);
    store
}

/// Refuses a location that is mistyped. It asks no store, and needs no credentials.
pub fn check_location(location: &str) -> Result<()> {
    let Some((scheme, rest)) = location.split_once("://") else {
        return path::folder_path(location).map(drop);
    };
    match scheme.to_ascii_lowercase().as_str() {
        #[cfg(feature = "s3")]
        "s3" => s3::Location::parse(rest).map(drop),
        "file" => path::folder_path(rest).map(drop),
        "gs" | "az" => Ok(()),
        _ => Err(unknown_scheme(scheme)),
    }
}

/// The rest is not shown: a connection string given by mistake holds a password.
fn unknown_scheme(scheme: &str) -> Error {
    Error::usage(format!("this build cannot keep a repository at {scheme}://"))
        .with_hint("give a folder, s3://bucket/prefix, gs://bucket/prefix or az://container/prefix")
}

async fn store_at(location: &str) -> Result<Arc<dyn Store>> {
    let Some((scheme, rest)) = location.split_once("://") else {
        return Ok(Arc::new(FolderStore::new(path::folder_path(location)?)?));
    };
    match scheme.to_ascii_lowercase().as_str() {
        #[cfg(feature = "s3")]
        "s3" => Ok(Arc::new(
            S3Store::open(rest, || aws_config::defaults(aws_config::BehaviorVersion::latest())).await?,
        )),
        "file" => Ok(Arc::new(FolderStore::new(path::folder_path(rest)?)?)),
        #[cfg(feature = "gcs")]
        "gs" => {
            Ok(Arc::new(CloudStore::gcs(rest, object_store::gcp::GoogleCloudStorageBuilder::from_env())?))
        }
        #[cfg(feature = "azure")]
        "az" => {
            Ok(Arc::new(CloudStore::azure(rest, object_store::azure::MicrosoftAzureBuilder::from_env())?))
        }
        _ => Err(unknown_scheme(scheme)),
    }
}

pub(crate) fn not_found(key: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("{key} does not exist"))
}

pub(crate) fn already_exists(key: &str) -> Error {
    Error::new(ErrorKind::AlreadyExists, format!("{key} exists already"))
}
