//! Compares a state with a deployment: which collections exist, their definitions, and every byte
//! of every document.

mod definitions;
pub mod documents;
mod past;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

use bson::raw::cstr;
use bson::{RawDocumentBuf, Timestamp, rawdoc};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tidemark_cluster::scan::ReadAt;
use tidemark_cluster::{Connection, Cursor, Source, catalog, code};
use tidemark_history::state::State;
use tidemark_model::{
    Batch, Budget, CollectionSpec, Context, Error, ErrorKind, Layout, Namespace, Point, Purpose, Result,
    Selection, Version, is_server_database, raw,
};
use tidemark_storage::BackupId;

use crate::backup::databases_for;
use documents::{Documents, Finding, Summary, Suspects};
use past::Redefined;

/// A share of memory that has room for a server's reply beside the backup's frames.
const COLLECTION_BYTES_MIN: usize = 48 << 20;
/// A fold holds several copies of a document, and updates can make that any size.
const FOLDED_COLLECTION_BYTES_MIN: usize = 128 << 20;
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

/// How a deployment differs from a state.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// Whether no difference was found.
    pub ok: bool,
    /// The name of the deployment that the state is of.
    pub deployment: String,
    /// The backup that the state starts from.
    pub backup: BackupId,
    /// The state's moment; `None` if that backup has no point.
    pub point: Option<Point>,
    /// The collections and views that both have.
    pub collections: u64,
    /// The documents that the state has in those.
    pub documents: u64,
    /// The differences, sorted by collection.
    pub differences: Vec<Difference>,
    /// What could not be compared at the point.
    pub omissions: Vec<String>,
}

