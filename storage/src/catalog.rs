//! Everything under `catalog/`, read with one listing and an index of what was read before.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::{Deserialize, Serialize};
use tidemark_model::{Break, Error, ErrorKind, OpTime, Point, Result};

use crate::damaged::mark_of;
use crate::format::keys::{self, Key};
use crate::format::object;
use crate::outcome::Outcome;
use crate::repository::{Listed, damage, each};
use crate::segments::Track;
use crate::{
    BackupId, BackupSummary, Check, CheckKind, DeploymentRecord, Group, LastCheck, Repository, WriteStretch,
};

/// A new index is written once this many records are not in the last one.
const UNINDEXED_MAX: usize = 8;
/// An index by an older release lacks the fields that that release does not know, and is not used.
const INDEX_VERSION: u32 = 2;

/// A copy of the catalog's records. Only what a listing confirms is taken from it.
#[derive(Default, Serialize, Deserialize)]
struct Index {
    #[serde(default)]
    version: u32,
    records: Vec<Record>,
    last_checks: Vec<Checked>,
}

#[derive(Default, Serialize, Deserialize)]
struct Record {
    key: String,
    /// The object's length, to detect the only case in which a record is replaced: see `copy`.
    bytes: u64,
    /// None of these is set for a check or an abandoned backup.
    backup: Option<BackupSummary>,
    oplog_break: Option<Break>,
    deployment: Option<DeploymentRecord>,
    group: Option<Group>,
    writes: Option<WriteStretch>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Checked {
    backup: BackupId,
    kind: CheckKind,
    /// The key of the check's record.
    pub key: String,
    pub last: LastCheck,
}

#[derive(Clone, Default)]
pub(crate) struct Catalog {
    /// Deleted ones too, until their data is gone.
    pub published: BTreeMap<BackupId, BackupSummary>,
    /// When each of those was written, by the store's clock.
    pub stored: BTreeMap<BackupId, jiff::Timestamp>,
    /// Published and not deleted, with an outcome that is damaged or missing; and what each was, if known.
    pub lost: BTreeMap<BackupId, Option<BackupSummary>>,
    pub abandoned: BTreeSet<BackupId>,
    /// When each tombstone was written, by the store's clock.
    pub deleted: BTreeMap<BackupId, jiff::Timestamp>,
    /// The newest change of each pin: its serial, and whether it is on.
    pub pins: BTreeMap<BackupId, (u64, bool)>,
    /// By group.
    pub breaks: HashMap<String, Vec<Break>>,
    pub trims: HashMap<String, Point>,
    /// By token, the newest record of each and its serial.
    pub deployments: BTreeMap<String, (u64, DeploymentRecord)>,
    /// By token.
    pub groups: BTreeMap<String, Group>,
    /// By name, the later record of each.
    pub writes: BTreeMap<String, WriteStretch>,
    /// The records of restores and rewinds, by name. The end record replaces the start record.
    pub seen: BTreeMap<Track, BTreeSet<OpTime>>,
    /// The keys of the marks on damaged segments.
    pub damage_marks: BTreeSet<String>,
    pub last_checks: BTreeMap<(BackupId, CheckKind), Checked>,
    pub unreadable: Vec<(Key, Error)>,
}

impl Catalog {
    /// Whether a prune has given up the group's oplog through `point`.
    pub fn is_trimmed(&self, group: &str, point: Point) -> bool {
        self.trims.get(group).is_some_and(|&through| point <= through)
    }

    /// Whether a check has found this segment damaged.
    pub fn is_marked(&self, segment: &Listed) -> bool {
        !self.damage_marks.is_empty()
            && mark_of(segment).is_some_and(|mark| self.damage_marks.contains(&mark.to_string()))
    }

