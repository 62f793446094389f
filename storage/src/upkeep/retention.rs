//! Which backups stay and why, and how much oplog. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use tidemark_model::{OplogSpan, Point, Selection};

use super::PruneOptions;
use super::survey::earlier_by;
use crate::segments::Track;
use crate::{BackupId, BackupSummary, Group, Origin, Timeline, point_at};

/// What running and unfinished work needs.
#[derive(Default)]
pub(super) struct InUse {
    pub running: BTreeSet<BackupId>,
    /// Those that `restore --resume` would go on from.
    pub resumable: BTreeSet<BackupId>,
    /// The oplog that is lost or damaged. `follow` or `repair` may bring it back.
    pub holes: Vec<(Track, OplogSpan)>,
}

pub(super) struct Retention<'a> {
    timeline: &'a Timeline,
    options: &'a PruneOptions,
    in_use: &'a InUse,
    now: Timestamp,
    /// Why each backup stays. One that is not here goes.
    pub reasons: BTreeMap<&'a BackupId, Vec<String>>,
    /// By the token of a group, the point through which its oplog is not needed. `None` keeps it all.
    pub unneeded: BTreeMap<String, Option<Point>>,
    /// The good backups that the kept oplog rests on.
    pub bases: Vec<&'a BackupSummary>,
}

/// A backup as the base of some collections, and the last point that saved oplog carries it to.
struct Base<'a> {
    backup: &'a BackupSummary,
    reach: Option<Point>,
}

impl<'a> Retention<'a> {
    pub fn decide(
        timeline: &'a Timeline,
        options: &'a PruneOptions,
        in_use: &'a InUse,
        now: Timestamp,
    ) -> Self {
        let (reasons, unneeded, bases) = Default::default();
        let mut retention = Self { timeline, options, in_use, now, reasons, unneeded, bases };
        retention.keep_by_rules();
        retention.keep_before_shrinking();
        for backup in timeline.backups().iter().filter(|backup| !timeline.is_good(backup)) {
            if retention.is_kept(backup) {
                retention.keep(backup, "not counted as good");
            }
        }
        retention.keep_oplog();
        retention
    }

    pub fn is_kept(&self, backup: &BackupSummary) -> bool {
        self.reasons.contains_key(&backup.id)
    }

