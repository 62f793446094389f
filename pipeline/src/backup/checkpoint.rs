//! One set's progress as it is stored.

use bson::RawDocumentBuf;
use serde::{Deserialize, Serialize};
use tidemark_cluster::scan::{Part, ReadAt, Size};
use tidemark_model::{CollectionSpec, Point, Result, SetRole, Sharding, raw};
use tidemark_storage::{BackupId, CollectionCopy, FrameRef, Repository, SetOplog};

/// Self-contained, so that any process can resume from it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Checkpoint {
    pub role: SetRole,
    pub read_at: ReadAt,
    /// At or after every write that the catalog and the frames show.
    pub seen: Point,
    pub collections: Vec<Copying>,
    pub oplog: Option<SetOplog>,
    pub omissions: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Copying {
    pub spec: CollectionSpec,
    pub sharding: Option<Sharding>,
    #[serde(default, with = "raw::opaque_list")]
    pub search_indexes: Vec<RawDocumentBuf>,
    pub size: Size,
    /// `None` until the collection's first read.
    pub parts: Option<Vec<PartCopy>>,
    /// How often its scan started again, because its positions had become invalid.
    #[serde(default)]
    pub rescans: u32,
    /// Whether a drop cut its scan short.
    #[serde(default)]
    pub is_dropped: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct PartCopy {
    pub frames: Vec<FrameRef>,
    /// What follows the frames; `None` once the part is done.
    pub left: Option<Part>,
}

impl Copying {
    pub fn new(spec: CollectionSpec) -> Self {
        Self {
            parts: spec.is_view().then(Vec::new),
            spec,
            sharding: None,
            search_indexes: Vec::new(),
            size: Size::default(),
            rescans: 0,
            is_dropped: false,
        }
    }

    pub fn parts(&self) -> impl Iterator<Item = &PartCopy> {
        self.parts.iter().flatten()
    }

    pub fn left(&self) -> impl Iterator<Item = &Part> {
        self.parts().filter_map(|part| part.left.as_ref())
    }

    pub fn into_copy(self) -> Option<CollectionCopy> {
        let is_done = self.parts().all(|part| part.left.is_none());
        let frames = self.parts.filter(|_| is_done)?.into_iter().flat_map(|part| part.frames).collect();
        Some(CollectionCopy {
            spec: self.spec,
            frames,
            sharding: self.sharding,
            search_indexes: self.search_indexes,
        })
    }
}

/// Names sort by set, then by holder, then by time. A holder's checkpoints in mid-copy all have
/// sequence 0, so that each replaces the last.
pub(super) fn name(set: usize, epoch: u64, sequence: u32) -> String {
    format!("{}{epoch:010}-{sequence:06}", prefix(set))
}

pub(super) fn prefix(set: usize) -> String {
    format!("set{set:04}-")
}

pub(super) async fn newest(repository: &Repository, id: &BackupId, set: usize) -> Result<Option<Checkpoint>> {
    let names = repository.checkpoint_names(id).await?;
    let prefix = prefix(set);
    match names.iter().filter(|name| name.starts_with(&prefix)).max() {
        Some(name) => repository.checkpoint(id, name).await,
        None => Ok(None),
    }
}

/// An epoch above that of every checkpoint of the backup, for a run that has no lock to take an epoch from.
pub(super) async fn next_epoch(repository: &Repository, id: &BackupId) -> Result<u64> {
    let names = repository.checkpoint_names(id).await?;
    let epochs = names.iter().filter_map(|name| name.split('-').nth(1)?.parse::<u64>().ok());
    Ok(epochs.max().unwrap_or(0).saturating_add(1))
}
