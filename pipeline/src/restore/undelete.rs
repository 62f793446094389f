//! What the oplog says about an undelete beyond its documents: what it cannot bring back, and which
//! deletes only moved a document to another shard.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use tidemark_history::state::{State, entries};
use tidemark_model::{
    Batch, Context, Error, Namespace, OpTime, Point, Purpose, Result, Selection, order, raw,
};
use tidemark_oplog::{Action, Command, Entry, Operation, Step as Turn, Transactions, push_key};
use tidemark_storage::{Plan, Repository};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::step::Step;
use super::{choose, some_of};

/// A position among the state's collections, and the key of an `_id`.
type DocumentKey = (usize, Vec<u8>);

/// An insert, or a delete with the shard key that it names.
#[derive(Clone)]
struct Write {
    point: Point,
    deleted: Option<Vec<u8>>,
}

/// The last insert or delete of each `_id` that may have changed its shard.
///
/// An update of the shard key is a transaction that deletes on one shard and inserts on another, so
/// the fold takes the version before it for a deleted document.
#[derive(Default)]
pub(super) struct LastWrites(HashMap<Vec<u8>, Write>);

impl LastWrites {
    pub fn was_deleted_last(&self, document: &[u8]) -> Result<bool> {
        let mut key = Vec::new();
        raw::field(document, "_id")?.map(|id| push_key(id, &mut key)).transpose()?;
        let Some(write) = self.0.get(&key) else { return Ok(true) };
        let Some(shard_key) = &write.deleted else { return Ok(false) };
        for part in raw::elements(shard_key) {
            let part = part?;
            let value = raw::path(document, &String::from_utf8_lossy(part.name))?;
            if order::compare(part, value.unwrap_or(raw::Element::NULL))?.is_ne() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Refuses if documents were lost after `from` that the undelete would not bring back, and tells each
/// step of its moved documents.
pub(super) async fn examine(
    repository: &Repository,
    state: &State,
    from: Point,
    selection: &Selection,
    steps: &mut [Step],
    context: &Context,
) -> Result<()> {
    let Some(to) = state.point() else { return Ok(()) };
    let plan = choose::oplog_of(repository, state, to, selection).await?;
    let rules = Rules { from, to, selection: selection.clone(), state: state.clone() };
    let mut search = Search {
        rules,
        lost: BTreeMap::new(),
        deleted: Some(HashSet::new()),
        moved: HashSet::new(),
        last: HashMap::new(),
    };
    context.phase("reading the oplog", 0);
    search = read(repository, state, &plan, search, context).await?;
    if let Some((first, _)) = search.lost.first_key_value() {
        let all: Vec<_> = search.lost.iter().map(|(name, why)| format!("{name} {why}")).collect();
        return Err(Error::refused(format!("--deleted-between cannot bring back everything: {}", some_of(&all))).with_hint(format!(
            "leave these out, as with --exclude {name}, and restore them beside the others: --to {from} --include {name} --rename FROM=TO",
            name = first.as_argument()
        )));
    }
    if search.moved.is_empty() {
        return Ok(());
    }
    search.deleted = None;
    // Only now is it known which writes matter.
    let mut by_collection: HashMap<usize, LastWrites> = HashMap::new();
    for ((index, key), write) in read(repository, state, &plan, search, context).await?.last {
        by_collection.entry(index).or_default().0.insert(key, write);
    }
    steps.iter_mut().for_each(|step| step.last_writes = by_collection.remove(&step.index).map(Arc::new));
    Ok(())
}

struct Rules {
    from: Point,
    to: Point,
    selection: Selection,
    state: State,
}

struct Search {
    rules: Rules,
    lost: BTreeMap<Namespace, &'static str>,
    /// During the first reading, a hash of each deleted document of a sharded collection.
    deleted: Option<HashSet<u64>>,
    /// Those that were deleted twice, or by a transaction, and so may have been on two shards.
    moved: HashSet<DocumentKey>,
    last: HashMap<DocumentKey, Write>,
}

/// The search within one replica set.
struct Reader {
    search: Search,
    transactions: Transactions<Vec<Event>>,
    last: HashMap<DocumentKey, Write>,
}

enum Event {
    Lost(Namespace, &'static str),
    Insert(DocumentKey),
    Delete(DocumentKey, Vec<u8>),
}

async fn read(
    repository: &Repository,
    state: &State,
    plan: &Plan,
    mut search: Search,
    context: &Context,
) -> Result<Search> {
    search.last.clear();
    for set in &state.manifest().sets {
        let stored = entries::read(repository, set, plan.segments(&set.name), &context.budget().part(1, 4));
        let reader =
            Reader { search, transactions: Transactions::new(OpTime::default()), last: HashMap::new() };
        let reader = entries::feed(stored, reader, Reader::take, context).await?;
        search = reader.search;
        // A move's two writes have one point, and leave the document alive.
        let rank = |write: &Write| (write.point, write.deleted.is_none());
        for (key, write) in reader.last {
            if search.last.get(&key).is_none_or(|other| rank(other) < rank(&write)) {
                search.last.insert(key, write);
            }
        }
    }
    Ok(search)
}

impl Reader {
    fn take(&mut self, batch: &Batch) -> Result<bool> {
        for bytes in batch.documents() {
            let entry = Entry::parse(bytes)?;
            let (rules, at) = (&self.search.rules, entry.time.point);
            let add_events = |events: &mut Vec<Event>| {
                entry
                    .operation
                    .for_each(&mut |operation| rules.event(operation).map(|event| events.extend(event)))
            };
            let (mut events, point) = match self.transactions.step(&entry)? {
                Some(Turn::Apply) => (Vec::new(), at),
                Some(Turn::Commit { held, point, .. }) => (held, point),
                Some(Turn::Hold(held)) if at <= rules.to => {
                    add_events(held)?;
                    continue;
                }
                _ => continue,
            };
            if rules.from < point && point <= rules.to {
                add_events(&mut events)?;
                let is_transaction =
                    !matches!(entry.operation.action, Action::Delete) && raw::field(bytes, "lsid")?.is_some();
                events.into_iter().for_each(|event| self.note(event, point, is_transaction));
            }
        }
        Ok(false)
    }

    fn note(&mut self, event: Event, point: Point, is_transaction: bool) {
        let (key, deleted) = match event {
            Event::Lost(name, why) => {
                self.search.lost.insert(name, why);
                return;
            }
            Event::Insert(key) => (key, None),
            Event::Delete(key, shard_key) => (key, Some(shard_key)),
        };
        let is_repeat = |seen: &mut HashSet<u64>| !seen.insert(xxh3_64_with_seed(&key.1, key.0 as u64));
        if deleted.is_some() && (self.search.deleted.as_mut().is_some_and(is_repeat) || is_transaction) {
            self.search.moved.insert(key.clone());
        }
        if self.search.moved.contains(&key) {
            self.last.insert(key, Write { point, deleted });
        }
    }
}

impl Rules {
    fn event(&self, operation: &Operation<'_>) -> Result<Option<Event>> {
        let (database, collection) = match operation.action {
            Action::Command(Command::Rename(database, collection)) => (database, collection),
            _ => (operation.database, operation.collection),
        };
        if operation.is_migration || Purpose::of(database, collection) != Purpose::Data {
            return Ok(None);
        }
        let lost = |why| {
            let name = Namespace::new(database, collection).logical();
            // The server itself deletes from the state of Queryable Encryption, to compact it.
            let counts = self.selection.contains(&name) && name.encrypted_owner().is_none();
            Ok(counts.then_some(Event::Lost(name, why)))
        };
        let has = |field| {
            Ok::<_, Error>(
                raw::field(operation.object, field)?
                    .filter(|value| value.kind != raw::kind::BOOLEAN || value.is_true())
                    .is_some(),
            )
        };
        match operation.action {
            Action::Command(Command::Drop | Command::Empty | Command::Truncate) => {
                lost("was dropped, emptied or moved to another database")
            }
            Action::Command(Command::Rename(..))
                if has("dropTarget")? && !operation.collection.contains("resharding.") =>
            {
                lost("was replaced by another collection")
            }
            // New measurements are logged as diffs.
            Action::Update if is_on_buckets(operation)? && !has("$v")? => {
                lost("had buckets rewritten, as a delete of single measurements does")
            }
            Action::Insert | Action::Delete => {
                let is_delete = operation.action == Action::Delete;
                let Some(index) = self.position(operation) else {
                    return if is_delete {
                        lost("is capped, or is no longer the same collection")
                    } else {
                        Ok(None)
                    };
                };
                if self.state.collections()[index].sharding.is_none() {
                    return Ok(None);
                }
                let mut key = Vec::new();
                push_key(operation.document_id()?, &mut key)?;
                Ok(Some(if is_delete {
                    Event::Delete((index, key), operation.object.to_vec())
                } else {
                    Event::Insert((index, key))
                }))
            }
            _ => Ok(None),
        }
    }

    /// Among the collections that have documents to bring back.
    fn position(&self, operation: &Operation<'_>) -> Option<usize> {
        self.state.collections().iter().position(|collection| {
            match (collection.spec.id, operation.collection_id) {
                (Some(own), Some(its)) => own == its,
                _ => collection.spec.namespace == operation.namespace(),
            }
        })
    }
}

/// A time series with no collection for its buckets logs their writes under its own name.
fn is_on_buckets(operation: &Operation<'_>) -> Result<bool> {
    Ok(operation.collection.starts_with("system.buckets.")
        || raw::field(operation.bytes, "isTimeseries")?.is_some_and(|flag| flag.is_true()))
}
