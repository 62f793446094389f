//! One replica set's operations, each with the point at which it takes effect, for a reader that tails them.

use tidemark_model::{Batch, CollectionSpec, Error, OpTime, Point, Result};

use crate::catalog::{Catalog, Start};
use crate::{Action, Entry, Operation, Step, Transactions};

/// An operation's memory beyond its bytes, both in the queue and while its document is folded.
const OVERHEAD_BYTES: usize = 256;

/// A write or a command. An unreadable one is an error only for a reader that reaches it.
pub struct CommittedOperation {
    pub point: Point,
    /// The first entry of its transaction.
    first: Point,
    bytes: Result<Box<[u8]>>,
    is_migration: bool,
}

impl CommittedOperation {
    pub fn parse(&self) -> Result<Operation<'_>> {
        let mut operation = Operation::parse(self.bytes.as_ref().map_err(Clone::clone)?)?;
        operation.is_migration = self.is_migration;
        Ok(operation)
    }

    fn held_bytes(&self) -> usize {
        OVERHEAD_BYTES + self.bytes.as_ref().map_or(0, |bytes| bytes.len())
    }
}

/// Takes stored entries in order, and holds their operations until they are taken.
pub struct Committed {
    transactions: Transactions<Vec<CommittedOperation>>,
    /// The operations up to and including this point have been taken.
    taken: Point,
    queue: Vec<CommittedOperation>,
    queued_bytes: usize,
}

impl Committed {
    /// For the operations after `taken`, which are all in the entries after `read`.
    pub fn new(taken: Point, read: Point) -> Self {
        let transactions = Transactions::new(OpTime { point: read, term: 0 });
        Self { transactions, taken, queue: Vec::new(), queued_bytes: 0 }
    }

    /// Entries that are not newer than the last are skipped.
    pub fn accept(&mut self, entries: &Batch, is_wanted: impl Fn(&Operation<'_>) -> bool) -> Result<()> {
        for bytes in entries.documents() {
            let entry = Entry::parse(bytes)?;
            let at = entry.time.point;
            let queued = self.queue.len();
            let own = |list: &mut Vec<CommittedOperation>| {
                let new =
                    |bytes, is_migration| CommittedOperation { point: at, first: at, bytes, is_migration };
                let read = entry.operation.for_each(&mut |one| {
                    list.extend(is_wanted(one).then(|| new(Ok(one.bytes.into()), one.is_migration)));
                    Ok(())
                });
                list.extend(read.err().map(|error| new(Err(error.context(format!("at {at}"))), false)));
            };
            match self.transactions.step(&entry)? {
                Some(Step::Apply) if at > self.taken => own(&mut self.queue),
                Some(Step::Hold(held)) => {
                    // It marks where the transaction began, even if nothing of this entry is wanted.
                    if held.is_empty() {
                        held.push(CommittedOperation {
                            point: at,
                            first: at,
                            bytes: Ok(Box::default()),
                            is_migration: false,
                        });
                    }
                    own(held);
                }
                Some(Step::Commit { mut held, point, is_whole }) if point > self.taken => {
                    if !is_whole {
                        return Err(Error::damaged(format!(
                            "a transaction commits at {at} whose first part is not in the saved oplog"
                        )));
                    }
                    let first = if held.is_empty() { at } else { held.remove(0).first };
                    own(&mut held);
                    self.queue.extend(held.into_iter().map(|one| CommittedOperation { point, first, ..one }));
                }
                _ => {}
            }
            self.queued_bytes +=
                self.queue[queued..].iter().map(CommittedOperation::held_bytes).sum::<usize>();
        }
        Ok(())
    }

    /// Notes that the stored oplog has no further entry up to `point`.
    pub fn pass(&mut self, point: Point) {
        self.transactions.pass(OpTime { point, term: 0 });
    }

    /// The last entry that was seen.
    pub fn read(&self) -> Point {
        self.transactions.last().point
    }

    /// The point up to which no further entry can add an operation.
    pub fn complete(&self) -> Point {
        self.transactions.oldest_prepared().map_or(self.read(), |(prepared, _)| prepared.previous())
    }

    pub fn queued(&self) -> &[CommittedOperation] {
        &self.queue
    }

    pub fn queued_bytes(&self) -> usize {
        self.queued_bytes
    }

    /// Removes and returns the operations up to `point`, which must not be past `complete()`.
    pub fn take(&mut self, point: Point) -> Vec<CommittedOperation> {
        let (due, later): (Vec<_>, Vec<_>) =
            std::mem::take(&mut self.queue).into_iter().partition(|one| one.point <= point);
        self.queued_bytes = later.iter().map(CommittedOperation::held_bytes).sum();
        self.queue = later;
        self.taken = point;
        due
    }

    /// The entries after this one hold all that has not been taken.
    pub fn needed_after(&self) -> Point {
        let open = self.transactions.before_oldest_open().map(|time| time.point);
        self.queue.iter().map(|one| one.first.previous()).chain(open).fold(self.read(), Point::min)
    }
}

/// A collection or view after some commands.
pub struct Evolved {
    pub spec: CollectionSpec,
    /// Whether the commands made it.
    pub is_new: bool,
    /// Whether it was there before them, and was not among the known ones. Its definition is then unknown.
    pub is_unknown: bool,
}

/// What one replica set's `operations` make of its collections and views.
pub fn evolve<'a>(
    known: impl IntoIterator<Item = &'a CollectionSpec>,
    operations: &[Operation<'_>],
) -> Result<Vec<Evolved>> {
    let mut catalog = Catalog::new(known);
    for operation in operations {
        match operation.action {
            Action::Command(command) => catalog.apply(command, operation)?,
            _ if operation.collection == "system.views" => catalog.views.write(operation)?,
            _ => {}
        }
    }
    let (versions, views) = catalog.finish();
    let collections = versions.map(|(_, version)| Evolved {
        is_new: version.start == Start::Empty,
        is_unknown: version.start == Start::Missing,
        spec: version.spec.under_stored_name(),
    });
    Ok(collections.chain(views.map(|spec| Evolved { spec, is_new: false, is_unknown: false })).collect())
}
