//! Amazon S3, and servers that speak its protocol.

mod location;
mod retry;
mod upload;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use async_trait::async_trait;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::{BehaviorVersion, ConfigLoader, Region};
use aws_sdk_s3::config::retry::RetryConfig;
use aws_sdk_s3::config::{
    RequestChecksumCalculation, ResponseChecksumValidation, StalledStreamProtectionConfig,
};
use aws_sdk_s3::operation::head_object::HeadObjectOutput;
use aws_sdk_s3::primitives::DateTime;
use aws_sdk_s3::types::ObjectLockLegalHoldStatus;
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use jiff::Timestamp;
use tidemark_model::{Error, ErrorKind, Result};

use self::location::Location;
use self::retry::{Attempts, causes, unreachable};
use super::{ObjectInfo, Pieces, Store};
use crate::buffers::Buffer;
use crate::repository::if_found;

/// The most that is allocated on the server's word alone.
const RESERVED_BYTES_MAX: u64 = 72 << 20;

/// Keeps objects under a prefix of a bucket. Clones share the connections.
#[derive(Clone)]
pub struct S3Store(Arc<Bucket>);

struct Bucket {
    client: aws_sdk_s3::Client,
    location: Location,
    shown: String,
    /// TLS and a checksum guard a body, so it need not be hashed for the signature too.
    tls: bool,
    answered: AtomicBool,
}

/// A read, and how far it has come.
struct Download {
    range: Option<Range<u64>>,
    content: Buffer,
    version: Option<String>,
}

