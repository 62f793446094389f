//! A backup is deleted only after the one that replaces it has been read back whole.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use tidemark_model::{Context, Error, ErrorKind, Result};

use super::examine::{Scope, flaw_in};
use super::survey::Survey;
use crate::damaged::mark_of;
use crate::format::keys::Key;
use crate::{BackupId, BackupSummary, Repository, Timeline};

/// What this command has found by reading backups. It counts even where it cannot be recorded.
#[derive(Default)]
pub(super) struct ReadBack {
    /// The damage of each, if any.
    pub found: BTreeMap<BackupId, Option<Error>>,
    /// The keys of the segments that were read, and the marks of the damaged ones.
    pub segments: BTreeMap<String, Option<Key>>,
    /// Only check that the objects are there, and record nothing.
    pub is_dry_run: bool,
}

impl ReadBack {
    /// A fresh survey, with what has been found.
    pub async fn survey(&self, repository: &Repository) -> Result<Survey> {
        let mut survey = repository.survey().await?;
        for (id, damage) in &self.found {
            survey.timeline.catalog.set_verified(id, damage.is_none());
        }
        let marks: Vec<_> = self.segments.values().flatten().map(Key::to_string).collect();
        if !marks.is_empty() {
            let mut catalog = std::mem::take(&mut survey.timeline.catalog);
            catalog.damage_marks.extend(marks);
            survey.timeline = repository.timeline_of(catalog, &survey.objects);
        }
        Ok(survey)
    }

    /// Reads the oplog that will carry an older base to the point of each of `going`. Returns
    /// as [`read`](Self::read).
    pub async fn read_oplog(
        &mut self,
        repository: &Repository,
        survey: &Survey,
        going: &BTreeSet<BackupId>,
        context: &Context,
    ) -> Result<bool> {
        let timeline = &survey.timeline;
        let segments = going
            .iter()
            .filter_map(|id| timeline.backup(id).ok())
            .flat_map(|backup| timeline.oplog_up_to(backup, going));
        let mut others = Vec::new();
        for object in segments.filter_map(|segment| survey.find(&segment.key())) {
            if !self.is_dry_run && !self.segments.contains_key(&object.info.key) {
                self.segments.insert(object.info.key.clone(), None);
                others.push(object.clone());
            }
        }
        if others.is_empty() {
            return Ok(false);
        }
        for flaw in repository.examine(survey, &Scope { backups: BTreeSet::new(), others }, context).await? {
            context.warn(&flaw.error);
            self.segments.insert(flaw.key.to_string(), survey.find(&flaw.key).and_then(mark_of));
        }
        Ok(true)
    }

    /// Reads those of `ids` that it has not yet. Returns whether there were any: the caller must then
    /// decide again from a fresh survey, since one may have failed, and reading takes long.
    pub async fn read(
        &mut self,
        repository: &Repository,
        survey: &Survey,
        ids: impl IntoIterator<Item = BackupId>,
        context: &Context,
    ) -> Result<bool> {
        let unread: BTreeSet<_> = ids.into_iter().filter(|id| !self.found.contains_key(id)).collect();
        for id in &unread {
            let read = match self.is_dry_run {
                true => repository.missing_object(id).await,
                false => repository.read_back(survey, id, context).await,
            };
            let damage = match read {
                // The store has archived it: it is not damaged, but cannot take another's place.
                Err(error) if error.kind() == ErrorKind::Refused => Some(error),
                read => read?,
            };
            if let Some(damage) = &damage {
                context.warn(format!(
                    "backup {id} in {} does not count as good: {damage}",
                    repository.location()
                ));
            }
            self.found.insert(id.clone(), damage);
        }
        Ok(!unread.is_empty())
    }
}

impl Repository {
    async fn read_back(&self, survey: &Survey, id: &BackupId, context: &Context) -> Result<Option<Error>> {
        let started = Instant::now();
        let scope = Scope { backups: [id.clone()].into(), others: Vec::new() };
        let mut flaws = self.examine(survey, &scope, context).await?;
        flaws.retain(|flaw| flaw.backups.contains(id));
        let damage = flaws.first().map(|flaw| flaw.error.clone());
        self.record_verified(&scope.backups, &self.problems(survey, flaws), started, context).await;
        Ok(damage)
    }

    async fn missing_object(&self, id: &BackupId) -> Result<Option<Error>> {
        flaw_in(match self.packs_of(id).await.1 {
            Ok(packs) => self.check_present(packs.iter().flat_map(|pack| &pack.frames)).await,
            Err(error) => Err(error),
        })
    }
}

/// The good backup that takes the place of `backup` once all of `going` are gone; or else what
/// would be lost with it.
pub(super) fn replacement<'a>(
    timeline: &'a Timeline,
    backup: &BackupSummary,
    going: &BTreeSet<BackupId>,
    resumable: &BTreeSet<BackupId>,
    now: jiff::Timestamp,
) -> Result<&'a BackupSummary, String> {
    if resumable.contains(&backup.id) {
        return Err("an unfinished restore needs it".into());
    }
    if let Some(next) = timeline.shrunk_successor(backup, now) {
        return Err(format!("the backup after it, {}, has under half its documents", next.id));
    }
    let stays = |other: &&BackupSummary| !going.contains(&other.id) && timeline.is_good(other);
    let others: Vec<_> =
        timeline.backups().iter().filter(stays).filter(|other| timeline.stands_in(other, backup)).collect();
    if others.is_empty() {
        let name = timeline.name_of(&backup.group.deployment);
        let selection = &backup.group.selection;
        return Err(format!("no other good backup of {name} holds {selection} and is as strong"));
    }
    let followed = timeline.groups_of(&backup.group.deployment).filter(|_| timeline.is_current(backup));
    let own = &backup.group.selection;
    let ends: Vec<_> = followed
        .filter(|group| own.overlaps(&[&group.selection]))
        .filter_map(|group| Some((timeline.continued_from(backup, group)?, [own, &group.selection])))
        .collect();
    let reaches_as_far = |other: &&BackupSummary| {
        ends.iter().all(|(end, need)| timeline.range_for(other, need).is_some_and(|range| range.to >= *end))
    };
    others.into_iter().rfind(reaches_as_far).ok_or_else(|| "the saved oplog has no other base".into())
}
