//! Applying the keep rules, and clearing away what nothing needs.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::Serialize;
use tidemark_model::{Context, Error, Point, Result};

use super::PruneOptions;
use super::last_good::ReadBack;
use super::retention::{InUse, Retention};
use super::survey::{PRUNE, Survey, earlier_by};
use super::sweep::{LockedObject, Swept};
use crate::format::keys::{self, Key};
use crate::repository::each;
use crate::{BackupId, Repository};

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
    /// The name of its deployment, or `import`.
    pub deployment: String,
    /// The time of the backup's state, in RFC 3339.
    pub time: String,
    /// Why it stays or goes, in words for the user.
    pub reasons: Vec<String>,
}

impl Repository {
    pub async fn prune(&self, options: &PruneOptions, context: &Context) -> Result<PruneReport> {
        let activity =
            if options.dry_run { None } else { Some(self.begin_activity(PRUNE, Vec::new()).await) };
        context.phase("pruning", 0);
        let (mut survey, mut report, trims) = self.decide_prune(options, context).await?;
        if options.dry_run {
            self.simulate(&mut survey, &report, trims);
            report.merged_segments = survey.merges(context).iter().map(|run| run.len() as u64).sum();
            return Ok(report.with(self.sweep(&survey, options).await?));
        }
        let timeline = &survey.timeline;
        let write_tombstones = async |report: &mut PruneReport| {
            self.record_implied(timeline, None).await?;
            self.write_tombstones(report, &trims).await
        };
        if write_tombstones(&mut report).await.is_err() {
            // The disk may be full, and what earlier prunes deleted may make room.
            report.freed_bytes = self.sweep(&survey, options).await?.freed_bytes;
            write_tombstones(&mut report).await?;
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

    /// The verdicts, and for each group the point through which oplog is deleted. Every
    /// backup that they rely on has been read back.
    async fn decide_prune(
        &self,
        options: &PruneOptions,
        context: &Context,
    ) -> Result<(Survey, PruneReport, BTreeMap<String, Point>)> {
        let mut read_back = ReadBack { is_dry_run: options.dry_run, ..ReadBack::default() };
        loop {
            let mut survey = read_back.survey(self).await?;
            if options.dry_run {
                survey.now = Timestamp::now();
            }
            survey.refuse_hidden_backups()?;
            let running = survey.live_work(options.silence()).flat_map(|running| running.backups.clone());
            let in_use = InUse {
                running: running.collect(),
                resumable: self.resumable_backups().await?,
                holes: survey.holes(),
            };
            // Use the earlier of the store's clock and ours, so that less expires.
            let retention =
                Retention::decide(&survey.timeline, options, &in_use, survey.now.min(Timestamp::now()));
            let (report, trims) = survey.verdicts(&retention, options);
            let relied_on = survey.relied_on(&retention, &trims);
            let going = report.removed.iter().map(|verdict| verdict.id.clone()).collect();
            if !read_back.read(self, &survey, relied_on, context).await?
                && !read_back.read_oplog(self, &survey, &going, context).await?
            {
                return Ok((survey, report, trims));
            }
        }
    }

    /// Makes the verdicts final. No data is touched.
    async fn write_tombstones(
        &self,
        report: &mut PruneReport,
        trims: &BTreeMap<String, Point>,
    ) -> Result<()> {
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

    /// Changes `survey` as [`write_tombstones`](Self::write_tombstones) would change the repository.
    fn simulate(&self, survey: &mut Survey, report: &PruneReport, trims: BTreeMap<String, Point>) {
        let mut catalog = std::mem::take(&mut survey.timeline.catalog);
        catalog.deleted.extend(report.removed.iter().map(|verdict| (verdict.id.clone(), survey.now)));
        catalog.abandoned.extend(report.abandoned.iter().cloned());
        catalog.trims.extend(trims);
        survey.timeline = self.timeline_of(catalog, &survey.objects);
    }
}

impl Survey {
    /// Refuses to prune while damage hides a backup: it may be the only base of some
    /// oplog, or the only good one.
    fn refuse_hidden_backups(&self) -> Result<()> {
        let mut expected = self.expected_backups().into_iter();
        let Some(id) = expected.find(|id| !self.timeline.catalog.published.contains_key(id)) else {
            return Ok(());
        };
        let outcome = Key::Outcome(id.clone());
        Err(Error::damaged(format!("nothing was pruned, since {outcome} is damaged or missing")).with_hint(
            format!("heal it with `tidemark repair`, or give the backup up with `tidemark delete {id}`"),
        ))
    }

    fn verdicts(
        &self,
        retention: &Retention<'_>,
        options: &PruneOptions,
    ) -> (PruneReport, BTreeMap<String, Point>) {
        let (timeline, mut trims) = (&self.timeline, BTreeMap::<String, Point>::new());
        let mut report = PruneReport { dry_run: options.dry_run, ..PruneReport::default() };
        let segments = timeline.chains.values().flat_map(|chain| &chain.segments);
        let saved = segments.map(|segment| (&segment.track, segment.span.last, 1));
        // Lost oplog expires too, and is then no longer reported as missing.
        let seen = timeline.seen_ends().map(|(track, end)| (track, end, 0));
        for (track, end, count) in saved.chain(seen) {
            if Some(end.point) <= retention.unneeded.get(&track.group).copied().flatten() {
                let through = trims.entry(track.group.clone()).or_default();
                *through = end.point.max(*through);
                report.expired_segments += count;
            }
        }
        for backup in timeline.backups() {
            let verdict = |reasons| Verdict {
                id: backup.id.clone(),
                deployment: timeline.name_of(&backup.group.deployment).into(),
                time: format!("{:.0}", backup.time()),
                reasons,
            };
            match retention.reasons.get(&backup.id) {
                Some(reasons) => report.kept.push(verdict(reasons.clone())),
                None => report.removed.push(verdict(vec!["no rule keeps it".into()])),
            }
        }
        for (id, data) in self.unfinished() {
            let beats =
                self.work.iter().filter(|work| work.running.backups.contains(&id)).map(|work| &work.record);
            if data
                .iter()
                .chain(beats)
                .all(|object| self.is_older(object.info.modified, options.abandon_after))
            {
                report.abandoned.push(id);
            }
        }
        (report, trims)
    }

    /// The backups to read back first: each replacement of a removed backup, and, in deployments that lose
    /// anything, each base of the oplog that has not been read back before.
    fn relied_on(&self, retention: &Retention<'_>, trims: &BTreeMap<String, Point>) -> Vec<BackupId> {
        let timeline = &self.timeline;
        let removed = timeline.backups().iter().filter(|backup| !retention.is_kept(backup));
        let trimmed = trims.keys().filter_map(|token| timeline.groups.get(token));
        let thinned: BTreeSet<_> = removed
            .clone()
            .map(|backup| &backup.group)
            .chain(trimmed)
            .map(|group| &group.deployment)
            .collect();
        let bases = retention.bases.iter().copied();
        let unread =
            bases.filter(|base| thinned.contains(&base.group.deployment) && !timeline.was_read_back(base));
        let replacements = removed.filter_map(|backup| retention.replacement(backup));
        replacements.chain(unread).map(|backup| backup.id.clone()).collect()
    }
}

impl PruneReport {
    fn with(self, Swept { freed_bytes, waiting_bytes, locked }: Swept) -> Self {
        Self { freed_bytes: self.freed_bytes + freed_bytes, waiting_bytes, locked, ..self }
    }
}
