//! Checking a repository, and reporting which backups and points its damage affects.

use std::collections::{BTreeSet, HashSet};
use std::time::Instant;

use serde::Serialize;
use tidemark_model::{Context, Point, Result};

use super::Inspector;
use super::examine::{Flaw, Scope};
use super::survey::Survey;
use crate::format::keys::{self, Key};
use crate::repository::Listed;
use crate::timeline::merged;
use crate::{BackupId, Check, CheckKind, ObjectInfo, Range, Repository};

/// A stored check keeps the messages of this many problems.
const PROBLEMS_RECORDED: usize = 100;

/// Every point from `from` through `to`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
pub struct Period {
    /// The first point.
    pub from: Point,
    /// The last point.
    pub to: Point,
}

/// An object that is damaged or missing.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Problem {
    /// Its key. For missing oplog, the key that one segment with all of it would have.
    pub object: String,
    /// What is wrong with it.
    pub message: String,
    /// The backups that do not restore without it.
    pub backups: Vec<BackupId>,
    /// The time that depends on it, and that no sound backup and oplog give.
    pub ranges: Vec<Period>,
    /// Whether the content was already wrong when the backup was taken. No mirror can repair that.
    pub is_in_content: bool,
}

pub struct Verified {
    pub problems: Vec<Problem>,
    /// Where no oplog was ever saved. That is no damage.
    pub gaps: Vec<Period>,
    pub backups: u64,
    pub objects: u64,
    pub bytes: u64,
}

impl Repository {
    /// Reads and checks every object, or those of one backup, and records the result if it may.
    pub async fn verify(&self, only: Option<&BackupId>, context: &Context) -> Result<Verified> {
        self.verify_with(only, None, context).await
    }

    /// As [`verify`](Self::verify), and `inspector` checks each backup's documents on the way.
    pub async fn verify_with(
        &self,
        only: Option<&BackupId>,
        inspector: Option<&dyn Inspector>,
        context: &Context,
    ) -> Result<Verified> {
        let started = Instant::now();
        let activity = self.begin_activity("verify", only.into_iter().cloned().collect()).await;
        let mut survey = self.survey().await?;
        let scope = match only {
            None => survey.whole_scope(),
            Some(id) => {
                if !survey.expected_backups().contains(id) {
                    survey.timeline.backup(id)?;
                }
                Scope { backups: [id.clone()].into(), others: survey.under(keys::PASSWORDS).to_vec() }
            }
        };
        let (objects, bytes) = survey
            .objects_in(&scope)
            .fold((1, 0), |(count, bytes), object| (count + 1, bytes + object.info.bytes));
        let mut flaws = self.examine_with(&survey, &scope, inspector, context).await?;
        if !(flaws.is_empty() && survey.holes().is_empty()) {
            // Survey again: a prune cannot see read-only work, and a listing can miss what is being written.
            survey = self.survey().await?;
            flaws.retain_mut(|flaw| {
                let is_of_no_backup = flaw.backups.is_empty();
                flaw.backups.retain(|id| !survey.is_deleted(id));
                is_of_no_backup || !flaw.backups.is_empty()
            });
            if only.is_none() {
                survey.add_holes(&mut flaws);
            }
        }
        let problems = self.problems(&survey, flaws);
        self.record_verified(&scope.backups, &problems, started, context).await;
        if only.is_none() {
            self.note_all(&survey).await;
        }
        activity.end().await;
        let gaps = if only.is_none() { survey.gaps() } else { Vec::new() };
        Ok(Verified { problems, gaps, backups: scope.backups.len() as u64, objects, bytes })
    }

    /// Writes `seen/` records for what exists, so that the next verification notices if any of it is lost.
    async fn note_all(&self, survey: &Survey) {
        for backup in survey.timeline.backups() {
            if survey.find(&Key::SeenBackup(backup.id.clone())).is_none() {
                self.note_backup(backup).await;
            }
        }
        for (track, chain) in &survey.timeline.chains {
            for stretch in
                chain.stretches.iter().filter(|stretch| survey.find(&track.seen(stretch.settled)).is_none())
            {
                self.note_track(track, stretch.settled).await;
            }
        }
    }

