//! Picks the wanted changes out of stored entries.

use std::collections::{HashMap, HashSet};

use bson::{Bson, RawDocumentBuf, doc, oid::ObjectId};
use tidemark_model::sort::{Scratch, Sorter};
use tidemark_model::{Batch, Error, Namespace, OpTime, Point, Purpose, Result, Selection, raw};
use tidemark_oplog::{Action, Command, Entry, Operation, Step, Transactions, push_key};
use tidemark_storage::SetCopy;

use super::{ChangeKind, Found, LogOptions};

/// `dropDatabase` logs a drop of each collection first, each within this time of the one before.
const DROP_PAUSE_SECONDS_MAX: u32 = 10;

pub(super) trait Sink: Send + 'static {
    const WANTS_IDS: bool;

    fn take(&mut self, found: &Found) -> Result<()>;
}

pub(super) struct Search<S> {
    sink: S,
    matcher: Matcher,
    /// The changes of each open transaction. One can be larger than memory, so they spill.
    transactions: Transactions<Option<Sorter>>,
    scratch: Scratch,
    transaction_bytes: usize,
    /// Changes count after the first of these, and through the second.
    bounds: (Point, Point),
}

struct Matcher {
    selection: Selection,
    kinds: Vec<ChangeKind>,
    /// The keys that `--id` may mean; empty for any.
    keys: Vec<Vec<u8>>,
    wants_ids: bool,
    /// Every name that was met, so that an include that matches none can be refused.
    names: HashSet<Namespace>,
    /// By database: the first and the last of the drops that nothing else has followed.
    drops: HashMap<String, (Point, Point)>,
}

impl<S: Sink> Search<S> {
    /// Each open transaction may use `transaction_bytes`.
    pub fn new(filter: &LogOptions, sink: S, scratch: Scratch, transaction_bytes: usize) -> Result<Self> {
        let matcher = Matcher {
            selection: filter.selection.clone(),
            kinds: filter.kinds.clone(),
            keys: filter.id.as_deref().map(keys_of).transpose()?.unwrap_or_default(),
            wants_ids: S::WANTS_IDS,
            names: HashSet::new(),
            drops: HashMap::new(),
        };
        Ok(Self {
            sink,
            matcher,
            transactions: Transactions::new(OpTime::default()),
            scratch,
            transaction_bytes,
            bounds: Default::default(),
        })
    }

    /// Starts on one replica set's oplog.
    pub fn begin(&mut self, set: &SetCopy, after: Point, through: Point) {
        (self.transactions, self.bounds) = (Transactions::new(OpTime::default()), (after, through));
        self.matcher.drops.clear();
        self.matcher.names.extend(set.collections.iter().map(|copy| copy.spec.namespace.logical()));
    }

    pub fn accept(&mut self, entries: &Batch) -> Result<()> {
        let (after, through) = self.bounds;
        for bytes in entries.documents() {
            let entry = Entry::parse(bytes)?;
            let (at, matcher) = (entry.time.point, &mut self.matcher);
            let point = match self.transactions.step(&entry)? {
                Some(Step::Hold(held)) if at <= through => {
                    entry.operation.for_each(&mut |operation| {
                        let Some(found) = matcher.find(operation, at)? else { return Ok(()) };
                        let held =
                            held.get_or_insert_with(|| Sorter::new(&self.scratch, self.transaction_bytes));
                        held.push(0, &[0], &[], &bson::serialize_to_vec(&found)?)
                    })?;
                    continue;
                }
                Some(Step::Apply) if at <= through => at,
                Some(Step::Commit { held, point, .. }) if point <= through => {
                    if let Some(held) = held.filter(|_| point > after) {
                        let mut held = held.finish()?.read(0)?;
                        while let Some((_, found)) = held.record()? {
                            let found: Found = bson::deserialize_from_slice(found)?;
                            self.sink.take(&Found { point, before: point.previous(), ..found })?;
                            held.advance()?;
                        }
                    }
                    point
                }
                _ => continue,
            };
            entry.operation.for_each(&mut |operation| {
                let found = matcher.find(operation, point)?.filter(|_| point > after);
                found.map_or(Ok(()), |found| self.sink.take(&found))
            })?;
        }
        Ok(())
    }

    pub fn finish(self) -> Result<S> {
        // With no oplog in the wanted time, no name was met.
        if !self.matcher.names.is_empty() {
            self.matcher.selection.require_matches(&self.matcher.names)?;
        }
        Ok(self.sink)
    }
}

impl Matcher {
    fn find(&mut self, operation: &Operation<'_>, point: Point) -> Result<Option<Found>> {
        if operation.is_migration {
            return Ok(None);
        }
        let before = self.before(operation, point);
        let (kind, view_command) = match operation.action {
            Action::Insert => (ChangeKind::Insert, Command::Create),
            Action::Update => (ChangeKind::Update, Command::Modify),
            Action::Delete => (ChangeKind::Delete, Command::Drop),
            Action::Command(command) => {
                return Ok(self.command(command, operation.namespace(), point, before));
            }
            _ => return Ok(None),
        };
        Ok(match Purpose::of(operation.database, operation.collection) {
            Purpose::Views => {
                let view = Namespace::parse(operation.document_id()?.as_str().unwrap_or_default());
                self.command(view_command, view, point, before)
            }
            Purpose::Data | Purpose::Auth if self.wants(kind) && self.is_of_wanted_document(operation)? => {
                let id = raw::document_of(self.wants_ids.then(|| operation.document_id()))?;
                let name = operation.namespace().logical();
                let namespace = name.to_string();
                self.names.insert(name);
                Some(Found { point, before, kind, namespace, id, command: None, renamed_to: None })
            }
            _ => None,
        })
    }

