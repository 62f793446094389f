//! One pass over a replica set's stored oplog, from a copy to a point.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use tidemark_model::sort::{Cursor, Scratch};
use tidemark_model::{Batch, CollectionSpec, Error, OpTime, Point, Purpose, Result, Selection};

use crate::catalog::{Catalog, Start};
use crate::join::Rules;
use crate::writes::{Recorder, Writes};
use crate::{Action, Command, Entry, Fold, FoldOutput, Lookup, Operation, Step, Tally, Transactions};

/// The stretch of history that is folded.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// The copy holds every write up to here.
    pub copy_start: Point,
    /// An earlier point. Changes that became visible after it are tracked separately.
    pub mark: Point,
    /// The point whose state is wanted.
    pub point: Point,
}

/// Takes stored entries in order, and ends as a [`Folded`].
pub struct Window {
    bounds: Bounds,
    transactions: Transactions<Held>,
    changes: Changes,
    scratch: Scratch,
    /// The entry before the oldest one that the state after the point depends on, once the point is passed.
    needed_after: Option<OpTime>,
}

struct Changes {
    catalog: Catalog,
    writes: Recorder,
    selection: Selection,
}

/// What an unfinished transaction has done so far.
#[derive(Default)]
struct Held {
    serials: Vec<Range<u64>>,
    collections: BTreeSet<usize>,
    /// Its changes of the catalog, which wait for the commit.
    definitions: Vec<Vec<u8>>,
}

