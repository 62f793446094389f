//! Adding documents to a collection in use, where the `_id` index alone cannot say what it holds.

use std::collections::HashSet;

use bson::RawDocumentBuf;
use futures::TryStreamExt;
use tidemark_cluster::target::{Insert, Target};
use tidemark_cluster::{Rights, Topology};
use tidemark_model::raw::{self, Element};
use tidemark_model::{Error, Result};
use tidemark_oplog::push_key;

use super::documents::Documents;
use super::step::Step;
use super::tuning::INSERT_DOCUMENTS_MAX;
use crate::encrypted;

/// Decides whether `step` must look for each `_id` before it inserts, and refuses where documents
/// are missing that inserts cannot bring back. Returns whether there is anything to load.
pub(super) async fn plan(
    target: &Target,
    rights: &Rights,
    documents: &Documents,
    step: &mut Step,
) -> Result<bool> {
    let name = step.namespace().logical();
    let may_read = rights.allow("find", step.namespace());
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
    if step.documents == 0 && step.was_read {
        return Ok(true);
    }
    if found.is_capped() {
        if may_read && !lacks_any(target, documents, step, |_, _| false).await? {
            return Ok(false);
        }
        return refuse("it is capped, so old documents would push out new ones");
    }
    if found.is_time_series() && !step.is_undelete {
        let time = found.options.get_document("timeseries")?.get_str("timeField")?;
        if !may_read {
            return refuse("this user may not read which measurements its buckets still hold");
        }
        if lacks_any(target, documents, step, |saved, live| has_lost_measurements(saved, live, time)).await? {
            return refuse("buckets that it still has have lost measurements");
        }
    }
    if encrypted::is_encrypted(found) && found.id != step.spec.id {
        return refuse("it is another collection with Queryable Encryption, whose state would not fit them");
    }
    step.looks_first = target.connection().layout() == Topology::Sharded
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

/// In a capped collection, whether a document is missing; elsewhere, whether one `has_shrunk`.
async fn lacks_any(
    target: &Target,
    documents: &Documents,
    step: &Step,
    has_shrunk: impl Fn(&[u8], &[u8]) -> bool,
) -> Result<bool> {
    // Whole buckets are fetched, and each can be large.
    const BUCKETS_AT_ONCE: usize = 100;
    let is_series = step.spec.is_time_series();
    let (_memory, mut batches) = (documents.reserve(step).await, documents.of(step));
    while let Some(batch) = batches.try_next().await? {
        let all: Vec<&[u8]> = batch.documents().collect();
        for saved in all.chunks(if is_series { BUCKETS_AT_ONCE } else { INSERT_DOCUMENTS_MAX }) {
            let live =
                target.find_by_id(step.namespace(), &ids_of(saved.iter().copied())?, is_series).await?;
            let id = |document| raw::field(document, "_id").ok().flatten();
            let shrunk = |live: &RawDocumentBuf| {
                saved.iter().any(|saved| {
                    raw::field(live.as_bytes(), "_id").ok().flatten() == id(saved)
                        && has_shrunk(saved, live.as_bytes())
                })
            };
            if if is_series { live.iter().any(shrunk) } else { live.len() < saved.len() } {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// A bucket only grows, or is compressed, unless measurements are deleted from it or changed.
fn has_lost_measurements(saved: &[u8], live: &[u8], time_field: &str) -> bool {
    let times = format!("data.{time_field}");
    let describe = |bucket| {
        let field = |path| raw::path(bucket, path).ok().flatten();
        let listed = || field(&times)?.as_document().map(|times| raw::elements(times).count() as i64);
        let count = field("control.count").and_then(|count| count.as_integer()).or_else(listed);
        (count, field("control.version").and_then(|version| version.as_integer()), field(&times))
    };
    let ((saved_count, saved_form, saved_times), (live_count, live_form, live_times)) =
        (describe(saved), describe(live));
    live_count < saved_count
        || (live_count == saved_count && live_form == saved_form && live_times != saved_times)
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

fn key_of(id: Element<'_>) -> Result<Vec<u8>> {
    let mut key = Vec::new();
    push_key(id, &mut key).map(|()| key)
}