pub struct Comparer<'a> {
    pub state: &'a State,
    pub connection: &'a Connection,
    /// The selection that the state was opened with.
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
    /// Refuses a user who may not see every database that is to be compared, since one that the
    /// backup lacks would go unnoticed.
    pub async fn require_visible(&self) -> Result<()> {
        let check =
            |selection| self.connection.backoff().retry(move || databases_for(self.connection, selection));
        // Only what both selections hold is compared, so seeing all of either is enough.
        match check(self.selection).await {
            Err(error) => check(&self.state.manifest().group.selection).await.map(drop).map_err(|_| error),
            Ok(_) => Ok(()),
        }
    }

    fn empty_comparison(&self) -> Comparison {
        Comparison {
            ok: false,
            deployment: self.state.deployment().into(),
            backup: self.state.manifest().id.clone(),
            point: self.state.point(),
            collections: 0,
            documents: 0,
            differences: Vec::new(),
            omissions: self.state.omissions().to_vec(),
        }
    }

    /// Compares with what the deployment holds now.
    pub async fn run(&self) -> Result<Comparison> {
        let found = self.found().await?;
        let (mut compared, pairs) = self.compare_definitions(found.clone(), &Redefined::default())?;
        self.compare_documents(&pairs, &found, None, &mut compared).await?;
        Ok(Comparison { ok: compared.differences.is_empty(), ..compared })
    }

    /// Compares with what the deployment held at the state's point. `source` is the same deployment.
    pub async fn run_at_point(&self, source: &Source) -> Result<Comparison> {
        let point = self.state.point().ok_or_else(|| {
            Error::refused(format!("backup {} is not of one point", self.state.manifest().id))
                .with_hint("leave out --at-point, and stop the writes")
        })?;
        if self.connection.layout() == Layout::Standalone {
            return Err(Error::refused("a standalone server keeps no past states").with_hint(
                "--at-point is for the deployment that was backed up; leave it out for a restored one",
            ));
        }
        // In this order, so that the oplog has every change that the listing shows.
        let found = self.found().await?;
        let (redefined, unread) = match Redefined::since(source, point).await {
            Err(error) if error.kind() != ErrorKind::Refused => (Redefined::default(), Some(error)),
            redefined => (redefined?, None),
        };
        let (mut compared, mut pairs) = self.compare_definitions(found.clone(), &redefined)?;
        if let Some((error, difference)) = unread.zip(compared.differences.first()) {
            return Err(error.context(format!(
                "{difference}, and only the oplog can tell whether that came after {point}"
            )));
        }
        let at = ReadAt::Snapshot(point);
        pairs.retain(|&position| {
            let spec = &self.state.collections()[position].spec;
            let is_same = found.get(&spec.namespace.logical()).is_some_and(|now| now.id == spec.id);
            let reason = if at.for_collection(spec, self.connection) != at {
                "this server has no snapshot reads of capped collections"
            } else if redefined.contains(&spec.namespace, false) && !self.reads_past_of_redefined(is_same) {
                "this deployment cannot read it as it was before that change"
            } else {
                return true;
            };
            compared.omissions.push(format!("the documents of {}: {reason}", spec.namespace.logical()));
            false
        });
        self.find_unsaved(&redefined, &found, point, &mut compared).await?;
        self.compare_documents(&pairs, &found, Some(point), &mut compared).await?;
        compared.omissions.sort();
        Ok(Comparison { ok: compared.differences.is_empty(), ..compared })
    }

    /// From 7.0 a snapshot outlives a change of the catalog, but mongos routes by the present one.
    fn reads_past_of_redefined(&self, is_same_collection: bool) -> bool {
        self.connection.version() >= Version::new(7, 0, 0)
            && (is_same_collection || self.connection.layout() == Layout::ReplicaSet)
    }

    fn is_selected(&self, name: &Namespace) -> bool {
        self.selection.contains(name) && self.state.manifest().group.selection.contains(name)
    }

    /// What the deployment holds now, by the names that users know.
    async fn found(&self) -> Result<BTreeMap<Namespace, CollectionSpec>> {
        let mut specs = listed(self.connection, |name| self.is_selected(name)).await?;
        catalog::add_indexes(self.connection, &mut specs).await?;
        Ok(specs.into_iter().map(|spec| (spec.namespace.logical(), spec)).collect())
    }

    /// Also returns the positions of the state's collections whose documents are to be compared.
    fn compare_definitions(
        &self,
        mut found: BTreeMap<Namespace, CollectionSpec>,
        redefined: &Redefined,
    ) -> Result<(Comparison, Vec<usize>)> {
        let mut compared = self.empty_comparison();
        let mut pairs = Vec::new();
        for (position, collection) in self.state.collections().iter().enumerate() {
            let (expected, name) = (&collection.spec, &collection.spec.namespace);
            if expected.purpose() != Purpose::Data {
                continue;
            }
            let spec = found.remove(&name.logical());
            if redefined.contains(name, expected.is_view()) {
                compared.collections += 1;
                compared
                    .omissions
                    .push(format!("the definition of {}, which changed after the point", name.logical()));
                pairs.extend((!expected.is_view()).then_some(position));
                continue;
            }
            let Some(spec) = spec else {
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
                pairs.push(position);
            }
        }
        found.retain(|name, spec| !redefined.contains(name, spec.is_view()));
        compared.differences.extend(found.keys().map(extra_collection));
        Ok((compared, pairs))
    }

    /// Finds the collections that changed after `point`, had documents at it, and are not in the state.
    async fn find_unsaved(
        &self,
        redefined: &Redefined,
        found: &BTreeMap<Namespace, CollectionSpec>,
        point: Point,
        compared: &mut Comparison,
    ) -> Result<()> {
        let saved: BTreeSet<_> =
            self.state.collections().iter().map(|saved| saved.spec.namespace.logical()).collect();
        for name in &redefined.collections {
            // A view that has the name now would answer with the documents of another collection.
            let is_view =
                found.get(&name.logical()).is_some_and(|now| now.is_view() || now.namespace != *name);
            if name.purpose() != Purpose::Data
                || !self.is_selected(name)
                || is_view
                || saved.contains(&name.logical())
            {
                continue;
            }
            if !found.contains_key(&name.logical()) && !self.reads_past_of_redefined(false) {
                compared
                    .omissions
                    .push(format!("whether {} existed at the point: it is gone now", name.logical()));
                continue;
            }
            let mut probe = whole_at(rawdoc! { "find": name.collection() }, Some(point));
            probe.append(cstr!("limit"), 1);
            match self
                .connection
                .backoff()
                .retry(|| self.connection.query(name.database(), probe.clone()))
                .await
            {
                Ok(documents) => {
                    compared.differences.extend(documents.first().map(|_| extra_collection(name)))
                }
                Err(error)
                    if error.kind() == ErrorKind::Failed
                        && error.server_code() != Some(code::SNAPSHOT_TOO_OLD) =>
                {
                    compared
                        .omissions
                        .push(format!("whether {} existed at the point: {error}", name.logical()));
                }
                Err(error) => return Err(cannot_read(name, error)),
            }
        }
        Ok(())
    }

    async fn compare_documents(
        &self,
        pairs: &[usize],
        found: &BTreeMap<Namespace, CollectionSpec>,
        at: Option<Point>,
        compared: &mut Comparison,
    ) -> Result<()> {
        let bytes = pairs.iter().map(|&position| self.state.collections()[position].bytes).sum();
        self.context.phase("comparing", bytes);
        let budget = self.context.budget().part(3, 4);
        let is_large =
            |&position: &usize| self.state.fold_bytes(position) > Some(raw::DOCUMENT_BYTES_MAX as u64);
        let each =
            if pairs.iter().any(is_large) { FOLDED_COLLECTION_BYTES_MIN } else { COLLECTION_BYTES_MIN };
        let at_once = (budget.bytes() / each).clamp(1, COLLECTIONS_AT_ONCE_MAX);
        let work =
            pairs.iter().map(|&position| self.collection(position, found, at, budget.part(1, at_once)));
        let mut results = stream::iter(work.collect::<Vec<_>>()).buffer_unordered(at_once);
        while let Some((documents, differences)) = results.try_next().await? {
            compared.documents += documents;
            compared.differences.extend(differences);
        }
        compared.differences.sort_by(|a, b| a.namespace.cmp(&b.namespace));
        Ok(())
    }

    async fn collection(
        &self,
        position: usize,
        listed: &BTreeMap<Namespace, CollectionSpec>,
        at: Option<Point>,
        budget: Budget,
    ) -> Result<(u64, Vec<Difference>)> {
        let collection = &self.state.collections()[position];
        let name = &collection.spec.namespace;
        // The deployment may keep a time series in another form than the backup's source did.
        let theirs =
            listed.get(&name.logical()).filter(|spec| spec.namespace == *name).unwrap_or(&collection.spec);
        let saved = || self.state.read(position, budget.part(1, 3));
        let progress =
            |batch: &Batch| self.context.progress(batch.len() as u64, batch.document_bytes() as u64);
        // A scan in natural order cannot resume, so one that fails starts again.
        let (expected, found) = tokio::try_join!(
            Summary::of(saved().inspect_ok(progress).boxed(), collection.documents),
            self.connection.backoff().retry(|| Summary::of(self.scan(theirs, at), collection.documents)),
        )?;
        if expected.has_same_documents(&found) {
            let is_disordered = collection.spec.is_capped() && !expected.has_same_order(&found);
            let order = || Difference::new(name, DifferenceKind::Order, "the documents are in another order");
            return Ok((expected.count(), is_disordered.then(order).into_iter().collect()));
        }
        let examine =
            || Suspects::new(&expected, &found, budget.bytes() / 3).examine(saved(), self.scan(theirs, at));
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
            // Report the first pass's difference, even if the second pass found no `_id` for it.
            let message = "documents differ, but none could be named; the collection may be changing";
            differences.push(Difference::new(name, DifferenceKind::ChangedDocuments, message));
        }
        Ok((expected.count(), differences))
    }

    fn scan<'s>(&'s self, spec: &'s CollectionSpec, at: Option<Point>) -> Documents<'s> {
        let name = &spec.namespace;
        let opened = stream::once(async move {
            let find = whole_at(catalog::command_by_name(self.connection, "find", spec)?, at);
            self.connection.cursor(name.database(), find, 0).await
        });
        let batches = opened.map_ok(|cursor| stream::try_unfold(cursor, next_batch)).try_flatten();
        batches.map_err(move |error| cannot_read(name, error)).boxed()
    }
}

