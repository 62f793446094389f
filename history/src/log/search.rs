//! Picks the wanted changes out of stored entries.

use std::collections::{HashMap, HashSet};

use tidemark_model::sort::{Scratch, Sorter};
use tidemark_model::{Batch, Namespace, OpTime, Point, Purpose, Result, Selection, SetRole, raw};
use tidemark_oplog::{Action, Command, Entry, Operation, Step, Transactions, push_key, updated_paths};
use tidemark_storage::SetCopy;

use super::{ChangeKind, Found, LogOptions};
use crate::{ids, paths};

/// `dropDatabase` logs a drop of each collection first, each within this time of the one before.
const DROP_PAUSE_SECONDS_MAX: u32 = 10;

pub(crate) trait Sink: Send + 'static {
    /// Whether it wants each change's `_id`, paths and session.
    const WANTS_DETAILS: bool;
    /// Whether it wants what each write wrote, and the DDL that may concern a wanted `_id`.
    const WANTS_WRITES: bool = false;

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
    /// Only updates that wrote one of these paths; empty for any change.
    fields: Vec<String>,
    /// Without shards, the flag of a migration marks real inserts, such as those of `convertToCapped`.
    skips_migrations: bool,
    wants_details: bool,
    wants_writes: bool,
    /// Every name that was met, so that an include that matches none can be refused.
    names: HashSet<Namespace>,
    /// By database: the first and the last point of its latest unbroken run of collection drops.
    drops: HashMap<String, (Point, Point)>,
}

impl<S: Sink> Search<S> {
    /// Each open transaction may use `transaction_bytes`.
    pub fn new(filter: &LogOptions, sink: S, scratch: Scratch, transaction_bytes: usize) -> Result<Self> {
        let matcher = Matcher {
            selection: filter.selection.clone(),
            kinds: filter.kinds.clone(),
            keys: filter.id.as_deref().map(ids::keys_of).transpose()?.unwrap_or_default(),
            fields: filter.fields.clone(),
            skips_migrations: true,
            wants_details: S::WANTS_DETAILS,
            wants_writes: S::WANTS_WRITES,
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
        self.matcher.skips_migrations = set.role != SetRole::Whole;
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
                        let Some(found) = matcher.find(&entry, operation, at)? else { return Ok(()) };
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
                let found = matcher.find(&entry, operation, point)?.filter(|_| point > after);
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
    fn find(&mut self, entry: &Entry<'_>, operation: &Operation<'_>, point: Point) -> Result<Option<Found>> {
        let Some(found) = self.change(operation, point)? else { return Ok(None) };
        let session = self.wants_details.then(|| entry.session()).flatten();
        Ok(Some(Found { session: session.map(|(id, number)| (id.to_string(), number)), ..found }))
    }

    fn change(&mut self, operation: &Operation<'_>, point: Point) -> Result<Option<Found>> {
        if operation.is_migration && self.skips_migrations {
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
                let name = operation.namespace().logical();
                let found = Found::new(point, before, kind, name.to_string());
                self.names.insert(name);
                self.write(operation, found)?
            }
            _ => None,
        })
    }

    fn write(&self, operation: &Operation<'_>, mut found: Found) -> Result<Option<Found>> {
        if found.kind == ChangeKind::Update && (self.wants_details || !self.fields.is_empty()) {
            found.fields = updated_paths(operation.object)?;
        }
        // A replacement writes every path.
        let is_wanted = |path: &String| self.fields.iter().any(|wanted| paths::overlap(path, wanted));
        if !self.fields.is_empty()
            && found.fields.as_ref().is_some_and(|written| !written.iter().any(is_wanted))
        {
            return Ok(None);
        }
        if self.wants_details {
            found.id = raw::document_of([operation.document_id()])?;
        }
        if self.wants_writes {
            let parts = [operation.object, operation.target].into_iter().filter(|part| !part.is_empty());
            found.write = parts.map(raw::to_owned).collect::<Result<_>>()?;
        }
        Ok(Some(found))
    }

    fn wants(&self, kind: ChangeKind) -> bool {
        (self.kinds.is_empty() || self.kinds.contains(&kind))
            && (self.fields.is_empty() || kind == ChangeKind::Update)
    }

    fn is_of_wanted_document(&self, operation: &Operation<'_>) -> Result<bool> {
        let is_selected = self.selection.contains_name(operation.database, operation.collection);
        let mut key = Vec::new();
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
                    // A rename from a temporary collection, as in `$out`. Users see it as a
                    // replacement of the target.
                    (None, to) => (to?, None),
                    (Some(from), to) => (from, to),
                }
            }
            // This drops every view of the database.
            Command::Drop if on.purpose() == Purpose::Views => (on, None),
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
        let is_wanted = self.wants(ChangeKind::Ddl) && (self.keys.is_empty() || self.wants_writes);
        (is_selected && is_wanted).then(|| Found {
            command: Some(command.name().to_owned()),
            renamed_to: renamed_to.map(|to| to.to_string()),
            ..Found::new(point, before, ChangeKind::Ddl, namespace)
        })
    }
}
