//! The one rule for which state a request means. Where two could be meant, it refuses.

use std::collections::BTreeSet;

use tidemark_model::{Error, Moment, Point, Result, Selection};

use super::{Request, Timeline, Wanted, refusals};
use crate::{BackupSummary, DeploymentRecord, Group, Origin};

impl Timeline {
    /// The base and the point of the wanted state of `needed`. Only a base with no point gives none.
    pub(super) fn choose<'a>(
        &'a self,
        wanted: &Wanted,
        needed: &'a Selection,
    ) -> Result<(&'a BackupSummary, Option<Point>)> {
        let point = wanted.to.and_then(Moment::point);
        let second = if let Some(Moment::Second(second)) = wanted.to { Some(second) } else { None };
        let request =
            self.request(wanted, needed, second.map(|second| Point::new(second, u32::MAX)).or(point))?;
        match (&wanted.backup, wanted.to, &request.bases[..]) {
            (Some(_), None, [base]) => Ok((base, base.point)),
            _ => request.state_at(point).or_else(|refusal| request.backup_in(second).ok_or(refusal)),
        }
    }

    /// Decides which deployment is meant, at `point` or else now.
    pub(super) fn request<'a>(
        &'a self,
        wanted: &Wanted,
        needed: &'a Selection,
        point: Option<Point>,
    ) -> Result<Request<'a>> {
        let named = wanted.deployment.as_deref().map(|name| self.deployment_named(name)).transpose()?;
        if let Some(id) = &wanted.backup {
            let base = self.backup(id)?;
            return match named.filter(|named| named.id != base.group.deployment) {
                Some(named) => Err(refusals::of_another(base, self.name_of(&base.group.deployment), named)),
                None => Ok(self.request_from(base, needed)),
            };
        }
        if let Some(named) = named {
            return Ok(self.request_to(&named.id, needed));
        }
        let stored: Vec<_> = self
            .deployments
            .iter()
            .filter(|known| {
                self.extent(&known.id).is_some()
                    || self.lost_of(&known.id).next().is_some()
                    || self.groups_of(&known.id).any(|group| self.was_followed(group))
            })
            .collect();
        let current: Vec<_> = stored.iter().copied().filter(|known| !known.retired).collect();
        let could_answer = |known: &&DeploymentRecord| {
            let began = self.extent(&known.id).map(|(first, _)| first);
            self.holds_some_of(&known.id, needed) && point.is_none_or(|point| began <= Some(point))
        };
        let answering: Vec<_> = current.iter().copied().filter(could_answer).collect();
        let imports: Vec<_> = self.backups.iter().filter(|backup| backup.origin == Origin::Import).collect();
        match (&answering[..], &current[..], &stored[..], &imports[..]) {
            ([only], ..) | ([], [only], ..) => Ok(self.request_to(&only.id, needed)),
            ([], [], [], [older @ .., newest]) if self.is_last_import(newest, older) => {
                Ok(self.request_from(newest, needed))
            }
            ([], [], [], []) => Err(self.damage().into_iter().next().unwrap_or_else(refusals::no_backup)),
            ([], [], [], _) => Err(refusals::several_imports(&imports)),
            ([], [], ..) => Err(refusals::only_retired(self, &stored)),
            ([], ..) => Err(refusals::several_deployments(self, &current)),
            _ => Err(refusals::several_deployments(self, &answering)),
        }
    }

    pub(super) fn request_to<'a>(&'a self, deployment: &'a str, needed: &'a Selection) -> Request<'a> {
        let bases = self.backups_of(deployment).filter(|backup| backup.group.selection.overlaps(&[needed]));
        Request { timeline: self, deployment, need: vec![needed], bases: bases.collect() }
    }

    /// Naming a backup chooses its selection too.
    fn request_from<'a>(&'a self, base: &'a BackupSummary, needed: &'a Selection) -> Request<'a> {
        let need = vec![needed, &base.group.selection];
        Request { timeline: self, deployment: &base.group.deployment, need, bases: vec![base] }
    }

    /// Whether `import` is known to be newer than `others`. Only dated imports compare, since the time of an
    /// import says nothing of when its dump was made.
    fn is_last_import(&self, import: &BackupSummary, others: &[&BackupSummary]) -> bool {
        let is_dated = |import: &BackupSummary| import.taken.is_some() || import.point.is_some();
        let is_older = |other: &&BackupSummary| {
            is_dated(import)
                && is_dated(other)
                && other.position() < import.position()
                && self.stands_in(import, other)
        };
        self.catalog.lost.is_empty() && others.iter().all(is_older)
    }

    /// Whether the group has saved oplog, or had some that is lost and was not pruned.
    fn was_followed(&self, group: &Group) -> bool {
        let token = self.token(group);
        self.has_oplog(group)
            || self
                .seen_ends()
                .any(|(track, end)| track.group == token && !self.catalog.is_trimmed(&token, end.point))
    }

    fn holds_some_of(&self, deployment: &str, needed: &Selection) -> bool {
        let followed = self.groups_of(deployment).filter(|group| self.was_followed(group));
        let backups = self.backups_of(deployment).chain(self.lost_of(deployment));
        backups.map(|backup| &backup.group).chain(followed).any(|group| group.selection.overlaps(&[needed]))
    }

    /// The backups whose outcome is damaged or missing.
    pub(crate) fn lost_of<'a>(&'a self, deployment: &str) -> impl Iterator<Item = &'a BackupSummary> {
        self.catalog.lost.values().flatten().filter(move |backup| backup.group.deployment == deployment)
    }
}

