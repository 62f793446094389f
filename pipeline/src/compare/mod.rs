//! Compares a state with a deployment: which collections exist, their definitions, and every byte
//! of every document.

mod definitions;
pub mod documents;

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use bson::rawdoc;
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tidemark_cluster::{Connection, Cursor, catalog};
use tidemark_model::{
    Batch, Budget, CollectionSpec, Context, Namespace, Purpose, Result, Selection, is_server_database,
};

use crate::state::State;
use documents::{Documents, Finding, Summary, Suspects};

/// A share of memory that has room for a server's reply beside the backup's frames.
const COLLECTION_BYTES_MIN: usize = 48 << 20;
const COLLECTIONS_AT_ONCE_MAX: usize = 4;

/// One way in which a deployment differs from a backup.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// The collection or view.
    pub namespace: Namespace,
    /// What differs.
    pub kind: DifferenceKind,
    /// The difference in words.
    pub message: String,
    /// How many documents differ in this way. It is a lower bound if very many do.
    pub documents: u64,
    /// The `_id`s of some of them, as Extended JSON.
    pub ids: Vec<String>,
}

/// What a [`Difference`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DifferenceKind {
    /// Only the backup has the collection.
    MissingCollection,
    /// Only the deployment has the collection.
    ExtraCollection,
    /// An option or an index.
    Definition,
    /// Only the backup has these documents.
    MissingDocuments,
    /// Both have these `_id`s, with different bytes.
    ChangedDocuments,
    /// Only the deployment has these documents.
    ExtraDocuments,
    /// A capped collection holds the same documents in another order.
    Order,
}

impl Difference {
    fn new(namespace: &Namespace, kind: DifferenceKind, message: impl Into<String>) -> Self {
        Self { namespace: namespace.logical(), kind, message: message.into(), documents: 0, ids: Vec::new() }
    }
}

impl Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.namespace, self.message)?;
        if !self.ids.is_empty() {
            let more = if self.documents > self.ids.len() as u64 { ", …" } else { "" };
            write!(f, " (_id {}{more})", self.ids.join(", "))?;
        }
        Ok(())
    }
}

/// The counts are of what the backup holds and the deployment has too.
#[derive(Debug, Default)]
pub struct Compared {
    pub collections: u64,
    pub documents: u64,
    pub differences: Vec<Difference>,
}

pub struct Comparer<'a> {
    pub state: &'a State,
    pub connection: &'a Connection,
    /// The one that the state was opened with.
    pub selection: &'a Selection,
    /// For a restore that left expiry out.
    pub ignore_expiry: bool,
    pub context: &'a Context,
}

/// The users' collections and views that `is_wanted`, without their indexes.
pub async fn listed(
    connection: &Connection,
    is_wanted: impl Fn(&Namespace) -> bool,
) -> Result<Vec<CollectionSpec>> {
    let list = || async {
        let mut databases = catalog::databases(connection).await?.0;
        databases.retain(|name| !is_server_database(name));
        catalog::collections(connection, &databases).await
    };
    let mut specs = connection.backoff().retry(list).await?;
    specs.retain(|spec| spec.purpose() == Purpose::Data && is_wanted(&spec.namespace));
    Ok(specs)
}

