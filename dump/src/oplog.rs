//! The oplog of a dump that was made with `--oplog`.

use std::collections::HashSet;

use tidemark_model::{Batch, CollectionId, Error, OpTime, OplogSpan, Point, Result, Selection};
use tidemark_oplog::{Action, Capture, Command, Entry, Step, Transactions, is_saved};

/// Says that the dump cannot be folded, and what the user can still do with it.
pub fn cannot_fold(error: Error) -> Error {
    error
        .context("the dump's oplog cannot be applied")
        .with_hint("--ignore-oplog imports each document as mongodump read it, at no one moment")
}

pub struct DumpOplog {
    capture: Capture,
    selection: Selection,
    first: Point,
    copy_start: Point,
    last: Point,
    created: HashSet<CollectionId>,
}

impl DumpOplog {
    /// mongodump's oplog begins with the newest entry from before the dump.
    pub fn starting_with(first: &[u8], selection: &Selection) -> Result<Self> {
        let entry = Entry::parse(first).map_err(cannot_fold)?;
        let first = entry.time.point;
        let after = OpTime { point: first.previous(), ..entry.time };
        // The dump holds that entry's writes. It is folded all the same, in case the oplog was cut
        // by hand, unless it ends a transaction whose other parts came before.
        let lacks_parts = matches!(
            Transactions::<()>::new(after).step(&entry).map_err(cannot_fold)?,
            Some(Step::Commit { is_whole: false, .. })
        );
        Ok(Self {
            capture: Capture::new(after, selection),
            selection: selection.clone(),
            first,
            copy_start: if lacks_parts { first } else { after.point },
            last: after.point,
            created: HashSet::new(),
        })
    }

    /// The entries worth storing, back to back.
    pub fn accept(&mut self, entries: &Batch) -> Result<Vec<u8>> {
        entries.documents().try_for_each(|entry| self.check(&Entry::parse(entry)?)).map_err(cannot_fold)?;
        let mut kept = Vec::new();
        match self.capture.accept(entries, &mut kept).map_err(cannot_fold)?.first() {
            Some(broken) => Err(cannot_fold(Error::refused(format!("at {}, {}", broken.at, broken.reason)))),
            None => Ok(kept),
        }
    }

    fn check(&mut self, entry: &Entry<'_>) -> Result<()> {
        let at = entry.time.point;
        if at < std::mem::replace(&mut self.last, at) {
            return Err(Error::damaged(format!("the entry at {at} comes after a later one")));
        }
        entry.operation.for_each(&mut |operation| {
            let id = operation.collection_id;
            match operation.action {
                Action::Command(Command::Create) => self.created.extend(id),
                // mongodump reads by name, so a collection that is renamed during the dump looks empty.
                Action::Command(Command::Rename(..))
                    if at > self.first
                        && is_saved(&self.selection, operation.database, operation.collection)
                        && !id.is_some_and(|id| self.created.contains(&id)) =>
                {
                    return Err(Error::refused(format!(
                        "{} was renamed at {at}, so mongodump may have missed its documents",
                        operation.namespace()
                    )));
                }
                _ => {}
            }
            Ok(())
        })
    }

    /// The point up to which the dump holds every write, and what its oplog covers.
    pub fn bounds(&self) -> (Point, OplogSpan) {
        (self.copy_start, self.capture.span())
    }
}
