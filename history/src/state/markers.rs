//! Gathers, from a sharded cluster's copy and oplog, the marks of cluster-wide DDL operations.

use futures::TryStreamExt;
use tidemark_model::{Batch, Context, Point, Result, Selection, SetRole};
use tidemark_oplog::{Action, Entry};
use tidemark_storage::{Manifest, Repository, SetCopy};

use crate::routing::{DdlSpans, MARKER_COLLECTIONS};

/// One replica set's writes to the marker collections.
pub struct Markers {
    /// `None` for a deployment that is not sharded.
    seen_through: Option<Point>,
    writes: Vec<Write>,
}

struct Write {
    collection: &'static str,
    point: Point,
    op: u8,
    object: Vec<u8>,
    target: Vec<u8>,
}

impl Markers {
    pub fn new(set: &SetCopy) -> Self {
        let oplog = set.oplog.as_ref().filter(|_| set.role != SetRole::Whole);
        Self { seen_through: oplog.map(|oplog| oplog.copy_start), writes: Vec::new() }
    }

    pub fn accept(&mut self, entries: &Batch) -> Result<()> {
        let Some(seen_through) = &mut self.seen_through else { return Ok(()) };
        for bytes in entries.documents() {
            let Entry { time, operation, .. } = Entry::parse(bytes)?;
            if time.point <= *seen_through {
                continue;
            }
            *seen_through = time.point;
            // Ignore unknown entries, which may lie past the point. The fold reports any that matter.
            let _unknown = operation.for_each(&mut |write| {
                let op = match write.action {
                    Action::Insert => b'i',
                    Action::Update => b'u',
                    Action::Delete => b'd',
                    _ => return Ok(()),
                };
                if let Some(collection) = marker_collection(write.database, write.collection) {
                    let (object, target) = (write.object.to_vec(), write.target.to_vec());
                    self.writes.push(Write { collection, point: time.point, op, object, target });
                }
                Ok(())
            });
        }
        Ok(())
    }
}

fn marker_collection(database: &str, collection: &str) -> Option<&'static str> {
    MARKER_COLLECTIONS.into_iter().find(|&name| database == "config" && name == collection)
}

/// The unsafe stretches, from each set's `markers` in the manifest's order.
pub async fn spans(
    repository: &Repository,
    manifest: &Manifest,
    markers: &[Markers],
    selection: &Selection,
    context: &Context,
) -> Result<DdlSpans> {
    let mut spans =
        DdlSpans::new(if selection.is_everything() { &manifest.group.selection } else { selection });
    for (set, markers) in manifest.sets.iter().zip(markers) {
        if markers.seen_through.is_none() {
            continue;
        }
        for copy in &set.collections {
            let name = &copy.spec.namespace;
            let Some(collection) = marker_collection(name.database(), name.collection()) else { continue };
            let mut batches = repository.read_frames(copy.frames.clone(), context.budget().part(1, 4));
            while let Some(batch) = batches.try_next().await? {
                batch.documents().try_for_each(|document| spans.copied(&set.name, collection, document))?;
            }
        }
        for Write { collection, point, op, object, target } in &markers.writes {
            let target = Some(&target[..]).filter(|target| !target.is_empty());
            spans.written(&set.name, collection, *point, *op, object, target)?;
        }
    }
    Ok(spans)
}