    pub(super) async fn record_verified(
        &self,
        backups: &BTreeSet<BackupId>,
        problems: &[Problem],
        started: Instant,
        context: &Context,
    ) {
        let affected: BTreeSet<_> = problems.iter().flat_map(|problem| &problem.backups).collect();
        let passed = backups.iter().filter(|id| !affected.contains(id)).cloned().collect();
        // Damage in one backup of a chain also fails those that were not asked about.
        let failed = affected.into_iter().cloned().collect();
        let check = Check {
            kind: CheckKind::Verify,
            at: jiff::Timestamp::now(),
            seconds: started.elapsed().as_secs_f64(),
            documents: 0,
            passed,
            failed,
            problems: problems
                .iter()
                .take(PROBLEMS_RECORDED)
                .map(|problem| problem.message.clone())
                .collect(),
        };
        if let Err(error) = self.record_check(&check).await {
            context.notice(format!("The result is not recorded in the repository: {error}"));
        }
    }

    /// Compares what could be restored with no flaw to what can with all of them.
    pub(super) fn problems(&self, survey: &Survey, flaws: Vec<Flaw>) -> Vec<Problem> {
        if flaws.is_empty() {
            return Vec::new();
        }
        let supposed =
            |flaw: &Flaw| Listed { key: flaw.key.clone(), info: ObjectInfo::new("", 0, survey.now) };
        let all: Vec<_> =
            survey.under(keys::OPLOG).iter().cloned().chain(flaws.iter().map(supposed)).collect();
        let whole = self.timeline_of(survey.timeline.catalog.clone(), &all);

        let flawed: HashSet<_> = flaws.iter().map(|flaw| flaw.key.to_string()).collect();
        let sound: Vec<_> = survey
            .under(keys::OPLOG)
            .iter()
            .filter(|object| !flawed.contains(&object.info.key))
            .cloned()
            .collect();
        let mut catalog = survey.timeline.catalog.clone();
        for id in flaws.iter().flat_map(|flaw| &flaw.backups) {
            catalog.published.remove(id);
        }
        let expected = whole.ranges();
        let left = self.timeline_of(catalog, &sound).ranges();

        let problem = |flaw: Flaw| {
            let given = flaw.backups.iter().filter_map(|id| whole.range_of(whole.backup(id).ok()?));
            let mut ranges: Vec<_> =
                merged(given.collect()).iter().flat_map(|range| uncovered(range, &left)).collect();
            if let Key::Segment { group, span, .. } = &flaw.key {
                let deployment = whole.groups.get(group).map(|group| &group.deployment);
                let of_group = expected.iter().filter(|range| Some(&range.group.deployment) == deployment);
                ranges.extend(of_group.flat_map(|range| uncovered(range, &left)));
                ranges.retain(|lost| lost.to > span.after.point && lost.from <= span.last.point);
            }
            Problem {
                object: flaw.key.to_string(),
                message: flaw.error.to_string(),
                backups: flaw.backups.into_iter().collect(),
                ranges,
                is_in_content: flaw.is_in_content,
            }
        };
        flaws.into_iter().map(problem).collect()
    }
}

/// The parts of `range` that none of `left`, which is sorted by start, covers.
pub(super) fn uncovered(range: &Range, left: &[Range]) -> Vec<Period> {
    let mut from = range.from;
    let mut periods = Vec::new();
    let holds_it = |other: &&Range| {
        other.group.deployment == range.group.deployment
            && other.group.selection.covers(&range.group.selection)
    };
    for other in left.iter().filter(|other| other.from <= range.to).filter(holds_it) {
        if other.from > from {
            periods.push(Period { from, to: other.from.previous() });
        }
        from = from.max(other.to.next());
    }
    periods.extend((from <= range.to).then_some(Period { from, to: range.to }));
    periods
}
