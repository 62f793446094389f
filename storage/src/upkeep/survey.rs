//! A listing of every object of a repository, and of the work that runs in it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use tidemark_model::{ErrorKind, Result};

use crate::activity::{BEAT, Running};
use crate::format::keys::{self, Key};
use crate::repository::{Listed, each};
use crate::{BackupId, Repository, Timeline};

/// Work that has missed six heartbeats is considered dead.
pub(super) const SILENCE_MAX: Duration = BEAT.saturating_mul(6);
/// The name recorded for work that removes objects. Unlike other work, it protects none.
pub(super) const PRUNE: &str = "prune";

pub(super) struct Survey {
    /// All but the marker, by key.
    pub objects: Vec<Listed>,
    pub timeline: Timeline,
    pub work: Vec<Work>,
    /// Backups that have a manifest and no outcome, and no sign that they were cut off.
    pub lost_outcomes: BTreeSet<BackupId>,
    /// By the store's clock, if the caller has just recorded its own work.
    pub now: Timestamp,
}

/// One record under `running/`.
pub(super) struct Work {
    pub record: Listed,
    pub running: Running,
}

impl Repository {
    pub(super) async fn survey(&self) -> Result<Survey> {
        // Running work is read before and after the listing, since work that starts or
        // ends meanwhile may use it.
        let mut work = self.work().await?;
        let mut objects = Vec::new();
        // An object is written after those that it refers to, so it is listed before them.
        for prefix in [
            keys::PASSWORDS,
            keys::SEEN,
            keys::AUDIT,
            keys::SCHEDULES,
            keys::RESTORES,
            keys::CHECKPOINTS,
            keys::OPLOG,
            keys::CATALOG,
            keys::BACKUPS,
        ] {
            objects.extend(self.list(prefix).await?);
        }
        work.extend(self.work().await?);
        work.sort_by(|a, b| a.record.info.key.cmp(&b.record.info.key));
        work.dedup_by(|a, b| a.record.key == b.record.key);
        objects.extend(work.iter().map(|work| work.record.clone()));
        objects.sort_unstable_by(|a, b| a.info.key.cmp(&b.info.key));

        let timeline = self.timeline_of(self.catalog_of(&objects).await?, &objects);
        let now = store_time(&work);
        let mut survey = Survey { objects, timeline, work, lost_outcomes: BTreeSet::new(), now };
        for (id, data) in survey.unfinished() {
            let has = |is: fn(&Key) -> bool| data.iter().any(|object| is(&object.key));
            if has(|key| matches!(key, Key::Manifest { .. }))
                && !has(|key| matches!(key, Key::Checkpoint { .. }))
                && !survey.work.iter().any(|work| work.running.backups.contains(&id))
                && !self.exists(&Key::Outcome(id.clone())).await?
            {
                survey.lost_outcomes.insert(id);
            }
        }
        Ok(survey)
    }

    pub(super) async fn work(&self) -> Result<Vec<Work>> {
        let read = each(self.list(keys::RUNNING).await?, |record: Listed| async move {
            let running = match self.read(&record.key).await {
                Err(error) if error.kind() == ErrorKind::Damaged => {
                    Some(Running { work: "unknown work".into(), backups: Vec::new() })
                }
                read => read?,
            };
            Ok(running.map(|running| Work { record, running }))
        });
        Ok(read.await?.into_iter().flatten().collect())
    }

    /// Whether a prune has written a recent heartbeat. The caller must have recorded its own work.
    pub(super) async fn is_being_pruned(&self) -> Result<bool> {
        let work = self.work().await?;
        let now = store_time(&work);
        Ok(work
            .iter()
            .any(|work| work.running.work == PRUNE && !is_older(work.record.info.modified, SILENCE_MAX, now)))
    }
}

impl Survey {
    pub fn under(&self, prefix: &str) -> &[Listed] {
        let from = &self.objects[self.objects.partition_point(|object| object.info.key.as_str() < prefix)..];
        &from[..from.partition_point(|object| object.info.key.starts_with(prefix))]
    }

    pub fn find(&self, key: &Key) -> Option<&Listed> {
        self.under(&key.to_string()).first().filter(|object| object.key == *key)
    }

    pub fn is_deleted(&self, id: &BackupId) -> bool {
        self.timeline.catalog.deleted.contains_key(id)
    }

    /// The backups that should restore: those that are listed, and those that damage hides.
    pub fn expected_backups(&self) -> BTreeSet<BackupId> {
        let catalog = &self.timeline.catalog;
        let all = catalog.published.keys().chain(catalog.lost.keys()).chain(&self.lost_outcomes);
        all.filter(|id| !self.is_deleted(id)).cloned().collect()
    }

    /// The objects of `backups`, and the packs of the other backups that they need.
    pub fn data_of<'a>(&self, backups: impl IntoIterator<Item = &'a BackupId>) -> Vec<&Listed> {
        let backups: BTreeSet<_> = backups.into_iter().collect();
        let needs = backups.iter().flat_map(|id| self.timeline.needs_of(id));
        let others: BTreeSet<_> = needs.filter(|id| !backups.contains(id)).collect();
        let own = backups.iter().flat_map(|id| self.under(&keys::data_of(id)));
        let borrowed = others.into_iter().flat_map(|id| self.under(&keys::data_of(id)));
        own.chain(borrowed.filter(|object| matches!(object.key, Key::Pack { .. }))).collect()
    }

    /// The objects of each backup that has not ended in any way.
    pub fn unfinished(&self) -> BTreeMap<BackupId, Vec<Listed>> {
        let (expected, mut unfinished) = (self.expected_backups(), BTreeMap::<_, Vec<_>>::new());
        // A mirror gets a deleted parent's packs before its tombstone.
        let needed = self.timeline.needed_by_layers();
        for object in &self.objects {
            if let Some(id) = object.key.owner()
                && !(expected.contains(id)
                    || needed.contains(id)
                    || self.is_deleted(id)
                    || self.timeline.catalog.abandoned.contains(id))
            {
                unfinished.entry(id.clone()).or_default().push(object.clone());
            }
        }
        unfinished
    }

    /// The work, other than prunes, with a heartbeat within the last `silence`.
    pub fn live_work(&self, silence: Duration) -> impl Iterator<Item = &Running> {
        let live = self.work.iter().filter(move |work| !self.is_older(work.record.info.modified, silence));
        live.map(|work| &work.running).filter(|running| running.work != PRUNE)
    }

    pub fn is_older(&self, time: Timestamp, age: Duration) -> bool {
        is_older(time, age, self.now)
    }
}

/// The store's clock, as the newest record of work shows it.
fn store_time(work: &[Work]) -> Timestamp {
    work.iter().map(|work| work.record.info.modified).max().unwrap_or_else(Timestamp::now)
}

fn is_older(time: Timestamp, age: Duration, now: Timestamp) -> bool {
    age.is_zero() || time <= earlier_by(now, age)
}

pub(super) fn earlier_by(time: Timestamp, duration: Duration) -> Timestamp {
    time.checked_sub(duration).unwrap_or(Timestamp::MIN)
}
