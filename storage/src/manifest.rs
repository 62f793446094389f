//! What a backup consists of.

use std::collections::BTreeSet;
use std::ops::Deref;

use bson::RawDocumentBuf;
use serde::{Deserialize, Serialize};
use tidemark_model::{CollectionSpec, Layout, OplogSpan, Point, Selection, SetRole, Sharding, raw};

use crate::format::cipher::Secrets;
use crate::format::keys::{self, Key};
use crate::{BackupId, FrameRef};

/// Each layer adds small frames to a restore, and one more backup that must stay sound.
const DEPTH_MAX: u32 = 60;
/// Fewer superseded bytes than this never force a full backup, whatever share of the chain they are.
const SUPERSEDED_BYTES_MIN: u64 = 1 << 20;
/// The positions of superseded documents are part of the manifest, which every reader holds in memory.
const RUN_BYTES_MAX: u64 = 32 << 20;

/// How exactly a backup shows one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Consistency {
    /// Each document is as it was at some moment of the copy.
    None,
    /// Every read was made at one cluster time.
    Snapshot,
    /// The copy and its oplog give one point, and saved oplog gives every later one.
    Oplog,
}

/// How a backup came to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Origin {
    /// Read from a deployment.
    Server,
    /// Folded from another backup and saved oplog.
    Compaction,
    /// Read from a mongodump archive or directory.
    Import,
}

/// One selection of one deployment: what a backup or a stretch of oplog was taken of.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Group {
    /// The id of a line of history, in hex.
    pub deployment: String,
    pub selection: Selection,
}

impl Group {
    /// Normalises the selection, so that all ways to select everything give the same group.
    pub fn of(deployment: &str, selection: &Selection) -> Self {
        let selection = if selection.is_everything() { Selection::default() } else { selection.clone() };
        Self { deployment: deployment.into(), selection }
    }

    pub(crate) fn canonical(&self) -> Self {
        Self::of(&self.deployment, &self.selection)
    }

    /// What stands for the group in keys.
    pub(crate) fn token(&self, secrets: &Secrets) -> String {
        secrets.token(serde_json::json!(self.canonical()).to_string().as_bytes())
    }
}

/// What is fixed when a backup begins. Its plan, its manifest and its summary all hold it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackupHead {
    pub id: BackupId,
    pub group: Group,
    /// For people: the replica set's name, or the first host.
    pub label: String,
    pub layout: Layout,
    pub consistency: Consistency,
    pub server_version: String,
    pub started: jiff::Timestamp,
    /// When the data was read, by the server's clock, where no point says it; or an import's date.
    pub taken: Option<jiff::Timestamp>,
    /// For a backup with no point, its position in the order of its deployment's states.
    pub order: Option<Point>,
    /// What the user gave as `--label`.
    pub note: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    #[serde(flatten)]
    pub head: BackupHead,
    pub origin: Origin,
    /// `None` with [`Consistency::None`].
    pub point: Option<Point>,
    pub finished: jiff::Timestamp,
    /// One for each replica set that was read directly; one in all for a read through mongos.
    pub sets: Vec<SetCopy>,
    /// What could not be saved, in words for the user.
    pub omissions: Vec<String>,
    /// Set for an incremental backup, the only kind that names frames of other backups.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layer: Option<Layer>,
}

impl Deref for Manifest {
    type Target = BackupHead;

    fn deref(&self) -> &BackupHead {
        &self.head
    }
}

/// An incremental backup's position in its chain, which begins with a full backup.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layer {
    /// The backup that it adds to.
    pub parent: BackupId,
    /// 1 if that is the full backup.
    pub depth: u32,
    /// What the earlier backups of the chain stored.
    pub earlier_bytes: u64,
}

impl Manifest {
    /// Every frame of the backup, its oplog's too.
    pub fn frames(&self) -> impl Iterator<Item = &FrameRef> {
        self.sets.iter().flat_map(|set| {
            let copied = set.collections.iter().flat_map(|collection| &collection.frames);
            copied.chain(set.oplog.iter().flat_map(|oplog| &oplog.frames))
        })
    }

