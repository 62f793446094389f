//! Amazon S3, and servers that speak its protocol.

mod client;
mod location;
mod retry;
mod upload;
mod versions;

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use aws_config::ConfigLoader;
use aws_sdk_s3::operation::head_object::HeadObjectOutput;
use aws_sdk_s3::primitives::DateTime;
use aws_sdk_s3::types::{ObjectLockLegalHoldStatus, ObjectStorageClass};
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use jiff::Timestamp;
use tidemark_model::{Cause, Error, ErrorKind, Result};

use self::client::Client;
pub(super) use self::location::Location;
use self::retry::causes;
use super::link::{Attempts, Link};
use super::{ObjectInfo, Pieces, Store};
use crate::buffers::Buffer;
use crate::repository::if_found;

/// The most that is preallocated from the length that the server states.
const RESERVED_BYTES_MAX: u64 = 72 << 20;

/// Keeps objects under a prefix of a bucket. Clones share the connections.
#[derive(Clone)]
pub struct S3Store(Arc<Bucket>);

struct Bucket {
    client: Client,
    location: Location,
    shown: String,
    link: Link,
}

/// A read, and how far it has come.
struct Download {
    range: Option<Range<u64>>,
    content: Buffer,
    version: Option<String>,
}

impl S3Store {
    /// `location` is `bucket/prefix?option=value`. `settings` supply whatever it leaves open.
    pub async fn open(
        location: &str,
        settings: impl Fn() -> ConfigLoader + Send + Sync + 'static,
    ) -> Result<Self> {
        let location = Location::parse(location)?;
        let shown = format!("s3://{}/{}", location.bucket, location.prefix).trim_end_matches('/').to_owned();
        Ok(Self(Arc::new(Bucket {
            client: Box::pin(Client::new(&location, Box::new(settings))).await?,
            link: Link::new(
                &shown,
                location.limits,
                "check the network, AWS_ENDPOINT_URL and the server's health",
            ),
            shown,
            location,
        })))
    }

    fn client(&self) -> aws_sdk_s3::Client {
        self.0.client.get()
    }

    fn path(&self, key: &str) -> String {
        format!("{}{key}", self.0.location.prefix)
    }

    fn doing(&self, verb: &str, key: &str) -> impl FnOnce(Error) -> Error + use<> {
        let doing = format!("{verb} {}/{key}", self.0.shown);
        |error| error.context(doing)
    }

    async fn head(&self, key: &str) -> Result<HeadObjectOutput> {
        self.send(0, || {
            self.client().head_object().bucket(&self.0.location.bucket).key(self.path(key)).send()
        })
        .await
    }

    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        let mut download = Download { range, content: Buffer::with_capacity(0), version: None };
        let mut attempts = self.0.link.attempts();
        loop {
            let had = download.content.len();
            match self.get_rest(key, &mut download, &mut attempts).await {
                Ok(()) => break,
                Err(error) if error.cause_is(Cause::PastTheEnd) => break,
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                    (download.version, download.content) = (None, Buffer::with_capacity(0));
                    attempts
                        .again_after(self.0.link.unreachable("it was replaced while it was read"))
                        .await?;
                }
                Err(error) => {
                    if download.content.len() > had {
                        attempts = self.0.link.attempts();
                    }
                    attempts.again_after(error).await?;
                }
            }
        }
        Ok(download.content.freeze())
    }

    async fn get_rest(&self, key: &str, download: &mut Download, attempts: &mut Attempts<'_>) -> Result<()> {
        let had = download.content.len() as u64;
        let range = match &download.range {
            Some(range) if range.start + had >= range.end => return Ok(()),
            Some(range) => {
                Some(format!("bytes={}-{}", range.start + had, range.end.min(i64::MAX as u64) - 1))
            }
            None => (had > 0).then(|| format!("bytes={had}-")),
        };
        let request = self.client().get_object().bucket(&self.0.location.bucket).key(self.path(key));
        let request = request.set_range(range.clone()).set_if_match(download.version.clone());
        let mut reply = self.reply(attempts, 0, Box::pin(request.send())).await?;
        if range.is_some() && reply.content_range.is_none() {
            return Err(Error::failed("the server ignores ranges"));
        }
        if had == 0 {
            let stated = reply.content_length.map_or(0, i64::unsigned_abs);
            download.content = Buffer::with_capacity(stated.min(RESERVED_BYTES_MAX) as usize);
            download.version = reply.e_tag.take();
        }
        loop {
            match self.0.link.next_bytes(reply.body.try_next()).await? {
                Ok(Some(chunk)) => download.content.extend_from_slice(&chunk),
                Ok(None) => return Ok(()),
                Err(error) => return Err(self.0.link.unreachable(causes(&error))),
            }
        }
    }

    /// One page of a listing, and the token of the next.
    async fn page(
        &self,
        prefix: &str,
        after: &str,
        token: Option<String>,
    ) -> Result<(Vec<ObjectInfo>, Option<String>)> {
        let request = || {
            let request = self.client().list_objects_v2().bucket(&self.0.location.bucket);
            let request = request.set_start_after((!after.is_empty()).then(|| self.path(after)));
            request.prefix(self.path(prefix)).set_continuation_token(token.clone()).send()
        };
        let page = self.send(0, request).await?;
        let info = |object: &aws_sdk_s3::types::Object| {
            // A key that ends in a slash is a console's stand-in for a folder.
            let key =
                object.key().filter(|key| !key.ends_with('/'))?.strip_prefix(&self.0.location.prefix)?;
            let modified = object.last_modified().map_or_else(Timestamp::now, timestamp);
            let may_be_archived = matches!(
                object.storage_class(),
                Some(
                    ObjectStorageClass::Glacier
                        | ObjectStorageClass::DeepArchive
                        | ObjectStorageClass::IntelligentTiering
                )
            );
            Some(ObjectInfo {
                may_be_archived,
                ..ObjectInfo::new(key, object.size().map_or(0, i64::unsigned_abs), modified)
            })
        };
        let objects = page.contents().iter().filter_map(info).collect();
        match (page.is_truncated, page.next_continuation_token) {
            (Some(true), next) if next.is_none() || next == token => {
                Err(Error::failed("the server cut a listing short"))
            }
            (Some(true), next) => Ok((objects, next)),
            _ => Ok((objects, None)),
        }
    }
}

