//! What a listing needs to know of a backup, without its manifest.

use std::collections::BTreeSet;
use std::ops::Deref;

use serde::{Deserialize, Serialize};
use tidemark_model::{OplogSpan, Point, Purpose, SetRole};

use crate::{BackupHead, BackupId, Layer, Manifest, Origin};

/// The head of a [`Manifest`], and its totals.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackupSummary {
    #[serde(flatten)]
    pub head: BackupHead,
    pub origin: Origin,
    pub point: Option<Point>,
    pub finished: jiff::Timestamp,
    /// Whether it holds a user or a role of the deployment's.
    #[serde(default)]
    pub has_users: bool,
    /// Only for an import, whose selection does not say what the dump was of.
    #[serde(default)]
    pub databases: BTreeSet<String>,
    /// Users' collections and views.
    pub collections: u64,
    /// Users' documents as they were copied, before the oplog and ownership are applied.
    pub documents: u64,
    /// The size of those documents.
    pub bytes: u64,
    /// The size of the frames in its own packs.
    pub stored_bytes: u64,
    pub sets: Vec<SetSummary>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layer: Option<Layer>,
    /// The other backups whose packs it reads. Those packs stay while it does.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub needs: BTreeSet<BackupId>,
}

impl Deref for BackupSummary {
    type Target = BackupHead;

    fn deref(&self) -> &BackupHead {
        &self.head
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetSummary {
    pub name: String,
    /// The oplog that the backup itself holds.
    pub span: Option<OplogSpan>,
}

impl Manifest {
    pub fn summary(&self) -> BackupSummary {
        let copies = self.sets.iter().flat_map(|set| &set.collections);
        let data = copies.filter(|copy| copy.spec.purpose() == Purpose::Data);
        let frames = data.clone().flat_map(|copy| &copy.frames);
        let set = |set: &crate::SetCopy| SetSummary {
            name: set.name.clone(),
            span: set.oplog.as_ref().map(|oplog| oplog.span),
        };
        BackupSummary {
            head: BackupHead { group: self.group.canonical(), ..self.head.clone() },
            origin: self.origin,
            point: self.point,
            finished: self.finished,
            has_users: (self.sets.iter().filter(|set| set.role != SetRole::Shard))
                .flat_map(|set| &set.collections)
                .any(|copy| copy.spec.purpose() == Purpose::Auth && !copy.frames.is_empty()),
            databases: (data.clone().filter(|_| self.origin == Origin::Import))
                .map(|copy| copy.spec.namespace.database().to_owned())
                .collect(),
            collections: data.map(|copy| &copy.spec.namespace).collect::<BTreeSet<_>>().len() as u64,
            documents: frames.clone().map(|frame| frame.documents).sum(),
            bytes: frames.map(|frame| frame.bytes).sum(),
            stored_bytes: self.stored_bytes(),
            sets: self.sets.iter().map(set).collect(),
            layer: self.layer.clone(),
            needs: self.needs(),
        }
    }
}

impl BackupSummary {
    /// The time of the backup's state, to the second if it has a point.
    pub fn time(&self) -> jiff::Timestamp {
        self.taken.or(self.point.map(time_of)).unwrap_or(self.started)
    }

    /// Its position in the order of its deployment's states.
    pub fn position(&self) -> Point {
        self.point.or(self.order).unwrap_or_else(|| point_at(self.time()))
    }

    /// Sorts backups, oldest first. The client's clock only breaks ties.
    pub(crate) fn rank(&self) -> (Point, jiff::Timestamp, &BackupId) {
        (self.position(), self.started, &self.id)
    }

    /// The point through which its own oplog is settled on every replica set.
    pub(crate) fn own_oplog_end(&self) -> Option<Point> {
        self.sets.iter().filter_map(|set| Some(set.span?.settled.point)).min()
    }

    /// Whether saved oplog can carry it to later points.
    pub fn is_base(&self) -> bool {
        self.point.is_some() && !self.sets.is_empty() && self.sets.iter().all(|set| set.span.is_some())
    }
}

pub(crate) fn time_of(point: Point) -> jiff::Timestamp {
    jiff::Timestamp::UNIX_EPOCH + jiff::SignedDuration::from_secs(point.seconds().into())
}

/// The start of the second of `time`.
pub fn point_at(time: jiff::Timestamp) -> Point {
    Point::new(time.as_second().clamp(0, u32::MAX.into()) as u32, 0)
}
