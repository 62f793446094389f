//! Which of a group's backups stay and why, and how much of its oplog. Nothing here does I/O.

use jiff::Timestamp;
use tidemark_model::Point;

use super::prune::PruneOptions;
use super::survey::earlier_by;
use crate::{BackupSummary, Consistency, Origin};

pub(super) struct Candidate<'a> {
    pub backup: &'a BackupSummary,
    pub is_pinned: bool,
    pub is_in_use: bool,
    /// Nothing is known to be wrong with it.
    pub is_good: bool,
    /// The last point that it gives, if saved oplog carries it on.
    pub reach: Option<Point>,
    /// Why it stays; none if it goes.
    pub reasons: Vec<String>,
}

impl Candidate<'_> {
    fn keep(&mut self, reason: impl Into<String>) {
        let reason = reason.into();
        if !self.reasons.contains(&reason) {
            self.reasons.push(reason);
        }
    }

    fn is_kept_base(&self) -> bool {
        !self.reasons.is_empty() && self.backup.is_base()
    }
}

/// Only backups of one kind can stand in for each other.
pub(super) fn kind(backup: &BackupSummary) -> (bool, bool) {
    (backup.origin == Origin::Import, backup.consistency == Consistency::None)
}

/// Gives reasons to those of a `group`, oldest first, that stay. Returns the point through which
/// its oplog is not needed.
pub(super) fn decide(group: &mut [Candidate<'_>], options: &PruneOptions, now: Timestamp) -> Option<Point> {
    for candidate in &mut *group {
        let within = options.keep_within.is_some_and(|age| candidate.backup.time() >= earlier_by(now, age));
        let reasons = [
            (!options.has_rules(), "no keep rule is given"),
            (candidate.is_pinned, "pinned"),
            (candidate.is_in_use, "in use"),
            (within, "within --keep-within"),
        ];
        reasons.into_iter().filter(|(holds, _)| *holds).for_each(|(_, reason)| candidate.keep(reason));
    }
    // Each rule runs twice, so that a backup that failed a check never takes a good one's place.
    for only_good in [false, true] {
        for wanted in [(false, false), (false, true), (true, false), (true, true)] {
            let series = group
                .iter_mut()
                .rev()
                .filter(|other| kind(other.backup) == wanted && (other.is_good || !only_good));
            apply_rules(
                &mut series.collect::<Vec<_>>(),
                options,
                if only_good { "the last good one" } else { "the newest" },
            );
        }
    }
    for candidate in group.iter_mut().filter(|candidate| !candidate.is_good && !candidate.reasons.is_empty())
    {
        candidate.keep("not counted as good");
    }
    let start = oplog_start(group, options, now)?;
    let mut needed: Vec<usize> =
        [false, true].into_iter().flat_map(|only_good| bases(group, start, only_good)).collect();
    needed.iter().for_each(|&at| group[at].keep("the base of kept oplog"));
    let goes_on = |candidate: &Candidate<'_>| {
        candidate.is_kept_base() && (candidate.is_in_use || candidate.backup.point >= Some(start))
    };
    needed.extend((0..group.len()).filter(|&at| goes_on(&group[at])));
    needed.into_iter().filter_map(|at| group[at].backup.own_oplog_end()).min().or(Some(start))
}

fn apply_rules(newest_first: &mut [&mut Candidate<'_>], options: &PruneOptions, last_resort: &str) {
    let count = options.keep_last.unwrap_or(0);
    newest_first
        .iter_mut()
        .take(count as usize)
        .for_each(|candidate| candidate.keep(format!("among the last {count}")));
    for (count, rule, period_format) in options.calendar_rules() {
        let (mut left, mut previous) = (count.unwrap_or(0), String::new());
        for candidate in &mut *newest_first {
            let period = candidate.backup.time().strftime(period_format).to_string();
            if left > 0 && period != previous {
                candidate.keep(format!("{rule} for {period}"));
                (left, previous) = (left - 1, period);
            }
        }
    }
    if let Some(newest) = newest_first.first_mut().filter(|newest| newest.reasons.is_empty()) {
        newest.keep(last_resort);
    }
}

/// The point from which everything that can be restored now must remain so.
fn oplog_start(group: &[Candidate<'_>], options: &PruneOptions, now: Timestamp) -> Option<Point> {
    let wanted = match options.keep_oplog {
        Some(age) => Some(Point::new(earlier_by(now, age).as_second().clamp(0, u32::MAX.into()) as u32, 0)),
        None => group
            .iter()
            .filter(|candidate| candidate.is_kept_base())
            .filter_map(|candidate| candidate.backup.point)
            .min(),
    };
    // However old it is, the newest state stays.
    let exact = group.iter().filter(|candidate| kind(candidate.backup) == (false, false));
    let newest = exact.filter_map(|candidate| Some((candidate.is_good, candidate.backup.point?))).max();
    wanted.into_iter().chain(newest.map(|(_, point)| point)).min()
}

/// The fewest backups that saved oplog carries over all that it reaches from `start` on.
fn bases(group: &[Candidate<'_>], start: Point, only_good: bool) -> Vec<usize> {
    // Oplog that only leads up to a kept backup, as after a compaction, adds no point.
    let is_given =
        group.iter().any(|other| other.is_good && other.is_kept_base() && other.backup.point == Some(start));
    let needed = Some(if is_given { start.next() } else { start });
    let counts = |&at: &usize| group[at].reach >= needed && (group[at].is_good || !only_good);
    let mut bases: Vec<usize> = (0..group.len()).filter(counts).collect();
    let early = bases.iter().copied().filter(|&at| group[at].backup.point <= Some(start));
    // An idle deployment gives several backups one point. One that stays anyway will do.
    if let Some(first) = early.max_by_key(|&at| (group[at].backup.point, !group[at].reasons.is_empty())) {
        bases.retain(|&at| at == first || group[at].backup.point > Some(start));
    }
    let mut covered = None;
    bases.retain(|&at| {
        let adds = group[at].reach > covered;
        covered = covered.max(group[at].reach);
        adds
    });
    bases
}
