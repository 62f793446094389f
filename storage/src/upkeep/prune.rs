//! Applying the keep rules, and clearing away what nothing needs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tidemark_model::{Context, Error, Point, Result};

use super::examine::flaw_in;
use super::retention::{self, Candidate};
use super::survey::{PRUNE, SILENCE_MAX, Survey, earlier_by};
use super::sweep::{LockedObject, Swept};
use crate::format::keys::{self, Key};
use crate::repository::each;
use crate::{BackupId, BackupSummary, Origin, Repository};

/// What a prune keeps. With no rule for backups, it keeps them all and only tidies up.
///
/// Rules apply to each deployment and selection apart, and add up. Periods are in UTC.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PruneOptions {
    /// Keep this many of the newest backups.
    pub keep_last: Option<u32>,
    /// Keep the last backup of this many hours that have one.
    pub keep_hourly: Option<u32>,
    /// The same for days.
    pub keep_daily: Option<u32>,
    /// The same for ISO weeks.
    pub keep_weekly: Option<u32>,
    /// The same for months.
    pub keep_monthly: Option<u32>,
    /// The same for years.
    pub keep_yearly: Option<u32>,
    /// Keep every backup that is at most this old.
    pub keep_within: Option<Duration>,
    /// Keep every point restorable that is at most this old, and drop older oplog. The default is
    /// all oplog since the oldest backup that stays.
    pub keep_oplog: Option<Duration>,
    /// How long deleted data stays, for readers that cannot record their work. The default is an hour.
    pub grace: Duration,
    /// How long an unfinished backup may be silent before it is given up. The default is a day.
    pub abandon_after: Duration,
    /// Report, and change nothing.
    pub dry_run: bool,
}

impl Default for PruneOptions {
    fn default() -> Self {
        Self {
            keep_last: None,
            keep_hourly: None,
            keep_daily: None,
            keep_weekly: None,
            keep_monthly: None,
            keep_yearly: None,
            keep_within: None,
            keep_oplog: None,
            grace: Duration::from_secs(3600),
            abandon_after: Duration::from_secs(86_400),
            dry_run: false,
        }
    }
}

impl PruneOptions {
    /// Each with its name, and the format that is the same for all times in one period.
    pub(super) fn calendar_rules(&self) -> [(Option<u32>, &'static str, &'static str); 5] {
        [
            (self.keep_hourly, "hourly", "%Y-%m-%d %H:00"),
            (self.keep_daily, "daily", "%Y-%m-%d"),
            (self.keep_weekly, "weekly", "%G-W%V"),
            (self.keep_monthly, "monthly", "%Y-%m"),
            (self.keep_yearly, "yearly", "%Y"),
        ]
    }

    pub(super) fn has_rules(&self) -> bool {
        self.keep_last.is_some()
            || self.keep_within.is_some()
            || self.calendar_rules().iter().any(|rule| rule.0.is_some())
    }

    pub(super) fn silence(&self) -> Duration {
        SILENCE_MAX.min(self.abandon_after)
    }
}

/// What a prune did, or with `dry_run` would do.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct PruneReport {
    /// Whether nothing was changed.
    pub dry_run: bool,
    /// The backups that stay, oldest first.
    pub kept: Vec<Verdict>,
    /// The backups that were deleted, oldest first.
    pub removed: Vec<Verdict>,
    /// The unfinished backups that were given up.
    pub abandoned: Vec<BackupId>,
    /// The oplog segments that were deleted as too old.
    pub expired_segments: u64,
    /// The small oplog segments that were merged into larger ones.
    pub merged_segments: u64,
    /// The unfinished uploads that were cleared. A dry run does not count them.
    pub cleared_uploads: u64,
    /// The size of the objects that were removed from the store.
    pub freed_bytes: u64,
    /// The size of those that wait out the grace period, or for running work.
    pub waiting_bytes: u64,
    /// The objects that the store does not allow to be removed yet.
    pub locked: Vec<LockedObject>,
}

/// Why one backup stays or goes.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The backup.
    pub id: BackupId,
    /// When the data was as it has it, in RFC 3339.
    pub time: String,
    /// In words.
    pub reasons: Vec<String>,
}

