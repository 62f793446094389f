//! Decides how a collection is divided among readers.

use bson::{RawDocumentBuf, rawdoc};
use serde::{Deserialize, Serialize};
use tidemark_model::{Batch, CollectionSpec, Error, ErrorKind, Layout, Result, Version, raw};

use super::{Key, Part, Process, ReadAt, Stop, find, last_record, stop_after, token_at, with};
use crate::{Connection, Member, catalog, code};

/// A collection of up to this many documents, and 16 MiB, takes a single command.
const FIRST_LOOK_DOCUMENTS: i32 = 1000;
/// Batches in a part: enough to outweigh the commands that open it, and few compared with a whole copy.
const PART_BATCHES: u64 = 16;
const PARTS_MAX: u64 = 4096;
const SAMPLES_PER_PART: usize = 8;

/// The server's estimate of a collection's contents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Size {
    pub documents: u64,
    pub bytes: u64,
}

/// How a large collection is divided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// By record id where the server allows it, which costs it least.
    Fastest,
    /// By `_id`, whose positions stay valid on any member and after any restart.
    Id,
}

/// The start of a collection, and whether that is all of it.
///
/// Asking for a collection's size costs the server more than reading a small one, and most
/// collections are small, so the read comes first.
pub async fn first_look(member: &Member, spec: &CollectionSpec, at: ReadAt) -> Result<(Batch, bool)> {
    let command = with(
        find(&member.connection, spec, at)?,
        rawdoc! { "hint": { "$natural": 1 }, "batchSize": FIRST_LOOK_DOCUMENTS },
    )?;
    let mut cursor = member.connection.cursor(spec.namespace.database(), command, 0).await?;
    Ok((cursor.next().await?.unwrap_or_default(), cursor.is_exhausted()))
}

/// Divides a whole collection into parts. `seen` is its first batch, used to estimate its size if the server
/// does not report one.
pub async fn split(
    member: &Member,
    spec: &CollectionSpec,
    at: ReadAt,
    seen: Size,
    batch_bytes: u64,
    order: Order,
) -> Result<(Size, Vec<Part>)> {
    let size = size(member, spec)
        .await?
        .filter(|size| size.documents >= seen.documents && size.bytes > 0)
        .unwrap_or(seen);
    let count = size.bytes.div_ceil(PART_BATCHES * batch_bytes).clamp(1, PARTS_MAX);
    let connection = &member.connection;
    let has_no_key_order = if spec.is_clustered() {
        connection.version() < Version::new(6, 0, 0)
    } else {
        spec.indexes.is_empty()
    };
    if size.bytes <= batch_bytes
        || spec.is_capped()
        || has_no_key_order
        || (spec.is_time_series() && connection.layout() == Layout::Sharded)
    {
        return Ok((size, vec![Part::Whole]));
    }
    if order == Order::Fastest && !spec.is_clustered() && connection.layout() != Layout::Sharded {
        match by_record(member, spec, at, count).await {
            Ok(Some(parts)) => return Ok((size, parts)),
            Err(error) if error.server_code() != Some(code::UNKNOWN_FIELD) => return Err(error),
            _ => {}
        }
    }
    Ok((size, by_key(member, spec, at, count).await?))
}

async fn size(member: &Member, spec: &CollectionSpec) -> Result<Option<Size>> {
    let name = if spec.is_viewless() { spec.namespace.logical() } else { spec.namespace.clone() };
    let stats = member.connection.command(name.database(), rawdoc! { "collStats": name.collection() }).await;
    let Some(stats) = unless_refused(stats)? else { return Ok(None) };
    let number = |path| raw::path(stats.as_bytes(), path).ok().flatten()?.as_integer()?.try_into().ok();
    Ok(number("count")
        .or_else(|| number("timeseries.bucketCount"))
        .zip(number("size"))
        .map(|(documents, bytes)| Size { documents, bytes }))
}

/// Turns a refusal into `None`, for optional inputs to the split such as statistics and samples.
fn unless_refused<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() != ErrorKind::Unavailable => Ok(None),
        outcome => outcome.map(Some),
    }
}

async fn by_record(
    member: &Member,
    spec: &CollectionSpec,
    at: ReadAt,
    count: u64,
) -> Result<Option<Vec<Part>>> {
    let pinned = member.take_pinned()?;
    // A managed service's proxy may not say which process answers.
    let Some(process) = unless_refused(Process::of(&pinned.connection).await)? else { return Ok(None) };
    let ranges = pinned.on(&process, record_ranges(&pinned.connection, spec, at, count)).await?;
    let ranges =
        ranges.ok_or_else(|| Error::unavailable(format!("{} restarted or rolled back", member.host)))?;
    member.keep_pinned(pinned);
    let part = |(after, stop)| Part::Records {
        host: member.host.clone(),
        process: Some(process.clone()),
        after,
        stop,
    };
    Ok(ranges.map(|ranges| ranges.into_iter().map(part).collect()))
}

