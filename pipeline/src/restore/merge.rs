//! Adding documents to a collection in use, where the `_id` index alone cannot say what it holds.

use std::collections::HashSet;

use bson::{RawArrayBuf, RawDocumentBuf, rawdoc};
use futures::TryStreamExt;
use tidemark_cluster::Rights;
use tidemark_cluster::target::{Insert, Target};
use tidemark_history::encrypted;
use tidemark_model::raw::{self, Element};
use tidemark_model::{CollectionSpec, Error, Layout, Result, key_of};

use super::documents::Documents;
use super::step::Step;
use super::tuning::INSERT_DOCUMENTS_MAX;

/// Whole buckets are fetched, and each can be large.
const BUCKETS_AT_ONCE: usize = 100;

/// Decides whether `step` must look for each `_id` before it inserts, and refuses where documents
/// are missing that inserts cannot bring back. Returns whether there is anything to load.
pub(super) async fn plan(
    target: &Target,
    rights: &Rights,
    documents: &Documents,
    step: &mut Step,
) -> Result<bool> {
    let name = step.namespace().logical();
    let may_read = target.require_on_documents(rights, "find", step.namespace()).is_ok();
    let refuse = |why: &str| {
        Err(Error::refused(format!("cannot add the missing documents to {name}: {why}")).with_hint(format!(
            "leave it out with --exclude {}, and restore it beside the others with --rename",
            step.source.logical().as_argument()
        )))
    };
    let Some(found) = step.found.as_ref().filter(|found| !found.is_view()) else {
        step.looks_first = step.sharding.is_some() && step.may_repeat_ids;
        return require_read(step, may_read);
    };
    // The live state of Queryable Encryption covers the documents that the collection once had.
    if !step.holds_user_documents() {
        return Ok(false);
    }
    if step.documents == 0 && step.was_read {
        return Ok(true);
    }
    if found.is_capped() {
        if may_read && !lacks_documents(target, documents, step).await? {
            return Ok(false);
        }
        return refuse("it is capped, so old documents would push out new ones");
    }
    if found.is_time_series() {
        if let Some(option) = differing_bucket_option(&step.spec, found) {
            return refuse(&format!(
                "the time series there has another {option}, so the buckets would be misread"
            ));
        }
        if !may_read {
            return refuse("this user may not read which measurements it holds");
        }
        if let Some(why) = series_obstacle(target, documents, step).await? {
            return refuse(why);
        }
    }
    if encrypted::is_encrypted(found) && found.id != step.spec.id {
        return refuse("it is another collection with Queryable Encryption, whose state would not fit them");
    }
    step.looks_first = target.connection().layout() == Layout::Sharded
        && !step.spec.is_time_series()
        && !target.keeps_ids_unique(step.namespace()).await?;
    require_read(step, may_read)
}

fn require_read(step: &Step, may_read: bool) -> Result<bool> {
    if may_read || !step.looks_first {
        return Ok(true);
    }
    Err(Error::refused(format!(
        "another shard could hold an _id of {} already, and this user may not look",
        step.namespace().logical()
    ))
    .with_hint("grant the role read on its database"))
}

