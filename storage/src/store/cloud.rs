//! Google Cloud Storage and Azure Blob Storage.

use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{
    ClientConfigKey, GetOptions, GetRange, MultipartUpload, ObjectStore, ObjectStoreExt, PutMode, RetryConfig,
};
use tidemark_model::{Error, ErrorKind, Result};

use super::{ObjectInfo, Pieces, Store, already_exists, not_found};

/// Above the 5 MiB that Google asks of every part but the last.
const PIECE_BYTES: usize = 8 << 20;
const PARTS_AT_ONCE: usize = 8;
/// The default of 30 seconds a request is too short for a piece on a slow link.
const REQUEST_LIMIT: &str = "5m";

/// Keeps objects in a bucket or container.
pub struct CloudStore {
    objects: Box<dyn ObjectStore>,
    location: String,
    /// The variables that hold a login, for hints.
    login: &'static str,
}

impl CloudStore {
    /// `place` is `bucket/prefix`. `builder` has the login, and is usually made `from_env`.
    #[cfg(feature = "gcs")]
    pub fn gcs(place: &str, builder: object_store::gcp::GoogleCloudStorageBuilder) -> Result<Self> {
        Self::new("gs", place, "GOOGLE_APPLICATION_CREDENTIALS", |bucket| {
            let timeout = object_store::gcp::GoogleConfigKey::Client(ClientConfigKey::Timeout);
            builder.with_bucket_name(bucket).with_config(timeout, REQUEST_LIMIT).with_retry(retry()).build()
        })
    }

    /// `place` is `container/prefix`. `builder` has the account and login, and is usually made `from_env`.
    #[cfg(feature = "azure")]
    pub fn azure(place: &str, builder: object_store::azure::MicrosoftAzureBuilder) -> Result<Self> {
        Self::new("az", place, "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY", |container| {
            let timeout = object_store::azure::AzureConfigKey::Client(ClientConfigKey::Timeout);
            builder
                .with_container_name(container)
                .with_config(timeout, REQUEST_LIMIT)
                .with_retry(retry())
                .build()
        })
    }

    fn new<S: ObjectStore>(
        scheme: &str,
        place: &str,
        login: &'static str,
        build: impl FnOnce(&str) -> object_store::Result<S>,
    ) -> Result<Self> {
        let place = place.trim_end_matches('/');
        let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
        let is_name = |name: &str| {
            !name.is_empty()
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        };
        // Not shown: it may hold a login or a signature.
        let prefix = Path::parse(prefix).ok().filter(|_| is_name(bucket) && !prefix.contains('?'));
        let prefix = prefix.ok_or_else(|| {
            Error::usage(format!("the location is not of the form {scheme}://NAME/PREFIX"))
                .with_hint(format!("the login goes in {login}"))
        })?;
        let location = format!("{scheme}://{place}");
        let objects = build(bucket).map_err(|error| {
            Error::usage(format!("cannot use {location}: {}", without_queries(&error)))
                .with_hint(format!("check {login}"))
        })?;
        Ok(Self { objects: Box::new(PrefixStore::new(objects, prefix)), location, login })
    }

    fn failure(&self, verb: &str, key: &str, error: &object_store::Error) -> Error {
        use object_store::Error::{Generic, NotFound, PermissionDenied, Unauthenticated};
        let message = format!("cannot {verb} {}/{key}: {}", self.location, without_queries(error));
        if matches!(error, PermissionDenied { .. } | Unauthenticated { .. })
            || mentions(error, &["401 Unauthorized", "403 Forbidden", "code: 403"])
        {
            Error::new(ErrorKind::Denied, message)
                .with_hint(format!("check {}, and the rights of that login", self.login))
        } else if matches!(error, NotFound { .. }) || mentions(error, &["404 Not Found"]) {
            Error::failed(message).with_hint("create the bucket or container first")
        } else if matches!(error, Generic { .. }) {
            Error::unavailable(message)
        } else {
            Error::failed(message)
        }
    }

