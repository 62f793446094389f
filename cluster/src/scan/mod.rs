//! Reads a collection in parts that can run side by side and resume after a failure.
//!
//! Natural order costs the server half of what the `_id` index does, but its positions are record ids, which
//! are valid on one server process only and which older servers cannot seek to. Where record ids cannot be
//! used, parts are ranges of `_id`.

mod pinned;
mod reader;
mod split;

use bson::{RawBson, RawDocumentBuf, Timestamp, raw::cstr, rawdoc};
use serde::{Deserialize, Serialize};
use tidemark_model::{CollectionSpec, Point, Result, Version, raw};

use crate::{Connection, catalog};
pub(crate) use pinned::Pinned;
pub use pinned::Process;
pub use reader::Reader;
pub use split::{Order, Size, first_look, split};

/// The most memory that one read can take.
pub const READ_BYTES_MAX: usize = crate::cursor::REPLY_BYTES_MAX;

/// Which version of the documents a scan sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReadAt {
    /// Whatever the member holds.
    Local,
    /// What a majority holds, and at least every write up to the point.
    MajorityAfter(Point),
    /// Exactly the point.
    Snapshot(Point),
}

impl ReadAt {
    /// The closest level that the server supports: before 8.0 it has no snapshot reads of capped collections.
    #[must_use]
    pub fn for_collection(self, spec: &CollectionSpec, connection: &Connection) -> Self {
        match self {
            Self::Snapshot(point) if spec.is_capped() && connection.version() < Version::new(8, 0, 0) => {
                Self::MajorityAfter(point)
            }
            other => other,
        }
    }
}

/// An `_id` as the document `{_id: …}`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Key(#[serde(with = "raw::opaque")] RawDocumentBuf);

impl Key {
    fn least() -> Self {
        Self(rawdoc! { "_id": RawBson::MinKey })
    }

    fn greatest() -> Self {
        Self(rawdoc! { "_id": RawBson::MaxKey })
    }

    fn of(document: &[u8]) -> Result<Option<Self>> {
        let Some(id) = raw::field(document, "_id")? else { return Ok(None) };
        Ok(Some(Self(raw::document_of([Ok(id)])?)))
    }

    fn is_of(&self, document: &[u8]) -> bool {
        matches!((raw::field(self.0.as_bytes(), "_id"), raw::field(document, "_id")), (Ok(own), Ok(its)) if own == its)
    }
}

/// Where a part in natural order ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stop {
    /// Just before the document at this record id. A reply does not say which record each of its
    /// documents is, so the place is recognised by the `_id`.
    Before { record: i64, key: Key },
    /// With the batch that reaches this record id, the last when the scan was planned. Without it,
    /// a slow scan could chase inserts for ever.
    Reaching { record: i64 },
}

/// What is left to read of one part of a collection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Part {
    /// The whole collection in natural order. It cannot resume, only start again.
    Whole,
    /// The records after `after` on the member `host`.
    Records {
        host: String,
        /// The process that issued the record ids; `None` once they are invalid everywhere.
        #[serde(default)]
        process: Option<Process>,
        /// A resume token of the server's.
        #[serde(with = "raw::opaque")]
        after: RawDocumentBuf,
        stop: Stop,
    },
    /// The `_id`s from `min` up to, and not including, `max` or else MaxKey.
    Keys {
        min: Option<Key>,
        max: Option<Key>,
        /// Whether the document at `min` has been read.
        min_is_read: bool,
    },
    /// The document with the greatest `_id` when the scan was planned.
    Last(Key),
    /// The document whose `_id` is MaxKey. No range can be made to include it.
    MaxKey,
}

impl Part {
    /// The member that the position is on, if it depends on one.
    pub fn host(&self) -> Option<&str> {
        if let Self::Records { host, .. } = self { Some(host) } else { None }
    }

    /// Whether the position is valid on `process`.
    pub fn holds_on(&self, process: &Process) -> bool {
        !matches!(self, Self::Records { process: own, .. } if own.as_ref() != Some(process))
    }

    /// Marks a position that depends on a process as invalid everywhere.
    pub fn invalidate(&mut self) {
        if let Self::Records { process, .. } = self {
            *process = None;
        }
    }
}

fn find(connection: &Connection, spec: &CollectionSpec, at: ReadAt) -> Result<RawDocumentBuf> {
    let mut command = catalog::command_on(connection, "find", spec)?;
    let concern = match at {
        ReadAt::Local => rawdoc! { "level": "local" },
        ReadAt::MajorityAfter(point) => {
            rawdoc! { "level": "majority", "afterClusterTime": Timestamp::from(point) }
        }
        ReadAt::Snapshot(point) => rawdoc! { "level": "snapshot", "atClusterTime": Timestamp::from(point) },
    };
    command.append(cstr!("readConcern"), concern);
    Ok(command)
}

/// `command` with the fields of `more` after its own.
fn with(mut command: RawDocumentBuf, more: RawDocumentBuf) -> Result<RawDocumentBuf> {
    for field in &more {
        let (name, value) = field?;
        command.append(name, value);
    }
    Ok(command)
}

fn records_after(token: RawDocumentBuf) -> RawDocumentBuf {
    rawdoc! { "hint": { "$natural": 1 }, "$_requestResumeToken": true, "$_startAt": token }
}

/// `token` moved to `record`. Its other fields tie it to one incarnation of the member's data files.
fn token_at(token: &RawDocumentBuf, record: i64) -> Result<RawDocumentBuf> {
    // The server takes 0 for no record at all, so the place before the first is -1.
    let record = if record == 0 { -1 } else { record };
    with(rawdoc! { "$recordId": record }, raw::without(token.as_bytes(), &["$recordId"])?)
}

/// The first document after `token`, as a place to stop.
async fn stop_after(
    connection: &Connection,
    spec: &CollectionSpec,
    at: ReadAt,
    token: RawDocumentBuf,
) -> Result<Option<(i64, Key)>> {
    let command = with(find(connection, spec, at)?, records_after(token))?;
    let command = with(command, rawdoc! { "showRecordId": true, "projection": { "_id": 1 }, "limit": 1 })?;
    let Some(found) = connection.query(spec.namespace.database(), command).await?.pop() else {
        return Ok(None);
    };
    let key = Key::of(found.as_bytes())?.ok_or_else(|| {
        tidemark_model::Error::failed(format!("a document of {} has no _id", spec.namespace))
    })?;
    Ok(Some((found.get_i64("$recordId")?, key)))
}

async fn last_record(connection: &Connection, spec: &CollectionSpec, at: ReadAt) -> Result<Option<i64>> {
    let last =
        rawdoc! { "hint": { "$natural": -1 }, "showRecordId": true, "projection": { "_id": 1 }, "limit": 1 };
    let found = connection.query(spec.namespace.database(), with(find(connection, spec, at)?, last)?).await?;
    Ok(found.first().map(|last| last.get_i64("$recordId")).transpose()?)
}
