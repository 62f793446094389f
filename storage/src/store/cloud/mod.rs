//! Google Cloud Storage and Azure Blob Storage.

#[cfg(feature = "gcs")]
mod federation;
mod retry;

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{
    ClientConfigKey, GetOptions, GetRange, MultipartId, ObjectStore, ObjectStoreExt, PutMode, RetryConfig,
};
use tidemark_model::{Cause, Error, ErrorKind, Result};

use self::retry::without_queries;
use super::link::{Attempts, Limits, Link};
use super::{ObjectInfo, Pieces, Store};
use crate::buffers::Buffer;
use crate::repository::if_found;

/// Above the 5 MiB that Google asks of every part but the last.
const PIECE_BYTES: usize = 8 << 20;
const PARTS_AT_ONCE: usize = 8;
/// The library's timeout covers a whole request, so it is set out of reach. `Link` detects stalls instead.
const REQUEST_LIMIT: &str = "1day";
/// The most that is preallocated from the length that the server states.
const RESERVED_BYTES_MAX: u64 = 72 << 20;

trait Objects: ObjectStore + MultipartStore + PaginatedListStore {}

impl<T: ObjectStore + MultipartStore + PaginatedListStore> Objects for T {}

/// Keeps objects in a bucket or container.
pub struct CloudStore {
    objects: Box<dyn Objects>,
    prefix: Path,
    location: String,
    /// The variables that hold a login, for hints.
    login: &'static str,
    link: Link,
}

/// A read, and how far it has come.
struct Download {
    range: Option<Range<u64>>,
    content: Buffer,
    version: Option<String>,
}

impl CloudStore {
    /// `place` is `bucket/prefix?option=value`. `builder` has the login, and is usually made `from_env`.
    #[cfg(feature = "gcs")]
    pub fn gcs(place: &str, builder: object_store::gcp::GoogleCloudStorageBuilder) -> Result<Self> {
        let builder = federation::with_external_account(builder)?;
        Self::new("gs", place, "GOOGLE_APPLICATION_CREDENTIALS", |bucket| {
            let timeout = object_store::gcp::GoogleConfigKey::Client(ClientConfigKey::Timeout);
            builder
                .with_bucket_name(bucket)
                .with_config(timeout, REQUEST_LIMIT)
                .with_retry(no_retries())
                .build()
        })
    }

    /// `place` is `container/prefix?option=value`. `builder` has the account and login, and is
    /// usually made `from_env`.
    #[cfg(feature = "azure")]
    pub fn azure(place: &str, builder: object_store::azure::MicrosoftAzureBuilder) -> Result<Self> {
        Self::new("az", place, "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY", |container| {
            let timeout = object_store::azure::AzureConfigKey::Client(ClientConfigKey::Timeout);
            builder
                .with_container_name(container)
                .with_config(timeout, REQUEST_LIMIT)
                .with_retry(no_retries())
                .build()
        })
    }

