//! Counts the changes between two states, and names the paths that changed most.

use std::collections::HashMap;
use std::str::FromStr;

use bson::RawDocumentBuf;
use derive_setters::Setters;
use futures::TryStreamExt;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;
use tidemark_model::{Context, Error, Moment, Namespace, Point, Result, Selection, raw};
use tidemark_storage::{BackupId, Repository, Wanted};

use crate::between::{Between, ChangedCollection, DocumentChange};
use crate::paths::{PathChange, changed_paths};
use crate::values::{self, FieldChange, WHOLE_DOCUMENT};

/// Field names can be data. Past this many paths in a collection, new ones are counted under their first name.
const PATHS_MAX: usize = 500;
/// A larger value is not used as an example.
const EXAMPLE_BYTES_MAX: usize = 256;

/// One of the two states that are compared.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DiffEnd {
    /// The state at a moment.
    At(Moment),
    /// A backup as it was taken.
    Backup(BackupId),
}

impl FromStr for DiffEnd {
    type Err = Error;

    /// Reads a backup's id, or else a moment.
    fn from_str(text: &str) -> Result<Self> {
        text.parse().map(Self::Backup).or_else(|_| text.parse().map(Self::At))
    }
}

impl From<Point> for DiffEnd {
    fn from(point: Point) -> Self {
        Self::At(Moment::At(point))
    }
}

/// Which states are compared.
#[derive(Clone, Debug, Serialize, Deserialize, Setters)]
#[setters(prefix = "with_", strip_option)]
#[non_exhaustive]
pub struct DiffOptions {
    /// The state that the changes start from. It may be the later one.
    pub from: DiffEnd,
    /// The state that they lead to.
    pub to: DiffEnd,
    /// The collections that are compared.
    #[serde(default)]
    pub selection: Selection,
    /// The name of the deployment, where the repository holds several.
    #[serde(default)]
    pub deployment: Option<String>,
}

impl DiffOptions {
    /// For all collections.
    pub fn new(from: impl Into<DiffEnd>, to: impl Into<DiffEnd>) -> Self {
        Self { from: from.into(), to: to.into(), selection: Selection::default(), deployment: None }
    }
}

/// What differs between two states.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DiffReport {
    /// The name of the deployment.
    pub deployment: String,
    /// The point that the changes start from; `None` for a backup that is not of one moment.
    pub from: Option<Point>,
    /// The point that they lead to.
    pub to: Option<Point>,
    /// The collections and views that differ, by name.
    pub collections: Vec<CollectionDiff>,
    /// What could not be compared.
    pub omissions: Vec<String>,
}

/// What differs in one collection or view. A time series is compared by its buckets.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CollectionDiff {
    /// Its name after the changes, or before them if it was dropped.
    pub namespace: Namespace,
    /// The number of documents that only the second state has.
    pub inserted: u64,
    /// The number that both have, with other bytes.
    pub updated: u64,
    /// The number that only the first state has.
    pub deleted: u64,
    /// The paths at which updated documents differ, the most frequent first. In JSON, `{PATH: count}`.
    #[serde(serialize_with = "serialize_counts")]
    pub fields: Vec<FieldCount>,
    /// Whether only the second state has it.
    pub created: bool,
    /// Whether only the first state has it.
    pub dropped: bool,
    /// Whether another collection took its place under the same name.
    pub replaced: bool,
    /// Its name in the first state, if that differs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub renamed_from: Option<Namespace>,
    /// What differs in its `options`, `indexes` and `shardKey`.
    pub definition: Vec<FieldChange>,
}

/// How often one path differs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FieldCount {
    /// It ends in `*` where there were too many paths to count each.
    pub path: String,
    /// The number of documents.
    pub documents: u64,
    /// The first such change whose values are short.
    pub example: Option<FieldChange>,
}

fn serialize_counts<S: Serializer>(fields: &[FieldCount], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(fields.iter().map(|field| (&field.path, field.documents)))
}

/// One document that differs between two states. In JSON, documents are relaxed Extended JSON.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ChangedDocument {
    /// Its collection, as [`CollectionDiff`] names it.
    pub namespace: Namespace,
    /// Its `_id`, as relaxed Extended JSON.
    pub id: Option<Value>,
    /// `None` if it was inserted.
    #[serde(serialize_with = "values::serialize")]
    pub before: Option<RawDocumentBuf>,
    /// `None` if it was deleted.
    #[serde(serialize_with = "values::serialize")]
    pub after: Option<RawDocumentBuf>,
}

pub fn changed_document(namespace: &Namespace, change: DocumentChange<'_>) -> Result<ChangedDocument> {
    Ok(ChangedDocument {
        namespace: namespace.logical(),
        id: change.id()?.map(values::relaxed).transpose()?,
        before: change.before.map(raw::to_owned).transpose()?,
        after: change.after.map(raw::to_owned).transpose()?,
    })
}

/// A callback for each document that differs.
pub type Visitor<'a> = &'a mut (dyn FnMut(ChangedDocument) -> Result<()> + Send);

pub async fn open(repository: &Repository, options: &DiffOptions, context: &Context) -> Result<Between> {
    let [from, to] = [&options.from, &options.to].map(|end| match end {
        DiffEnd::At(moment) => Wanted::new(None, Some(*moment)),
        DiffEnd::Backup(id) => Wanted::new(Some(id.clone()), None),
    });
    Between::open(repository, from.of(options.deployment.clone()), to, &options.selection, context).await
}

