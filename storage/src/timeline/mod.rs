//! What a repository can restore, and which state counts. Once it is read, nothing here does I/O.
//!
//! [`Timeline::plan`] answers every request for a state. Retention, `status`, `log` and `follow` are
//! built on its parts: how far oplog carries a backup, and which backup can stand in for which.

pub(crate) mod chain;
mod choice;
mod following;
mod layers;
mod plan;
mod protection;
mod ranges;
mod refusals;
mod standing;
mod watch;
mod writes;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::SignedDuration;
use tidemark_model::{Error, OpTime, Point, Result, Selection};

use self::chain::Chain;
pub use self::following::Unsaved;
pub use self::plan::{Plan, Wanted};
pub use self::protection::Protection;
pub use self::ranges::Range;
pub(crate) use self::ranges::merged;
pub use self::watch::TimelineWatch;
use crate::catalog::Catalog;
use crate::deployment_record::{IMPORT, unique_name};
use crate::format::cipher::Secrets;
use crate::format::keys::{self, Key};
use crate::outcome::no_backup;
use crate::repository::Listed;
use crate::segments::Track;
use crate::{
    BackupId, BackupSummary, CheckKind, DeploymentRecord, Group, LastCheck, Origin, Repository, SegmentRef,
};

/// A larger difference between two clocks means that one of them is wrong.
const CLOCK_SKEW_MAX: SignedDuration = SignedDuration::from_hours(1);

/// A repository's backups and saved oplog, as they were when it was read.
pub struct Timeline {
    backups: Vec<BackupSummary>,
    deployments: Vec<DeploymentRecord>,
    /// By their tokens.
    pub(crate) groups: BTreeMap<String, Group>,
    tokens: BTreeMap<Group, String>,
    pub(crate) catalog: Catalog,
    pub(crate) chains: BTreeMap<Track, Chain>,
    /// The segments that are in no chain, since a check found them damaged.
    pub(crate) damaged: Vec<SegmentRef>,
    secrets: Arc<Secrets>,
}

impl Repository {
    pub async fn timeline(&self) -> Result<Timeline> {
        // List in the reverse order of writing, so that a concurrent write never makes an object look lost.
        let mut listed = Vec::new();
        for prefix in [keys::SEEN, keys::OPLOG, keys::CATALOG] {
            listed.extend(self.list(prefix).await?);
        }
        Ok(self.timeline_of(self.catalog_of(&listed).await?, &listed))
    }

    /// Lists in one round trip, for a writer. An object that is being stored meanwhile can look lost.
    pub(crate) async fn quick_timeline(&self) -> Result<Timeline> {
        let listed = futures::future::try_join_all(
            [keys::SEEN, keys::OPLOG, keys::CATALOG].map(|prefix| self.list(prefix)),
        );
        let listed = listed.await?.concat();
        Ok(self.timeline_of(self.catalog_of(&listed).await?, &listed))
    }

    pub(crate) fn timeline_of(&self, catalog: Catalog, listed: &[Listed]) -> Timeline {
        let backups = in_order(&catalog);
        let deployments = all_deployments(&catalog, &backups);
        let mut tracks = BTreeMap::<Track, Vec<SegmentRef>>::new();
        let mut damaged = Vec::new();
        for (object, segment) in listed.iter().filter_map(|object| Some((object, SegmentRef::of(object)?))) {
            match (
                catalog.is_trimmed(&segment.track.group, segment.span.last.point),
                catalog.is_marked(object),
            ) {
                (true, _) => {}
                (false, true) => damaged.push(segment),
                (false, false) => tracks.entry(segment.track.clone()).or_default().push(segment),
            }
        }
        // Format 1 did not record groups: those of its backups and of everything can be worked out.
        let everything = deployments.iter().map(|known| Group::of(&known.id, &Selection::default()));
        let of_backups = catalog.published.values().chain(catalog.lost.values().flatten());
        let known = of_backups.map(|backup| &backup.group).chain(catalog.groups.values());
        let known: BTreeSet<_> = known.cloned().chain(everything).collect();
        let tokens: BTreeMap<_, _> =
            known.into_iter().map(|group| (group.clone(), group.token(&self.secrets))).collect();
        Timeline {
            backups,
            deployments,
            groups: tokens.iter().map(|(group, token)| (token.clone(), group.clone())).collect(),
            tokens,
            catalog,
            chains: tracks.into_iter().map(|(track, segments)| (track, Chain::new(segments))).collect(),
            damaged,
            secrets: Arc::clone(&self.secrets),
        }
    }
}