    fn new<S: Objects>(
        scheme: &str,
        place: &str,
        login: &'static str,
        build: impl FnOnce(&str) -> object_store::Result<S>,
    ) -> Result<Self> {
        // The location is not shown: it may hold a login or a signature.
        let malformed = || {
            Error::usage(format!("the location is not of the form {scheme}://NAME/PREFIX"))
                .with_hint(format!("its only options are timeout and retry_for; the login goes in {login}"))
        };
        let (place, query) = place.split_once('?').unwrap_or((place, ""));
        let mut limits = Limits::default();
        for option in query.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            if !limits.set(name, value)? {
                return Err(malformed());
            }
        }
        let place = place.trim_end_matches('/');
        let (bucket, prefix) = place.split_once('/').unwrap_or((place, ""));
        let is_name = !bucket.is_empty()
            && bucket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        let prefix = Path::parse(prefix).ok().filter(|_| is_name).ok_or_else(malformed)?;
        let location = format!("{scheme}://{place}");
        let objects = build(bucket).map_err(|error| {
            Error::usage(format!("cannot use {location}: {}", without_queries(&error)))
                .with_hint(format!("check {login}"))
        })?;
        let link =
            Link::new(&location, limits, "check the network, the store's address and the service's health");
        Ok(Self { objects: Box::new(objects), prefix, location, login, link })
    }

    fn path(&self, key: &str) -> Path {
        self.prefix.parts().chain(Path::from(key).parts()).collect()
    }

    fn doing(&self, verb: &str, key: &str) -> impl FnOnce(Error) -> Error + use<> {
        let doing = format!("cannot {verb} {}/{key}", self.location);
        |error| error.context(doing)
    }

    async fn put(&self, key: &str, content: Bytes, mode: PutMode) -> Result<()> {
        let path = self.path(key);
        let request = || self.objects.put_opts(&path, content.clone().into(), mode.clone().into());
        self.send(content.len(), request).await.map(drop)
    }

    async fn put_pieces(&self, key: &str, mut pieces: Pieces) -> Result<()> {
        let first = pieces.try_next().await?.unwrap_or_default();
        if first.len() < PIECE_BYTES {
            // This is the last piece, but the stream may still end in an error, which must cancel the upload.
            pieces.try_next().await?;
            return self.put(key, first, PutMode::Overwrite).await;
        }
        let path = self.path(key);
        let id = self.send(0, || self.objects.create_multipart(&path)).await?;
        let outcome = self.put_parts(&path, &id, stream::iter([Ok(first)]).chain(pieces).boxed()).await;
        if outcome.is_err() {
            // The server may be down, so the abort gets a short timeout. Leftover parts appear in no listing.
            let abort = self.objects.abort_multipart(&path, &id);
            let _ = tokio::time::timeout(self.link.limits.timeout / 4, abort).await;
        }
        outcome
    }

    async fn put_parts(&self, path: &Path, id: &MultipartId, pieces: Pieces) -> Result<()> {
        let pieces = pieces.try_filter(|piece| std::future::ready(!piece.is_empty()));
        let sending = pieces.enumerate().map(|(number, piece)| async move {
            let piece = piece?;
            let request = || self.objects.put_part(path, id, number, piece.clone().into());
            Ok::<_, Error>((number, piece.len() as u64, self.send(piece.len(), request).await?))
        });
        let mut sent: Vec<_> = sending.buffer_unordered(PARTS_AT_ONCE).try_collect().await?;
        sent.sort_by_key(|&(number, ..)| number);
        let length: u64 = sent.iter().map(|(_, length, _)| length).sum();
        let parts: Vec<PartId> = sent.into_iter().map(|(.., part)| part).collect();
        match self.send(0, || self.objects.complete_multipart(path, id, parts.clone())).await {
            // A completion whose reply was lost finds its upload, or on Azure its blocks, gone
            // when it is sent again.
            Err(error)
                if error.kind() == ErrorKind::NotFound || error.to_string().contains("InvalidBlockList") =>
            {
                let stored = if_found(self.send(0, || self.objects.head(path)).await)?;
                if stored.is_some_and(|stored| stored.size == length) { Ok(()) } else { Err(error) }
            }
            completed => completed.map(drop),
        }
    }

    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        let mut download = Download { range, content: Buffer::with_capacity(0), version: None };
        let mut attempts = self.link.attempts();
        loop {
            let had = download.content.len();
            let error = match self.get_rest(key, &mut download, &mut attempts).await {
                Err(error) if !error.cause_is(Cause::PastTheEnd) => error,
                _ => return Ok(download.content.freeze()),
            };
            if error.kind() == ErrorKind::AlreadyExists {
                (download.version, download.content) = (None, Buffer::with_capacity(0));
                attempts.again_after(self.link.unreachable("it was replaced while it was read")).await?;
                continue;
            }
            if download.content.len() > had {
                attempts = self.link.attempts();
            }
            attempts.again_after(error).await?;
        }
    }

    async fn get_rest(&self, key: &str, download: &mut Download, attempts: &mut Attempts<'_>) -> Result<()> {
        let path = self.path(key);
        let had = download.content.len() as u64;
        let range = match &download.range {
            Some(range) if range.start + had >= range.end => return Ok(()),
            Some(range) => Some(GetRange::Bounded(range.start + had..range.end)),
            None => (had > 0).then_some(GetRange::Offset(had)),
        };
        let options = GetOptions { range, if_match: download.version.clone(), ..GetOptions::default() };
        let reply = self.reply(attempts, 0, self.objects.get_opts(&path, options)).await?;
        if had == 0 {
            let stated = reply.range.end.saturating_sub(reply.range.start);
            download.content = Buffer::with_capacity(stated.min(RESERVED_BYTES_MAX) as usize);
            download.version = reply.meta.e_tag.clone();
        }
        let mut body = reply.into_stream();
        while let Some(chunk) = self.link.next_bytes(body.next()).await? {
            download.content.extend_from_slice(&chunk.map_err(|error| self.explain(&error))?);
        }
        Ok(())
    }

    /// One page of a listing, and the token of the next.
    async fn page(&self, prefix: &str, token: Option<String>) -> Result<(Vec<ObjectInfo>, Option<String>)> {
        let folder = Some(format!("{}/", self.path(prefix))).filter(|folder| folder != "/");
        let options = PaginatedListOptions { page_token: token, ..PaginatedListOptions::default() };
        let page = self.send(0, || self.objects.list_paginated(folder.as_deref(), options.clone())).await?;
        let info = |object: &object_store::ObjectMeta| {
            // An object with the prefix's own name is a console's stand-in for a folder.
            let key: Path = object.location.prefix_match(&self.prefix)?.collect();
            let modified = jiff::Timestamp::from_millisecond(object.last_modified.timestamp_millis());
            let info = ObjectInfo::new(key, object.size, modified.unwrap_or(jiff::Timestamp::MAX));
            Some(info).filter(|info| !info.key.is_empty())
        };
        let next = page.page_token.filter(|token| !token.is_empty());
        Ok((page.result.objects.iter().filter_map(info).collect(), next))
    }
}