#[async_trait]
impl Store for S3Store {
    fn location(&self) -> &str {
        &self.0.shown
    }

    async fn create(&self, key: &str, content: Bytes) -> Result<()> {
        self.put_new(key, content).await.map_err(self.doing("writing", key))
    }

    async fn upload(&self, key: &str, pieces: Pieces) -> Result<()> {
        self.put_pieces(key, pieces).await.map_err(self.doing("writing", key))
    }

    fn piece_bytes(&self) -> Option<usize> {
        Some(upload::PART_BYTES)
    }

    async fn read(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        self.get(key, range).await.map_err(self.doing("reading", key))
    }

    fn list<'a>(&'a self, prefix: &'a str) -> BoxStream<'a, Result<ObjectInfo>> {
        self.list_after(prefix, "")
    }

    fn list_after<'a>(&'a self, prefix: &'a str, after: &'a str) -> BoxStream<'a, Result<ObjectInfo>> {
        let pages = stream::try_unfold(Some(None), move |next| async move {
            let Some(token) = next else { return Ok(None) };
            let (objects, next) =
                self.page(prefix, after, token).await.map_err(self.doing("listing", prefix))?;
            Ok::<_, Error>(Some((stream::iter(objects).map(Ok), next.map(Some))))
        });
        pages.try_flatten().boxed()
    }

    async fn delete(&self, key: &str) -> Result<()> {
        let request =
            || self.client().delete_object().bucket(&self.0.location.bucket).key(self.path(key)).send();
        if_found(self.send(0, request).await).map(drop).map_err(self.doing("removing", key))
    }

    async fn locked_until(&self, key: &str) -> Result<Option<Timestamp>> {
        let head = if_found(self.head(key).await).map_err(self.doing("reading", key))?;
        Ok(head.and_then(|head| match head.object_lock_legal_hold_status {
            Some(ObjectLockLegalHoldStatus::On) => Some(Timestamp::MAX),
            _ => head.object_lock_retain_until_date.as_ref().map(timestamp),
        }))
    }

    async fn deleted(&self, prefix: &str) -> Result<Vec<(String, Bytes)>> {
        self.hidden(prefix).await.map_err(self.doing("reading the old versions of", prefix))
    }

    async fn clear_uploads(&self, before: Timestamp) -> Result<u64> {
        self.abort_older(before).await.map_err(self.doing("clearing the uploads under", ""))
    }
}

fn timestamp(time: &DateTime) -> Timestamp {
    Timestamp::new(time.secs(), time.subsec_nanos() as i32).unwrap_or(Timestamp::MAX)
}
