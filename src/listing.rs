//! What a repository holds.

use std::collections::BTreeMap;

use serde::Serialize;
use tidemark_model::{Purpose, SetRole, raw};
use tidemark_storage::{BackupSummary, CheckKind, Group, Manifest, Timeline};

use crate::{
    BackupId, BackupReport, Consistency, Context, Layout, Namespace, Origin, Point, Repository, Result,
    StateOptions,
};

/// The backups of a repository, and the time that they and the saved oplog cover.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Listing {
    /// The backups, oldest first.
    pub backups: Vec<ListedBackup>,
    /// The restorable ranges, sorted by start. Between two ranges of one deployment lies a gap.
    pub ranges: Vec<RestorableRange>,
    /// The times in which a restore or a rewind was writing, sorted by start.
    pub writes: Vec<WriteStretch>,
}

/// A time in which a restore or a rewind was writing to a deployment. A point between `before` and `after`
/// is refused for its collections.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct WriteStretch {
    /// `restore` or `rewind`.
    pub command: String,
    /// As in [`ListedBackup`].
    pub deployment: String,
    /// The last point before its writes.
    pub before: Point,
    /// The first point that holds them all; `None` while it runs, or if it was stopped.
    pub after: Option<Point>,
    /// The collections and views that it wrote.
    pub collections: Vec<Namespace>,
}

/// One backup of a [`Listing`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ListedBackup {
    /// Its name in the repository.
    pub id: BackupId,
    /// The moment that it restores; `None` with [`Consistency::None`].
    pub point: Option<Point>,
    /// When the data was as the backup has it, in RFC 3339.
    pub time: String,
    /// The replica set's name, or the first host, of the deployment that it came from.
    pub source: String,
    /// That deployment's name, or `import`.
    pub deployment: String,
    /// The note that it was given.
    pub label: Option<String>,
    /// The backup before it, if that has over twice its documents.
    pub shrunk_from: Option<BackupId>,
    /// The collections that it was taken of, in words.
    pub selection: String,
    /// How exactly it shows one moment.
    pub consistency: Consistency,
    /// How it came to be.
    pub origin: Origin,
    /// The documents that were copied.
    pub documents: u64,
    /// The size of those documents.
    pub bytes: u64,
    /// What it adds to the repository.
    pub stored_bytes: u64,
    /// The backup that it adds to, if it is incremental. That one may have been deleted since.
    pub parent: Option<BackupId>,
    /// Whether a prune must keep it.
    pub pinned: bool,
    /// The last time that it was verified.
    pub verified: Option<CheckInfo>,
    /// The last time that it was drilled.
    pub drilled: Option<CheckInfo>,
}

/// A verification or a drill.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CheckInfo {
    /// When it ran, in RFC 3339.
    pub time: String,
    /// Whether the backup passed.
    pub ok: bool,
}

/// Every point from `from` through `to` can be restored.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RestorableRange {
    /// The first point.
    pub from: Point,
    /// The last point.
    pub to: Point,
    /// As in [`ListedBackup`].
    pub source: String,
    /// As in [`ListedBackup`].
    pub deployment: String,
    /// As in [`ListedBackup`].
    pub selection: String,
    /// Why no saved oplog can carry it further, if that is so.
    pub ended_by: Option<String>,
}

/// What one backup holds.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BackupDetails {
    /// Its totals.
    #[serde(flatten)]
    pub backup: BackupReport,
    /// As in [`ListedBackup`].
    pub source: String,
    /// The shape of that deployment.
    pub layout: Layout,
    /// Its version of MongoDB.
    pub server_version: String,
    /// The replica sets that were copied apart from each other; empty unless it was sharded.
    pub shards: Vec<String>,
    /// The collections and views as they were copied, by name.
    pub contents: Vec<CollectionInfo>,
}

/// One collection or view of a backup.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CollectionInfo {
    /// Its name.
    pub namespace: Namespace,
    /// `collection`, `capped`, `clustered`, `timeseries` or `view`.
    pub kind: &'static str,
    /// The documents that were copied; for a time series, its buckets.
    pub documents: u64,
    /// The size of those documents.
    pub bytes: u64,
    /// The size of the frames that hold them, in this backup or in those that it adds to.
    pub stored_bytes: u64,
    /// The names of its indexes.
    pub indexes: Vec<String>,
    /// The shards that held any of its documents.
    pub shards: Vec<String>,
}

impl Repository {
    /// Lists the backups, and the ranges of time that can be restored.
    pub async fn list(&self, context: &Context) -> Result<Listing> {
        self.listing(None, context).await
    }

    /// Lists the backups and the restorable ranges of one deployment.
    pub async fn list_of(&self, deployment: &str, context: &Context) -> Result<Listing> {
        self.listing(Some(deployment), context).await
    }

