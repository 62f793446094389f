//! Writing to S3: one request for a small object, concurrent parts for a large one.

use aws_sdk_s3::types::{ChecksumAlgorithm, CompletedMultipartUpload, CompletedPart};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use futures::TryStreamExt;
use jiff::Timestamp;
use md5::{Digest, Md5};
use tidemark_model::{Error, ErrorKind, Result};
use tokio::task::JoinSet;

use super::{S3Store, timestamp};
use crate::format::keys::Key;
use crate::repository::if_found;
use crate::store::{Pieces, already_exists};
use crate::workers;

/// Every part but the last is this long, as some servers require.
pub const PART_BYTES: usize = 8 << 20;

impl S3Store {
    pub(super) async fn put_new(&self, key: &str, content: Bytes) -> Result<()> {
        let conditional = self.0.location.conditional_writes;
        if !conditional && if_found(self.head(key).await)?.is_some() {
            return Err(already_exists(key));
        }
        self.put_small(key, content, conditional).await
    }

    async fn put_small(&self, key: &str, content: Bytes, only_if_absent: bool) -> Result<()> {
        let stored = self.put(key, content, only_if_absent).await;
        // Renew the keys after an outcome, a backup's last object. `AlreadyExists` may
        // come from a retry of this write.
        let may_have_versions =
            stored.as_ref().map_or_else(|error| error.kind() == ErrorKind::AlreadyExists, |&has| has);
        if may_have_versions
            && matches!(Key::parse(key), Some(Key::Outcome(_)))
            && let Err(error) = self.renew_keys().await
        {
            tracing::warn!(%error, "cannot write the marker and key files again, so their locks may end before this backup's");
        }
        stored.map(drop)
    }

    /// Returns whether the bucket keeps versions.
    pub(super) async fn put(&self, key: &str, content: Bytes, only_if_absent: bool) -> Result<bool> {
        let location = &self.0.location;
        let md5 = self.md5(&content).await?;
        let request = || {
            let request = (self.client().put_object().bucket(&location.bucket).key(self.path(key)))
                .set_if_none_match(only_if_absent.then(|| "*".into()))
                .set_server_side_encryption(location.sse.clone())
                .set_ssekms_key_id(location.sse_kms_key_id.clone())
                .set_storage_class(self.class_of(key))
                .set_content_md5(md5.clone())
                .body(content.clone().into())
                .customize();
            if self.0.client.tls { request.disable_payload_signing() } else { request }.send()
        };
        Ok(self.send(content.len(), request).await?.version_id.is_some_and(|version| version != "null"))
    }

    /// Object Lock refuses a body with no checksum, and every server knows this one.
    async fn md5(&self, body: &Bytes) -> Result<Option<String>> {
        if self.0.client.checksums {
            return Ok(None);
        }
        let body = body.clone();
        workers::run(move || Ok(Some(STANDARD.encode(Md5::digest(&body))))).await
    }

    /// Only packs are large and seldom read, which is what the cheaper classes are priced for.
    fn class_of(&self, key: &str) -> Option<aws_sdk_s3::types::StorageClass> {
        self.0.location.storage_class.clone().filter(|_| matches!(Key::parse(key), Some(Key::Pack { .. })))
    }

    fn checksum(&self) -> Option<ChecksumAlgorithm> {
        self.0.client.checksums.then_some(ChecksumAlgorithm::Crc32)
    }

    pub(super) async fn put_pieces(&self, key: &str, mut pieces: Pieces) -> Result<()> {
        let first = pieces.try_next().await?.unwrap_or_default();
        if first.len() < PART_BYTES {
            if pieces.try_next().await?.is_some() {
                return Err(Error::failed("a short piece was not the last"));
            }
            return self.put_small(key, first, false).await;
        }
        let location = &self.0.location;
        let begin = || {
            (self.client().create_multipart_upload().bucket(&location.bucket).key(self.path(key)))
                .set_server_side_encryption(location.sse.clone())
                .set_ssekms_key_id(location.sse_kms_key_id.clone())
                .set_storage_class(self.class_of(key))
                .set_checksum_algorithm(self.checksum())
                .send()
        };
        let id =
            self.send(0, begin).await?.upload_id.ok_or_else(|| Error::failed("S3 gave an upload no id"))?;
        let stored = self.put_parts(key, &id, first, pieces).await;
        if stored.is_err() {
            // The server may be down, so the abort gets a short timeout. A prune clears leftover parts.
            let _ = tokio::time::timeout(location.limits.timeout / 4, self.abort(&self.path(key), &id)).await;
        }
        stored
    }