/// The live backups, oldest first. One whose date cannot be right gets the time at which it was stored.
fn in_order(catalog: &Catalog) -> Vec<BackupSummary> {
    let live = catalog.published.values().filter(|backup| !catalog.deleted.contains_key(&backup.id));
    let mut backups: Vec<BackupSummary> = live.cloned().collect();
    let stored = |backup: &BackupSummary| catalog.stored.get(&backup.id).copied();
    for backup in &mut backups {
        let is_ahead = |stored: &jiff::Timestamp| backup.time().duration_since(*stored) > CLOCK_SKEW_MAX;
        backup.head.taken = stored(backup).filter(is_ahead).or(backup.taken);
    }
    backups.sort_by(|a, b| a.rank().cmp(&b.rank()));
    let mut previous = BTreeMap::new();
    for backup in backups.iter_mut().filter(|backup| backup.order.is_some()) {
        let before = previous.insert(backup.group.deployment.clone(), backup.time());
        if before.is_some_and(|before| before.duration_since(backup.time()) > CLOCK_SKEW_MAX) {
            backup.head.taken = stored(backup).or(backup.taken);
            previous.insert(backup.group.deployment.clone(), backup.time());
        }
    }
    backups
}

impl Timeline {
    /// The published backups that are not deleted, oldest first.
    pub fn backups(&self) -> &[BackupSummary] {
        &self.backups
    }