    /// Takes in the result of a check, whether or not it could be recorded.
    pub fn set_verified(&mut self, backup: &BackupId, ok: bool) {
        let kind = CheckKind::Verify;
        let last = LastCheck { at: jiff::Timestamp::now(), ok, seconds: 0.0 };
        let key =
            self.last_checks.get(&(backup.clone(), kind)).map(|old| old.key.clone()).unwrap_or_default();
        self.last_checks.insert((backup.clone(), kind), Checked { backup: backup.clone(), kind, key, last });
    }
}

impl Repository {
    /// The catalog that a listing shows. Other objects in it are ignored.
    pub(crate) async fn catalog_of(&self, listed: &[Listed]) -> Result<Catalog> {
        let mut catalog = Catalog { pins: pins(listed), ..Catalog::default() };
        let (index, _) = self.read_records(listed, &mut catalog.unreadable).await?;
        let mut records: HashMap<_, _> =
            index.records.into_iter().map(|record| (record.key.clone(), record)).collect();
        for Listed { key, info } in listed {
            match (key, records.remove(&info.key)) {
                (Key::Outcome(id), Some(Record { backup: Some(summary), .. })) => {
                    catalog.published.insert(id.clone(), summary);
                    catalog.stored.insert(id.clone(), info.modified);
                }
                (Key::Outcome(id), Some(_)) => drop(catalog.abandoned.insert(id.clone())),
                (Key::Tombstone(id), _) => drop(catalog.deleted.insert(id.clone(), info.modified)),
                (Key::Break { group, at }, record) => {
                    // A break applies even if its record is damaged, since the key has its point.
                    let unknown = || Break { at: *at, reason: format!("see the damaged object {key}") };
                    let found = record.and_then(|record| record.oplog_break).unwrap_or_else(unknown);
                    catalog.breaks.entry(group.clone()).or_default().push(found);
                }
                (Key::Trim { group, through }, _) => {
                    let newest = catalog.trims.entry(group.clone()).or_default();
                    *newest = (*through).max(*newest);
                }
                (Key::Deployment { token, serial }, Some(Record { deployment: Some(record), .. }))
                    if catalog.deployments.get(token).is_none_or(|(newest, _)| newest < serial) =>
                {
                    catalog.deployments.insert(token.clone(), (*serial, record));
                }
                (Key::Writes { name, has_ended }, Some(Record { writes: Some(stretch), .. }))
                    if *has_ended || !catalog.writes.contains_key(name) =>
                {
                    catalog.writes.insert(name.clone(), stretch);
                }
                (Key::Damaged { .. }, _) => drop(catalog.damage_marks.insert(info.key.clone())),
                (Key::Group(token), Some(Record { group: Some(group), .. })) => {
                    catalog.groups.insert(token.clone(), group);
                }
                _ => (),
            }
        }
        self.add_seen(listed, &mut catalog).await?;
        let by_backup = |checked: Checked| ((checked.backup.clone(), checked.kind), checked);
        catalog.last_checks = index.last_checks.into_iter().map(by_backup).collect();
        Ok(catalog)
    }

    /// Adds the `seen/` records, which reveal the backups whose outcome is lost.
    async fn add_seen(&self, listed: &[Listed], catalog: &mut Catalog) -> Result<()> {
        for (key, _) in &catalog.unreadable {
            if let Key::Outcome(id) = key {
                catalog.lost.insert(id.clone(), None);
            }
        }
        for Listed { key, .. } in listed {
            match key {
                Key::SeenOplog { group, set, through } if !catalog.is_trimmed(group, through.point) => {
                    let track = Track { group: group.clone(), set: set.clone() };
                    catalog.seen.entry(track).or_default().insert(*through);
                }
                Key::SeenBackup(id)
                    if !catalog.published.contains_key(id) && !catalog.deleted.contains_key(id) =>
                {
                    let summary = match self.read(key).await {
                        Err(error) if error.kind() == ErrorKind::Damaged => None,
                        read => read?,
                    };
                    catalog.lost.insert(id.clone(), summary);
                }
                _ => (),
            }
        }
        catalog.lost.retain(|id, _| !catalog.deleted.contains_key(id));
        Ok(())
    }

