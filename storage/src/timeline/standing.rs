//! Which backup can stand in for which.

use jiff::{SignedDuration, Timestamp};
use tidemark_model::Selection;

use super::Timeline;
use crate::{BackupSummary, CheckKind, Origin};

/// How long a backup stays after the next one came out with under half its documents.
const SHRUNK_GRACE: SignedDuration = SignedDuration::from_hours(30 * 24);

impl Timeline {
    /// Whether nothing is known to be wrong with a backup.
    pub(crate) fn is_good(&self, backup: &BackupSummary) -> bool {
        let checks = [CheckKind::Verify, CheckKind::Drill].into_iter();
        checks.filter_map(|kind| self.last_check(&backup.id, kind)).all(|check| check.ok)
    }

    /// Whether a check has read all of it, and the last found nothing wrong.
    pub(crate) fn was_read_back(&self, backup: &BackupSummary) -> bool {
        self.last_check(&backup.id, CheckKind::Verify).is_some_and(|check| check.ok)
    }

    /// Whether `other` may take the place of `backup`, if it is good. Imports and the backups of a
    /// retired deployment also give way to those of any current one.
    pub(crate) fn stands_in(&self, other: &BackupSummary, backup: &BackupSummary) -> bool {
        let is_same_source = match backup.origin {
            Origin::Import => {
                other.origin == Origin::Import
                    && other.note == backup.note
                    && other.databases.is_superset(&backup.databases)
            }
            _ => other.group.deployment == backup.group.deployment,
        };
        if is_same_source {
            other.group.selection.covers(&backup.group.selection)
                && is_as_strong(other, backup, &backup.group.selection)
        } else {
            !self.is_current(backup) && self.is_current(other)
        }
    }

    /// The next good backup in the place of `backup`, if it came out with under half the documents,
    /// and so recently that `backup` must stay.
    pub(crate) fn shrunk_successor(&self, backup: &BackupSummary, now: Timestamp) -> Option<&BackupSummary> {
        let follows = |next: &&BackupSummary| {
            self.is_good(next)
                && self.stands_in(next, backup)
                && (backup.origin == Origin::Import) == (next.origin == Origin::Import)
        };
        let later = &self.backups[self.backups.iter().position(|other| other.id == backup.id)? + 1..];
        later
            .iter()
            .find(follows)
            .filter(|next| is_shrunk(next, backup) && now.duration_since(next.time()) < SHRUNK_GRACE)
    }

    /// The backup before `backup` that has over twice its documents, if there is one. `backup` need
    /// not be published.
    pub fn shrunk_from(&self, backup: &BackupSummary) -> Option<&BackupSummary> {
        let (own, rank) = (&backup.group.selection, backup.rank());
        let earlier = self.backups_of(&backup.group.deployment).rev().filter(|earlier| earlier.rank() < rank);
        for earlier in earlier.filter(|earlier| own.covers(&earlier.group.selection)) {
            if is_shrunk(backup, earlier) {
                return Some(earlier);
            }
            if earlier.group.selection.covers(own) {
                break;
            }
        }
        None
    }
}

/// Whether `backup` is at least as strong as `other`. Users matter only if `selection` includes them.
pub(super) fn is_as_strong(backup: &BackupSummary, other: &BackupSummary, selection: &Selection) -> bool {
    backup.consistency >= other.consistency
        && (backup.has_users || !other.has_users || !selection.contains_name("admin", "system.users"))
}

fn is_shrunk(backup: &BackupSummary, before: &BackupSummary) -> bool {
    backup.documents.saturating_mul(2) < before.documents
}