    /// The size of the frames in its own packs: for a layer, what it adds to the repository.
    pub(crate) fn stored_bytes(&self) -> u64 {
        let own = keys::data_of(&self.id);
        self.frames().filter(|frame| frame.pack.starts_with(&own)).map(|frame| frame.stored_bytes).sum()
    }

    /// The other backups in whose packs it names frames.
    pub(crate) fn needs(&self) -> BTreeSet<BackupId> {
        let packs: BTreeSet<&str> = self.frames().map(|frame| &*frame.pack).collect();
        let owners = packs.into_iter().filter_map(|pack| Key::parse(pack)?.owner().cloned());
        owners.filter(|owner| *owner != self.id).collect()
    }

    /// The `Layer` of an incremental backup on top of this one, or why the chain must end here.
    pub fn next_layer(&self) -> Result<Layer, String> {
        let (depth, earlier_bytes) =
            self.layer.as_ref().map_or((0, 0), |layer| (layer.depth, layer.earlier_bytes));
        let chain_bytes = earlier_bytes.saturating_add(self.stored_bytes());
        let in_use = |frame: &FrameRef| {
            frame.stored_bytes as f64 * frame.bytes as f64 / frame.content_bytes().max(1) as f64
        };
        let used_bytes = self.frames().map(in_use).sum::<f64>() as u64;
        if depth >= DEPTH_MAX {
            Err(format!("the chain has reached its limit of {DEPTH_MAX} incremental backups"))
        } else if chain_bytes.saturating_sub(used_bytes) > (used_bytes / 2).max(SUPERSEDED_BYTES_MIN) {
            Err("over a third of what the chain stores has been changed or deleted since".into())
        } else if self.frames().map(FrameRef::run_bytes).sum::<u64>() > RUN_BYTES_MAX {
            Err("the chain's list of changed documents has reached its limit".into())
        } else {
            Ok(Layer { parent: self.id.clone(), depth: depth + 1, earlier_bytes: chain_bytes })
        }
    }
}

/// One replica set's copy, and the oplog that makes it exact.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SetCopy {
    /// The shard's id in `config.shards`, `config`, or else the replica set's name.
    pub name: String,
    pub role: SetRole,
    pub collections: Vec<CollectionCopy>,
    pub oplog: Option<SetOplog>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CollectionCopy {
    pub spec: CollectionSpec,
    /// In natural order for a capped collection.
    pub frames: Vec<FrameRef>,
    /// Only for a copy read through mongos; elsewhere the folded routing says it.
    pub sharding: Option<Sharding>,
    /// Each as `createSearchIndexes` takes it. The oplog does not show changes to them.
    #[serde(default, skip_serializing_if = "Vec::is_empty", with = "raw::opaque_list")]
    pub search_indexes: Vec<RawDocumentBuf>,
}

impl CollectionCopy {
    pub fn new(spec: CollectionSpec, frames: Vec<FrameRef>) -> Self {
        Self { spec, frames, sharding: None, search_indexes: Vec::new() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SetOplog {
    /// The copy and its catalog hold every write up to this point, and perhaps some later ones.
    pub copy_start: Point,
    /// From before the oldest transaction open at `copy_start`; settled through the backup's point.
    pub span: OplogSpan,
    pub frames: Vec<FrameRef>,
}

/// Every listing reads the label, so it is kept short.
pub fn checked_label(label: Option<&str>) -> tidemark_model::Result<Option<String>> {
    const CHARACTERS_MAX: usize = 200;
    match label.map(str::trim).filter(|label| !label.is_empty()) {
        Some(label) if label.chars().count() > CHARACTERS_MAX => Err(tidemark_model::Error::usage(format!(
            "the label is longer than the limit of {CHARACTERS_MAX} characters"
        ))),
        label => Ok(label.map(Into::into)),
    }
}