    /// The newest good backup that stays in the place of one that goes.
    pub fn replacement(&self, backup: &BackupSummary) -> Option<&'a BackupSummary> {
        let timeline = self.timeline;
        let mut kept =
            timeline.backups().iter().filter(|other| self.is_kept(other) && timeline.is_good(other));
        kept.rfind(|other| timeline.stands_in(other, backup))
    }

    fn keep(&mut self, backup: &'a BackupSummary, reason: impl Into<String>) {
        let reasons = self.reasons.entry(&backup.id).or_default();
        let reason = reason.into();
        if !reasons.contains(&reason) {
            reasons.push(reason);
        }
    }

    fn is_in_use(&self, backup: &BackupSummary) -> bool {
        self.in_use.running.contains(&backup.id) || self.in_use.resumable.contains(&backup.id)
    }

    fn keep_by_rules(&mut self) {
        let (timeline, options) = (self.timeline, self.options);
        let mut kinds = BTreeMap::<_, Vec<_>>::new();
        for backup in timeline.backups() {
            let within = options.keep_within.is_some_and(|age| backup.time() >= earlier_by(self.now, age));
            let reasons = [
                (!options.has_rules(), "no keep rule is given"),
                (timeline.is_pinned(&backup.id), "pinned"),
                (self.in_use.running.contains(&backup.id), "in use"),
                (
                    self.in_use.resumable.contains(&backup.id),
                    "an unfinished restore needs it, or a standby does",
                ),
                (within, "within --keep-within"),
            ];
            reasons.into_iter().filter(|(holds, _)| *holds).for_each(|(_, reason)| self.keep(backup, reason));
            let source = match backup.origin {
                Origin::Import => (None, backup.note.as_ref()),
                _ => (Some(&backup.group.deployment), None),
            };
            let kind =
                (source, &backup.databases, &backup.group.selection, backup.consistency, backup.has_users);
            kinds.entry(kind).or_default().push(backup);
        }
        // Backups of one kind are counted along with all that can stand in for them, and no others.
        for members in kinds.into_values() {
            let ids: BTreeSet<_> = members.iter().map(|member| &member.id).collect();
            let series =
                timeline.backups().iter().rev().filter(|other| timeline.stands_in(other, members[0]));
            let (all, good): (Vec<_>, Vec<_>) =
                (series.clone().collect(), series.filter(|other| timeline.is_good(other)).collect());
            // Apply the rules to all and then to the good ones, so that a failed backup
            // never displaces a good one.
            for (newest_first, last_resort) in [(all, "the newest"), (good, "the last good one")] {
                for (backup, reason) in by_rules(&newest_first, options) {
                    if ids.contains(&backup.id) {
                        self.keep(backup, reason);
                    }
                }
                if let Some(newest) =
                    newest_first.first().filter(|newest| ids.contains(&newest.id) && !self.is_kept(newest))
                {
                    self.keep(newest, last_resort);
                }
            }
        }
    }

    /// Keeps a backup whose successor shrank, and the successor too, since the grace
    /// period counts from its time.
    fn keep_before_shrinking(&mut self) {
        let timeline = self.timeline;
        for backup in timeline.backups() {
            if let Some(next) = timeline.shrunk_successor(backup, self.now) {
                self.keep(backup, format!("for 30 days, since {} has under half its documents", next.id));
                self.keep(next, format!("it shrank from {}", backup.id));
            }
        }
    }

    fn keep_oplog(&mut self) {
        let timeline = self.timeline;
        for deployment in timeline.deployments() {
            let followed: Vec<_> =
                timeline.groups_of(&deployment.id).filter(|group| timeline.has_oplog(group)).collect();
            let bases = timeline.backups_of(&deployment.id).filter(|backup| backup.is_base());
            let held: BTreeSet<_> = bases.map(|base| &base.group.selection).collect();
            for own in held {
                let parts = followed.iter().map(|group| &group.selection).filter(|part| !part.covers(own));
                for need in parts
                    .map(|part| [own, part])
                    .chain([[own, own]])
                    .filter(|[own, part]| own.overlaps(&[part]))
                {
                    let through = self.keep_bases(&deployment.id, &need, deployment.retired);
                    for group in timeline
                        .groups_of(&deployment.id)
                        .filter(|group| group.selection.covers_shared(&need))
                    {
                        let unneeded = self.unneeded.entry(timeline.token(group)).or_insert(through);
                        *unneeded = through.min(*unneeded);
                    }
                }
            }
        }
        // Oplog that continues no backup.
        for track in timeline.chains.keys().chain(timeline.seen_ends().map(|(track, _)| track)) {
            let deployment = timeline
                .groups
                .get(&track.group)
                .and_then(|group: &Group| timeline.deployment(&group.deployment));
            let through =
                self.window_start().or(self.given_up(deployment.is_some_and(|known| known.retired)));
            self.unneeded.entry(track.group.clone()).or_insert(through);
        }
    }

    fn window_start(&self) -> Option<Point> {
        self.options.keep_oplog.map(|age| point_at(earlier_by(self.now, age)))
    }

    /// The point through which oplog that continues no kept backup is deleted. `None` keeps it all.
    fn given_up(&self, is_retired: bool) -> Option<Point> {
        (is_retired && self.options.has_rules()).then_some(Point::MAX)
    }

    /// Keeps the bases of the kept oplog of `need`. Returns the point through which it needs none.
    fn keep_bases(&mut self, deployment: &str, need: &[&Selection], is_retired: bool) -> Option<Point> {
        let timeline = self.timeline;
        let holding = timeline
            .backups_of(deployment)
            .filter(|backup| backup.is_base() && backup.group.selection.covers_shared(need));
        let bases: Vec<_> =
            holding.map(|backup| Base { backup, reach: timeline.followed_to(backup, need) }).collect();
        let backups = bases.iter().map(|base| base.backup);
        let kept = backups.clone().filter(|backup| self.is_kept(backup));
        let wanted = self.window_start().or_else(|| kept.clone().filter_map(|backup| backup.point).min());
        // However old it is, the latest state stays: of a retired deployment, while its last backup does.
        let newest = backups.max_by_key(|backup| (timeline.is_good(backup), backup.point));
        let newest = newest.filter(|newest| !is_retired || self.is_kept(newest));
        let Some(start) = wanted.into_iter().chain(newest.and_then(|newest| newest.point)).min() else {
            return self.given_up(is_retired);
        };
        let mut needed = self.fewest_bases(&bases, start, false);
        needed.extend(self.fewest_bases(&bases, start, true));
        needed.iter().for_each(|backup| self.keep(backup, "the base of kept oplog"));
        for base in self.before_holes(&bases, start) {
            self.keep(base, "the base of oplog that is missing, and may come back");
            needed.push(base);
        }
        self.bases.extend(needed.iter().copied().chain(newest).filter(|backup| timeline.is_good(backup)));
        let goes_on = |backup: &&BackupSummary| {
            self.is_kept(backup) && (self.is_in_use(backup) || backup.point >= Some(start))
        };
        needed.extend(bases.iter().map(|base| base.backup).filter(goes_on));
        needed.into_iter().filter_map(BackupSummary::own_oplog_end).min().or(Some(start))
    }

    /// For each hole after `start`, the newest good backup that leads up to it.
    fn before_holes(&self, bases: &[Base<'a>], start: Point) -> Vec<&'a BackupSummary> {
        let base_of = |(track, hole): &(Track, OplogSpan)| {
            let deployment = &self.timeline.groups.get(&track.group)?.deployment;
            let leads_there = |base: &&Base<'a>| {
                base.backup.group.deployment == *deployment
                    && self.timeline.is_good(base.backup)
                    && base.backup.point < Some(hole.last.point)
                    && base.reach.max(base.backup.own_oplog_end()) >= Some(hole.after.point)
            };
            bases.iter().rfind(leads_there).map(|base| base.backup)
        };
        self.in_use.holes.iter().filter(|(_, hole)| hole.last.point > start).filter_map(base_of).collect()
    }

    /// The fewest backups from which every point that saved oplog reaches from `start` on can be restored.
    fn fewest_bases(&self, all: &[Base<'a>], start: Point, only_good: bool) -> Vec<&'a BackupSummary> {
        let is_good = |base: &Base<'_>| self.timeline.is_good(base.backup);
        // Oplog that only leads up to a kept backup, as after a compaction, adds no point.
        let is_given = all
            .iter()
            .any(|base| is_good(base) && self.is_kept(base.backup) && base.backup.point == Some(start));
        let needed = Some(if is_given { start.next() } else { start });
        let mut bases: Vec<_> =
            all.iter().filter(|base| base.reach >= needed && (is_good(base) || !only_good)).collect();
        let early = bases.iter().filter(|base| base.backup.point <= Some(start));
        // On an idle deployment several backups share a point. Prefer one that is kept anyway.
        let first = early.max_by_key(|base| (base.reach, base.backup.point, self.is_kept(base.backup)));
        if let Some(first) = first.map(|base| &base.backup.id) {
            bases.retain(|base| base.backup.id == *first || base.backup.point > Some(start));
        }
        let mut covered = None;
        bases.retain(|base| {
            let adds = base.reach > covered;
            covered = covered.max(base.reach);
            adds
        });
        bases.into_iter().map(|base| base.backup).collect()
    }
}

/// Those that the rules by number and by calendar keep, each with its reason.
fn by_rules<'a>(
    newest_first: &[&'a BackupSummary],
    options: &PruneOptions,
) -> Vec<(&'a BackupSummary, String)> {
    let count = options.keep_last.unwrap_or(0);
    let last = newest_first.iter().take(count as usize);
    let mut kept: Vec<_> = last.map(|&backup| (backup, format!("among the last {count}"))).collect();
    for (count, rule, period_format) in options.calendar_rules() {
        let mut periods = BTreeSet::new();
        for &backup in newest_first {
            if periods.len() >= count.unwrap_or(0) as usize {
                break;
            }
            let period = backup.time().strftime(period_format).to_string();
            if periods.insert(period.clone()) {
                kept.push((backup, format!("{rule} for {period}")));
            }
        }
    }
    kept
}
