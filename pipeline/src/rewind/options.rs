//! What a rewind is asked for, and what it reports.

use derive_setters::Setters;
use serde::{Deserialize, Serialize};
use tidemark_model::{Error, Moment, Namespace, Point, Result, Selection};
use tidemark_storage::{BackupId, Wanted};

use crate::apply::{Counts, Writer};

/// Where a rewind goes. It needs `to`, `backup` or both.
#[derive(Clone, Debug, Default, Serialize, Deserialize, Setters)]
#[setters(prefix = "with_", strip_option)]
#[serde(default)]
#[non_exhaustive]
pub struct RewindOptions {
    /// The name that the target must have in the repository.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deployment: Option<String>,
    /// The backup to read the point from. Without `to`, the point is its own.
    pub backup: Option<BackupId>,
    /// The point.
    pub to: Option<Moment>,
    /// The collections to put back. All others stay as they are.
    pub selection: Selection,
    /// Keep expiry (TTL) on even where it deletes documents that come back. Otherwise it is held off there.
    pub expire: bool,
    /// Only save the oplog, check, and report what would be done.
    pub dry_run: bool,
    /// Batches under way at once for each collection, from 1 to 64. The default is 8.
    pub writers: Option<usize>,
}

impl RewindOptions {
    /// Fails if the options name no point. Every rewind starts with this.
    pub fn validate(&self) -> Result<()> {
        if self.wanted().is_latest() {
            return Err(Error::usage(
                "a rewind needs a point, and the latest is where the deployment is already",
            )
            .with_hint("give --to POINT; `tidemark log` shows the point before each change"));
        }
        Writer::check_count(self.writers)
    }

    pub(super) fn wanted(&self) -> Wanted {
        Wanted::new(self.backup.clone(), self.to).of(self.deployment.clone())
    }
}

/// What a rewind did, or would do.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RewindReport {
    /// The target's name in the repository.
    pub deployment: String,
    /// The target's replica set name, or else its first host.
    pub target: String,
    /// The point that the selection is put to.
    pub point: Point,
    /// The point just before the rewind. A rewind to it takes this one back.
    pub before: Point,
    /// Whether this is only a plan.
    pub dry_run: bool,
    /// The documents inserted, updated and deleted in `collections`. A time series counts in buckets.
    pub documents: u64,
    /// The collections whose documents are changed in place.
    pub collections: Vec<RewoundCollection>,
    /// The collections and views that are made anew and loaded whole.
    pub reloaded: Vec<Namespace>,
    /// The collections and views that did not exist at the point.
    pub dropped: Vec<Namespace>,
    /// The changes of names, options and indexes, in words.
    pub definitions: Vec<String>,
    /// The mongosh commands that turn on the expiry that was held off.
    pub expiry_commands: Vec<String>,
    /// What is not put back, or is in another form.
    pub omissions: Vec<String>,
    /// What may need action, such as an expiry that is on.
    pub warnings: Vec<String>,
    /// Where the selection is not as it was at the point, such as after another client's write.
    pub problems: Vec<String>,
}

impl RewindReport {
    /// Whether the selection is as it was at the point, apart from the `omissions`.
    pub fn is_complete(&self) -> bool {
        self.problems.is_empty()
    }

    /// Takes the changes that the server refused out of the counts.
    pub(super) fn leave_out(&mut self, name: &Namespace, refused: Counts) {
        if refused.total() == 0 {
            return;
        }
        self.documents = self.documents.saturating_sub(refused.total());
        for collection in self.collections.iter_mut().filter(|collection| collection.namespace == *name) {
            collection.inserted = collection.inserted.saturating_sub(refused.inserted);
            collection.updated = collection.updated.saturating_sub(refused.updated);
            collection.deleted = collection.deleted.saturating_sub(refused.deleted);
        }
        self.collections.retain(|left| left.inserted + left.updated + left.deleted > 0);
    }
}

/// What a rewind writes to one collection.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RewoundCollection {
    /// Its name at the point.
    pub namespace: Namespace,
    /// The documents that come back.
    pub inserted: u64,
    /// The documents that get their earlier content.
    pub updated: u64,
    /// The documents that did not exist at the point.
    pub deleted: u64,
}
