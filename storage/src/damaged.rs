//! Marks on segments that a check found damaged. The timeline treats those as missing, so that no restore,
//! prune or status relies on them, and `follow` saves their span again.

use bytes::Bytes;
use tidemark_model::Result;

use crate::format::keys::Key;
use crate::repository::Listed;
use crate::{Repository, SegmentRef};

/// A mark names the time at which the segment was written, so it lapses when that is replaced.
pub(crate) fn mark_of(object: &Listed) -> Option<Key> {
    let SegmentRef { span, track, .. } = SegmentRef::of(object)?;
    let written = object.info.modified.as_microsecond().unsigned_abs();
    Some(Key::Damaged { group: track.group, set: track.set, span, written })
}

impl Repository {
    /// The finding is reported anyway, so a failure to record it is only logged.
    pub(crate) async fn mark_damaged(&self, segment: &Listed) {
        if let Some(mark) = mark_of(segment)
            && let Err(error) = self.stamp(&mark).await
        {
            tracing::debug!(%error, "cannot record a damaged segment");
        }
    }

    /// A segment that exists has the same span, and so the same entries, unless it is damaged.
    pub(crate) async fn put_segment(&self, key: &Key, content: Bytes) -> Result<()> {
        if self.create_object(key, content.clone()).await? || self.is_intact(key).await? {
            return Ok(());
        }
        self.replace_object(key, content).await
    }
}
