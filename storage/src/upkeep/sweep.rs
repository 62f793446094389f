//! Removing the objects that a tombstone, a trim or a newer object has made useless.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use tidemark_model::{ErrorKind, Point, Result};

use super::PruneOptions;
use super::examine::flaw_in;
use super::survey::Survey;
use crate::damaged::mark_of;
use crate::format::keys::{self, Key};
use crate::repository::{Listed, each};
use crate::segments::Track;
use crate::{BackupId, Repository};

/// How long a superseded check, and the record of a restore that nobody resumed, stay.
const HISTORY: Duration = Duration::from_secs(30 * 86_400);

/// An object that is no longer needed, and that the store protects.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LockedObject {
    /// Its key.
    pub object: String,
    /// Its size.
    pub bytes: u64,
    /// When its lock ends, in RFC 3339; `None` for a hold with no end.
    pub until: Option<String>,
}

#[derive(Default)]
pub(super) struct Swept {
    pub freed_bytes: u64,
    pub waiting_bytes: u64,
    pub locked: Vec<LockedObject>,
}

/// Knows, for one survey, which objects are garbage.
struct GarbageRules<'a> {
    survey: &'a Survey,
    options: &'a PruneOptions,
    in_use: BTreeSet<&'a BackupId>,
    /// Whether some work may use any object.
    all_in_use: bool,
    /// The groups whose oplog some work may read.
    read_groups: HashSet<String>,
    unfinished: BTreeSet<BackupId>,
    /// The backups whose packs a layer needs.
    needed: BTreeSet<&'a BackupId>,
    /// The backups whose packs are needed by a deleted layer that cannot be removed yet.
    awaited: BTreeSet<&'a BackupId>,
    /// Whether damage hides a backup that may be a layer on any other.
    all_awaited: bool,
    /// By group, the newest trim that has waited out the grace period.
    ripe_trims: HashMap<&'a str, Point>,
    last_checks: HashSet<&'a str>,
}

impl Repository {
    /// The caller must have recorded itself as a prune before it took `survey`.
    pub(super) async fn sweep(&self, survey: &Survey, options: &PruneOptions) -> Result<Swept> {
        let rules = self.garbage_rules(survey, options);
        let mut swept = Swept::default();
        let mut garbage = Vec::new();
        for object in &survey.objects {
            match rules.may_go_now(object) {
                Some(true) => garbage.push(object.clone()),
                Some(false) => swept.waiting_bytes += object.info.bytes,
                None => (),
            }
        }
        for (track, chain) in &survey.timeline.chains {
            for (cover, covered) in chain.covers() {
                let is_ripe = survey
                    .find(&cover.key())
                    .is_some_and(|cover| survey.is_older(cover.info.modified, options.grace));
                let covered = covered.iter().filter_map(|segment| survey.find(&segment.key()));
                // Until the merged segment has been read back, the small ones are the only sure copy.
                if is_ripe
                    && !rules.is_read(&track.group)
                    && flaw_in(self.read_checked(&cover.key()).await)?.is_none()
                {
                    garbage.extend(covered.cloned().collect::<Vec<_>>());
                } else {
                    swept.waiting_bytes += covered.map(|object| object.info.bytes).sum::<u64>();
                }
            }
        }
        let removals = each(garbage, |object: Listed| async move {
            Ok((self.remove(&object, options.dry_run).await?, object))
        });
        for (locked, object) in removals.await? {
            match locked {
                Some(locked) => swept.locked.push(locked),
                None => swept.freed_bytes += object.info.bytes,
            }
        }
        Ok(swept)
    }

    async fn remove(&self, Listed { info, .. }: &Listed, dry_run: bool) -> Result<Option<LockedObject>> {
        let locked = |until: Timestamp| LockedObject {
            object: info.key.clone(),
            bytes: info.bytes,
            until: (until < Timestamp::MAX).then(|| format!("{until:.0}")),
        };
        match self.store.locked_until(&info.key).await? {
            Some(until) if until > Timestamp::now() => Ok(Some(locked(until))),
            _ if dry_run => Ok(None),
            _ => match self.store.delete(&info.key).await {
                Err(error) if error.kind() == ErrorKind::Refused => Ok(Some(locked(Timestamp::MAX))),
                deleted => deleted.map(|()| None),
            },
        }
    }

    fn garbage_rules<'a>(&self, survey: &'a Survey, options: &'a PruneOptions) -> GarbageRules<'a> {
        let catalog = &survey.timeline.catalog;
        let in_use: BTreeSet<_> =
            survey.live_work(options.silence()).flat_map(|running| &running.backups).collect();
        let read = in_use.iter().filter_map(|id| catalog.published.get(id));
        let mut ripe_trims = HashMap::new();
        for object in survey.under(keys::CATALOG) {
            if let Key::Trim { group, through } = &object.key
                && survey.is_older(object.info.modified, options.grace)
            {
                // Keys sort by their points.
                ripe_trims.insert(group.as_str(), *through);
            }
        }
        if options.grace.is_zero() {
            ripe_trims.extend(catalog.trims.iter().map(|(group, through)| (group.as_str(), *through)));
        }
        let mut rules = GarbageRules {
            all_in_use: survey.live_work(options.silence()).any(|running| running.backups.is_empty()),
            read_groups: (read.flat_map(|backup| survey.timeline.groups_of(&backup.group.deployment)))
                .map(|group| survey.timeline.token(group))
                .collect(),
            unfinished: survey.unfinished().into_keys().collect(),
            last_checks: catalog.last_checks.values().map(|checked| checked.key.as_str()).collect(),
            needed: survey.timeline.needed_by_layers(),
            awaited: BTreeSet::new(),
            all_awaited: catalog.lost.values().any(Option::is_none)
                || survey.lost_outcomes.iter().any(|id| !catalog.lost.contains_key(id)),
            survey,
            options,
            in_use,
            ripe_trims,
        };
        let waiting =
            catalog.published.values().filter(|layer| rules.deleted_may_go(&layer.id) == Some(false));
        rules.awaited = waiting.flat_map(|layer| &layer.needs).collect();
        rules
    }
}