fn extra_collection(name: &Namespace) -> Difference {
    Difference::new(name, DifferenceKind::ExtraCollection, "not in the backup")
}

/// Makes `find` read a whole collection, now or at a point.
fn whole_at(mut find: RawDocumentBuf, at: Option<Point>) -> RawDocumentBuf {
    let concern = match at {
        Some(point) => rawdoc! { "level": "snapshot", "atClusterTime": Timestamp::from(point) },
        // Through mongos, `local` is the weakest level that leaves orphans out.
        None => rawdoc! { "level": "local" },
    };
    find.append(cstr!("hint"), rawdoc! { "$natural": 1 });
    find.append(cstr!("readConcern"), concern);
    find
}

fn cannot_read(name: &Namespace, error: Error) -> Error {
    let error = error.context(format!("cannot read {name}"));
    match error.server_code() {
        Some(code::SNAPSHOT_TOO_OLD | code::SNAPSHOT_UNAVAILABLE) => {
            error.with_kind(ErrorKind::Refused).with_hint(
                "the server no longer has its snapshot of that point: compare a newer one, or raise its \
             minSnapshotHistoryWindowInSeconds",
            )
        }
        _ => error,
    }
}

async fn next_batch(mut cursor: Cursor) -> Result<Option<(Batch, Cursor)>> {
    Ok(cursor.next().await?.map(|batch| (batch, cursor)))
}