/// Each range as the resume token that it starts after, and its end.
async fn record_ranges(
    connection: &Connection,
    spec: &CollectionSpec,
    at: ReadAt,
    count: u64,
) -> Result<Option<Vec<(RawDocumentBuf, Stop)>>> {
    let database = spec.namespace.database();
    let opening = rawdoc! { "hint": { "$natural": 1 }, "$_requestResumeToken": true, "projection": { "_id": 1 }, "batchSize": 1 };
    let mut cursor = connection.cursor(database, with(find(connection, spec, at)?, opening)?, 0).await?;
    cursor.next().await?;
    let last = last_record(connection, spec, at).await?;
    let (Some(token), Some(first), Some(last)) = (cursor.resume_token(), cursor.record_id(), last) else {
        return Ok(None);
    };

    // `$_startAt` is undocumented, so check that it starts just after a record id, whether or
    // not that exists.
    let record_after = async |record| {
        Result::<_>::Ok(
            stop_after(connection, spec, at, token_at(token, record)?).await?.map(|(record, _)| record),
        )
    };
    if record_after(first - 1).await? != Some(first) || record_after(first).await? == Some(first) {
        return Ok(None);
    }
    let step = (last.saturating_sub(first) / count as i64).max(1);
    let mut parts = Vec::new();
    let mut start = first;
    let mut part = |start: i64, stop| token_at(token, start - 1).map(|after| parts.push((after, stop)));
    while count > 1 && start.saturating_add(step + step / 2) < last {
        let Some((record, key)) = stop_after(connection, spec, at, token_at(token, start + step)?).await?
        else {
            break;
        };
        part(start, Stop::Before { record, key })?;
        start = record;
    }
    part(start, Stop::Reaching { record: last.max(start) })?;
    Ok(Some(parts))
}

async fn by_key(member: &Member, spec: &CollectionSpec, at: ReadAt, count: u64) -> Result<Vec<Part>> {
    let connection = &member.connection;
    let database = spec.namespace.database();
    let mut bounds = Vec::new();
    if count > 1 {
        // The server sorts, since only it knows the collection's collation.
        let sample = rawdoc! {
            "pipeline": [{ "$sample": { "size": count as i64 * SAMPLES_PER_PART as i64 } }, { "$group": { "_id": "$_id" } }, { "$sort": { "_id": 1 } }],
            "cursor": {},
        };
        let sample = with(catalog::command_by_name(connection, "aggregate", spec)?, sample)?;
        let keys: Vec<RawDocumentBuf> =
            unless_refused(connection.query(database, sample).await)?.unwrap_or_default();
        bounds.extend(keys.into_iter().skip(SAMPLES_PER_PART).step_by(SAMPLES_PER_PART).map(Key));
        // The server refuses a range that is empty.
        bounds.retain(|bound| *bound != Key::least() && *bound != Key::greatest());
    }
    // Stop at the current greatest `_id`, so that the scan does not chase inserts. A snapshot needs no such
    // bound, and through mongos several documents can have that `_id`.
    let mut top = None;
    if !matches!(at, ReadAt::Snapshot(_)) && connection.layout() != Layout::Sharded && !spec.is_clustered() {
        let mut greatest = rawdoc! {
            "hint": { "_id": 1 }, "sort": { "_id": -1 }, "max": Key::greatest().0, "projection": { "_id": 1 }, "limit": 1,
        };
        if let Some(bound) = bounds.last() {
            greatest = with(greatest, rawdoc! { "min": bound.0.clone() })?;
        }
        top = connection.query(database, with(find(connection, spec, at)?, greatest)?).await?.pop().map(Key);
        // The last sampled document may be the greatest, or be gone with all after it.
        if top.is_none() || top.as_ref() == bounds.last() {
            top = bounds.pop();
        }
        top = top.filter(|top| *top != Key::least());
    }
    let edges: Vec<Option<Key>> =
        std::iter::once(None).chain(bounds.into_iter().map(Some)).chain([top.clone()]).collect();
    let ranges = edges.windows(2).map(|edge| Part::Keys {
        min: edge[0].clone(),
        max: edge[1].clone(),
        min_is_read: false,
    });
    let max_key = (!spec.is_time_series()).then_some(Part::MaxKey);
    Ok(ranges.chain(top.map(Part::Last)).chain(max_key).collect())
}
