//! What `follow` has left to save, and whether what it saved is of use.

use std::collections::BTreeSet;

use tidemark_model::{Error, OpTime, OplogSpan, Point, Result, Selection};

use super::Timeline;
use crate::Group;
use crate::segments::Track;

/// Oplog that a backup or saved oplog leads up to, and that is not saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unsaved {
    pub after: OpTime,
    /// Where saved oplog goes on; `None` if it does not.
    pub until: Option<Point>,
}

impl Timeline {
    /// The places where capture of a set should go on, oldest first: into each hole, and after the end.
    pub fn unsaved(&self, group: &Group, set: &str) -> Vec<Unsaved> {
        let stretches = |group: &Group| self.chain(group, set).map_or(&[][..], |chain| &chain.stretches);
        let related =
            self.groups_of(&group.deployment).filter(|other| other.selection.overlaps(&[&group.selection]));
        let wider =
            related.clone().filter(|other| other.selection.covers(&group.selection)).flat_map(stretches);
        let (own, wider): (_, Vec<_>) = (stretches(group), wider.collect());
        let goes_on = |stretch: &OplogSpan, end: OpTime| stretch.after <= end && end < stretch.settled;

        let of_others = related.flat_map(stretches).map(|stretch| stretch.settled);
        let ends = self.backup_ends(group, set).chain(of_others);
        let ends = ends.filter(|&end| !wider.iter().any(|stretch| goes_on(stretch, end)));
        let ends: BTreeSet<_> = ends.chain(own.iter().map(|stretch| stretch.settled)).collect();
        let token = self.token(group);
        let is_open = |&end: &OpTime| {
            !own.iter().any(|stretch| goes_on(stretch, end))
                && !self.catalog.is_trimmed(&token, end.point.next())
        };
        let unsaved = |after: OpTime| Unsaved {
            after,
            until: own.iter().map(|stretch| stretch.after.point).find(|&next| next > after.point),
        };
        ends.into_iter().filter(is_open).map(unsaved).collect()
    }

    /// The settled end of the oplog of `set` in each backup that the group's oplog can continue.
    fn backup_ends<'a>(&'a self, group: &'a Group, set: &'a str) -> impl Iterator<Item = OpTime> {
        let bases = self
            .backups_of(&group.deployment)
            .filter(|backup| backup.group.selection.overlaps(&[&group.selection]));
        bases
            .flat_map(|backup| &backup.sets)
            .filter(move |own| own.name == set)
            .filter_map(|own| Some(own.span?.settled))
    }

    /// The last of `backup_ends` at or before `time`.
    pub(crate) fn backup_end_before(&self, track: &Track, time: OpTime) -> Option<OpTime> {
        let group = self.groups.get(&track.group)?;
        let names: BTreeSet<_> =
            self.backups_of(&group.deployment).flat_map(|backup| &backup.sets).map(|set| &set.name).collect();
        let set = names.into_iter().find(|name| self.track(group, name) == *track)?;
        self.backup_ends(group, set).filter(|&end| end <= time).max()
    }

    /// The selections of the backups that the group's oplog can continue.
    pub fn continued_selections(&self, group: &Group) -> BTreeSet<Selection> {
        let bases = self.backups_of(&group.deployment).filter(|backup| backup.is_base());
        bases
            .map(|base| &base.group.selection)
            .filter(|own| own.overlaps(&[&group.selection]))
            .cloned()
            .collect()
    }

    /// Fails unless the group's oplog carries some backup to `point`.
    pub fn check_reaches(&self, group: &Group, point: Point) -> Result<()> {
        let request = self.request_to(&group.deployment, &group.selection);
        let bases = request.bases.iter().filter(|base| base.is_base());
        let range = bases.filter_map(|base| self.range_for(base, &request.need)).max_by_key(|range| range.to);
        let reason = match range {
            Some(range) if range.to >= point => return Ok(()),
            Some(range) => {
                let cause = range.ended_by.unwrap_or_else(|| "it has a gap".into());
                format!("after {} ({}), {cause}", range.to, range.to.utc())
            }
            None => "there is none with consistency oplog that holds its collections".into(),
        };
        Err(Error::refused(format!("the saved oplog of {} continues no backup: {reason}", request.name()))
            .with_hint("take a backup now; every moment from it on can then be restored"))
    }

    /// Fails if the newest oplog that has some of `need` continues no backup, and no backup is newer.
    pub(super) fn check_continued(&self, deployment: &str, need: &[&Selection]) -> Result<()> {
        for group in self.groups_of(deployment).filter(|group| group.selection.overlaps(need)) {
            let backups = self.request_to(deployment, &group.selection).bases;
            let end = self
                .oplog_end(&[self.token(group)], backups.iter().copied().rfind(|backup| backup.is_base()));
            if let Some(end) = end.filter(|&end| backups.iter().all(|backup| backup.position() < end)) {
                self.check_reaches(group, end)?;
            }
        }
        Ok(())
    }
}