impl GarbageRules<'_> {
    /// `None` for an object that is needed, and `false` for garbage that must wait.
    fn may_go_now(&self, object: &Listed) -> Option<bool> {
        let Listed { key, info } = object;
        let (survey, catalog) = (self.survey, &self.survey.timeline.catalog);
        let goes_if = |is_garbage: bool| is_garbage.then_some(true);
        match key {
            Key::Checkpoint { backup, .. } if catalog.published.contains_key(backup) => {
                Some(!self.is_used(backup))
            }
            Key::Pack { backup, .. } if self.needed.contains(backup) => None,
            Key::Pack { backup, .. } if self.all_awaited || self.awaited.contains(backup) => {
                self.data_may_go(backup).map(|_| false)
            }
            Key::Pack { backup, .. } | Key::Manifest { backup, .. } | Key::Checkpoint { backup, .. } => {
                self.data_may_go(backup)
            }
            // The tombstone takes over as what keeps the backup from being published.
            Key::Outcome(backup) => self.deleted_may_go(backup),
            Key::SeenBackup(backup) => goes_if(survey.is_deleted(backup)),
            Key::SeenOplog { group, set, through } => {
                let track = Track { group: group.clone(), set: set.clone() };
                goes_if(catalog.is_trimmed(group, through.point) || survey.is_seen_later(&track, *through))
            }
            Key::Pin { backup, serial, pinned } => {
                goes_if(survey.is_deleted(backup) || catalog.pins.get(backup) > Some(&(*serial, *pinned)))
            }
            Key::Segment { .. } if survey.is_replaced(object) => Some(true),
            Key::Damaged { group, set, span, .. } => {
                let segment = Key::Segment { group: group.clone(), set: set.clone(), span: *span };
                goes_if(survey.find(&segment).and_then(mark_of).as_ref() != Some(key))
            }
            Key::Segment { group, span, .. } => self.trimmed_may_go(group, span.last.point),
            Key::Start { group, after, .. } => self.trimmed_may_go(group, after.point),
            Key::Trim { group, through } => goes_if(self.ripe_trims.get(group.as_str()) > Some(through)),
            Key::Check(_) => goes_if(
                survey.is_older(info.modified, HISTORY) && !self.last_checks.contains(info.key.as_str()),
            ),
            Key::Writes { name, has_ended } => {
                goes_if(survey.timeline.is_writes_record_spent(name, *has_ended))
            }
            Key::Restore { .. } => goes_if(survey.is_older(info.modified, HISTORY)),
            Key::Password(name) => goes_if(survey.find(&Key::RemovedPassword(name.clone())).is_some()),
            Key::Running { .. } => {
                let work = survey.work.iter().find(|work| work.record.key == *key)?;
                // Keep the record: it shows that an unfinished backup was interrupted,
                // and did not lose its outcome.
                let is_witness = work.running.backups.iter().any(|id| self.unfinished.contains(id));
                goes_if(
                    info.modified < survey.now
                        && survey.is_older(info.modified, self.options.silence())
                        && !is_witness,
                )
            }
            Key::Audit { .. }
            | Key::Schedules { .. }
            | Key::Deployment { .. }
            | Key::Group(_)
            | Key::Marker
            | Key::RemovedPassword(_)
            | Key::Tombstone(_)
            | Key::Break { .. }
            | Key::Index(_) => None,
        }
    }

    fn data_may_go(&self, backup: &BackupId) -> Option<bool> {
        let is_abandoned = self.survey.timeline.catalog.abandoned.contains(backup);
        self.deleted_may_go(backup).or_else(|| is_abandoned.then(|| !self.is_used(backup)))
    }

    fn deleted_may_go(&self, backup: &BackupId) -> Option<bool> {
        let deleted = self.survey.timeline.catalog.deleted.get(backup)?;
        Some(self.survey.is_older(*deleted, self.options.grace) && !self.is_used(backup))
    }

    fn trimmed_may_go(&self, group: &str, end: Point) -> Option<bool> {
        let is_ripe = self.ripe_trims.get(group) >= Some(&end);
        self.survey.timeline.catalog.is_trimmed(group, end).then(|| is_ripe && !self.is_read(group))
    }

    fn is_used(&self, backup: &BackupId) -> bool {
        self.all_in_use || self.in_use.contains(backup)
    }

    fn is_read(&self, group: &str) -> bool {
        self.all_in_use || self.read_groups.contains(group)
    }
}
