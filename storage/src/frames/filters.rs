//! A frame's filter: a second, small frame right behind it, which tells the `_id`s that it may hold.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidemark_codec::{Filter, KeyNumber};
use tidemark_model::{Batch, Error, ErrorKind, Result, push_key, raw};

use super::{FrameRef, pack_cipher};
use crate::format::cipher::Cipher;
use crate::format::frame::{self, Place};
use crate::repository::{damage, each};
use crate::{Repository, workers};

/// A smaller frame is read as quickly as a filter.
const FILTERED_BYTES_MIN: usize = 16 << 10;
/// The smallest document that has an `_id`.
const DOCUMENT_BYTES_MIN: u64 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct FilterRef {
    stored_bytes: u32,
    checksum: i64,
}

impl FilterRef {
    pub fn to(stored: &[u8]) -> Self {
        Self { stored_bytes: stored.len() as u32, checksum: frame::stated_checksum(stored) }
    }
}

/// `None` if the documents are few, or one has no `_id` that can be read.
pub(super) fn filter_of(batch: &Batch) -> Option<Filter> {
    (batch.document_bytes() >= FILTERED_BYTES_MIN).then(|| key_numbers(batch)).flatten().map(Filter::of)
}

fn key_numbers(batch: &Batch) -> Option<Vec<KeyNumber>> {
    let mut numbers = Vec::with_capacity(batch.len());
    let mut key = Vec::new();
    for document in batch.documents() {
        key.clear();
        push_key(raw::field(document, "_id").ok()??, &mut key).ok()?;
        numbers.push(KeyNumber::of(&key));
    }
    Some(numbers)
}

impl FrameRef {
    pub(super) fn filter_bytes(&self) -> usize {
        self.filter.map_or(0, |filter| filter.stored_bytes as usize)
    }

    /// Checks that the filter which ends `stored` is sound, and that it lets a search find
    /// each of `documents`.
    pub(crate) fn check_filter(
        &self,
        stored: &Bytes,
        cipher: Option<&Cipher>,
        documents: &Batch,
    ) -> Result<()> {
        if self.filter.is_none() {
            return Ok(());
        }
        let filter =
            self.decode_filter(&stored.slice(stored.len().saturating_sub(self.filter_bytes())..), cipher)?;
        if !key_numbers(documents).is_some_and(|keys| keys.into_iter().all(|key| filter.may_hold(key))) {
            return Err(Error::damaged("a frame's filter lacks one of its documents"));
        }
        Ok(())
    }

    fn decode_filter(&self, stored: &Bytes, cipher: Option<&Cipher>) -> Result<Filter> {
        if self.filter != Some(FilterRef::to(stored)) {
            return Err(Error::damaged("a filter is not the one that the manifest names"));
        }
        let content = frame::decode(stored, Place { cipher, serial: self.serial.wrapping_add(1) })?;
        let keys_max = self.content_bytes().min(frame::CONTENT_BYTES_MAX as u64) / DOCUMENT_BYTES_MIN;
        Filter::from_bytes(&content, keys_max as usize).map_err(|_| Error::damaged("a filter is malformed"))
    }
}

impl Repository {
    /// Those of `frames`, in their order, that may hold a document whose `_id` has one of `keys`, as
    /// [`push_key`] makes them. No frame that holds one is left out, and none without a sound filter.
    pub fn frames_holding<K: AsRef<[u8]>, I: IntoIterator<Item = K>>(
        &self,
        frames: Vec<FrameRef>,
        keys: I,
    ) -> impl Future<Output = Result<Vec<FrameRef>>> + Send + use<K, I> {
        let keys: Arc<[KeyNumber]> = keys.into_iter().map(|key| KeyNumber::of(key.as_ref())).collect();
        let repository = self.clone();
        let frames = if keys.is_empty() { Vec::new() } else { frames };
        let held = each(frames, move |frame| repository.clone().if_holding(frame, Arc::clone(&keys)));
        async move { Ok(held.await?.into_iter().flatten().collect()) }
    }

    async fn if_holding(self, frame: FrameRef, keys: Arc<[KeyNumber]>) -> Result<Option<FrameRef>> {
        if !(1..=frame::FRAME_BYTES_MAX).contains(&frame.filter_bytes()) {
            return Ok(Some(frame));
        }
        let may_hold = async {
            let range = frame.end().saturating_sub(frame.filter_bytes() as u64)..frame.end();
            let stored = self.store.read(&frame.pack, Some(range)).await?;
            let cipher = pack_cipher(&self.secrets, &frame.pack)?;
            let frame = frame.clone();
            workers::run_bulk(move || {
                let filter = frame.decode_filter(&stored, cipher.as_ref())?;
                Ok(keys.iter().any(|&key| filter.may_hold(key)))
            })
            .await
        };
        let may_hold: Result<bool> = may_hold.await;
        match may_hold {
            Ok(may_hold) => Ok(may_hold.then_some(frame)),
            Err(error) if error.kind() == ErrorKind::Damaged => {
                tracing::warn!(%error, "{} has a damaged filter, so its frame is read whole", frame.pack);
                Ok(Some(frame))
            }
            Err(error) => Err(damage(&frame.pack, error)),
        }
    }
}
