//! Choosing the backup and the segments that give a wanted moment.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tidemark_model::{Error, Moment, Point, Result, Selection};

use super::{Range, Timeline};
use crate::format::keys::Key;
use crate::summary::time_of;
use crate::{BackupId, BackupSummary, Origin, SegmentRef};

/// A refusal names at most this many ranges, the nearest ones.
const RANGES_SHOWN: usize = 6;

/// Which state of the data is asked for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Wanted {
    /// The newest that can be restored.
    #[default]
    Latest,
    /// A backup at its own point.
    Backup(BackupId),
    /// A point, from the best base for it.
    Point(Point),
    /// A moment, from this base and no other.
    From(BackupId, Moment),
}

impl Wanted {
    /// What `--backup` and `--to` ask for.
    pub fn new(backup: Option<BackupId>, to: Option<Moment>) -> Self {
        match (backup, to) {
            (Some(backup), Some(to)) => Self::From(backup, to),
            (Some(backup), None) => Self::Backup(backup),
            (None, Some(Moment::At(point))) => Self::Point(point),
            (None, _) => Self::Latest,
        }
    }
}

/// What to read for one state.
#[derive(Clone, Debug)]
pub struct Plan {
    pub base: BackupSummary,
    /// `None` if the base has no point.
    pub point: Option<Point>,
    /// Every point that this base can give.
    pub range: Option<Range>,
    segments: BTreeMap<String, Vec<SegmentRef>>,
}

impl Plan {
    /// What to read after the base's own oplog of `set`, in order, until the point is settled.
    pub fn segments(&self, set: &str) -> &[SegmentRef] {
        self.segments.get(set).map_or(&[], Vec::as_slice)
    }
}

/// A backup, and the points that it can give.
type Candidate<'a> = (&'a BackupSummary, Option<Range>);

impl Timeline {
    /// Plans the state of the collections in `needed`. A point that is not covered is refused.
    ///
    /// A backup that may lack some of them is chosen only if every backup does.
    pub fn plan(&self, wanted: &Wanted, needed: &Selection) -> Result<Plan> {
        let (base, point) = match wanted {
            Wanted::Backup(id) => (self.backup(id)?, None),
            Wanted::From(id, Moment::At(point)) => {
                (at(&[self.candidate(self.backup(id)?)], *point)?, Some(*point))
            }
            Wanted::From(id, _) => (self.backup(id)?, Some(Point::MAX)),
            Wanted::Point(point) => (at(&self.candidates(needed)?, *point)?, Some(*point)),
            Wanted::Latest => (self.latest(&self.candidates(needed)?)?, Some(Point::MAX)),
        };
        let range = self.range_of(base);
        let point = range.as_ref().map(|range| point.unwrap_or(range.from).min(range.to));
        let path = |set: &crate::SetSummary| {
            Some((set.name.clone(), self.chain(&base.group, &set.name)?.path(set.span?, point?)))
        };
        Ok(Plan { base: base.clone(), point, range, segments: base.sets.iter().filter_map(path).collect() })
    }