impl Repository {
    pub async fn prune(&self, options: &PruneOptions, context: &Context) -> Result<PruneReport> {
        let activity =
            if options.dry_run { None } else { Some(self.begin_activity(PRUNE, Vec::new()).await) };
        context.phase("pruning", 0);
        let mut survey = self.survey().await?;
        if options.dry_run {
            survey.now = Timestamp::now();
        }
        let hidden = survey
            .expected_backups()
            .into_iter()
            .find(|id| !survey.timeline.catalog.published.contains_key(id));
        if let Some(id) = hidden {
            // It may be the only base of some oplog, or the only good backup.
            return Err(Error::damaged(format!(
                "nothing was pruned, since {} is damaged or missing",
                Key::Outcome(id.clone())
            ))
            .with_hint(format!(
                "heal it with `tidemark repair`, or give the backup up with `tidemark delete {id}`"
            )));
        }
        let (mut report, trims) = self.judge(&survey, &self.incomplete(&survey, context).await?, options);
        if options.dry_run {
            self.suppose(&mut survey, &report, trims);
            report.merged_segments = survey.merges(context).iter().map(|run| run.len() as u64).sum();
            return Ok(report.with(self.sweep(&survey, options).await?));
        }
        if self.condemn(&mut report, &trims).await.is_err() {
            // The disk may be full, and what earlier prunes deleted may make room.
            report.freed_bytes = self.sweep(&survey, options).await?.freed_bytes;
            self.condemn(&mut report, &trims).await?;
        }
        let survey = self.survey().await?;
        report = report.with(self.sweep(&survey, options).await?);
        match self.store.clear_uploads(earlier_by(survey.now, options.abandon_after)).await {
            Ok(cleared) => report.cleared_uploads = cleared,
            // It needs a right of its own, and some servers cannot do it.
            Err(error) => context.warn(format!("unfinished uploads stay: {error}")),
        }
        report.merged_segments = self.merge_segments(&survey, context).await?;
        if report.merged_segments > 0 {
            report = report.with(self.sweep(&self.survey().await?, options).await?);
        }
        self.refresh_index().await;
        if let Some(activity) = activity {
            activity.end().await;
        }
        Ok(report)
    }

    /// The backups that would count as the last good ones, though they lack an object.
    async fn incomplete(&self, survey: &Survey, context: &Context) -> Result<BTreeSet<BackupId>> {
        let (mut incomplete, mut settled) = (BTreeSet::new(), BTreeSet::new());
        for backup in survey.timeline.backups().iter().rev() {
            let series = (&backup.group, retention::kind(backup));
            if settled.contains(&series) || !survey.timeline.has_failed_no_check(&backup.id) {
                continue;
            }
            let present = match self.packs_of(&backup.id).await.1 {
                Ok(packs) => self.check_present(packs.iter().flat_map(|pack| &pack.frames)).await,
                Err(error) => Err(error),
            };
            if let Some(damage) = flaw_in(present)? {
                context.warn(format!("backup {} does not count as good: {damage}", backup.id));
                incomplete.insert(backup.id.clone());
            } else {
                settled.insert(series);
            }
        }
        Ok(incomplete)
    }