    pub fn backups_of<'a>(
        &'a self,
        deployment: &str,
    ) -> impl DoubleEndedIterator<Item = &'a BackupSummary> + Clone {
        self.backups.iter().filter(move |backup| backup.group.deployment == deployment)
    }

    /// One of [`backups`](Self::backups), or an error that says why it is not among them.
    pub fn backup(&self, id: &BackupId) -> Result<&BackupSummary> {
        self.backups.iter().find(|backup| backup.id == *id).ok_or_else(|| {
            self.outcome_damage(id).unwrap_or_else(|| no_backup(id, self.catalog.deleted.contains_key(id)))
        })
    }

    /// The damage that hides a published backup, if there is any.
    fn outcome_damage(&self, id: &BackupId) -> Option<Error> {
        let outcome = Key::Outcome(id.clone());
        let damaged = self.catalog.unreadable.iter().find(|(key, _)| *key == outcome);
        let damage =
            || damaged.map_or_else(|| crate::repository::missing(&outcome), |(_, error)| error.clone());
        self.catalog.lost.contains_key(id).then(damage)
    }

    /// Oldest first.
    pub fn deployments(&self) -> &[DeploymentRecord] {
        &self.deployments
    }

    pub fn deployment(&self, id: &str) -> Option<&DeploymentRecord> {
        self.deployments.iter().find(|known| known.id == id)
    }

    pub fn deployment_named(&self, name: &str) -> Result<&DeploymentRecord> {
        let found = self.deployments.iter().find(|known| known.name == name);
        found.ok_or_else(|| refusals::unknown_deployment(name, &self.deployments))
    }

    /// The name of the deployment with this id. An import belongs to none.
    pub fn name_of(&self, id: &str) -> &str {
        self.deployment(id).map_or(IMPORT, |known| &known.name)
    }

    pub(crate) fn add_deployment(&mut self, deployment: DeploymentRecord) {
        self.deployments.retain(|known| known.id != deployment.id);
        self.deployments.push(deployment);
    }

    /// Whether a backup is of a deployment that still counts.
    pub(crate) fn is_current(&self, backup: &BackupSummary) -> bool {
        backup.origin != Origin::Import
            && self.deployment(&backup.group.deployment).is_some_and(|known| !known.retired)
    }

    /// The first and the last moment of which the repository has anything from a deployment.
    pub fn extent(&self, deployment: &str) -> Option<(Point, Point)> {
        let tokens: Vec<_> = self.groups_of(deployment).map(|group| self.token(group)).collect();
        let chains = self.chains.iter().filter(|(track, _)| tokens.contains(&track.group));
        let stretches = chains.flat_map(|(_, chain)| &chain.stretches);
        let ends = stretches.flat_map(|stretch| [stretch.after.point, stretch.settled.point]);
        let points = ends.chain(self.backups_of(deployment).map(BackupSummary::position));
        points.clone().min().zip(points.max())
    }

    /// The position for a standalone's backup taken at `time`: after all others, even if the clock went back.
    pub fn position_after(&self, deployment: &str, time: jiff::Timestamp) -> Point {
        let newest = self.extent(deployment).map_or(Point::MIN, |(_, last)| last.next());
        crate::point_at(time).max(newest)
    }

    pub fn is_pinned(&self, id: &BackupId) -> bool {
        self.catalog.pins.get(id).is_some_and(|&(_, pinned)| pinned)
    }

    pub fn last_check(&self, id: &BackupId, kind: CheckKind) -> Option<&LastCheck> {
        self.catalog.last_checks.get(&(id.clone(), kind)).map(|checked| &checked.last)
    }

    /// Damage that was met in the catalog. It may hide backups.
    pub fn damage(&self) -> Vec<Error> {
        let is_other =
            |(key, _): &&(Key, Error)| !matches!(key, Key::Outcome(id) if self.catalog.lost.contains_key(id));
        let others = self.catalog.unreadable.iter().filter(is_other).map(|(_, error)| error.clone());
        self.catalog.lost.keys().filter_map(|id| self.outcome_damage(id)).chain(others).collect()
    }

    pub(crate) fn groups_of<'a>(&'a self, deployment: &str) -> impl Iterator<Item = &'a Group> + Clone {
        self.tokens.keys().filter(move |group| group.deployment == deployment)
    }

    pub(crate) fn token(&self, group: &Group) -> String {
        self.tokens.get(group).cloned().unwrap_or_else(|| group.token(&self.secrets))
    }

    pub(crate) fn track(&self, group: &Group, set: &str) -> Track {
        Track { group: self.token(group), set: self.secrets.token(set.as_bytes()) }
    }

    /// Where oplog is known to have been saved through, though it may be lost or damaged.
    pub(crate) fn seen_ends(&self) -> impl Iterator<Item = (&Track, OpTime)> {
        let seen =
            self.catalog.seen.iter().flat_map(|(track, seen)| seen.iter().map(move |&end| (track, end)));
        seen.chain(self.damaged.iter().map(|segment| (&segment.track, segment.span.settled)))
    }

    /// Whether sound segments hold all that a damaged one did.
    pub(crate) fn is_saved_again(&self, damaged: &SegmentRef) -> bool {
        let mut stretches = self.chains.get(&damaged.track).into_iter().flat_map(|chain| &chain.stretches);
        stretches.any(|stretch| chain::covers(stretch, &damaged.span))
    }

    pub(crate) fn chain(&self, group: &Group, set: &str) -> Option<&Chain> {
        self.chains.get(&self.track(group, set))
    }
}

/// A request, narrowed to one deployment.
struct Request<'a> {
    timeline: &'a Timeline,
    /// Its id.
    deployment: &'a str,
    /// The collections in question are in all of these.
    need: Vec<&'a Selection>,
    /// The backups that may answer, oldest first.
    bases: Vec<&'a BackupSummary>,
}

/// Oldest first. One that has backups and no record is named by their label.
fn all_deployments(catalog: &Catalog, backups: &[BackupSummary]) -> Vec<DeploymentRecord> {
    let mut recorded: Vec<_> = catalog.deployments.values().map(|(_, record)| record).collect();
    recorded.sort_by_key(|record| (record.number, &record.id));
    let mut all = Vec::new();
    for record in recorded {
        // Two writers can take one name at the same moment.
        all.push(DeploymentRecord { name: unique_name(&record.name, &all), ..record.clone() });
    }
    let labelled = backups.iter().filter(|backup| backup.origin != Origin::Import);
    let labelled = labelled.map(|backup| (&backup.group.deployment, backup.label.as_str()));
    let unlabelled = catalog.groups.values().map(|group| (&group.deployment, ""));
    for (id, label) in labelled.chain(unlabelled) {
        if all.iter().all(|known| known.id != *id) {
            all.push(DeploymentRecord::new(id.clone(), id.clone(), label, &all));
        }
    }
    all
}