async fn lacks_documents(target: &Target, documents: &Documents, step: &Step) -> Result<bool> {
    let (_memory, mut batches) = (documents.reserve(step).await, documents.of(step));
    while let Some(batch) = batches.try_next().await? {
        for ids in ids_of(batch.documents())?.chunks(INSERT_DOCUMENTS_MAX) {
            if target.find_by_id(step.namespace(), ids, false).await?.len() < ids.len() {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

fn differing_bucket_option(saved: &CollectionSpec, found: &CollectionSpec) -> Option<&'static str> {
    let values = |spec: &CollectionSpec, name: &str| {
        let value = raw::path(spec.options.as_bytes(), &format!("timeseries.{name}")).ok()??;
        value.as_str().map(String::from).or(value.as_integer().map(|number| number.to_string()))
    };
    let names = ["timeField", "metaField", "granularity", "bucketMaxSpanSeconds", "bucketRoundingSeconds"];
    // A dump can leave out options that the granularity implies.
    let counts = |name: &&str| name.ends_with("Field") || values(saved, name).is_some();
    names.into_iter().filter(counts).find(|name| values(saved, name) != values(found, name))
}

/// Why adding the missing buckets would not give each measurement once.
async fn series_obstacle(
    target: &Target,
    documents: &Documents,
    step: &Step,
) -> Result<Option<&'static str>> {
    let name = step.namespace().logical();
    let series = step.spec.options.get_document("timeseries")?;
    let (time, meta) = (series.get_str("timeField")?, series.get_str("metaField").ok());
    let (_memory, mut batches) = (documents.reserve(step).await, documents.of(step));
    while let Some(batch) = batches.try_next().await? {
        for buckets in Vec::from_iter(batch.documents()).chunks(BUCKETS_AT_ONCE) {
            let ids = ids_of(buckets.iter().copied())?;
            let held = target.find_by_id(step.namespace(), &ids, true).await?;
            for &saved in buckets {
                let id = raw::field(saved, "_id")?;
                match held.iter().find(|live| raw::field(live.as_bytes(), "_id").is_ok_and(|own| own == id)) {
                    Some(live) if live.as_bytes() == saved => {}
                    // A bucket also changes as it grows or is compressed, so the span that it had is counted.
                    Some(live) => {
                        let in_span = target.count(&name, span_of(saved, time, meta)?).await?;
                        if measurements_in(live.as_bytes(), time)?.min(in_span)
                            < measurements_in(saved, time)?
                        {
                            return Ok(Some("measurements are missing from buckets that it still holds"));
                        }
                    }
                    None => {
                        let filter = rawdoc! { "$and": [span_of(saved, time, meta)?, ends_of(saved, time)?] };
                        if target.count(&name, filter).await? > 0 {
                            return Ok(Some("it holds measurements of a missing bucket in other buckets"));
                        }
                    }
                }
            }
        }
    }
    Ok(None)
}

/// The filter for the measurements that a bucket names without being unpacked: its newest, and those
/// with its least and greatest `_id`.
fn ends_of(bucket: &[u8], time_field: &str) -> Result<RawDocumentBuf> {
    let mut ends = RawArrayBuf::new();
    for (field, end) in [(time_field, "max"), ("_id", "min"), ("_id", "max")] {
        if let Some(value) = raw::path(bucket, &format!("control.{end}.{field}"))? {
            ends.push(raw::document_of([Ok(Element { name: field.as_bytes(), ..value })])?);
        }
    }
    Ok(rawdoc! { "$or": ends })
}

fn measurements_in(bucket: &[u8], time_field: &str) -> Result<u64> {
    let counted = raw::path(bucket, "control.count")?.and_then(|count| count.as_integer());
    let times = raw::path(bucket, &format!("data.{time_field}"))?.and_then(|times| times.as_document());
    Ok(counted
        .map_or_else(|| times.map_or(0, |times| raw::elements(times).count() as u64), |count| count as u64))
}

/// The filter for the measurements that have the bucket's metadata and lie in its span of time.
fn span_of(bucket: &[u8], time_field: &str, meta_field: Option<&str>) -> Result<RawDocumentBuf> {
    let operand = |operator: &'static [u8], path: &str| {
        Ok(Element { name: operator, ..raw::path(bucket, path)?.unwrap_or(Element::NULL) })
    };
    let span = raw::document_of([
        operand(b"$gte", &format!("control.min.{time_field}")),
        operand(b"$lte", &format!("control.max.{time_field}")),
    ])?;
    let meta = raw::document_of([operand(b"$eq", "meta")])?;
    let tests = [(Some(time_field), &span), (meta_field, &meta)].into_iter().filter_map(|(field, test)| {
        Some(Ok(Element { kind: raw::kind::DOCUMENT, name: field?.as_bytes(), value: test.as_bytes() }))
    });
    raw::document_of(tests)
}

/// `insert` without the `_id`s that any shard holds, and with each other `_id` once.
pub(super) async fn without_held(target: &Target, step: &Step, insert: &Insert) -> Result<Insert> {
    let ids = ids_of(insert.documents())?;
    let asked: HashSet<Vec<u8>> = ids.iter().map(|&id| key_of(id)).collect::<Result<_>>()?;
    let found = target.find_by_id(step.namespace(), &ids, false).await?;
    let found = ids_of(found.iter().map(|document| document.as_bytes()))?;
    let mut held: HashSet<Vec<u8>> = found.into_iter().map(key_of).collect::<Result<_>>()?;
    if !held.is_subset(&asked) {
        // Under a collation, the target may spell an `_id` differently.
        for id in &ids {
            if !target.find_by_id(step.namespace(), &[*id], false).await?.is_empty() {
                held.insert(key_of(*id)?);
            }
        }
    }
    let mut missing = Vec::new();
    for document in insert.documents() {
        if raw::field(document, "_id")?.map(key_of).transpose()?.is_none_or(|key| held.insert(key)) {
            missing.push(document);
        }
    }
    insert.with_only(missing)
}

fn ids_of<'a>(documents: impl Iterator<Item = &'a [u8]>) -> Result<Vec<Element<'a>>> {
    documents.filter_map(|document| raw::field(document, "_id").transpose()).collect()
}