    fn candidate<'a>(&self, backup: &'a BackupSummary) -> Candidate<'a> {
        (backup, self.range_of(backup))
    }

    fn candidates(&self, needed: &Selection) -> Result<Vec<Candidate<'_>>> {
        let covers = |backup: &&BackupSummary| {
            backup.group.selection.is_everything() || backup.group.selection == *needed
        };
        let mut backups: Vec<_> = self.backups.iter().filter(covers).collect();
        if backups.is_empty() {
            backups.extend(&self.backups);
        }
        if backups.is_empty() {
            let none = || {
                Error::refused("the repository holds no backup")
                    .with_hint("check --repo, or take one with `tidemark backup`")
            };
            return Err(self.unreadable().next().cloned().unwrap_or_else(none));
        }
        Ok(backups.into_iter().map(|backup| self.candidate(backup)).collect())
    }

    fn latest<'a>(&self, candidates: &[Candidate<'a>]) -> Result<&'a BackupSummary> {
        let with_point = candidates.iter().filter(|(_, range)| range.is_some());
        let exact = with_point
            .max_by_key(|(backup, range)| (range.as_ref().map(|range| range.to), backup.point, &backup.id));
        let loose = candidates
            .iter()
            .filter(|(_, range)| range.is_none())
            .max_by_key(|(backup, _)| (backup.started, &backup.id));
        let newest = exact.into_iter().chain(loose).max_by_key(|candidate| last_seen(candidate));
        let (newest, _) = newest.ok_or_else(|| Error::refused("the repository holds no backup"))?;
        // An older state must not pass for the latest.
        let hides_newer = |(key, _): &&(Key, Error)| matches!(key, Key::Outcome(id) if *id > newest.id && !self.catalog.deleted.contains_key(id));
        if let Some((_, damage)) = self.catalog.unreadable.iter().find(hides_newer) {
            return Err(damage
                .clone()
                .context("the newest backup cannot be read (--backup takes an older one)"));
        }
        // A deployment that took over from another is no doubt; two that live side by side are.
        let (ours, others): (Vec<_>, Vec<_>) = candidates
            .iter()
            .filter(|(backup, _)| backup.origin != Origin::Import)
            .partition(|(backup, _)| backup.group.deployment == newest.group.deployment);
        let began = ours.iter().map(|(backup, _)| backup.started).min();
        match others.into_iter().rfind(|other| began.is_some_and(|began| last_seen(other) > began)) {
            Some((other, _)) => Err(ambiguous(newest, other)),
            None => Ok(newest),
        }
    }
}

/// The last time at which the source is known to have been in a state that the candidate gives.
fn last_seen((backup, range): &Candidate<'_>) -> jiff::Timestamp {
    let read = (backup.origin == Origin::Server || range.is_none()).then_some(backup.started);
    read.max(range.as_ref().map(|range| time_of(range.to))).unwrap_or(backup.started)
}

/// The newest base that reaches `point`, since it needs the least oplog.
fn at<'a>(candidates: &[Candidate<'a>], point: Point) -> Result<&'a BackupSummary> {
    let reaching = candidates
        .iter()
        .filter(|(_, range)| range.as_ref().is_some_and(|range| (range.from..=range.to).contains(&point)))
        .map(|(backup, _)| *backup);
    let best =
        reaching.clone().max_by_key(|backup| (backup.origin != Origin::Import, backup.point, &backup.id));
    let best = best.ok_or_else(|| not_covered(candidates, point))?;
    let mut rivals = reaching.filter(|other| other.origin != Origin::Import);
    match rivals.find(|other| other.group.deployment != best.group.deployment) {
        Some(other) => Err(ambiguous(best, other)),
        None => Ok(best),
    }
}

fn ambiguous(one: &BackupSummary, other: &BackupSummary) -> Error {
    Error::refused(format!(
        "the repository holds two deployments for that time: {:?} (backup {}) and {:?} (backup {})",
        one.label, one.id, other.label, other.id
    ))
    .with_hint("choose one with --backup ID, and give each deployment a repository of its own")
}

fn not_covered(candidates: &[Candidate<'_>], point: Point) -> Error {
    let mut ranges = super::merged(candidates.iter().filter_map(|(_, range)| range.clone()).collect());
    let is_later = ranges.iter().all(|range| range.to < point);
    let first = ranges.partition_point(|range| range.from <= point).saturating_sub(RANGES_SHOWN / 2);
    ranges.drain(..first);
    let shown: Vec<String> = ranges.iter().take(RANGES_SHOWN).map(Range::to_string).collect();
    let refusal = format!("the point {point} ({}) is not covered", point.utc());
    if shown.is_empty() {
        return Error::refused(format!("{refusal}: no backup here has a point"))
            .with_hint("restore a backup as it is with --backup ID; points need backups of a replica set or a sharded cluster");
    }
    Error::refused(format!("{refusal}; what can be restored: {}", shown.join("; "))).with_hint(if is_later {
        "`tidemark follow --once` saves the oplog that the server still has; `--to latest` takes the newest point"
    } else {
        "choose a point in one of these ranges; `tidemark list` shows them all"
    })
}
