//! What it takes to compare with a deployment as it was at a past point.
//!
//! Documents are read from the server's snapshot of that point. The catalog has no snapshot reads,
//! so the oplog since then says which definitions are no longer those of the point.

use std::collections::BTreeSet;

use bson::{Timestamp, rawdoc};
use tidemark_cluster::{Source, SourceSet};
use tidemark_model::{Namespace, Point, Result};
use tidemark_oplog::{Action, Command, Entry, Operation};

/// The collections and views that were created, changed, renamed or dropped after a point.
#[derive(Default)]
pub struct Redefined {
    /// A time series is listed under the name of its buckets.
    pub collections: BTreeSet<Namespace>,
    views: BTreeSet<Namespace>,
    /// The databases that lost all their views at once.
    emptied: BTreeSet<String>,
}

impl Redefined {
    pub async fn since(source: &Source, point: Point) -> Result<Self> {
        let mut redefined = Self::default();
        for set in source.sets().await? {
            redefined.read_oplog(&set, point).await?;
        }
        Ok(redefined)
    }

    async fn read_oplog(&mut self, set: &SourceSet, point: Point) -> Result<()> {
        let of_views = || rawdoc! { "$regex": r"\.system\.views$" };
        let filter = rawdoc! {
            "ts": { "$gt": Timestamp::from(point) },
            "$or": [
                { "op": "c", "o.applyOps": { "$exists": false } },
                { "o.applyOps.op": "c" },
                { "ns": of_views() },
                { "o.applyOps.ns": of_views() },
            ],
        };
        let find = rawdoc! { "find": "oplog.rs", "filter": filter };
        let mut cursor = set.members.connection().cursor("local", find, 0).await?;
        while let Some(batch) = cursor.next().await? {
            for entry in batch.documents() {
                Entry::parse(entry)?.operation.for_each(&mut |operation| self.note(operation))?;
            }
        }
        Ok(())
    }

    fn note(&mut self, operation: &Operation<'_>) -> Result<()> {
        let is_of_views = operation.collection == "system.views";
        match operation.action {
            Action::Command(Command::DropDatabase) => self.emptied.extend([operation.database.to_owned()]),
            Action::Command(Command::Drop) if is_of_views => {
                self.emptied.extend([operation.database.to_owned()])
            }
            Action::Command(command) => {
                self.collections.insert(operation.namespace());
                if let Command::Rename(database, collection) = command {
                    self.collections.insert(Namespace::new(database, collection));
                }
            }
            Action::Insert | Action::Update | Action::Delete if is_of_views => {
                self.views.extend(operation.document_id()?.as_str().map(Namespace::parse));
            }
            _ => {}
        }
        Ok(())
    }

    pub fn contains(&self, name: &Namespace, is_view: bool) -> bool {
        let name = name.logical();
        self.collections.contains(&name)
            || self.collections.contains(&name.buckets())
            || self.views.contains(&name)
            || (is_view && self.emptied.contains(name.database()))
    }
}