    async fn listing(&self, deployment: Option<&str>, context: &Context) -> Result<Listing> {
        let timeline = context.interruptible(self.storage.timeline()).await?;
        let only = deployment.map(|name| timeline.deployment_named(name)).transpose()?;
        let is_shown = |group: &Group| only.is_none_or(|only| only.id == group.deployment);
        for damage in timeline.damage() {
            context
                .warn(format!("{damage}; backups may be missing from this list, so run `tidemark verify`"));
        }
        let ranges = timeline.ranges().into_iter().filter(|range| is_shown(&range.group)).map(|range| {
            RestorableRange {
                from: range.from,
                to: range.to,
                source: range.label,
                selection: range.group.selection.to_string(),
                deployment: timeline.name_of(&range.group.deployment).into(),
                ended_by: range.ended_by,
            }
        });
        let backups = timeline
            .backups()
            .iter()
            .filter(|backup| is_shown(&backup.group))
            .map(|backup| listed(backup, &timeline));
        let stretches = timeline.write_stretches().into_iter();
        let writes = stretches.filter(|stretch| only.is_none_or(|only| only.id == stretch.deployment)).map(
            |stretch| WriteStretch {
                command: stretch.command,
                deployment: timeline.name_of(&stretch.deployment).into(),
                before: stretch.before,
                after: stretch.after,
                collections: stretch.collections,
            },
        );
        Ok(Listing { backups: backups.collect(), ranges: ranges.collect(), writes: writes.collect() })
    }

    /// Describes one backup; by default the one that the latest state starts from.
    pub async fn show(&self, id: Option<&BackupId>, context: &Context) -> Result<BackupDetails> {
        self.show_base(&StateOptions { backup: id.cloned(), ..StateOptions::default() }, context).await
    }

    /// Describes the backup that a state starts from.
    pub async fn show_base(&self, options: &StateOptions, context: &Context) -> Result<BackupDetails> {
        let timeline = context.interruptible(self.storage.timeline()).await?;
        let base = timeline.plan(&options.wanted(), &options.selection)?.base;
        let manifest = context.interruptible(self.storage.manifest(&base.id)).await?;
        let shards =
            manifest.sets.iter().filter(|set| set.role != SetRole::Whole).map(|set| set.name.clone());
        Ok(BackupDetails {
            backup: BackupReport::of(&manifest, &timeline),
            shards: shards.collect(),
            contents: contents(&manifest),
            source: manifest.head.label,
            layout: manifest.head.layout,
            server_version: manifest.head.server_version,
        })
    }
}

fn listed(backup: &BackupSummary, timeline: &Timeline) -> ListedBackup {
    let in_seconds = |time: jiff::Timestamp| format!("{time:.0}");
    let check = |kind| {
        timeline
            .last_check(&backup.id, kind)
            .map(|check| CheckInfo { time: in_seconds(check.at), ok: check.ok })
    };
    ListedBackup {
        id: backup.id.clone(),
        point: backup.point,
        time: in_seconds(backup.time()),
        source: backup.label.clone(),
        deployment: timeline.name_of(&backup.group.deployment).into(),
        label: backup.note.clone(),
        shrunk_from: timeline.shrunk_from(backup).map(|before| before.id.clone()),
        selection: backup.group.selection.to_string(),
        consistency: backup.consistency,
        origin: backup.origin,
        documents: backup.documents,
        bytes: backup.bytes,
        stored_bytes: backup.stored_bytes,
        parent: backup.layer.as_ref().map(|layer| layer.parent.clone()),
        pinned: timeline.is_pinned(&backup.id),
        verified: check(CheckKind::Verify),
        drilled: check(CheckKind::Drill),
    }
}

fn contents(manifest: &Manifest) -> Vec<CollectionInfo> {
    let mut by_name = BTreeMap::new();
    for set in &manifest.sets {
        let is_shown =
            |purpose| purpose == Purpose::Data || (purpose == Purpose::Auth && set.role != SetRole::Shard);
        for copy in set.collections.iter().filter(|copy| is_shown(copy.spec.purpose())) {
            let spec = &copy.spec;
            let info = by_name.entry(spec.namespace.logical()).or_insert_with(|| CollectionInfo {
                namespace: spec.namespace.logical(),
                kind: match () {
                    () if spec.is_view() => "view",
                    () if spec.is_time_series() => "timeseries",
                    () if spec.is_capped() => "capped",
                    () if spec.is_clustered() => "clustered",
                    () => "collection",
                },
                documents: 0,
                bytes: 0,
                stored_bytes: 0,
                indexes: Vec::new(),
                shards: Vec::new(),
            });
            for frame in &copy.frames {
                info.documents += frame.documents;
                info.bytes += frame.bytes;
                info.stored_bytes += frame.stored_bytes;
            }
            for name in
                spec.indexes.iter().filter_map(|index| raw::field(index.as_bytes(), "name").ok()??.as_str())
            {
                if !info.indexes.iter().any(|known| known == name) {
                    info.indexes.push(name.to_owned());
                }
            }
            if set.role != SetRole::Whole && !copy.frames.is_empty() {
                info.shards.push(set.name.clone());
            }
        }
    }
    by_name.into_values().collect()
}