    /// The verdicts, and by group the point through which oplog goes.
    fn judge(
        &self,
        survey: &Survey,
        incomplete: &BTreeSet<BackupId>,
        options: &PruneOptions,
    ) -> (PruneReport, BTreeMap<String, Point>) {
        let (timeline, mut report) =
            (&survey.timeline, PruneReport { dry_run: options.dry_run, ..PruneReport::default() });
        let in_use: BTreeSet<_> =
            survey.live_work(options.silence()).flat_map(|running| &running.backups).collect();
        let mut groups: BTreeMap<_, Vec<_>> =
            timeline.chains.keys().map(|track| (track.group.clone(), Vec::new())).collect();
        for backup in timeline.backups() {
            groups.entry(backup.group.token(&self.secrets)).or_default().push(Candidate {
                backup,
                is_pinned: timeline.is_pinned(&backup.id),
                is_in_use: in_use.contains(&backup.id),
                is_good: timeline.has_failed_no_check(&backup.id) && !incomplete.contains(&backup.id),
                reach: timeline
                    .range_of(backup)
                    .map(|range| range.to)
                    .filter(|&to| Some(to) > unfollowed_end(backup)),
                reasons: Vec::new(),
            });
        }
        let (mut trims, mut reasons) = (BTreeMap::new(), BTreeMap::new());
        for (group, mut candidates) in groups {
            let through = retention::decide(&mut candidates, options, Timestamp::now());
            reasons.extend(candidates.into_iter().map(|candidate| (&candidate.backup.id, candidate.reasons)));
            let segments = timeline
                .chains
                .iter()
                .filter(|(track, _)| track.group == group)
                .flat_map(|(_, chain)| &chain.segments);
            let ends: Vec<_> =
                segments.map(|segment| segment.span.last.point).filter(|&end| Some(end) <= through).collect();
            report.expired_segments += ends.len() as u64;
            trims.extend(ends.into_iter().max().map(|end| (group, end)));
        }
        for backup in timeline.backups() {
            let verdict =
                |reasons| Verdict { id: backup.id.clone(), time: format!("{:.0}", backup.time()), reasons };
            match reasons.remove(&backup.id).filter(|reasons| !reasons.is_empty()) {
                Some(reasons) => report.kept.push(verdict(reasons)),
                None => report.removed.push(verdict(vec!["no rule keeps it".into()])),
            }
        }
        for (id, data) in survey.unfinished() {
            let beats =
                survey.work.iter().filter(|work| work.running.backups.contains(&id)).map(|work| &work.record);
            if data
                .iter()
                .chain(beats)
                .all(|object| survey.is_older(object.info.modified, options.abandon_after))
            {
                report.abandoned.push(id);
            }
        }
        (report, trims)
    }

    /// Makes the verdicts final. No data is touched.
    async fn condemn(&self, report: &mut PruneReport, trims: &BTreeMap<String, Point>) -> Result<()> {
        // One may have been pinned since it was judged.
        let pins = crate::catalog::pins(&self.list(keys::PINS).await?);
        let is_pinned = |verdict: &mut Verdict| pins.get(&verdict.id).is_some_and(|&(_, pinned)| pinned);
        let pinned = report
            .removed
            .extract_if(.., is_pinned)
            .map(|verdict| Verdict { reasons: vec!["pinned".into()], ..verdict });
        report.kept.extend(pinned);
        report.kept.sort_by(|a, b| a.time.cmp(&b.time));

        let tombstones = report.removed.iter().map(|verdict| Key::Tombstone(verdict.id.clone()));
        each(tombstones.collect(), |key| async move { self.stamp(&key).await }).await?;
        for (group, &through) in trims {
            self.stamp(&Key::Trim { group: group.clone(), through }).await?;
        }
        let won = each(report.abandoned.clone(), |id: BackupId| async move {
            Ok(self.abandon(&id).await?.then_some(id))
        });
        report.abandoned = won.await?.into_iter().flatten().collect();
        Ok(())
    }

    /// Changes `survey` as [`condemn`](Self::condemn) would change the repository.
    fn suppose(&self, survey: &mut Survey, report: &PruneReport, trims: BTreeMap<String, Point>) {
        let mut catalog = std::mem::take(&mut survey.timeline.catalog);
        catalog.deleted.extend(report.removed.iter().map(|verdict| (verdict.id.clone(), survey.now)));
        catalog.abandoned.extend(report.abandoned.iter().cloned());
        catalog.trims.extend(trims);
        survey.timeline = self.timeline_of(catalog, &survey.objects);
    }
}

/// How far a backup reaches that holds none of the oplog that `follow` saved. A compaction holds some.
fn unfollowed_end(backup: &BackupSummary) -> Option<Point> {
    backup.own_oplog_end().filter(|_| backup.origin == Origin::Server).max(backup.point)
}

impl PruneReport {
    fn with(self, Swept { freed_bytes, waiting_bytes, locked }: Swept) -> Self {
        Self { freed_bytes: self.freed_bytes + freed_bytes, waiting_bytes, locked, ..self }
    }
}