    async fn put_parts(&self, key: &str, id: &str, first: Bytes, mut pieces: Pieces) -> Result<()> {
        let mut sending = JoinSet::new();
        let mut parts = Vec::new();
        let mut length = 0;
        let mut next = Some(first);
        let mut number = 0;
        while let Some(piece) = next {
            (number, length) = (number + 1, length + piece.len() as i64);
            if !piece.is_empty() {
                sending.spawn(self.clone().put_part(self.path(key), id.into(), number, piece));
            } else {
                drop(piece);
            }
            next = loop {
                tokio::select! {
                    piece = pieces.try_next() => break piece?,
                    Some(part) = sending.join_next() => parts.push(part??),
                }
            };
        }
        while let Some(part) = sending.join_next().await {
            parts.push(part??);
        }
        parts.sort_by_key(CompletedPart::part_number);
        let parts = CompletedMultipartUpload::builder().set_parts(Some(parts)).build();
        let complete = || {
            let request = self.client().complete_multipart_upload().bucket(&self.0.location.bucket);
            request.key(self.path(key)).upload_id(id).multipart_upload(parts.clone()).send()
        };
        match self.send(0, complete).await {
            // A completion whose reply was lost finds its upload gone when it is sent again.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let stored =
                    if_found(self.head(key).await)?.is_some_and(|head| head.content_length == Some(length));
                if stored { Ok(()) } else { Err(error.with_kind(ErrorKind::Failed)) }
            }
            completed => completed.map(drop),
        }
    }

    async fn put_part(self, path: String, id: String, number: i32, piece: Bytes) -> Result<CompletedPart> {
        let md5 = self.md5(&piece).await?;
        let request = || {
            let request = (self.client().upload_part().bucket(&self.0.location.bucket).key(&path))
                .upload_id(&id)
                .part_number(number)
                .set_checksum_algorithm(self.checksum())
                .set_content_md5(md5.clone())
                .body(piece.clone().into())
                .customize();
            if self.0.client.tls { request.disable_payload_signing() } else { request }.send()
        };
        let part = self.send(piece.len(), request).await?;
        Ok(CompletedPart::builder()
            .part_number(number)
            .set_e_tag(part.e_tag)
            .set_checksum_crc32(part.checksum_crc32)
            .build())
    }

    async fn abort(&self, path: &str, id: &str) -> Result<()> {
        let request = || {
            self.client()
                .abort_multipart_upload()
                .bucket(&self.0.location.bucket)
                .key(path)
                .upload_id(id)
                .send()
        };
        if_found(self.send(0, request).await).map(drop)
    }

    pub(super) async fn abort_older(&self, before: Timestamp) -> Result<u64> {
        let (mut after_key, mut after_id, mut aborted) = (None, None, 0);
        loop {
            // With no prefix, since MinIO treats a prefix as a whole key.
            let request = || {
                let request = self.client().list_multipart_uploads().bucket(&self.0.location.bucket);
                request.set_key_marker(after_key.clone()).set_upload_id_marker(after_id.clone()).send()
            };
            let page = self.send(0, request).await?;
            for upload in page.uploads() {
                let (Some(path), Some(id), Some(began)) =
                    (upload.key(), upload.upload_id(), upload.initiated())
                else {
                    continue;
                };
                let ours = path.strip_prefix(&self.0.location.prefix).and_then(Key::parse).is_some();
                if ours && timestamp(began) < before {
                    self.abort(path, id).await?;
                    aborted += 1;
                }
            }
            let next = (page.next_key_marker, page.next_upload_id_marker);
            if page.is_truncated != Some(true) || next == (after_key, after_id) {
                return Ok(aborted);
            }
            (after_key, after_id) = next;
        }
    }
}