pub async fn report(
    between: &Between,
    mut visit: Option<Visitor<'_>>,
    context: &Context,
) -> Result<DiffReport> {
    context.phase("comparing", 0);
    let mut collections = Vec::new();
    for (index, changed) in between.collections().iter().enumerate() {
        let mut diff = without_documents(changed)?;
        let only = changed.before.as_ref().xor(changed.after.as_ref()).map(|end| &end.collection);
        match only.filter(|only| only.is_count_exact && visit.is_none()) {
            Some(only) if diff.created => diff.inserted = only.documents,
            Some(only) => diff.deleted = only.documents,
            None => {
                let mut fields = Fields::default();
                let mut batches = between.read(index, context.budget().part(1, 2));
                while let Some(batch) = batches.try_next().await? {
                    for change in batch.changes() {
                        match (change.before, change.after) {
                            (Some(before), Some(after)) => {
                                diff.updated += 1;
                                fields.count(&changed_paths(before, after)?)?;
                            }
                            (Some(_), None) => diff.deleted += 1,
                            (None, _) => diff.inserted += 1,
                        }
                        if let Some(visit) = &mut visit {
                            visit(changed_document(changed.namespace(), change)?)?;
                        }
                    }
                    context.progress(batch.len() as u64, batch.bytes() as u64);
                }
                diff.fields = fields.by_frequency();
            }
        }
        let is_same = !(diff.created
            || diff.dropped
            || diff.replaced
            || changed.is_renamed()
            || changed.is_redefined());
        if !is_same || diff.inserted + diff.updated + diff.deleted > 0 {
            collections.push(diff);
        }
    }
    let (before, after) = (between.before(), between.after());
    let mut omissions = [before.omissions(), after.omissions()].concat();
    omissions.sort();
    omissions.dedup();
    Ok(DiffReport {
        deployment: after.deployment().into(),
        from: before.point(),
        to: after.point(),
        collections,
        omissions,
    })
}

fn without_documents(changed: &ChangedCollection) -> Result<CollectionDiff> {
    let definition = match (&changed.before, &changed.after) {
        (Some(before), Some(after)) => {
            FieldChange::between(Some(&before.definition()?), Some(&after.definition()?))?
        }
        _ => Vec::new(),
    };
    let renamed = changed.before.as_ref().filter(|_| changed.is_renamed());
    Ok(CollectionDiff {
        namespace: changed.namespace().logical(),
        inserted: 0,
        updated: 0,
        deleted: 0,
        fields: Vec::new(),
        created: changed.is_created(),
        dropped: changed.is_dropped(),
        replaced: changed.is_replaced,
        renamed_from: renamed.map(|end| end.collection.spec.namespace.logical()),
        definition,
    })
}

#[derive(Default)]
struct Fields {
    /// Each path's count, and the number of the last document counted, so that a document counts once.
    counts: HashMap<String, (FieldCount, u64)>,
    documents: u64,
}

impl Fields {
    fn count(&mut self, changes: &[PathChange<'_>]) -> Result<()> {
        self.documents += 1;
        for change in changes {
            let (count, last) = self.counts.entry(self.name_of(change)).or_insert_with_key(|path| {
                (FieldCount { path: path.clone(), documents: 0, example: None }, 0)
            });
            count.documents += u64::from(std::mem::replace(last, self.documents) != self.documents);
            let is_short =
                change.before.iter().chain(&change.after).all(|value| value.value.len() <= EXAMPLE_BYTES_MAX);
            if count.example.is_none() && is_short {
                count.example = Some(FieldChange::of(change)?);
            }
        }
        Ok(())
    }

    fn name_of(&self, change: &PathChange<'_>) -> String {
        let (path, grouped) = match &change.path[..] {
            [] => return WHOLE_DOCUMENT.into(),
            [_] => (change.dotted(), change.dotted()),
            [first, ..] => (change.dotted(), format!("{}.*", String::from_utf8_lossy(first))),
        };
        let fits = |path: &String, most: usize| self.counts.len() < most || self.counts.contains_key(path);
        match (fits(&path, PATHS_MAX), fits(&grouped, 2 * PATHS_MAX)) {
            (true, _) => path,
            (false, true) => grouped,
            (false, false) => "*".into(),
        }
    }

    fn by_frequency(self) -> Vec<FieldCount> {
        let mut fields: Vec<_> = self.counts.into_values().map(|(count, _)| count).collect();
        fields.sort_by(|a, b| b.documents.cmp(&a.documents).then_with(|| a.path.cmp(&b.path)));
        fields
    }
}

#[cfg(test)]
mod tests {
    use bson::doc;

    use super::*;

    #[test]
    fn names_that_are_data_are_counted_together() {
        let mut fields = Fields::default();
        let before = doc! { "likes": {} }.to_vec().unwrap();
        for n in 0..PATHS_MAX {
            let after = doc! { "likes": { format!("a{n}"): 1, format!("b{n}"): 1 } }.to_vec().unwrap();
            fields.count(&changed_paths(&before, &after).unwrap()).unwrap();
        }
        let counted = fields.by_frequency();
        assert_eq!((counted.len(), &*counted[0].path, counted[0].documents), (PATHS_MAX + 1, "likes.*", 250));
    }
}