    /// Writes a new index if the last has fallen behind. Nothing depends on its success.
    pub(crate) async fn refresh_index(&self) {
        let refresh = async {
            let listed = self.list(keys::CATALOG).await?;
            if listed.iter().filter(|object| is_indexed(&object.key)).count() < UNINDEXED_MAX {
                return Ok(());
            }
            let (index, unindexed) = self.read_records(&listed, &mut Vec::new()).await?;
            if unindexed >= UNINDEXED_MAX {
                let name =
                    format!("{:016x}{:08x}", jiff::Timestamp::now().as_microsecond(), rand::random::<u32>());
                self.create(&Key::Index(name), &index).await?;
                let older =
                    listed.into_iter().map(|object| object.key).filter(|key| matches!(key, Key::Index(_)));
                self.tidy(older.collect()).await;
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = refresh.await {
            tracing::debug!(%error, "cannot refresh the index");
        }
    }

    /// An index of all listed records, and the number that had to be read for it.
    async fn read_records(
        &self,
        listed: &[Listed],
        unreadable: &mut Vec<(Key, Error)>,
    ) -> Result<(Index, usize)> {
        let mut old = Index::default();
        if let Some(newest) = listed.iter().rfind(|object| matches!(object.key, Key::Index(_))) {
            match self.read(&newest.key).await {
                Err(error) if error.kind() == ErrorKind::Damaged => (),
                read => {
                    old = read?.filter(|index: &Index| index.version == INDEX_VERSION).unwrap_or_default()
                }
            }
        }
        let mut known: HashMap<_, _> =
            old.records.into_iter().map(|record| (record.key.clone(), record)).collect();
        let (mut records, mut unknown) = (Vec::new(), Vec::new());
        for object in listed.iter().filter(|object| is_indexed(&object.key)) {
            match known.remove(&object.info.key).filter(|record| record.bytes == object.info.bytes) {
                Some(record) => records.push(record),
                None => unknown.push(object.clone()),
            }
        }
        let indexed = records.len();
        let mut checks = old.last_checks;
        let read =
            each(unknown, |object: Listed| async move { Ok((self.read_record(&object).await, object.key)) });
        for (read, key) in read.await? {
            match read {
                Ok(Some((record, checked))) => {
                    records.push(record);
                    checks.extend(checked);
                }
                Ok(None) => (),
                Err(error) if error.kind() == ErrorKind::Damaged => unreadable.push((key, error)),
                Err(error) => return Err(error),
            }
        }
        let live: BTreeSet<_> =
            records.iter().filter_map(|record| Some(&record.backup.as_ref()?.id)).collect();
        checks.retain(|checked| live.contains(&checked.backup));
        checks.sort_by(|a, b| (&a.backup, a.kind, b.last.at).cmp(&(&b.backup, b.kind, a.last.at)));
        checks.dedup_by(|a, b| (&a.backup, a.kind) == (&b.backup, b.kind));
        let unindexed = records.len() - indexed;
        Ok((Index { version: INDEX_VERSION, records, last_checks: checks }, unindexed))
    }

    async fn read_record(&self, Listed { key, info }: &Listed) -> Result<Option<(Record, Vec<Checked>)>> {
        let Some(document) = self.read_document(key).await? else { return Ok(None) };
        let mut record = Record { key: info.key.clone(), bytes: info.bytes, ..Record::default() };
        let mut checks = Vec::new();
        let named = |error| damage(key, error);
        match key {
            Key::Outcome(_) => {
                let outcome: Outcome = object::from_bson(&document).map_err(named)?;
                record.backup = outcome.published.map(|published| published.summary);
            }
            Key::Break { .. } => record.oplog_break = Some(object::from_bson(&document).map_err(named)?),
            Key::Deployment { .. } => record.deployment = Some(object::from_bson(&document).map_err(named)?),
            Key::Writes { .. } => record.writes = Some(object::from_bson(&document).map_err(named)?),
            Key::Group(_) => record.group = Some(object::from_bson(&document).map_err(named)?),
            _ => {
                let Check { kind, at, seconds, passed, failed, .. } =
                    object::from_bson(&document).map_err(named)?;
                for (backups, ok) in [(passed, true), (failed, false)] {
                    let last = LastCheck { at, ok, seconds };
                    let checked =
                        |backup| Checked { backup, kind, key: info.key.clone(), last: last.clone() };
                    checks.extend(backups.into_iter().map(checked));
                }
            }
        }
        Ok(Some((record, checks)))
    }
}

/// The newest change of each pin among `listed`.
pub(crate) fn pins(listed: &[Listed]) -> BTreeMap<BackupId, (u64, bool)> {
    let mut pins = BTreeMap::<_, (u64, bool)>::new();
    for object in listed {
        if let Key::Pin { backup, serial, pinned } = &object.key {
            let newest = pins.entry(backup.clone()).or_default();
            *newest = (*serial, *pinned).max(*newest);
        }
    }
    pins
}

/// Whether the object says more than its key does.
fn is_indexed(key: &Key) -> bool {
    matches!(
        key,
        Key::Outcome(_)
            | Key::Break { .. }
            | Key::Check(_)
            | Key::Deployment { .. }
            | Key::Group(_)
            | Key::Writes { .. }
    )
}