    async fn upload_parts(&self, key: &str, upload: &mut dyn MultipartUpload, pieces: Pieces) -> Result<()> {
        let failed = |error| self.failure("write", key, &error);
        let parts = pieces.try_filter(|piece| std::future::ready(!piece.is_empty())).map_ok(|piece| {
            let part = upload.put_part(piece.into());
            async move { part.await.map_err(failed) }
        });
        parts.try_buffer_unordered(PARTS_AT_ONCE).try_collect::<()>().await?;
        upload.complete().await.map(drop).map_err(failed)
    }
}

/// The default's ten tries are over in half a minute, well before its limit of three minutes.
fn retry() -> RetryConfig {
    RetryConfig { max_retries: 30, retry_timeout: Duration::from_secs(180), ..RetryConfig::default() }
}

/// The library gives many statuses and codes only in words.
fn mentions(error: &object_store::Error, phrases: &[&str]) -> bool {
    let text = error.to_string();
    phrases.iter().any(|phrase| text.contains(phrase))
}

/// An error quotes its request's URL, whose query may be a shared access signature.
fn without_queries(error: &object_store::Error) -> String {
    let text = error.to_string();
    let words = text.split_whitespace().map(|word| match word.split_once('?') {
        Some((url, _)) if url.contains("://") => url,
        _ => word,
    });
    words.collect::<Vec<_>>().join(" ")
}

#[async_trait]
impl Store for CloudStore {
    fn location(&self) -> &str {
        &self.location
    }

    async fn create(&self, key: &str, content: Bytes) -> Result<()> {
        use object_store::Error::{AlreadyExists, Precondition};
        match self.objects.put_opts(&key.into(), content.into(), PutMode::Create.into()).await {
            Ok(_) => Ok(()),
            Err(AlreadyExists { .. } | Precondition { .. }) => Err(already_exists(key)),
            Err(error) => Err(self.failure("create", key, &error)),
        }
    }

    async fn upload(&self, key: &str, mut pieces: Pieces) -> Result<()> {
        let failed = |error| self.failure("write", key, &error);
        let first = pieces.try_next().await?.unwrap_or_default();
        if first.len() < PIECE_BYTES {
            // It is the last piece, and only the stream's end says that the object is wanted.
            pieces.try_next().await?;
            return self.objects.put(&key.into(), first.into()).await.map(drop).map_err(failed);
        }
        let mut upload = self.objects.put_multipart(&key.into()).await.map_err(failed)?;
        let outcome =
            self.upload_parts(key, &mut *upload, stream::iter([Ok(first)]).chain(pieces).boxed()).await;
        if outcome.is_err() {
            // The first failure is the one to report. Parts that stay are in no listing.
            let _ = upload.abort().await;
        }
        outcome
    }

    fn piece_bytes(&self) -> Option<usize> {
        Some(PIECE_BYTES)
    }

    async fn read(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        // The store's refusal, and the library's own of an empty answer.
        const PAST_THE_END: [&str; 2] = ["416 Range Not Satisfiable", "Wanted range starting at"];
        let options = GetOptions { range: range.map(GetRange::Bounded), ..GetOptions::default() };
        match async { self.objects.get_opts(&key.into(), options).await?.bytes().await }.await {
            Ok(content) => Ok(content),
            Err(object_store::Error::NotFound { .. }) => Err(not_found(key)),
            Err(error) if mentions(&error, &PAST_THE_END) => Ok(Bytes::new()),
            Err(error) => Err(self.failure("read", key, &error)),
        }
    }

    fn list<'a>(&'a self, prefix: &'a str) -> BoxStream<'a, Result<ObjectInfo>> {
        let listed = self.objects.list(Some(&prefix.into())).map(move |object| {
            let object = object.map_err(|error| self.failure("list", prefix, &error))?;
            let modified = jiff::Timestamp::from_millisecond(object.last_modified.timestamp_millis());
            Ok(ObjectInfo::new(object.location, object.size, modified.map_err(Error::failed)?))
        });
        listed.boxed()
    }

    async fn delete(&self, key: &str) -> Result<()> {
        // Azure's deletes go in a batch, whose answer keeps the reason and drops the code.
        const RETAINED: [&str; 3] = ["is immutable", "RetentionPolicyNotMet", "ObjectUnderActiveHold"];
        match self.objects.delete(&key.into()).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(error) => {
                let failure = self.failure("delete", key, &error);
                Err(if mentions(&error, &RETAINED) { Error::refused(failure) } else { failure })
            }
        }
    }
}
