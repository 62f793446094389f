//! Deleting and pinning one backup.

use tidemark_model::{Context, Error, Result};

use super::last_good::{ReadBack, replacement};
use super::survey::Survey;
use super::verify::{Period, uncovered};
use crate::format::keys::{self, Key};
use crate::outcome::no_backup;
use crate::{BackupId, Repository};

impl Repository {
    /// Writes a backup's tombstone, and gives the time that can no longer be restored. Without
    /// `even_if_last`, another backup must take its place, and is read back first.
    ///
    /// It works on a backup that is damaged or unfinished too. A prune removes the data.
    pub async fn delete(&self, id: &BackupId, even_if_last: bool, context: &Context) -> Result<Vec<Period>> {
        let mut read_back = ReadBack::default();
        let Survey { timeline, objects, .. } = loop {
            let survey = read_back.survey(self).await?;
            if survey.is_deleted(id) {
                return Ok(Vec::new());
            }
            if survey.timeline.is_pinned(id) {
                return Err(Error::refused(format!("backup {id} is pinned"))
                    .with_hint(format!("run `tidemark unpin {id}` first")));
            }
            let own = [Key::Outcome(id.clone()), Key::SeenBackup(id.clone())];
            if own.iter().all(|key| survey.find(key).is_none()) && survey.under(&keys::data_of(id)).is_empty()
            {
                return Err(no_backup(id, false));
            }
            let Some(backup) = survey.timeline.backup(id).ok().filter(|_| !even_if_last) else {
                break survey;
            };
            let going = [id.clone()].into();
            let resumable = self.resumable_backups().await?;
            let other = replacement(&survey.timeline, backup, &going, &resumable, jiff::Timestamp::now());
            let other = other.map_err(|loss| {
                Error::refused(format!("backup {id} was not deleted, since {loss}"))
                    .with_hint("take another backup first, or add --yes to delete it all the same")
            })?;
            if !read_back.read(self, &survey, [other.id.clone()], context).await?
                && !read_back.read_oplog(self, &survey, &going, context).await?
            {
                break survey;
            }
        };
        self.record_implied(&timeline, None).await?;
        self.stamp(&Key::Tombstone(id.clone())).await?;
        if timeline.needed_by_layers().contains(id) {
            context.notice(format!(
                "The data of {id} stays while incremental backups need it; `tidemark compact` makes one that does not"
            ));
        }
        let range = timeline.backup(id).ok().and_then(|backup| timeline.range_of(backup));
        let mut catalog = timeline.catalog;
        catalog.deleted.insert(id.clone(), jiff::Timestamp::now());
        Ok(range
            .map(|range| uncovered(&range, &self.timeline_of(catalog, &objects).ranges()))
            .unwrap_or_default())
    }

    pub async fn set_pinned(&self, id: &BackupId, pinned: bool, context: &Context) -> Result<()> {
        let timeline = self.timeline_of(self.catalog_of(&self.list(keys::CATALOG).await?).await?, &[]);
        let previous = timeline.catalog.pins.get(id).copied();
        // A backup that damage hides can still be unpinned, so that it can be deleted.
        if pinned || previous.is_none() {
            timeline.backup(id)?;
        }
        if timeline.is_pinned(id) == pinned {
            return Ok(());
        }
        let activity = self.begin_activity("pin", vec![id.clone()]).await;
        // The serial comes from the clock, so that the later change wins between a repository and its mirror.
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
