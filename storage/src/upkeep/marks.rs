//! Deleting and pinning one backup.

use tidemark_model::{Context, Error, Result};

use super::verify::{Period, uncovered};
use crate::format::keys::{self, Key};
use crate::outcome::no_backup;
use crate::{BackupId, Repository};

impl Repository {
    /// Writes a backup's tombstone, and gives the time that can no longer be restored.
    ///
    /// It works on a backup that is damaged or unfinished too. A prune removes the data.
    pub async fn delete(&self, id: &BackupId) -> Result<Vec<Period>> {
        let oplog = self.list(keys::OPLOG).await?;
        let timeline = self.timeline_of(self.catalog().await?, &oplog);
        if timeline.catalog.deleted.contains_key(id) {
            return Ok(Vec::new());
        }
        if timeline.is_pinned(id) {
            return Err(Error::refused(format!("backup {id} is pinned"))
                .with_hint(format!("run `tidemark unpin {id}` first")));
        }
        if !self.exists(&Key::Outcome(id.clone())).await? && self.list(&keys::data_of(id)).await?.is_empty() {
            return Err(no_backup(id, false));
        }
        self.stamp(&Key::Tombstone(id.clone())).await?;
        let range = timeline.backup(id).ok().and_then(|backup| timeline.range_of(backup));
        let mut catalog = timeline.catalog;
        catalog.published.remove(id);
        Ok(range
            .map(|range| uncovered(&range, &self.timeline_of(catalog, &oplog).ranges()))
            .unwrap_or_default())
    }

    pub async fn set_pinned(&self, id: &BackupId, pinned: bool, context: &Context) -> Result<()> {
        let timeline = self.timeline_of(self.catalog().await?, &[]);
        let previous = timeline.catalog.pins.get(id).copied();
        // A backup that damage hides can still be unpinned, so that it can be deleted.
        if pinned || previous.is_none() {
            timeline.backup(id)?;
        }
        if timeline.is_pinned(id) == pinned {
            return Ok(());
        }
        let activity = self.begin_activity("pin", vec![id.clone()]).await;
        // By the clock, so that the later change wins when mirrors meet.
        let now = jiff::Timestamp::now().as_microsecond().unsigned_abs();
        let serial = now.max(previous.map_or(0, |(serial, _)| serial.saturating_add(1)));
        self.stamp(&Key::Pin { backup: id.clone(), serial, pinned }).await?;
        if pinned && self.is_being_pruned().await? {
            context.warn("a prune is running, and may have judged the backup already: check `tidemark list` when it has ended");
        }
        activity.end().await;
        match pinned && self.exists(&Key::Tombstone(id.clone())).await? {
            true => Err(no_backup(id, true)),
            false => Ok(()),
        }
    }
}
