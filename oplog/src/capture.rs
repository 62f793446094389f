//! Decides which tailed entries are stored, and how far what is stored can be restored.

use tidemark_model::raw::{self, kind};
use tidemark_model::{
    Batch, Break, EntryDigest, Error, Namespace, OpTime, OplogSpan, Point, Purpose, Result, Selection,
};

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

/// The filter that `backup` and `follow` pass one replica set's entries through.
pub struct Capture {
    after: OpTime,
    selection: Selection,
    transactions: Transactions<()>,
    /// The second of the last entry that was stored with its digest.
    digested: Option<u32>,
    kept: u64,
    renames: Vec<Rename>,
}

/// A collection that got another name.
pub struct Rename {
    at: Point,
    from: Namespace,
    to: Namespace,
}

impl Rename {
    /// A collection that enters a selection brings documents that no backup of that selection has.
    pub fn break_for(&self, selection: &Selection) -> Option<Break> {
        let Self { at, from, to } = self;
        let saved = |name: &Namespace| is_saved(selection, name.database(), name.collection());
        (saved(to) && !saved(from)).then(|| Break {
            at: *at,
            reason: format!("{from}, which is not backed up, was renamed to {to}"),
        })
    }
}

/// The breaks and renames found in one entry.
#[derive(Default)]
struct Findings {
    break_reasons: Vec<String>,
    renames: Vec<(Namespace, Namespace)>,
}

impl Capture {
    pub fn new(after: OpTime, selection: &Selection) -> Self {
        let selection = selection.clone();
        let transactions = Transactions::new(after);
        Self { after, selection, transactions, digested: None, kept: 0, renames: Vec::new() }
    }

    /// Appends the entries worth storing to `out`, back to back, and skips those already seen.
    /// Returns the moments that no earlier copy can be carried across.
    ///
    /// After an error, the span takes in entries that `out` lacks, and must not be stored.
    pub fn accept(&mut self, entries: &Batch, out: &mut Vec<u8>) -> Result<Vec<Break>> {
        let mut breaks = Vec::new();
        self.renames.clear();
        for bytes in entries.documents() {
            let start = out.len();
            let before = self.transactions.last();
            let mut found = Findings::default();
            if !self.take(bytes, out, &mut found)? {
                out.truncate(start);
            }
            let time = self.transactions.last();
            if time == before {
                continue;
            }
            self.kept += u64::from(out.len() > start);
            if self.digested.replace(time.point.seconds()) != Some(time.point.seconds()) {
                let stored = if out.len() > start { out.split_off(start) } else { no_op(time) };
                EntryDigest::of(bytes)?.store(&stored, out);
            }
            let at = time.point;
            breaks.extend(found.break_reasons.into_iter().map(|reason| Break { at, reason }));
            self.renames.extend(found.renames.into_iter().map(|(from, to)| Rename { at, from, to }));
        }
        breaks.extend(self.renames.iter().filter_map(|rename| rename.break_for(&self.selection)));
        Ok(breaks)
    }

    /// Returns whether what it appended is worth storing. An entry that cannot be read is a break.
    fn take(&mut self, bytes: &[u8], out: &mut Vec<u8>, found: &mut Findings) -> Result<bool> {
        let unreadable = |error: Error| format!("the oplog holds an entry that cannot be read: {error}");
        let entry = match Entry::parse(bytes) {
            Ok(entry) => entry,
            Err(error) => {
                self.transactions.pass(OpTime::of(bytes)?);
                found.break_reasons.push(unreadable(error));
                return Ok(false);
            }
        };
        let Some(step) = self.transactions.step(&entry)? else { return Ok(false) };
        // A transaction's entry is kept even if all its operations are filtered out,
        // since it links the others.
        let is_link = !matches!(step, Step::Apply);
        let is_held = matches!(step, Step::Hold(_));
        match self.copy(&entry.operation, out, found) {
            Ok(is_wanted) => Ok(is_wanted || is_link),
            // It takes effect at a later commit, so a break at this entry would be at the wrong point.
            Err(error) if is_held => Err(error),
            Err(error) => {
                found.break_reasons.push(unreadable(error));
                Ok(false)
            }
        }
    }

    /// Stores the next entry with its digest, so that each segment has one.
    pub fn begin_segment(&mut self) {
        self.digested = None;
    }

    /// The renames in the last batch. Backups of a narrower selection have breaks among them.
    pub fn renames(&self) -> &[Rename] {
        &self.renames
    }

    /// How many entries were worth storing, apart from their digests.
    pub fn kept(&self) -> u64 {
        self.kept
    }

    pub fn span(&self) -> OplogSpan {
        let last = self.transactions.last();
        let settled = self.transactions.oldest_prepared().map_or(last, |(_, before)| before);
        OplogSpan { after: self.after, last, settled }
    }

    /// Appends `operation` less its unwanted members, and says whether anything in it is wanted.
    fn copy(&self, operation: &Operation<'_>, out: &mut Vec<u8>, found: &mut Findings) -> Result<bool> {
        let Action::Group(items) = operation.action else {
            let is_wanted = self.wants(operation, found)?;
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
                    let item = item?;
                    let start = out.len();
                    raw::push_element(out, kind::DOCUMENT, item.name, &[]);
                    if self.copy(&operation.member(item)?, out, found)? {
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

    fn wants(&self, operation: &Operation<'_>, found: &mut Findings) -> Result<bool> {
        let reasons = &mut found.break_reasons;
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
                found.renames.push((Namespace::new(database, collection), Namespace::new(to_database, to)));
                saved(database, collection) || saved(to_database, to)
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

/// A no-op that replaces an entry of which only the digest is stored.
pub fn no_op(time: OpTime) -> Vec<u8> {
    bson::rawdoc! { "op": "n", "ns": "", "ts": bson::Timestamp::from(time.point), "t": time.term }
        .into_bytes()
}

/// Copies `document`, but lets `write` supply the value, of type `kind`, of the field `name`.
fn copy_around(
    document: &[u8],
    kind: u8,
    name: &[u8],
    out: &mut Vec<u8>,
    mut write: impl FnMut(&mut Vec<u8>) -> Result<()>,
) -> Result<()> {
    let start = raw::open_document(out);
    let mut is_written = false;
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
