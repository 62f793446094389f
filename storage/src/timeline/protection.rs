//! How well a deployment is protected, for `status` and the metrics.

use std::collections::BTreeSet;

use tidemark_model::{Layout, Point, Selection};

use super::Timeline;
use super::refusals::FILL_OR_BACK_UP;
use super::standing::is_as_strong;
use crate::{BackupSummary, Consistency, DeploymentRecord};

/// The last good backup of one selection, and how far oplog carries it.
pub struct Protection<'a> {
    pub selection: &'a Selection,
    pub backup: &'a BackupSummary,
    /// `None` if no good backup of the selection holds oplog.
    pub until: Option<Point>,
}

impl Timeline {
    /// One for each selection that is backed up or followed, and that a good backup holds.
    pub fn protection<'a>(&'a self, deployment: &str) -> Vec<Protection<'a>> {
        let followed = self.groups_of(deployment).filter(|group| self.has_oplog(group));
        let groups = self.backups_of(deployment).map(|backup| &backup.group).chain(followed);
        let selections: BTreeSet<_> = groups.map(|group| &group.selection).collect();
        let protect = |selection: &'a Selection| {
            let counts = |backup: &&BackupSummary| {
                (backup.consistency != Consistency::None || backup.layout == Layout::Standalone)
                    && self.is_good(backup)
                    && backup.group.selection.covers(selection)
            };
            let good: Vec<_> = self.backups_of(deployment).filter(counts).collect();
            let is_outdone = |backup: &BackupSummary| {
                good.iter().any(|other| {
                    is_as_strong(other, backup, selection) && !is_as_strong(backup, other, selection)
                })
            };
            let ranges = good
                .iter()
                .filter(|backup| backup.is_base())
                .filter_map(|base| self.range_for(base, &[selection]));
            let backup = good.iter().rfind(|backup| !is_outdone(backup))?;
            Some(Protection { selection, backup, until: ranges.map(|range| range.to).max() })
        };
        selections.into_iter().filter_map(protect).collect()
    }

    /// What makes a restore of the deployment fail or refuse, however fresh its backups are.
    pub fn alarms(&self, deployment: &DeploymentRecord) -> Vec<String> {
        let dead_end = self.check_continued(&deployment.id, &[]).err();
        let mut alarms = Vec::from_iter(dead_end.map(|error| format!("{error}; {FILL_OR_BACK_UP}")));
        let newest = self.backups_of(&deployment.id).next_back().map(BackupSummary::position);
        let lost = self.lost_of(&deployment.id).filter(|lost| Some(lost.position()) >= newest);
        alarms.extend(lost.map(|lost| {
            format!("the newest backup, {}, is lost or damaged; run `tidemark repair`", lost.id)
        }));
        let has_backups = |other: &&DeploymentRecord| self.backups_of(&other.id).next().is_some();
        let older = self.deployments.iter().take_while(|other| other.id != deployment.id);
        let rival = older.filter(|other| !other.retired).find(has_backups);
        if let Some(rival) = rival
            .filter(|_| !deployment.is_named && !deployment.retired && self.extent(&deployment.id).is_some())
        {
            let (name, rival) = (&deployment.name, &rival.name);
            alarms.push(format!(
                "{name} has appeared beside {rival}, and a restore must now name one of them; \
                 run `tidemark deployment retire` for the one that is gone, or `tidemark deployment rename {name} NAME` to keep both"
            ));
        }
        alarms
    }

    /// Warnings for `status`: a newest backup that does not count, or that shrank.
    pub fn doubts(&self, deployment: &DeploymentRecord) -> Vec<String> {
        let mut doubts = Vec::new();
        for Protection { selection, backup, .. } in self.protection(&deployment.id) {
            let newest =
                self.backups_of(&deployment.id).rfind(|other| other.group.selection.covers(selection));
            if let Some(newest) = newest.filter(|newest| newest.id != backup.id) {
                let why =
                    if self.is_good(newest) { "is weaker than an earlier one" } else { "failed a check" };
                doubts.push(format!("backup {} of {} {why}, and does not count", newest.id, deployment.name));
            }
            doubts.extend(self.shrunk_from(backup).map(|before| {
                format!(
                    "backup {} of {} has under half the documents of {}",
                    backup.id, deployment.name, before.id
                )
            }));
        }
        doubts.sort();
        doubts.dedup();
        doubts
    }
}
