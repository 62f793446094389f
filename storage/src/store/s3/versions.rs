//! Keeps the marker and the key files alive in a bucket with versions.
//!
//! Object Lock and expiry rules count from an object's creation. These few are written once, and
//! every backup needs them.

use bytes::Bytes;
use futures::TryStreamExt;
use tidemark_model::{Error, Result};

use super::S3Store;
use crate::Store;
use crate::format::keys::{self, Key};
use crate::repository::if_found;

/// Far larger than any key file.
const RECORD_BYTES_MAX: i64 = 1 << 20;

impl S3Store {
    /// Rewrites the marker and key files, so that they are newer than every backup and
    /// stay locked for longer.
    pub(super) async fn renew_keys(&self) -> Result<()> {
        let listed: Vec<_> = self.list(keys::PASSWORDS).try_collect().await?;
        for object in listed.iter().filter(|object| Key::parse(&object.key).is_some()) {
            // A password may have been removed since the listing.
            if let Some(content) = if_found(self.get(&object.key, None).await)? {
                self.put(&object.key, content, false).await?;
            }
        }
        let marker = Key::Marker.to_string();
        self.put(&marker, self.read(&marker, None).await?, false).await.map(drop)
    }

    /// The last content of each small object under `prefix` that a delete marker hides.
    pub(super) async fn hidden(&self, prefix: &str) -> Result<Vec<(String, Bytes)>> {
        let mut deleted = Vec::new();
        let mut newest = std::collections::BTreeMap::new();
        let mut after = (None, None);
        loop {
            let request = || {
                let request = self.client().list_object_versions().bucket(&self.0.location.bucket);
                request
                    .prefix(self.path(prefix))
                    .set_key_marker(after.0.clone())
                    .set_version_id_marker(after.1.clone())
                    .send()
            };
            let page = self.send(0, request).await?;
            let markers = page.delete_markers().iter().filter(|marker| marker.is_latest == Some(true));
            deleted.extend(markers.filter_map(|marker| marker.key.clone()));
            // The versions of a key come newest first.
            for version in page.versions().iter().filter(|version| version.size < Some(RECORD_BYTES_MAX)) {
                newest.entry(version.key.clone()).or_insert_with(|| version.version_id.clone());
            }
            let next = (page.next_key_marker, page.next_version_id_marker);
            if page.is_truncated != Some(true) || next == after {
                break;
            }
            after = next;
        }
        let mut hidden = Vec::new();
        for path in deleted {
            let (Some(key), Some(version)) =
                (path.strip_prefix(&self.0.location.prefix), newest.get(&Some(path.clone())))
            else {
                continue;
            };
            let request = || {
                self.client()
                    .get_object()
                    .bucket(&self.0.location.bucket)
                    .key(&path)
                    .set_version_id(version.clone())
                    .send()
            };
            let body = self.0.link.next_bytes(self.send(0, request).await?.body.collect()).await?;
            hidden.push((key.into(), body.map_err(Error::unavailable)?.into_bytes()));
        }
        Ok(hidden)
    }
}