impl Comparer<'_> {
    pub async fn run(&self) -> Result<Compared> {
        let saved = &self.state.manifest().group.selection;
        let mut specs =
            listed(self.connection, |name| self.selection.contains(name) && saved.contains(name)).await?;
        catalog::add_indexes(self.connection, &mut specs).await?;
        let mut found: BTreeMap<_, _> =
            specs.into_iter().map(|spec| (spec.namespace.logical(), spec)).collect();

        let (mut compared, mut pairs, mut bytes) = (Compared::default(), Vec::new(), 0);
        for (position, collection) in self.state.collections().iter().enumerate() {
            let (expected, name) = (&collection.spec, &collection.spec.namespace);
            if expected.purpose() != Purpose::Data {
                continue;
            }
            let Some(spec) = found.remove(&name.logical()) else {
                let missing =
                    Difference::new(name, DifferenceKind::MissingCollection, "missing from the deployment");
                compared.differences.push(missing);
                continue;
            };
            compared.collections += 1;
            let lines = definitions::differences(expected, &spec, self.ignore_expiry)?.into_iter();
            compared
                .differences
                .extend(lines.map(|line| Difference::new(name, DifferenceKind::Definition, line)));
            if !expected.is_view() && !spec.is_view() && *name == spec.namespace {
                bytes += collection.bytes;
                pairs.push((position, spec));
            }
        }
        let extra = |name| Difference::new(name, DifferenceKind::ExtraCollection, "not in the backup");
        compared.differences.extend(found.keys().map(extra));

        self.context.phase("comparing", bytes);
        let budget = self.context.budget().part(3, 4);
        let at_once = (budget.bytes() / COLLECTION_BYTES_MIN).clamp(1, COLLECTIONS_AT_ONCE_MAX);
        let work =
            pairs.iter().map(|(position, spec)| self.collection(*position, spec, budget.part(1, at_once)));
        let mut results = stream::iter(work.collect::<Vec<_>>()).buffer_unordered(at_once);
        while let Some((documents, differences)) = results.try_next().await? {
            compared.documents += documents;
            compared.differences.extend(differences);
        }
        compared.differences.sort_by(|a, b| a.namespace.cmp(&b.namespace));
        Ok(compared)
    }

    async fn collection(
        &self,
        position: usize,
        spec: &CollectionSpec,
        budget: Budget,
    ) -> Result<(u64, Vec<Difference>)> {
        let (collection, name) = (&self.state.collections()[position], &spec.namespace);
        let saved = || self.state.read(position, budget.part(1, 3));
        let progress =
            |batch: &Batch| self.context.progress(batch.len() as u64, batch.document_bytes() as u64);
        // A scan in natural order cannot resume, so one that fails starts again.
        let (expected, found) = tokio::try_join!(
            Summary::of(saved().inspect_ok(progress).boxed(), collection.documents),
            self.connection.backoff().retry(|| Summary::of(self.scan(name), collection.documents)),
        )?;
        if expected.has_same_documents(&found) {
            let is_disordered = collection.spec.is_capped() && !expected.has_same_order(&found);
            let order = || Difference::new(name, DifferenceKind::Order, "the documents are in another order");
            return Ok((expected.count(), is_disordered.then(order).into_iter().collect()));
        }
        let examine =
            || Suspects::new(&expected, &found, budget.bytes() / 3).examine(saved(), self.scan(name));
        let findings = self.connection.backoff().retry(examine).await?;
        let at_least = if findings.is_partial { "at least " } else { "" };
        let kinds = [
            (findings.missing, DifferenceKind::MissingDocuments, "missing from the deployment"),
            (findings.changed, DifferenceKind::ChangedDocuments, "changed"),
            (findings.extra, DifferenceKind::ExtraDocuments, "not in the backup"),
        ];
        let unit = if name.is_buckets() { "bucket" } else { "document" };
        let mut differences = Vec::new();
        for (Finding { count, ids }, kind, what) in
            kinds.into_iter().filter(|(finding, ..)| finding.count > 0)
        {
            let message =
                format!("{at_least}{count} {unit}{} {what}", if count == 1 { " is" } else { "s are" });
            differences.push(Difference { documents: count, ids, ..Difference::new(name, kind, message) });
        }
        if differences.is_empty() {
            // The first pass stands, even if the second could name nothing.
            let message = "documents differ, but none could be named; the collection may be changing";
            differences.push(Difference::new(name, DifferenceKind::ChangedDocuments, message));
        }
        Ok((expected.count(), differences))
    }

    fn scan<'s>(&'s self, name: &'s Namespace) -> Documents<'s> {
        // Through mongos, `local` is the weakest level that leaves orphans out.
        let find = rawdoc! { "find": name.collection(), "hint": { "$natural": 1 }, "readConcern": { "level": "local" } };
        let opened = stream::once(self.connection.cursor(name.database(), find, 0));
        let batches = opened.map_ok(|cursor| stream::try_unfold(cursor, next_batch)).try_flatten();
        batches.map_err(move |error| error.context(format!("cannot read {name}"))).boxed()
    }
}

async fn next_batch(mut cursor: Cursor) -> Result<Option<(Batch, Cursor)>> {
    Ok(cursor.next().await?.map(|batch| (batch, cursor)))
}
