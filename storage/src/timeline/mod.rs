//! What a repository can restore: its backups, and how far saved oplog carries each.

pub(crate) mod chain;
mod plan;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::sync::Arc;

use tidemark_model::{Error, OpTime, Point, Result};

use self::chain::Chain;
pub use self::plan::{Plan, Wanted};
use crate::catalog::Catalog;
use crate::format::cipher::Secrets;
use crate::format::keys::{self, Key};
use crate::outcome::no_backup;
use crate::repository::Listed;
use crate::segments::Track;
use crate::{BackupId, BackupSummary, CheckKind, Group, LastCheck, Repository, SegmentRef};

/// A repository's backups and saved oplog, as they were when it was read.
pub struct Timeline {
    backups: Vec<BackupSummary>,
    pub(crate) catalog: Catalog,
    pub(crate) chains: BTreeMap<Track, Chain>,
    secrets: Arc<Secrets>,
}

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

impl Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.from, self.from.utc())?;
        if self.to != self.from {
            write!(f, " to {} ({})", self.to, self.to.utc())?;
        }
        self.ended_by.as_ref().map_or(Ok(()), |reason| write!(f, ", ended because {reason}"))
    }
}

impl Repository {
    pub async fn timeline(&self) -> Result<Timeline> {
        // A break is stored before its segment, so it is looked for after it.
        let oplog = self.list(keys::OPLOG).await?;
        Ok(self.timeline_of(self.catalog().await?, &oplog))
    }

    pub(crate) fn timeline_of(&self, catalog: Catalog, listed: &[Listed]) -> Timeline {
        let live = catalog.published.values().filter(|backup| !catalog.deleted.contains_key(&backup.id));
        let mut backups: Vec<BackupSummary> = live.cloned().collect();
        backups.sort_by_cached_key(|backup| (backup.time().as_second(), backup.point, backup.id.clone()));
        let mut tracks = BTreeMap::<Track, Vec<SegmentRef>>::new();
        for segment in listed.iter().filter_map(SegmentRef::of) {
            if !catalog.is_trimmed(&segment.track.group, segment.span.last.point) {
                tracks.entry(segment.track.clone()).or_default().push(segment);
            }
        }
        let chains = tracks.into_iter().map(|(track, segments)| (track, Chain::new(segments))).collect();
        Timeline { backups, catalog, chains, secrets: Arc::clone(&self.secrets) }
    }
}

impl Timeline {
    /// The published backups that are not deleted, oldest first.
    pub fn backups(&self) -> &[BackupSummary] {
        &self.backups
    }

    /// One of [`backups`](Self::backups), or an error that says why it is not among them.
    pub fn backup(&self, id: &BackupId) -> Result<&BackupSummary> {
        let deleted = self.catalog.deleted.contains_key(id);
        self.catalog.published.get(id).filter(|_| !deleted).ok_or_else(|| {
            let damaged = self.catalog.unreadable.iter().find(|(key, _)| *key == Key::Outcome(id.clone()));
            damaged.filter(|_| !deleted).map_or_else(|| no_backup(id, deleted), |(_, error)| error.clone())
        })
    }

    pub fn is_pinned(&self, id: &BackupId) -> bool {
        self.catalog.pins.get(id).is_some_and(|&(_, pinned)| pinned)
    }

    pub fn last_check(&self, id: &BackupId, kind: CheckKind) -> Option<&LastCheck> {
        self.catalog.last_checks.get(&(id.clone(), kind)).map(|checked| &checked.last)
    }

    pub(crate) fn has_failed_no_check(&self, id: &BackupId) -> bool {
        [CheckKind::Verify, CheckKind::Drill]
            .into_iter()
            .filter_map(|kind| self.last_check(id, kind))
            .all(|check| check.ok)
    }

    /// Damage that was met in the catalog. It may hide backups.
    pub fn unreadable(&self) -> impl Iterator<Item = &Error> {
        self.catalog.unreadable.iter().map(|(_, error)| error)
    }

    /// What can be restored, by the start. A backup that no oplog follows is a range of one point.
    pub fn ranges(&self) -> Vec<Range> {
        merged(self.backups.iter().filter_map(|backup| self.range_of(backup)).collect())
    }

    /// The points that can be restored from `backup`. `None` if it has no point.
    pub fn range_of(&self, backup: &BackupSummary) -> Option<Range> {
        let from = backup.point?;
        let reaches = backup.sets.iter().map(|set| match (set.span, self.chain(&backup.group, &set.name)) {
            (Some(own), Some(chain)) => chain.reach(own),
            (Some(own), None) => own.settled.point,
            (None, _) => from,
        });
        let reach = reaches.clone().min().unwrap_or(from).max(from);
        // The oplog of a removed shard can stop short of the break that its removal is.
        let furthest = reaches.max().unwrap_or(from).max(from);
        let breaks = self.catalog.breaks.get(&backup.group.token(&self.secrets));
        let met = breaks.into_iter().flatten().filter(|met| from < met.at && met.at <= furthest.next());
        let first = met.min_by_key(|met| met.at);
        Some(Range {
            group: backup.group.clone(),
            label: backup.label.clone(),
            from,
            to: first.map_or(reach, |met| met.at.previous().min(reach)),
            ended_by: first.map(|met| met.reason.clone()),
        })
    }

    /// Where capture of a set goes on: after its saved oplog, else after the newest backup's.
    pub fn resume_after(&self, group: &Group, set: &str) -> Option<OpTime> {
        let saved = self.chain(group, set).and_then(Chain::settled);
        saved.or_else(|| self.backup_ends(group, set).pop())
    }

    /// Where each backup's own oplog of a set is settled, oldest first: places to go on after a gap.
    pub fn backup_ends(&self, group: &Group, set: &str) -> Vec<OpTime> {
        let group = group.canonical();
        let sets = self.backups.iter().filter(|backup| backup.group == group).flat_map(|backup| &backup.sets);
        let ends: BTreeSet<_> =
            sets.filter(|own| own.name == set).filter_map(|own| Some(own.span?.settled)).collect();
        ends.into_iter().collect()
    }

    /// The last place before `time` where a backup's own oplog of the track is settled.
    pub(crate) fn backup_end_before(&self, track: &Track, time: OpTime) -> Option<OpTime> {
        let sets = self.backups.iter().flat_map(|backup| backup.sets.iter().map(move |set| (backup, set)));
        let own = sets.filter(|(backup, set)| Track::new(&self.secrets, &backup.group, &set.name) == *track);
        own.filter_map(|(_, set)| Some(set.span?.settled)).filter(|&end| end < time).max()
    }

    fn chain(&self, group: &Group, set: &str) -> Option<&Chain> {
        self.chains.get(&Track::new(&self.secrets, group, set))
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