impl S3Store {
    /// `location` is `bucket/prefix?option=value`. `settings` supply whatever it leaves open.
    pub async fn open(location: &str, mut settings: ConfigLoader) -> Result<Self> {
        let location = Location::parse(location)?;
        if let Some(region) = &location.region {
            settings = settings.region(Region::new(region.clone()));
        }
        if let Some(profile) = &location.profile {
            // Named apart, since keys in the environment would win over the profile's.
            let keys = ProfileFileCredentialsProvider::builder().profile_name(profile).build();
            settings = settings.profile_name(profile).credentials_provider(keys);
        }
        let settings = settings.behavior_version(BehaviorVersion::v2026_12_14()).load().await;
        let endpoint = (location.endpoint.clone())
            .or_else(|| std::env::var("AWS_ENDPOINT_URL_S3").ok())
            .or_else(|| settings.endpoint_url().map(Into::into));
        let has_scheme = |scheme| endpoint.as_ref().map(|url| url.starts_with(scheme));
        let tls = has_scheme("https://").unwrap_or(true);
        if !tls && has_scheme("http://") != Some(true) {
            return Err(Error::usage("the S3 endpoint does not start with http:// or https://")
                .with_hint("write AWS_ENDPOINT_URL as https://s3.example.com"));
        }
        let checksums = match location.checksums {
            true => {
                settings.request_checksum_calculation().unwrap_or(RequestChecksumCalculation::WhenSupported)
            }
            false => RequestChecksumCalculation::WhenRequired,
        };
        let location =
            Location { checksums: checksums == RequestChecksumCalculation::WhenSupported, ..location };
        let mut config = aws_sdk_s3::config::Builder::from(&settings)
            .region(settings.region().cloned().unwrap_or(Region::from_static("us-east-1")))
            .force_path_style(location.path_style.unwrap_or(endpoint.is_some()))
            .request_checksum_calculation(checksums)
            // Every stored byte is under a checksum of ours.
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired)
            // The SDK gives up within seconds. `retry` outlasts an outage, and watches for stalls.
            .retry_config(RetryConfig::disabled())
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled());
        if let Some(endpoint) = endpoint {
            config = config.endpoint_url(endpoint);
        }
        Ok(Self(Arc::new(Bucket {
            client: aws_sdk_s3::Client::from_conf(config.build()),
            shown: format!("s3://{}/{}", location.bucket, location.prefix).trim_end_matches('/').into(),
            location,
            tls,
            answered: AtomicBool::new(false),
        })))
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
            self.0.client.head_object().bucket(&self.0.location.bucket).key(self.path(key)).send()
        })
        .await
    }

    async fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        let mut download = Download { range, content: Buffer::with_capacity(0), version: None };
        let mut attempts = Attempts::new(self);
        loop {
            let had = download.content.len();
            match self.get_rest(key, &mut download, &mut attempts).await {
                Ok(()) => break,
                // The range starts at or past the end.
                Err(error) if error.server_code() == Some(416) => break,
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                    (download.version, download.content) = (None, Buffer::with_capacity(0));
                    attempts.again_after(unreachable("it was replaced while it was read")).await?;
                }
                Err(error) => {
                    if download.content.len() > had {
                        attempts = Attempts::new(self);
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
        let request = self.0.client.get_object().bucket(&self.0.location.bucket).key(self.path(key));
        let request = request.set_range(range.clone()).set_if_match(download.version.clone());
        let mut reply = attempts.reply(0, Box::pin(request.send())).await?;
        if range.is_some() && reply.content_range.is_none() {
            return Err(Error::failed("the server ignores ranges"));
        }
        if had == 0 {
            let stated = reply.content_length.map_or(0, i64::unsigned_abs);
            download.content = Buffer::with_capacity(stated.min(RESERVED_BYTES_MAX) as usize);
            download.version = reply.e_tag.take();
        }
        loop {
            let chunk = tokio::time::timeout(self.0.location.timeout, reply.body.try_next()).await;
            match chunk.map_err(|_| unreachable("the download stalled"))? {
                Ok(Some(chunk)) => download.content.extend_from_slice(&chunk),
                Ok(None) => return Ok(()),
                Err(error) => return Err(unreachable(causes(&error))),
            }
        }
    }

    /// One page of a listing, and the token of the next.
    async fn page(&self, prefix: &str, token: Option<String>) -> Result<(Vec<ObjectInfo>, Option<String>)> {
        let request = || {
            let request = self.0.client.list_objects_v2().bucket(&self.0.location.bucket);
            request.prefix(self.path(prefix)).set_continuation_token(token.clone()).send()
        };
        let page = self.send(0, request).await?;
        let info = |object: &aws_sdk_s3::types::Object| {
            // A key that ends in a slash is a console's stand-in for a folder.
            let key =
                object.key().filter(|key| !key.ends_with('/'))?.strip_prefix(&self.0.location.prefix)?;
            let modified = object.last_modified().map_or_else(Timestamp::now, timestamp);
            Some(ObjectInfo::new(key, object.size().map_or(0, i64::unsigned_abs), modified))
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
        let pages = stream::try_unfold(Some(None), move |next| async move {
            let Some(token) = next else { return Ok(None) };
            let (objects, next) = self.page(prefix, token).await.map_err(self.doing("listing", prefix))?;
            Ok::<_, Error>(Some((stream::iter(objects).map(Ok), next.map(Some))))
        });
        pages.try_flatten().boxed()
    }

    async fn delete(&self, key: &str) -> Result<()> {
        let request =
            || self.0.client.delete_object().bucket(&self.0.location.bucket).key(self.path(key)).send();
        if_found(self.send(0, request).await).map(drop).map_err(self.doing("removing", key))
    }

    async fn locked_until(&self, key: &str) -> Result<Option<Timestamp>> {
        let head = if_found(self.head(key).await).map_err(self.doing("reading", key))?;
        Ok(head.and_then(|head| match head.object_lock_legal_hold_status {
            Some(ObjectLockLegalHoldStatus::On) => Some(Timestamp::MAX),
            _ => head.object_lock_retain_until_date.as_ref().map(timestamp),
        }))
    }

    async fn clear_uploads(&self, before: Timestamp) -> Result<u64> {
        self.abort_older(before).await.map_err(self.doing("clearing the uploads under", ""))
    }
}

fn timestamp(time: &DateTime) -> Timestamp {
    Timestamp::new(time.secs(), time.subsec_nanos() as i32).unwrap_or(Timestamp::MAX)
}
