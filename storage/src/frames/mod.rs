//! Documents on their way into packs and out of them.

mod filters;
mod read;
mod superseded;
mod write;

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidemark_model::{Batch, Error, Result};

use filters::FilterRef;
use superseded::Superseded;
pub use write::{FrameWriter, PendingFrame};

use crate::buffers::with_reservation;
use crate::format::cipher::{Cipher, Secrets};
use crate::format::frame::{self, Place};

/// Where one batch of documents is stored.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FrameRef {
    pub(crate) pack: Arc<str>,
    pub(crate) offset: u64,
    /// Its number among its writer's frames, and so its nonce.
    serial: u64,
    /// The frame's own checksum, so that a different, intact frame is not accepted in its place.
    checksum: i64,
    pub documents: u64,
    /// The sum of the documents' sizes.
    pub bytes: u64,
    /// The frame's stored size, including its filter.
    pub stored_bytes: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    filter: Option<FilterRef>,
    /// Its documents that a layer leaves out. `documents` and `bytes` do not count them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    superseded: Option<Arc<Superseded>>,
}

impl FrameRef {
    pub(crate) fn end(&self) -> u64 {
        self.offset.saturating_add(self.stored_bytes)
    }

    /// Checks `stored` against this reference. The documents keep `reservation` while they live.
    pub(crate) fn decode(
        &self,
        stored: &Bytes,
        cipher: Option<&Cipher>,
        reservation: impl Send + 'static,
    ) -> Result<Batch> {
        // The documents do not need their filter, so damage to it loses none.
        let stored = &stored.slice(..stored.len().saturating_sub(self.filter_bytes()));
        if frame::stated_checksum(stored) != self.checksum
            || frame::content_length(stored)? as u64 != self.content_bytes()
        {
            return Err(Error::damaged("a frame is not the one that the manifest names"));
        }
        let content = frame::decode(stored, Place { cipher, serial: self.serial })?;
        let batch = Batch::from_stream(match &self.superseded {
            None => with_reservation(content, reservation),
            Some(superseded) => with_reservation(superseded.remove_from(&content)?, reservation),
        })?;
        if batch.len() as u64 != self.documents {
            return Err(Error::damaged("a frame does not hold as many documents as the manifest says"));
        }
        Ok(batch)
    }
}

/// All packs of one writer share a key, since a frame is sealed before its pack is known.
pub(crate) fn pack_cipher(secrets: &Secrets, pack: &str) -> Result<Option<Cipher>> {
    secrets.cipher(pack.rsplit_once('-').map_or(pack, |(writer, _)| writer).as_bytes())
}
