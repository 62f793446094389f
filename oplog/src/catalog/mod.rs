//! The catalog as the oplog changes it.
//!
//! The catalog of a copy was listed at some time during the window, so it may already show any of the
//! window's commands. Each command is therefore applied with no precondition on the earlier state, and a
//! collection is followed by its UUID, never by its name.

mod definition;
mod views;

use std::collections::{BTreeSet, HashMap};

use bson::RawDocumentBuf;
use tidemark_model::{CollectionId, CollectionSpec, Namespace, Purpose, Result, raw};

use crate::{Command, Operation};
pub(crate) use definition::check;
use views::Views;

/// Where a collection's documents come from, besides the window's writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Start {
    /// The copy's collection at this position.
    Copy(usize),
    /// Nowhere: it was created inside the window.
    Empty,
    /// The oplog names it, but the copy does not. That is valid only if it is dropped later.
    Missing,
}

/// A collection from its creation to its drop. Its position in the catalog is the number under
/// which its writes are kept.
pub(crate) struct CollectionVersion {
    pub spec: CollectionSpec,
    pub start: Start,
    pub is_dropped: bool,
    /// False while only transactions that may yet abort have named it.
    pub is_certain: bool,
    pub began_after_mark: bool,
    pub is_written_after_mark: bool,
}

pub(crate) struct Catalog {
    versions: Vec<CollectionVersion>,
    living: HashMap<CollectionId, usize>,
    /// The same versions by name. For a while, the catalog of a copy can give two of them one name.
    names: BTreeSet<(Namespace, usize)>,
    /// Most writes go to the same collection as the one before.
    recent: Option<(CollectionId, usize)>,
    pub views: Views,
    /// Whether what is being applied became visible after the window's mark.
    pub is_after_mark: bool,
}

