//! What the oplog says that an undelete cannot bring back.

use std::collections::BTreeMap;

use tidemark_history::state::{State, entries};
use tidemark_model::{Batch, Context, Error, Namespace, OpTime, Point, Purpose, Result, Selection, raw};
use tidemark_oplog::{Action, Command, Entry, Operation, Step, Transactions};
use tidemark_storage::Repository;

use super::{choose, some_of};

/// A collection that lost documents for good, and how.
type Loss = (Namespace, &'static str);

/// Refuses if documents were lost after `from` that the undelete would not bring back.
pub(super) async fn examine(
    repository: &Repository,
    state: &State,
    from: Point,
    selection: &Selection,
    context: &Context,
) -> Result<()> {
    let Some(to) = state.point() else { return Ok(()) };
    let plan = choose::oplog_of(repository, state, to, selection).await?;
    context.phase("reading the oplog", 0);
    let mut lost = BTreeMap::new();
    for set in &state.manifest().sets {
        let stored = entries::read(repository, set, plan.segments(&set.name), &context.budget().part(1, 4));
        let rules = Rules { from, to, selection: selection.clone(), state: state.clone() };
        let reader = Reader { rules, transactions: Transactions::new(OpTime::default()), lost };
        lost = entries::feed(stored, reader, Reader::take, context).await?.lost;
    }
    let Some((first, _)) = lost.first_key_value() else { return Ok(()) };
    let all: Vec<_> = lost.iter().map(|(name, why)| format!("{name} {why}")).collect();
    Err(Error::refused(format!("--deleted-between cannot bring back everything: {}", some_of(&all))).with_hint(format!(
        "leave these out, as with --exclude {name}, and restore them beside the others: --to {from} --include {name} --rename FROM=TO",
        name = first.as_argument()
    )))
}

struct Rules {
    from: Point,
    to: Point,
    selection: Selection,
    state: State,
}

/// The search within one replica set.
struct Reader {
    rules: Rules,
    transactions: Transactions<BTreeMap<Namespace, &'static str>>,
    lost: BTreeMap<Namespace, &'static str>,
}

impl Reader {
    fn take(&mut self, batch: &Batch) -> Result<bool> {
        for bytes in batch.documents() {
            let entry = Entry::parse(bytes)?;
            let (rules, at) = (&self.rules, entry.time.point);
            let add_losses = |lost: &mut BTreeMap<Namespace, &'static str>| {
                entry.operation.for_each(&mut |operation| rules.loss(operation).map(|loss| lost.extend(loss)))
            };
            let (held, point) = match self.transactions.step(&entry)? {
                Some(Step::Apply) => (BTreeMap::new(), at),
                Some(Step::Commit { held, point, .. }) => (held, point),
                Some(Step::Hold(held)) if at <= rules.to => {
                    add_losses(held)?;
                    continue;
                }
                _ => continue,
            };
            if rules.from < point && point <= rules.to {
                self.lost.extend(held);
                add_losses(&mut self.lost)?;
            }
        }
        Ok(false)
    }
}

impl Rules {
    fn loss(&self, operation: &Operation<'_>) -> Result<Option<Loss>> {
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
            Ok(counts.then_some((name, why)))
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
            Action::Delete if !self.is_brought_back(operation) => {
                lost("is capped, or is no longer the same collection")
            }
            _ => Ok(None),
        }
    }

    fn is_brought_back(&self, operation: &Operation<'_>) -> bool {
        self.state.collections().iter().any(|collection| {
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
