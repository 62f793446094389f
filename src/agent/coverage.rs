//! How fresh a repository's protection is, and the copy of that which the deployment keeps.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tidemark_storage::{BackupSummary, CheckKind, Timeline};

use crate::{BackupId, Consistency, Layout, Origin, Point, Selection};

const BACKUPS_COPIED_MAX: usize = 1000;

/// The last good backup of one selection of one deployment, and how far saved oplog carries it.
///
/// A good backup is as consistent as its deployment allows, was not imported, and has not failed
/// its last verification or drill.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Coverage {
    /// The replica set's name, or the first host, of the deployment.
    pub source: String,
    /// That deployment's id.
    pub deployment: String,
    /// The collections that were backed up.
    pub selection: Selection,
    /// The backup.
    pub backup: BackupId,
    /// When the data was as the backup has it.
    pub time: Timestamp,
    /// The last moment that can be restored from it; `None` if it holds no oplog.
    pub restorable_until: Option<Timestamp>,
}

impl Coverage {
    pub(super) fn of(timeline: &Timeline, deployment: Option<&str>) -> Vec<Self> {
        let is_wanted = |backup: &&BackupSummary| {
            deployment.is_none_or(|id| backup.group.deployment == id) && is_good(backup, timeline)
        };
        let mut newest = BTreeMap::<_, Self>::new();
        for backup in timeline.backups().iter().filter(is_wanted) {
            let own = timeline.range_of(backup).filter(|_| backup.is_base());
            let own = own.and_then(|range| Timestamp::from_second(range.to.seconds().into()).ok());
            let coverage = Self {
                source: backup.label.clone(),
                deployment: backup.group.deployment.clone(),
                selection: backup.group.selection.clone(),
                backup: backup.id.clone(),
                time: backup.time(),
                restorable_until: own
                    .max(newest.get(&backup.group).and_then(|earlier| earlier.restorable_until)),
            };
            newest.insert(&backup.group, coverage);
        }
        newest.into_values().collect()
    }
}

fn is_good(backup: &BackupSummary, timeline: &Timeline) -> bool {
    let passed = |kind| timeline.last_check(&backup.id, kind).is_none_or(|check| check.ok);
    (backup.consistency != Consistency::None || backup.layout == Layout::Standalone)
        && backup.origin != Origin::Import
        && passed(CheckKind::Verify)
        && passed(CheckKind::Drill)
}

/// For those who can reach the deployment but not the repository.
#[derive(Serialize, Deserialize)]
pub(super) struct BackupList {
    pub as_of: bson::DateTime,
    pub deployment: String,
    pub coverage: Vec<Coverage>,
    /// The newest ones, oldest first.
    backups: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    id: BackupId,
    point: Option<Point>,
    consistency: Consistency,
    stored_bytes: u64,
}

impl BackupList {
    pub fn of(timeline: &Timeline, deployment: String, as_of: bson::DateTime) -> Self {
        let ours: Vec<_> =
            timeline.backups().iter().filter(|backup| backup.group.deployment == deployment).collect();
        let backups = ours[ours.len().saturating_sub(BACKUPS_COPIED_MAX)..].iter().map(|backup| Entry {
            id: backup.id.clone(),
            point: backup.point,
            consistency: backup.consistency,
            stored_bytes: backup.stored_bytes,
        });
        Self {
            as_of,
            coverage: Coverage::of(timeline, Some(&deployment)),
            backups: backups.collect(),
            deployment,
        }
    }
}
