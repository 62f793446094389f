//! Gathers the documents of a dump into frames, whichever order its collections come in.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use tidemark_model::{Batch, Budget, CollectionSpec, Context, Error, ErrorKind, Namespace, Purpose, Result};
use tidemark_oplog::is_saved;
use tokio::sync::mpsc;

use super::oplog::DumpOplog;
use super::{ImportOptions, Metadata, Receiver, Slot, names};

const FRAME_BYTES: usize = 4 << 20;
/// The memory allowed for all collections' definitions, however small the budget.
const SPEC_BYTES_ALWAYS: usize = 16 << 20;
/// `--dumpDbUsersAndRoles` puts `admin`'s collections in the database's folder, under this prefix.
const BORROWED_FROM_ADMIN: &str = "$admin.";

pub struct Collector {
    pub specs: Vec<CollectionSpec>,
    pub oplog: Option<DumpOplog>,
    /// The files that were passed over.
    pub omissions: Vec<String>,
    /// The size of `specs`, which stay in memory until the manifest is written.
    spec_bytes: usize,
    /// Each name that was declared: its position in `specs`, and whether it was borrowed from `admin`.
    declared: HashMap<Namespace, (usize, bool)>,
    options: ImportOptions,
    filling: BTreeMap<Slot, Vec<u8>>,
    filling_bytes: usize,
    /// For the frames being filled. An archive may have any number of collections open at once.
    filling_budget: Budget,
    /// For the frames that have been sent on, until they are compressed.
    waiting: Budget,
    frames: mpsc::Sender<(Slot, Batch)>,
    context: Context,
}

impl Collector {
    pub fn new(
        options: ImportOptions,
        filling_budget: Budget,
        waiting: Budget,
        frames: mpsc::Sender<(Slot, Batch)>,
        context: Context,
    ) -> Self {
        Self {
            specs: Vec::new(),
            oplog: None,
            omissions: Vec::new(),
            spec_bytes: 0,
            declared: HashMap::new(),
            options,
            filling: BTreeMap::new(),
            filling_bytes: 0,
            filling_budget,
            waiting,
            frames,
            context,
        }
    }

    fn send(&mut self, slot: Slot) -> Result<()> {
        let Some(mut documents) = self.filling.remove(&slot) else { return Ok(()) };
        self.filling_bytes -= documents.len();
        if slot == Slot::Oplog {
            let entries = Batch::from_stream(documents)?;
            let oplog = match &mut self.oplog {
                Some(oplog) => oplog,
                None => {
                    let first = entries.documents().next().unwrap_or_default();
                    self.oplog.insert(DumpOplog::starting_with(first, &self.options.selection)?)
                }
            };
            documents = oplog.accept(&entries)?;
        }
        if documents.is_empty() {
            return Ok(());
        }
        documents.shrink_to_fit();
        let reservation = futures::executor::block_on(self.waiting.reserve(documents.len()));
        let batch = Batch::from_stream(documents)?.with_reservation(reservation);
        // If the receiver is gone, it has failed and reports the real error.
        self.frames
            .blocking_send((slot, batch))
            .map_err(|_| Error::new(ErrorKind::Interrupted, "interrupted"))
    }
}

impl Receiver for Collector {
    fn collection(&mut self, listed: &Namespace, metadata: Option<Metadata>) -> Result<Slot> {
        names::check(listed)?;
        let borrowed = listed.collection().strip_prefix(BORROWED_FROM_ADMIN);
        let namespace = borrowed.map_or_else(|| listed.clone(), |name| Namespace::new("admin", name));
        if ["local", "config"].contains(&namespace.database()) && self.options.selection.contains(&namespace)
        {
            self.omissions
                .push(format!("{namespace}: the database {} is the server's own", namespace.database()));
        }
        if !matches!(namespace.purpose(), Purpose::Data | Purpose::Auth | Purpose::Temporary)
            || !is_saved(&self.options.selection, namespace.database(), namespace.collection())
        {
            return Ok(Slot::Skipped);
        }
        match self.declared.get(&namespace.logical()) {
            // The users of several databases, from several dumps into one folder.
            Some(&(position, true)) if borrowed.is_some() => return Ok(Slot::Collection(position)),
            Some(_) => {
                return Err(Error::refused(format!("the dump holds {} twice", namespace.logical()))
                    .with_hint("it may be two dumps in one folder; remove the files of one"));
            }
            None => {}
        }
        if metadata.is_none() && borrowed.is_none() {
            self.context
                .warn(format!("{namespace} has no metadata in the dump, so it gets no options or indexes"));
        }
        let position = self.specs.len();
        self.declared.insert(namespace.logical(), (position, borrowed.is_some()));
        let spec = metadata.unwrap_or_default().into_spec(namespace)?;
        self.spec_bytes +=
            spec.indexes.iter().chain([&spec.options]).map(|part| part.as_bytes().len()).sum::<usize>();
        let limit = SPEC_BYTES_ALWAYS.max(self.memory_bytes() / 8);
        if self.spec_bytes > limit {
            return Err(Error::refused(format!(
                "the dump's options and indexes are larger than the limit of {} MiB",
                limit >> 20
            ))
            .with_hint(
                "raise --memory, of which the limit is 1/8, or import a part at a time with --include",
            ));
        }
        self.specs.push(spec);
        Ok(Slot::Collection(position))
    }

    fn document(&mut self, slot: Slot, document: &[u8]) -> Result<()> {
        if slot == Slot::Skipped || (slot == Slot::Oplog && self.options.ignore_oplog) {
            return Ok(());
        }
        if self.filling.get(&slot).is_some_and(|documents| documents.len() + document.len() > FRAME_BYTES) {
            self.send(slot)?;
        }
        self.filling.entry(slot).or_default().extend_from_slice(document);
        self.filling_bytes += document.len();
        // A growing vector can hold twice its length.
        while self.filling_bytes > self.filling_budget.bytes() / 2
            && let Some((&fullest, _)) = self.filling.iter().max_by_key(|(_, documents)| documents.len())
        {
            self.send(fullest)?;
        }
        Ok(())
    }

    fn end(&mut self, slot: Slot) -> Result<()> {
        self.send(slot)
    }

    fn skipped(&mut self, path: &Path) {
        let omission = format!("{}, which is no collection's file or database's folder", path.display());
        self.context.warn(format!("skipping {omission}"));
        self.omissions.push(omission);
    }

    fn memory_bytes(&self) -> usize {
        self.context.budget().bytes()
    }
}
