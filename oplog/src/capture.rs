//! Decides which tailed entries are stored, and how far what is stored can be restored.

use tidemark_model::raw::{self, kind};
use tidemark_model::{Batch, Break, Namespace, OpTime, OplogSpan, Purpose, Result, Selection};

use crate::{Action, Command, Entry, Operation, Step, Transactions, catalog};

/// Whether a backup of `selection` holds this collection. The copy and the oplog must agree on it.
pub fn is_saved(selection: &Selection, database: &str, collection: &str) -> bool {
    match Purpose::of(database, collection) {
        Purpose::Data | Purpose::Auth => selection.contains_name(database, collection),
        Purpose::Views => selection.touches_database(database),
        Purpose::Routing | Purpose::Temporary => true,
        Purpose::Internal => false,
    }
}

/// What `backup` and `follow` pass one replica set's entries through.
pub struct Capture {
    after: OpTime,
    selection: Selection,
    transactions: Transactions<()>,
}

impl Capture {
    pub fn new(after: OpTime, selection: &Selection) -> Self {
        Self { after, selection: selection.clone(), transactions: Transactions::new(after) }
    }

    /// Appends the entries worth storing to `out`, back to back, and skips those already seen.
    /// Returns the moments that no earlier copy can be carried across.
    pub fn accept(&mut self, entries: &Batch, out: &mut Vec<u8>) -> Result<Vec<Break>> {
        let (mut breaks, mut reasons) = (Vec::new(), Vec::new());
        for bytes in entries.documents() {
            let entry = Entry::parse(bytes)?;
            let Some(step) = self.transactions.step(&entry)? else { continue };
            // A part of a transaction stays even when it is emptied: it links the others.
            let is_link = !matches!(step, Step::Apply);
            let start = out.len();
            if !self.copy(&entry.operation, out, &mut reasons)? && !is_link {
                out.truncate(start);
            }
            breaks.extend(reasons.drain(..).map(|reason| Break { at: entry.time.point, reason }));
        }
        Ok(breaks)
    }

    pub fn span(&self) -> OplogSpan {
        let last = self.transactions.last();
        let settled = self.transactions.oldest_prepared().map_or(last, |(_, before)| before);
        OplogSpan { after: self.after, last, settled }
    }

    /// Appends `operation` less its unwanted members, and says whether anything in it is wanted.
    fn copy(&self, operation: &Operation<'_>, out: &mut Vec<u8>, reasons: &mut Vec<String>) -> Result<bool> {
        let Action::Group(items) = operation.action else {
            let is_wanted = self.wants(operation, reasons)?;
            if is_wanted {
                out.extend_from_slice(operation.bytes);
            }
            return Ok(is_wanted);
        };
        let mut any = false;
        copy_around(operation.bytes, kind::DOCUMENT, b"o", out, |out| {
            copy_around(operation.object, kind::ARRAY, b"applyOps", out, |out| {
                let array = raw::open_document(out);
                for item in raw::elements(items) {
                    let (item, start) = (item?, out.len());
                    raw::push_element(out, kind::DOCUMENT, item.name, &[]);
                    if self.copy(&operation.member(item)?, out, reasons)? {
                        any = true;
                    } else {
                        out.truncate(start);
                    }
                }
                raw::close_document(out, array);
                Ok(())
            })
        })?;
        Ok(any)
    }

    fn wants(&self, operation: &Operation<'_>, reasons: &mut Vec<String>) -> Result<bool> {
        let saved = |database, collection| is_saved(&self.selection, database, collection);
        let Operation { database, collection, .. } = *operation;
        Ok(match operation.action {
            Action::Nothing => false,
            Action::Commit | Action::Abort | Action::Group(_) => true,
            Action::Unknown(name) => {
                reasons
                    .push(format!("the oplog holds {name:?} on {database}, which this release cannot fold"));
                true
            }
            Action::Insert | Action::Update | Action::Delete if collection == "system.views" => {
                let view = Namespace::parse(operation.document_id()?.as_str().unwrap_or_default());
                saved(database, collection) && self.selection.contains(&view)
            }
            Action::Insert | Action::Delete if (database, collection) == ("config", "shards") => {
                let shard = operation.document_id()?.as_str().unwrap_or_default();
                let change = if operation.action == Action::Insert { "added" } else { "removed" };
                reasons.push(format!("the shard {shard} was {change}"));
                true
            }
            Action::Insert | Action::Update | Action::Delete => saved(database, collection),
            Action::Command(Command::DropDatabase) => self.selection.touches_database(database),
            Action::Command(Command::Rename(to_database, to)) => {
                let (was_saved, is_saved) = (saved(database, collection), saved(to_database, to));
                if is_saved && !was_saved {
                    reasons.push(format!(
                        "{database}.{collection}, which is not backed up, was renamed to {to_database}.{to}"
                    ));
                }
                was_saved || is_saved
            }
            Action::Command(command) => {
                let is_saved = saved(database, collection);
                if is_saved && let Err(error) = catalog::check(command, operation) {
                    reasons.push(error.to_string());
                }
                is_saved
            }
        })
    }
}

/// Copies `document`, but lets `write` supply the value, of type `kind`, of the field `name`.
fn copy_around(
    document: &[u8],
    kind: u8,
    name: &[u8],
    out: &mut Vec<u8>,
    mut write: impl FnMut(&mut Vec<u8>) -> Result<()>,
) -> Result<()> {
    let (start, mut is_written) = (raw::open_document(out), false);
    for field in raw::elements(document) {
        let field = field?;
        if field.name != name {
            raw::push_element(out, field.kind, field.name, field.value);
        } else if !std::mem::replace(&mut is_written, true) {
            raw::push_element(out, kind, field.name, &[]);
            write(out)?;
        }
    }
    raw::close_document(out, start);
    Ok(())
}