    fn wants(&self, kind: ChangeKind) -> bool {
        self.kinds.is_empty() || self.kinds.contains(&kind)
    }

    fn is_of_wanted_document(&self, operation: &Operation<'_>) -> Result<bool> {
        let (is_selected, mut key) =
            (self.selection.contains_name(operation.database, operation.collection), Vec::new());
        if !is_selected || self.keys.is_empty() {
            return Ok(is_selected);
        }
        push_key(operation.document_id()?, &mut key)?;
        Ok(self.keys.contains(&key))
    }

    /// The point just before a dropped database is the one before the drops of its collections.
    fn before(&mut self, operation: &Operation<'_>, point: Point) -> Point {
        let is_drop = operation.action == Action::Command(Command::Drop);
        if self.drops.is_empty() && !is_drop {
            return point.previous();
        }
        let run = self.drops.remove(operation.database);
        let run =
            run.filter(|(_, last)| point.seconds().saturating_sub(last.seconds()) <= DROP_PAUSE_SECONDS_MAX);
        let first = run.map_or(point, |(first, _)| first);
        if is_drop {
            self.drops.insert(operation.database.to_owned(), (first, point));
        }
        if operation.action == Action::Command(Command::DropDatabase) { first } else { point }.previous()
    }

    fn command(&mut self, command: Command<'_>, on: Namespace, point: Point, before: Point) -> Option<Found> {
        let mut shown = |name: Namespace| {
            let name =
                Some(name).filter(|name| matches!(name.purpose(), Purpose::Data | Purpose::Auth))?.logical();
            self.names.insert(name.clone());
            Some(name)
        };
        let (name, renamed_to) = match command {
            Command::Rename(database, collection) => {
                match (shown(on), shown(Namespace::new(database, collection))) {
                    // From a temporary collection, as `$out` does it: to its user, the target was replaced.
                    (None, to) => (to?, None),
                    (Some(from), to) => (from, to),
                }
            }
            _ => (shown(on)?, None),
        };
        let (is_selected, namespace) = match command {
            Command::DropDatabase => {
                (self.selection.touches_database(name.database()), name.database().to_owned())
            }
            _ => (
                [&name].into_iter().chain(&renamed_to).any(|name| self.selection.contains(name)),
                name.to_string(),
            ),
        };
        (is_selected && self.wants(ChangeKind::Ddl) && self.keys.is_empty()).then(|| Found {
            point,
            before,
            kind: ChangeKind::Ddl,
            namespace,
            id: RawDocumentBuf::new(),
            command: Some(command.name().to_owned()),
            renamed_to: renamed_to.map(|to| to.to_string()),
        })
    }
}

/// Reads Extended JSON, `ObjectId("…")` and `UUID("…")` as mongosh prints them, or a bare word. 24 hex digits may be
/// an object id or a string.
fn keys_of(text: &str) -> Result<Vec<Vec<u8>>> {
    let text = text.trim();
    let unreadable = |cause: &dyn std::fmt::Display| {
        Error::usage(format!("--id is not an _id in JSON: {cause}"))
            .with_hint(r#"for example 42, '"alice"', '{"$oid": "65f1…"}' or 'ObjectId("65f1…")'"#)
    };
    let values: Vec<Bson> = if let Some(inner) =
        text.strip_prefix("ObjectId(").and_then(|rest| rest.strip_suffix(')'))
    {
        vec![ObjectId::parse_str(inner.trim_matches(['"', '\''])).map_err(|error| unreadable(&error))?.into()]
    } else if let Some(inner) = text.strip_prefix("UUID(").and_then(|rest| rest.strip_suffix(')')) {
        vec![
            bson::Uuid::parse_str(inner.trim_matches(['"', '\'']))
                .map_err(|error| unreadable(&error))?
                .into(),
        ]
    } else if let Ok(object_id) = ObjectId::parse_str(text) {
        vec![object_id.into(), text.into()]
    } else {
        match serde_json::from_str::<serde_json::Value>(text) {
            Ok(json) => vec![Bson::try_from(json).map_err(|error| unreadable(&error))?],
            Err(error) if text.is_empty() || text.contains(['{', '[', '(', '"', '\'']) => {
                return Err(unreadable(&error));
            }
            Err(_) => vec![text.into()],
        }
    };
    let key_of = |value: Bson| {
        let (holder, mut key) =
            (doc! { "_id": value }.to_vec().map_err(|error| unreadable(&error))?, Vec::new());
        raw::elements(&holder).try_for_each(|id| push_key(id?, &mut key))?;
        Ok(key)
    };
    values.into_iter().map(key_of).collect()
}
