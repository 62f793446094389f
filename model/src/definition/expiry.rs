//! Expiry (TTL) is turned on only where it would delete nothing that was just restored.

use std::sync::atomic::{AtomicI64, Ordering};

use crate::raw::{self, Element, kind};
use crate::{Batch, Error, Namespace, Result, Version};
use serde_json::json;

use super::{Definition, Index};
use crate::query::Query;

/// The server looks for expired documents once a minute.
const MARGIN_MILLIS: i64 = 120_000;

/// One TTL rule of a collection, and the oldest date seen in the documents that it applies to.
pub struct Expiry {
    /// `None` for the option of a time series or a clustered collection.
    pub index: Option<Index>,
    pub seconds: i64,
    pub path: Vec<String>,
    /// With no filter that can be evaluated here, every document counts.
    filter: Option<Query>,
    oldest_millis: AtomicI64,
}

impl Expiry {
    pub fn all_of(definition: &Definition) -> Vec<Self> {
        // A bucket goes once its newest measurement has expired.
        let time_field = definition.option("timeseries.timeField").and_then(|name| name.as_str());
        let of_buckets = time_field.map(|name| format!("control.max.{name}"));
        let new = |index: Option<&Index>, seconds| {
            let path = of_buckets.clone().unwrap_or_else(|| index.map_or("_id".into(), Index::first_path));
            let filter = index.and_then(Index::plain_filter).and_then(|filter| Query::from_bson(filter).ok());
            Self {
                index: index.cloned(),
                seconds,
                path: path.split('.').map(Into::into).collect(),
                filter,
                oldest_millis: i64::MAX.into(),
            }
        };
        let of_indexes =
            definition.indexes.iter().filter_map(|index| Some(new(Some(index), index.expiry()?)));
        definition.expiry.map(|seconds| new(None, seconds)).into_iter().chain(of_indexes).collect()
    }

    pub fn observe(&self, batch: &Batch) -> Result<()> {
        let mut oldest = self.oldest_millis.load(Ordering::Relaxed);
        for document in batch.documents() {
            let date = oldest_date(Element { kind: kind::DOCUMENT, name: b"", value: document }, &self.path);
            if date < oldest && self.filter.as_ref().map_or(Ok(true), |filter| filter.matches(document))? {
                oldest = date;
            }
        }
        self.oldest_millis.fetch_min(oldest, Ordering::Relaxed);
        Ok(())
    }

    /// When it deletes the first of the observed documents.
    fn first_delete_millis(&self) -> Option<i64> {
        let oldest = Some(self.oldest_millis.load(Ordering::Relaxed)).filter(|&oldest| oldest != i64::MAX)?;
        Some(oldest.saturating_add(self.seconds.saturating_mul(1000)))
    }

    /// Whether it would delete an observed document at once, by the target's clock.
    pub fn is_due(&self, now_millis: i64) -> bool {
        self.first_delete_millis().is_some_and(|at| at <= now_millis + MARGIN_MILLIS)
    }

    /// What the user should know of an expiry that is on.
    pub fn warning(&self, namespace: &Namespace) -> Option<String> {
        let at =
            jiff::Timestamp::from_millisecond(self.first_delete_millis()?).unwrap_or(jiff::Timestamp::MIN);
        Some(format!("{} starts to delete documents at {at:.0}", self.describe(namespace)))
    }

    pub fn describe(&self, namespace: &Namespace) -> String {
        let index =
            self.index.as_ref().map(|index| format!("the index {} of ", index.name)).unwrap_or_default();
        format!("the expiry (TTL) of {index}{}", namespace.logical())
    }

    /// The mongosh commands that enable this expiry, for a restore that left it off.
    pub fn commands(&self, namespace: &Namespace, server: Version) -> Result<Vec<String>> {
        let name = namespace.logical();
        let seconds = self.seconds;
        let database = json!(name.database());
        let collection = name.collection();
        let run = |command: String| format!("db.getSiblingDB({database}).runCommand({command})");
        Ok(match &self.index {
            None => vec![run(json!({ "collMod": collection, "expireAfterSeconds": seconds }).to_string())],
            Some(index) if server >= Version::new(5, 1, 0) => {
                let change = json!({ "name": index.name, "expireAfterSeconds": seconds });
                vec![run(json!({ "collMod": collection, "index": change }).to_string())]
            }
            Some(index) => {
                let spec = bson::Document::try_from(&*index.spec).map_err(Error::from)?;
                let create = json!({ "createIndexes": collection, "indexes": [bson::Bson::Document(spec).into_relaxed_extjson()] });
                let drop = json!({ "dropIndexes": collection, "index": index.name });
                vec![run(drop.to_string()), run(format!("EJSON.deserialize({create})"))]
            }
        })
    }
}

/// `i64::MAX` if there is none. Arrays are searched item by item, at any level of the path.
fn oldest_date(value: Element<'_>, path: &[String]) -> i64 {
    let field = |name: &str| raw::field(value.value, name).ok().flatten();
    let named = || path.split_first().and_then(|(name, rest)| Some(oldest_date(field(name)?, rest)));
    let oldest = match value.kind {
        kind::DATE if path.is_empty() => value.value.first_chunk().copied().map(i64::from_le_bytes),
        kind::DOCUMENT => named(),
        kind::ARRAY => {
            let items = raw::elements(value.value).flatten().filter(|item| item.kind != kind::ARRAY);
            items.map(|item| oldest_date(item, path)).chain(named()).min()
        }
        _ => None,
    };
    oldest.unwrap_or(i64::MAX)
}
