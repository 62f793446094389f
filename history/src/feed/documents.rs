//! The writes of a stretch, by document.

use std::collections::HashMap;

use tidemark_model::raw::{self, Element};
use tidemark_model::{CollectionId, Error, Point, Result};
use tidemark_oplog::{Action, apply_update, push_key};

use super::Stretch;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Insert,
    Replace,
    Update,
    Delete,
}

#[derive(Clone, Copy)]
struct Write<'a> {
    kind: Kind,
    object: &'a [u8],
    point: Point,
    set: usize,
    /// Its place in the stretch.
    serial: usize,
}

/// One document, and what a stretch wrote to it.
pub struct Touched<'a> {
    /// Equal exactly when the server treats two `_id`s as equal.
    pub key: Vec<u8>,
    pub id: Element<'a>,
    writes: Vec<Write<'a>>,
}

/// What a document is at the end of a stretch.
pub enum Outcome<'a> {
    /// The writes alone determine the document. `None` if it was deleted.
    Known(Option<Vec<u8>>),
    /// The earlier document, with these updates applied.
    Updated(Vec<&'a [u8]>),
}

/// The written documents of each collection, in order of key. Writes with no UUID are left out.
pub fn touched_documents(stretch: &Stretch) -> Result<HashMap<CollectionId, Vec<Touched<'_>>>> {
    let mut collections = HashMap::<_, HashMap<Vec<u8>, (Element<'_>, Vec<Write<'_>>)>>::new();
    let mut key = Vec::new();
    for (serial, (set, committed)) in stretch.operations.iter().enumerate() {
        let operation = committed.parse()?;
        let kind = match operation.action {
            Action::Insert => Kind::Insert,
            Action::Delete => Kind::Delete,
            // The same test as the server's. Looking for `$v` would be wrong, since a
            // replacement can have that field.
            Action::Update if raw::field(operation.object, "_id")?.is_some() => Kind::Replace,
            Action::Update => Kind::Update,
            _ => continue,
        };
        let Some(collection) = operation.collection_id else { continue };
        let id = operation.document_id()?;
        let documents = collections.entry(collection).or_default();
        let write = Write { kind, object: operation.object, point: committed.point, set: *set, serial };
        key.clear();
        push_key(id, &mut key)?;
        match documents.get_mut(&key) {
            Some((_, writes)) => writes.push(write),
            None => drop(documents.insert(key.clone(), (id, vec![write]))),
        }
    }
    let mut all = HashMap::new();
    for (collection, documents) in collections {
        let mut touched = Vec::with_capacity(documents.len());
        for (key, (id, mut writes)) in documents {
            writes.chunk_by_mut(|a, b| a.point == b.point).for_each(put_deletes_first);
            touched.push(Touched { key, id, writes });
        }
        touched.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        all.insert(collection, touched);
    }
    Ok(all)
}

/// Puts the writes of the shard that loses the document first. A change of shard key is a delete on one shard
/// and an insert on another, at the same point.
fn put_deletes_first(writes: &mut [Write<'_>]) {
    if writes.iter().all(|write| write.set == writes[0].set) {
        return;
    }
    let stays: HashMap<usize, bool> =
        writes.iter().map(|write| (write.set, write.kind != Kind::Delete)).collect();
    writes.sort_by_key(|write| (stays[&write.set], write.set));
}

impl<'a> Touched<'a> {
    /// Whether it did not exist before the stretch.
    pub fn is_new(&self) -> bool {
        self.writes.first().is_some_and(|write| write.kind == Kind::Insert)
    }

    /// The place in the stretch of its last insert, which is its place in a capped collection.
    pub fn last_insert(&self) -> Option<usize> {
        self.writes.iter().rfind(|write| write.kind == Kind::Insert).map(|write| write.serial)
    }

    pub fn is_updated(&self) -> bool {
        self.writes.iter().any(|write| matches!(write.kind, Kind::Update | Kind::Replace))
    }

    /// Whether one shard inserted this `_id` while another had it.
    pub fn is_on_two_shards(&self) -> bool {
        self.writes.windows(2).any(|pair| {
            let (earlier, later) = (pair[0], pair[1]);
            let has_left = earlier.kind == Kind::Delete;
            // When one transaction moves a document several times, the shards in between come in any order.
            let is_one_move = has_left && earlier.point == later.point;
            earlier.set != later.set && !is_one_move && has_left != (later.kind == Kind::Insert)
        })
    }

    pub fn outcome(&self) -> Result<Outcome<'a>> {
        let last_whole = self.writes.iter().rposition(|write| write.kind != Kind::Update);
        let updates = self.writes[last_whole.map_or(0, |at| at + 1)..].iter().map(|write| write.object);
        match last_whole.map(|at| self.writes[at]) {
            None => Ok(Outcome::Updated(updates.collect())),
            Some(Write { kind: Kind::Delete, .. }) if updates.len() == 0 => Ok(Outcome::Known(None)),
            Some(Write { kind: Kind::Delete, .. }) => {
                Err(Error::damaged("the oplog updates a deleted document"))
            }
            Some(whole) => Self::updated(whole.object, updates).map(Some).map(Outcome::Known),
        }
    }

    /// `document` after `updates`.
    pub fn updated<'u>(document: &[u8], updates: impl IntoIterator<Item = &'u [u8]>) -> Result<Vec<u8>> {
        let mut document = document.to_vec();
        let mut spare = Vec::new();
        for update in updates {
            spare.clear();
            apply_update(&document, update, &mut spare)?;
            std::mem::swap(&mut document, &mut spare);
        }
        Ok(document)
    }
}