impl Catalog {
    pub fn new<'a>(copy: impl IntoIterator<Item = &'a CollectionSpec>) -> Self {
        let mut catalog = Self {
            versions: Vec::new(),
            living: HashMap::new(),
            names: BTreeSet::new(),
            recent: None,
            views: Views::default(),
            is_after_mark: false,
        };
        for (position, spec) in copy.into_iter().enumerate() {
            if spec.is_view() {
                catalog.views.add(spec);
            } else {
                catalog.begin(spec.clone(), Start::Copy(position));
            }
        }
        catalog
    }

    fn begin(&mut self, spec: CollectionSpec, start: Start) -> usize {
        self.living.extend(spec.id.map(|id| (id, self.versions.len())));
        self.names.insert((spec.namespace.clone(), self.versions.len()));
        self.versions.push(CollectionVersion {
            spec,
            start,
            is_dropped: false,
            is_certain: start != Start::Missing,
            began_after_mark: self.is_after_mark,
            is_written_after_mark: false,
        });
        self.versions.len() - 1
    }

    fn end(&mut self, number: usize) {
        self.versions[number].is_dropped = true;
        self.versions[number].spec.id.and_then(|id| self.living.remove(&id));
        self.names.remove(&(self.versions[number].spec.namespace.clone(), number));
        self.recent = None;
    }

    fn set_name(&mut self, number: usize, name: Namespace) {
        let old = std::mem::replace(&mut self.versions[number].spec.namespace, name.clone());
        self.names.remove(&(old, number));
        self.names.insert((name, number));
    }

    /// The number of the collection that `operation` acts on.
    #[inline]
    pub fn find(&mut self, operation: &Operation<'_>) -> usize {
        match (self.recent, operation.collection_id) {
            (Some((recent, number)), Some(id)) if recent == id => number,
            (_, id) => {
                let known = id.and_then(|id| self.living.get(&id).copied());
                let number = known.unwrap_or_else(|| self.find_unlisted(operation));
                self.recent = id.map(|id| (id, number));
                number
            }
        }
    }

    /// A client's own `applyOps` may carry no UUID, and a dump lists none for some collections.
    fn find_unlisted(&mut self, operation: &Operation<'_>) -> usize {
        let (namespace, id) = (operation.namespace(), operation.collection_id);
        let Some(number) = self.named(&namespace, |own| id.is_none() || own.is_none()) else {
            let spec = CollectionSpec { namespace, id, options: RawDocumentBuf::new(), indexes: Vec::new() };
            return self.begin(spec, Start::Missing);
        };
        if let Some(id) = id {
            self.versions[number].spec.id = Some(id);
            self.living.insert(id, number);
        }
        number
    }

    fn named(&self, namespace: &Namespace, fits: impl Fn(Option<CollectionId>) -> bool) -> Option<usize> {
        let find = |name: Namespace| {
            let named = self.names.range((name.clone(), 0)..=(name, usize::MAX));
            named.rev().map(|&(_, number)| number).find(|&number| fits(self.versions[number].spec.id))
        };
        // The oplog of a time series with no view does not use the name of its buckets.
        find(namespace.clone()).or_else(|| find(namespace.buckets()))
    }

    #[inline]
    pub fn note_write(&mut self, number: usize) {
        let version = &mut self.versions[number];
        version.is_certain = true;
        version.is_written_after_mark |= self.is_after_mark;
    }

    /// Notes that writes to the collection were skipped, so that it is never returned with documents missing.
    pub fn mark_incomplete(&mut self, operation: &Operation<'_>) {
        let number = self.find(operation);
        self.versions[number].start = Start::Missing;
    }

    pub fn apply(&mut self, command: Command<'_>, operation: &Operation<'_>) -> Result<()> {
        if command == Command::DropDatabase {
            self.views.clear(operation.database);
            let from_first = self.names.range((Namespace::new(operation.database, ""), 0)..);
            let inside = from_first.take_while(|(name, _)| name.database() == operation.database);
            for number in inside.map(|&(_, number)| number).collect::<Vec<_>>() {
                self.end(number);
            }
            return Ok(());
        }
        if Purpose::of(operation.database, operation.collection) == Purpose::Views {
            if command == Command::Drop {
                self.views.clear(operation.database);
            }
            return Ok(());
        }
        let number = self.find(operation);
        self.versions[number].is_certain = true;
        match command {
            Command::Drop => self.end(number),
            Command::Empty => {
                self.end(number);
                self.begin(self.versions[number].spec.clone(), Start::Empty);
            }
            Command::Rename(database, collection) => {
                self.rename(number, Namespace::new(database, collection), operation.object)?;
            }
            // The version keeps its number: a transaction's writes arrive before its commands.
            Command::Create => {
                self.versions[number].start = Start::Empty;
                self.versions[number].began_after_mark = self.is_after_mark;
                self.set_name(number, operation.namespace());
                definition::change(&mut self.versions[number].spec, command, operation)?;
            }
            _ => definition::change(&mut self.versions[number].spec, command, operation)?,
        }
        Ok(())
    }

    fn rename(&mut self, number: usize, to: Namespace, command: &[u8]) -> Result<()> {
        let replaced = raw::field(command, "dropTarget")?.and_then(|target| {
            let Some(id) = CollectionId::from_element(target) else {
                return self.named(&to, |_| target.is_true());
            };
            self.living.get(&id).copied().or_else(|| self.named(&to, |own| own.is_none()))
        });
        if let Some(replaced) = replaced.filter(|&replaced| replaced != number) {
            self.end(replaced);
        }
        self.set_name(number, to);
        let spec = &mut self.versions[number].spec;
        if !raw::field(command, "stayTemp")?.is_some_and(|stay| stay.is_true()) {
            spec.options = raw::without(spec.options.as_bytes(), &["temp"])?;
        }
        Ok(())
    }

    /// The collections that exist, with their numbers, and the views.
    pub fn finish(
        self,
    ) -> (impl Iterator<Item = (usize, CollectionVersion)>, impl Iterator<Item = CollectionSpec>) {
        let versions = self.versions.into_iter().enumerate();
        (versions.filter(|(_, version)| !version.is_dropped && version.is_certain), self.views.into_specs())
    }
}