impl Window {
    /// Keeps the writes of every database that `selection` touches, since a rename can bring any
    /// of their collections into it. Uses up to `memory_bytes`, and half of that once finished.
    pub fn new<'a>(
        copy: impl IntoIterator<Item = &'a CollectionSpec>,
        bounds: Bounds,
        selection: &Selection,
        scratch: &Scratch,
        memory_bytes: usize,
    ) -> Self {
        let catalog = Catalog::new(copy);
        let writes = Recorder::new(scratch, memory_bytes);
        Self {
            bounds,
            transactions: Transactions::new(OpTime::default()),
            changes: Changes { catalog, writes, selection: selection.clone() },
            scratch: scratch.clone(),
            needed_after: None,
        }
    }

    /// Entries that are not newer than the last are skipped.
    pub fn accept(&mut self, entries: &Batch) -> Result<()> {
        for bytes in entries.documents() {
            if self.is_complete() {
                break;
            }
            let entry = Entry::parse(bytes)?;
            self.accept_entry(&entry).map_err(|error| error.context(format!("at {}", entry.time.point)))?;
        }
        Ok(())
    }

    /// Whether no later entry can matter.
    #[inline]
    pub fn is_complete(&self) -> bool {
        self.needed_after.is_some() && self.undecided().is_none()
    }

    /// A transaction prepared by the point may commit at it, in an entry that comes later.
    fn undecided(&self) -> Option<Point> {
        self.transactions.oldest_prepared().map(|(at, _)| at).filter(|&at| at <= self.bounds.point)
    }

    fn before_open_transactions(&self) -> OpTime {
        self.transactions.before_oldest_open().unwrap_or(self.transactions.last())
    }

    #[inline]
    fn accept_entry(&mut self, entry: &Entry<'_>) -> Result<()> {
        let (at, Bounds { copy_start, mark, point }) = (entry.time.point, self.bounds);
        if at > point && self.needed_after.is_none() {
            self.needed_after = Some(self.before_open_transactions());
        }
        let changes = &mut self.changes;
        changes.writes.now = at;
        changes.catalog.is_after_mark = at > mark;
        if at > mark {
            changes.writes.first_marked.get_or_insert(changes.writes.serial);
        }
        let counts = |visible: Point| copy_start < visible && visible <= point;
        match self.transactions.step(entry)? {
            Some(Step::Apply) if counts(at) => entry.operation.for_each(&mut |one| changes.apply(one))?,
            Some(Step::Hold(held)) if at <= point => changes.hold(&entry.operation, held)?,
            Some(Step::Commit { held, point: visible, is_whole }) if counts(visible) => {
                if !is_whole {
                    return Err(Error::damaged(
                        "a transaction commits whose first part is not in the saved oplog",
                    )
                    .with_hint("restore an earlier point, or one after a later backup"));
                }
                changes.catalog.is_after_mark = visible > mark;
                if visible > mark {
                    changes.writes.late.add(held.serials);
                }
                held.collections.into_iter().for_each(|number| changes.catalog.note_write(number));
                held.definitions.iter().try_for_each(|bytes| changes.apply(&Operation::parse(bytes)?))?;
                entry.operation.for_each(&mut |one| changes.apply(one))?;
            }
            Some(Step::Commit { held, .. } | Step::Abort(held)) => changes.writes.void.add(held.serials),
            Some(Step::Apply | Step::Hold(_)) | None => {}
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Folded> {
        if let Some(prepared) = self.undecided() {
            return Err(Error::refused(format!(
                "the saved oplog does not say how the transaction prepared at {prepared} ended"
            ))
            .with_hint("run `tidemark follow --once`, or restore an earlier point"));
        }
        let needed_after = self.needed_after.unwrap_or_else(|| self.before_open_transactions());
        let Changes { catalog, mut writes, .. } = self.changes;
        writes.void.add(self.transactions.into_unfinished().flat_map(|held| held.serials));
        let writes = writes.finish()?;
        let (versions, views) = catalog.finish();
        let collections = versions.map(|(number, version)| FoldedCollection {
            spec: version.spec.under_stored_name(),
            copy: if let Start::Copy(position) = version.start { Some(position) } else { None },
            is_missing: version.start == Start::Missing,
            began_after_mark: version.began_after_mark,
            is_written_after_mark: version.is_written_after_mark,
            tally: writes.tally(number),
            number,
        });
        let views = views.map(|spec| FoldedCollection {
            spec,
            copy: None,
            is_missing: false,
            began_after_mark: false,
            is_written_after_mark: false,
            tally: Tally::default(),
            number: usize::MAX,
        });
        let collections = collections.chain(views).collect();
        Ok(Folded { collections, needed_after, writes: Arc::new(writes), scratch: self.scratch })
    }
}

impl Changes {
    fn wants(&self, operation: &Operation<'_>) -> bool {
        match Purpose::of(operation.database, operation.collection) {
            Purpose::Routing | Purpose::Auth => true,
            // A dump's oplog is not filtered, and has the server's own writes too.
            Purpose::Internal => false,
            _ => self.selection.touches_database(operation.database),
        }
    }

    #[inline]
    fn apply(&mut self, operation: &Operation<'_>) -> Result<()> {
        let is_wanted = self.wants(operation);
        match operation.action {
            Action::Command(command @ Command::Rename(database, _)) if !is_wanted => {
                if self.selection.touches_database(database) {
                    self.catalog.mark_incomplete(operation);
                }
                self.catalog.apply(command, operation)
            }
            _ if !is_wanted => Ok(()),
            Action::Command(command) => self.catalog.apply(command, operation),
            _ if operation.collection == "system.views" => self.catalog.views.write(operation),
            _ => {
                let number = self.catalog.find(operation);
                self.catalog.note_write(number);
                self.writes.record(number, operation)
            }
        }
    }

    fn hold(&mut self, part: &Operation<'_>, held: &mut Held) -> Result<()> {
        let first = self.writes.serial;
        part.for_each(&mut |operation| {
            if matches!(operation.action, Action::Command(_)) || operation.collection == "system.views" {
                held.definitions.push(operation.bytes.to_vec());
            } else if self.wants(operation) {
                let number = self.catalog.find(operation);
                held.collections.insert(number);
                self.writes.record(number, operation)?;
            }
            Ok(())
        })?;
        held.serials.push(first..self.writes.serial);
        Ok(())
    }
}

/// One replica set's catalog at a point, and the writes that bring its copy there.
pub struct Folded {
    /// Collections and views, temporary ones too. Those in databases that the selection does not
    /// touch are as the copy had them.
    pub collections: Vec<FoldedCollection>,
    /// A copy made at the point needs the entries after this one, to be folded further.
    pub needed_after: OpTime,
    pub(crate) writes: Arc<Writes>,
    pub(crate) scratch: Scratch,
}

#[derive(Clone, Debug)]
pub struct FoldedCollection {
    pub spec: CollectionSpec,
    /// Its position in the copy's catalog, if the copy's documents count.
    pub copy: Option<usize>,
    /// The oplog shows that it exists, but neither the copy nor the oplog has all its documents.
    pub is_missing: bool,
    /// It was created or emptied after the mark, so none of its earlier documents carry over.
    pub began_after_mark: bool,
    pub is_written_after_mark: bool,
    pub tally: Tally,
    pub(crate) number: usize,
}

impl Folded {
    /// Starts on the collection at `position`, within `memory_bytes`. Several folds can run at once.
    pub fn fold(&self, position: usize, wanted: FoldOutput, memory_bytes: usize) -> Result<Fold> {
        Fold::new(self, &self.collections[position], wanted, memory_bytes)
    }

    /// For single documents of the collection at `position`. `copies` has their copied versions, by key.
    pub fn lookup(&self, position: usize, copies: Cursor) -> Result<Lookup> {
        Lookup::new(Rules::new(self, &self.collections[position]), copies)
    }

    /// The memory that its writes take.
    pub fn held_bytes(&self) -> usize {
        self.writes.held_bytes()
    }

    /// Whether the writes outgrew their memory.
    pub fn has_spilled(&self) -> bool {
        self.writes.has_spilled()
    }
}
