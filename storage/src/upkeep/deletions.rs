//! Which of a repository's deletions its mirror follows.

use std::collections::BTreeSet;

use tidemark_model::{Context, Error, Result};

use super::last_good::{ReadBack, replacement};
use super::survey::Survey;
use crate::{BackupId, BackupSummary, Repository, SegmentRef};

#[derive(Default)]
pub(super) struct Deletions {
    pub deleted: Vec<BackupId>,
    /// Deleted in the original, and kept in the mirror.
    pub spared: BTreeSet<BackupId>,
    /// The tokens of the groups whose oplog the mirror keeps for those.
    pub held_back: BTreeSet<String>,
}

impl Repository {
    /// Called on the mirror, once it has all that `source` has.
    pub(super) async fn deletions_from(&self, source: &Survey, context: &Context) -> Result<Deletions> {
        let mut read_back = ReadBack::default();
        loop {
            let mirror = read_back.survey(self).await?;
            self.refuse_damage(source, &mirror)?;
            let timeline = &mirror.timeline;
            let resumable = self.resumable_backups().await?;
            let doomed = timeline.backups().iter().filter(|backup| source.is_deleted(&backup.id));
            let is_pinned = |backup: &BackupSummary| {
                timeline.is_pinned(&backup.id)
                    && source.timeline.catalog.pins.get(&backup.id) <= timeline.catalog.pins.get(&backup.id)
            };
            let mut going: BTreeSet<_> =
                doomed.clone().filter(|backup| !is_pinned(backup)).map(|backup| backup.id.clone()).collect();
            let mut deletions = Deletions::default();
            let mut relied_on = Vec::new();
            let mut reasons = Vec::new();
            // Newest first, so that the one that is spared stands in for the older ones.
            for backup in doomed.rev() {
                let replaced = match is_pinned(backup) {
                    true => Err("it is pinned there".into()),
                    false => replacement(timeline, backup, &going, &resumable, jiff::Timestamp::now()),
                };
                match replaced {
                    Ok(other) => {
                        relied_on.push(other.id.clone());
                        deletions.deleted.insert(0, backup.id.clone());
                    }
                    Err(reason) => {
                        reasons.push(format!(
                            "backup {} is deleted here, and stays in the mirror: {reason}",
                            backup.id
                        ));
                        deletions.spared.insert(backup.id.clone());
                        if going.remove(&backup.id) {
                            let groups = timeline.groups_of(&backup.group.deployment);
                            deletions.held_back.extend(groups.map(|group| timeline.token(group)));
                        }
                    }
                }
            }
            relied_on.extend(unread_bases(source, &mirror));
            if !read_back.read(self, &mirror, relied_on, context).await?
                && !read_back.read_oplog(self, &mirror, &going, context).await?
            {
                reasons.into_iter().for_each(|reason| context.warn(reason));
                return Ok(deletions);
            }
        }
    }

    /// The original chose its deletions by its own sound backups, so the mirror's copies must be sound too.
    fn refuse_damage(&self, source: &Survey, mirror: &Survey) -> Result<()> {
        let has_failed = |survey: &Survey, id: &BackupId| {
            survey.timeline.last_check(id, crate::CheckKind::Verify).is_some_and(|check| !check.ok)
        };
        let mut ids =
            source.timeline.backups().iter().map(|backup| &backup.id).filter(|id| !mirror.is_deleted(id));
        let is_damaged = |id: &&BackupId| {
            (has_failed(mirror, id) || mirror.timeline.catalog.lost.contains_key(id))
                && !has_failed(source, id)
        };
        let lacks = |segment: &&SegmentRef| {
            !mirror.timeline.is_saved_again(segment) && source.timeline.is_saved_again(segment)
        };
        let segment = mirror.timeline.damaged.iter().find(lacks).map(|segment| segment.key().to_string());
        let Some(object) = ids.find(is_damaged).map(|id| format!("backup {id}")).or(segment) else {
            return Ok(());
        };
        Err(Error::damaged(format!(
            "{object} is damaged in the mirror {}, so nothing was deleted there",
            self.location()
        ))
        .with_hint("heal it with `tidemark repair --repo MIRROR --from-repo ORIGINAL`, and copy again"))
    }
}

/// The bases to verify before a trim: after it, the latest state depends on each
/// selection's newest good base.
fn unread_bases(source: &Survey, mirror: &Survey) -> Vec<BackupId> {
    let timeline = &mirror.timeline;
    let trims = source.timeline.catalog.trims.iter();
    let new_trims = trims.filter(|&(token, through)| timeline.catalog.trims.get(token) < Some(through));
    let trimmed: BTreeSet<_> =
        new_trims.filter_map(|(token, _)| Some(&timeline.groups.get(token)?.deployment)).collect();
    let mut groups = BTreeSet::new();
    let stays = |backup: &&BackupSummary| {
        backup.is_base() && timeline.is_good(backup) && !source.is_deleted(&backup.id)
    };
    let bases =
        timeline.backups().iter().rev().filter(stays).filter(|base| trimmed.contains(&base.group.deployment));
    bases
        .filter(|base| groups.insert(&base.group) && !timeline.was_read_back(base))
        .map(|base| base.id.clone())
        .collect()
}
