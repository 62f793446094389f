//! Which backup an incremental one adds to, and which backups' packs layers need.

use std::collections::BTreeSet;

use tidemark_model::Moment;

use super::{Plan, Timeline, Wanted};
use crate::{BackupId, BackupSummary, Group};

impl Timeline {
    /// The parent for a new layer of `group`, at the last point that saved oplog carries it to; or why
    /// there is none. `sets` are the replica sets that the deployment has now.
    pub fn plan_layer(&self, group: &Group, sets: &[String]) -> Result<Plan, String> {
        let selection = &group.selection;
        let fits = |backup: &&BackupSummary| {
            let own = &backup.group.selection;
            backup.is_base() && own.covers(selection) && selection.covers(own)
        };
        let Some(parent) = self.backups_of(&group.deployment).rfind(fits) else {
            return Err(format!("no earlier backup of {selection} holds its oplog"));
        };
        let mut chain = parent.needs.iter().filter_map(|id| self.backup(id).ok()).chain([parent]);
        if let Some(failed) = chain.find(|backup| !self.is_good(backup)) {
            return Err(format!("backup {} failed a check", failed.id));
        }
        if !parent.sets.iter().map(|set| &set.name).eq(sets) {
            return Err(format!("the replica sets have changed since backup {}", parent.id));
        }
        let wider = self.groups_of(&group.deployment).filter(|other| other.selection.covers(selection));
        let mut breaks = wider.filter_map(|other| self.catalog.breaks.get(&self.token(other))).flatten();
        if let Some(met) = breaks.find(|met| Some(met.at) > parent.point) {
            return Err(format!("backup {} cannot be carried past {}: {}", parent.id, met.at, met.reason));
        }
        let end = self.range_of(parent).map(|range| Moment::At(range.to));
        self.plan(&Wanted::new(Some(parent.id.clone()), end), selection).map_err(|error| error.to_string())
    }

    /// The other backups whose packs `id` reads, whether it is listed, deleted or hidden by damage.
    pub(crate) fn needs_of(&self, id: &BackupId) -> impl Iterator<Item = &BackupId> + Clone + use<'_> {
        let summary = self.catalog.published.get(id).or_else(|| self.catalog.lost.get(id)?.as_ref());
        summary.into_iter().flat_map(|summary| &summary.needs)
    }

    /// The backups whose packs must stay for a layer that is not deleted.
    pub(crate) fn needed_by_layers(&self) -> BTreeSet<&BackupId> {
        let lost = self.catalog.lost.values().flatten();
        self.backups.iter().chain(lost).flat_map(|layer| &layer.needs).collect()
    }
}
