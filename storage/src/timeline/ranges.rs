//! How far saved oplog carries a backup.
//!
//! A *need* is a list of selections, and stands for the collections that are in all of them.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use tidemark_model::{Break, Point, Selection};

use super::Timeline;
use super::chain::reach;
use crate::{BackupSummary, Group, Origin};

/// Each replica set's oplog is saved separately, so one is always a little ahead. A larger lead means that
/// another's oplog is missing.
const SET_LEAD_SECONDS_MAX: u32 = 300;

/// Every point from `from` through `to` can be restored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Range {
    pub group: Group,
    pub label: String,
    pub from: Point,
    pub to: Point,
    /// Why no oplog can ever carry it further, if a break ends it.
    pub ended_by: Option<String>,
}

impl Range {
    pub fn contains(&self, point: Point) -> bool {
        (self.from..=self.to).contains(&point)
    }
}

impl Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.from, self.from.utc())?;
        if self.to != self.from {
            write!(f, " to {} ({})", self.to, self.to.utc())?;
        }
        self.ended_by.as_ref().map_or(Ok(()), |reason| write!(f, ", ended because {reason}"))
    }
}

impl Timeline {
    /// What can be restored, sorted by start. A backup that no oplog follows is a range of one point.
    pub fn ranges(&self) -> Vec<Range> {
        let mut ranges = Vec::new();
        for backup in &self.backups {
            let Some(whole) = self.range_of(backup) else { continue };
            let selection = &backup.group.selection;
            for group in
                self.groups_of(&backup.group.deployment).filter(|group| selection.covers(&group.selection))
            {
                let part = self.range_for(backup, &[&group.selection]).filter(|part| part.to > whole.to);
                ranges.extend(part.map(|part| Range { group: group.clone(), ..part }));
            }
            ranges.push(whole);
        }
        merged(ranges)
    }

    /// The points at which all of `backup` can be restored. `None` if it has no point.
    pub fn range_of(&self, backup: &BackupSummary) -> Option<Range> {
        self.range_for(backup, &[])
    }

    /// The same for the part of it that is in `need`.
    pub(crate) fn range_for(&self, backup: &BackupSummary, need: &[&Selection]) -> Option<Range> {
        self.carriers(backup, need)
            .iter()
            .filter_map(|groups| self.range_with(backup, groups))
            .max_by_key(|range| range.to)
    }

    /// The sets of groups whose oplog covers what `base` holds of `need`, the smallest set first. More groups
    /// reach further, but each adds its breaks.
    pub(super) fn carriers<'a>(
        &'a self,
        base: &'a BackupSummary,
        need: &[&Selection],
    ) -> Vec<Vec<&'a Group>> {
        let own = &base.group.selection;
        let holding = |need: &[&Selection]| {
            let others = self.groups_of(&base.group.deployment).filter(|&group| *group != base.group);
            let holding = others.filter(|group| self.has_oplog(group) && group.selection.covers_shared(need));
            std::iter::once(&base.group).chain(holding).collect()
        };
        let mut choices = vec![vec![&base.group], holding(&[own]), holding(&[need, &[own]].concat())];
        choices.dedup();
        choices
    }

    pub(crate) fn has_oplog(&self, group: &Group) -> bool {
        let token = self.token(group);
        self.chains.keys().any(|track| track.group == token)
    }

    pub(super) fn range_with(&self, backup: &BackupSummary, groups: &[&Group]) -> Option<Range> {
        let from = backup.point?;
        let reach_of = |set: &crate::SetSummary| {
            let chains = groups.iter().filter_map(|group| self.chain(group, &set.name));
            set.span.map_or(from, |own| reach(own, chains.flat_map(|chain| &chain.stretches).collect()))
        };
        let reaches: Vec<Point> = backup.sets.iter().map(reach_of).collect();
        let reach = reaches.iter().copied().min().unwrap_or(from).max(from);
        // A removed shard's oplog can end before the break that records its removal.
        let furthest = reaches.into_iter().max().unwrap_or(from).max(from);
        let breaks = groups.iter().flat_map(|group| self.breaks(&self.token(group)));
        let first = breaks.filter(|met| from < met.at && met.at <= furthest.next()).min_by_key(|met| met.at);
        Some(Range {
            group: backup.group.clone(),
            label: backup.label.clone(),
            from,
            to: first.map_or(reach, |met| met.at.previous().min(reach)),
            ended_by: first.map(|met| met.reason.clone()),
        })
    }

    fn breaks<'a>(&'a self, token: &str) -> &'a [Break] {
        self.catalog.breaks.get(token).map_or(&[], Vec::as_slice)
    }

    /// The newest point that the oplog of these groups shows to have existed, whether or not it is
    /// still there and continues a backup. `base` says which replica sets there are.
    pub(super) fn oplog_end(&self, tokens: &[String], base: Option<&BackupSummary>) -> Option<Point> {
        let saved = self.chains.iter().filter_map(|(track, chain)| Some((track, chain.settled()?)));
        let mut ends = BTreeMap::<&str, Point>::new();
        for (track, end) in saved.chain(self.seen_ends()).filter(|(track, _)| tokens.contains(&track.group)) {
            let newest = ends.entry(&track.set).or_default();
            *newest = end.point.max(*newest);
        }
        let furthest = ends.values().copied().max();
        let end_of = |set: &crate::SetSummary| {
            let saved = ends.get(&*self.secrets.token(set.name.as_bytes())).copied();
            saved.max(set.span.map(|own| own.settled.point))
        };
        let shared = base
            .filter(|base| base.sets.len() > 1)
            .and_then(|base| base.sets.iter().filter_map(end_of).min());
        let end = match (shared, furthest) {
            (Some(shared), Some(furthest))
                if furthest.seconds().saturating_sub(shared.seconds()) <= SET_LEAD_SECONDS_MAX =>
            {
                Some(shared.min(furthest))
            }
            _ => furthest,
        };
        end.max(tokens.iter().flat_map(|token| self.breaks(token)).map(|met| met.at).max())
    }

    /// The last point that `backup` gives of `need`, if saved oplog carries it on.
    pub(crate) fn followed_to(&self, backup: &BackupSummary, need: &[&Selection]) -> Option<Point> {
        // A compaction's own oplog is some of what `follow` saved.
        let own_end = backup.own_oplog_end().filter(|_| backup.origin == Origin::Server).max(backup.point);
        self.range_for(backup, need).map(|range| range.to).filter(|&to| Some(to) > own_end)
    }

    /// The point that a base must reach for the group's oplog to go on from it as it does from `backup`.
    pub(crate) fn continued_from(&self, backup: &BackupSummary, group: &Group) -> Option<Point> {
        let (token, need) = (self.token(group), [&backup.group.selection, &group.selection]);
        // Pruned oplog is never saved again, so a base that ends inside it cannot be continued.
        let saved = self.catalog.trims.get(&token).copied().max(self.oplog_end(&[token], Some(backup)));
        self.followed_to(backup, &need).or(saved.min(backup.point).filter(|_| backup.is_base()))
    }
}

/// Joins the ranges of a group that overlap.
pub(crate) fn merged(mut ranges: Vec<Range>) -> Vec<Range> {
    ranges.sort_by(|a, b| (&a.group, a.from).cmp(&(&b.group, b.from)));
    ranges.dedup_by(|later, earlier| {
        let joined = later.group == earlier.group && later.from <= earlier.to;
        if joined && later.to > earlier.to {
            (earlier.to, earlier.ended_by) = (later.to, later.ended_by.take());
        }
        joined
    });
    ranges.sort_by_key(|range| (range.from, range.to));
    ranges
}