impl<'a> Request<'a> {
    /// At `point`, or else the newest state that is known to have existed.
    pub fn state_at(&self, point: Option<Point>) -> Result<(&'a BackupSummary, Option<Point>)> {
        let Some(target) = point.or_else(|| self.newest()) else { return Err(refusals::nothing_held(self)) };
        let giving =
            self.complete_at(target).into_iter().filter(|base| self.gives(base, target, point.is_none()));
        // Prefer the strongest, then the newest, which needs the least oplog. One that
        // failed a check comes last.
        let best = giving.max_by_key(|base| {
            (self.timeline.is_good(base), base.consistency, base.point, base.has_users, base.rank())
        });
        let best = best.ok_or_else(|| refusals::not_given(self, target, point.is_none()))?;
        if point.is_none() {
            self.check_is_latest(best)?;
        }
        Ok((best, best.point.map(|_| target)))
    }

    /// The state of the first backup that a listing dates to `second`, if there is no doubt which that is.
    fn backup_in(&self, second: Option<u32>) -> Option<(&'a BackupSummary, Option<Point>)> {
        let second = i64::from(second?);
        let mut dated = self.bases.iter().filter(|base| base.time().as_second() == second);
        let first = *dated.next()?;
        if first.point.is_some() {
            return self.state_at(first.point).ok();
        }
        let is_complete = self.complete_at(first.position()).iter().any(|base| base.id == first.id);
        (is_complete && dated.next().is_none()).then_some((first, None))
    }

    fn check_is_latest(&self, best: &BackupSummary) -> Result<(), Error> {
        // A lost backup with no summary can be dated only by its id.
        let mut unknown = self.timeline.catalog.lost.iter().filter(|(_, summary)| summary.is_none());
        if let Some((id, _)) = unknown.next_back().filter(|(id, _)| **id > best.id) {
            return Err(refusals::lost_backup(self, id, best));
        }
        let exact = self.bases.iter().rfind(|base| base.point.is_some());
        match exact.filter(|_| best.point.is_none()) {
            Some(exact) => Err(refusals::inexact(self, best, exact)),
            None => Ok(()),
        }
    }

    /// Every backup that has some of the needed collections, the lost ones too.
    pub fn known_backups(&self) -> impl Iterator<Item = &'a BackupSummary> {
        let all = self.timeline.backups_of(self.deployment).chain(self.timeline.lost_of(self.deployment));
        all.filter(|backup| backup.group.selection.overlaps(&self.need))
    }

    /// The position of the newest state that a backup or the oplog shows, whether or not it can be restored.
    pub fn newest(&self) -> Option<Point> {
        let timeline = self.timeline;
        let backups = self.known_backups().collect::<Vec<_>>();
        let ends = backups.iter().map(|backup| self.end_of(backup));
        let held: BTreeSet<_> = backups.iter().map(|backup| &backup.group.selection).collect();
        let matters = |selection: &Selection| {
            held.iter().any(|held| selection.overlaps(&[&self.need[..], &[held]].concat()))
        };
        let groups = timeline.groups_of(self.deployment).filter(|group| matters(&group.selection));
        // Oplog whose group record is lost may belong to any deployment.
        let strays = timeline
            .chains
            .keys()
            .map(|track| &track.group)
            .filter(|token| !timeline.groups.contains_key(*token));
        let is_import = backups.iter().all(|backup| backup.origin == Origin::Import);
        let tokens: Vec<_> =
            groups.map(|group| timeline.token(group)).chain(strays.filter(|_| !is_import).cloned()).collect();
        let base =
            backups.iter().copied().filter(|backup| backup.is_base()).max_by_key(|backup| backup.point);
        ends.max().map(|end| end.max(timeline.oplog_end(&tokens, base).unwrap_or(end)))
    }

    /// The position of the last state that can be restored from `backup`.
    pub fn end_of(&self, backup: &BackupSummary) -> Point {
        self.timeline.range_for(backup, &self.need).map_or(backup.position(), |range| range.to)
    }

    /// The bases that hold every needed collection that any backup up to `target` holds.
    pub fn complete_at(&self, target: Point) -> Vec<&'a BackupSummary> {
        let earlier = self.known_backups().filter(|backup| backup.position() <= target);
        let held: BTreeSet<_> = earlier.map(|backup| &backup.group.selection).collect();
        let is_complete = |base: &&BackupSummary| {
            held.iter().all(|held| base.group.selection.covers_shared(&[&self.need[..], &[held]].concat()))
        };
        self.bases.iter().copied().filter(is_complete).collect()
    }

    /// Whether `base` can restore `target`. A backup with no point can serve only a
    /// request for the latest state.
    pub fn gives(&self, base: &BackupSummary, target: Point, is_latest: bool) -> bool {
        match self.timeline.range_for(base, &self.need) {
            Some(range) => range.contains(target),
            None => is_latest && base.position() == target,
        }
    }

    /// The base and position of the newest state that can be restored with all needed collections.
    pub fn last_reachable(&self) -> Option<(&'a BackupSummary, Point)> {
        let ends = self.bases.iter().map(|&base| (base, self.end_of(base)));
        let mut ends: Vec<_> = ends.collect();
        ends.sort_by_key(|&(base, end)| (end, base.point));
        ends.into_iter().rfind(|&(base, end)| self.complete_at(end).iter().any(|other| other.id == base.id))
    }
}