/// The library would not send a conditional write again after a reset, so all retries are ours.
fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

/// Unless a request is for one object, "not found" refers to the bucket.
fn no_bucket(error: Error) -> Error {
    match error.kind() {
        ErrorKind::NotFound => {
            error.with_kind(ErrorKind::Failed).with_hint("create the bucket or container first")
        }
        _ => error,
    }
}

#[async_trait]
impl Store for CloudStore {
    fn location(&self) -> &str {
        &self.location
    }

    async fn create(&self, key: &str, content: Bytes) -> Result<()> {
        self.put(key, content, PutMode::Create).await.map_err(no_bucket).map_err(self.doing("create", key))
    }

    async fn upload(&self, key: &str, pieces: Pieces) -> Result<()> {
        self.put_pieces(key, pieces).await.map_err(no_bucket).map_err(self.doing("write", key))
    }

    fn piece_bytes(&self) -> Option<usize> {
        Some(PIECE_BYTES)
    }

    async fn read(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        self.get(key, range).await.map_err(self.doing("read", key))
    }

    fn list<'a>(&'a self, prefix: &'a str) -> BoxStream<'a, Result<ObjectInfo>> {
        let pages = stream::try_unfold(Some(None), move |next| async move {
            let Some(token) = next else { return Ok(None) };
            let page = self.page(prefix, token).await;
            let (objects, next) = page.map_err(no_bucket).map_err(self.doing("list", prefix))?;
            Ok::<_, Error>(Some((stream::iter(objects).map(Ok), next.map(Some))))
        });
        pages.try_flatten().boxed()
    }

    async fn delete(&self, key: &str) -> Result<()> {
        let path = self.path(key);
        if_found(self.send(0, || self.objects.delete(&path)).await)
            .map(drop)
            .map_err(self.doing("delete", key))
    }
}
