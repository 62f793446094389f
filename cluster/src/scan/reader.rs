//! Reads one part, and keeps track of how much of it is left.

use std::collections::HashSet;

use bson::{RawDocument, RawDocumentBuf, rawdoc};
use tidemark_model::{Batch, CollectionSpec, Error, Layout, Result, raw};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::{
    Key, Part, Pinned, Process, ReadAt, Stop, find, last_record, records_after, stop_after, token_at, with,
};
use crate::{Connection, Cursor, Member};

const IDS_PER_BATCH: u32 = 4096;

pub struct Reader<'a> {
    member: &'a Member,
    /// `None` through mongos, which has no record ids.
    pinned: Option<Pinned>,
    spec: &'a CollectionSpec,
    at: ReadAt,
    batch_documents: u32,
    /// `None` once all is read.
    left: Option<Part>,
    cursor: Option<Cursor>,
    /// For [`Part::Whole`]: the last record once the scan had begun. Later ones need not be read.
    last_record: Option<i64>,
    is_position_lost: bool,
}

impl<'a> Reader<'a> {
    pub fn new(
        member: &'a Member,
        spec: &'a CollectionSpec,
        at: ReadAt,
        part: Part,
        batch_documents: u32,
    ) -> Result<Self> {
        let is_mongod = member.connection.layout() != Layout::Sharded;
        Ok(Self {
            member,
            pinned: is_mongod.then(|| member.take_pinned()).transpose()?,
            spec,
            at,
            batch_documents,
            left: Some(part),
            cursor: None,
            last_record: None,
            is_position_lost: false,
        })
    }

    /// Whether a new reader of [`left`](Self::left) continues where this one is. If not, it starts the part
    /// again: through mongos an `_id` can repeat, so it does not identify a position.
    pub fn can_resume(&self) -> bool {
        self.left != Some(Part::Whole) && self.member.connection.layout() != Layout::Sharded
    }

    pub fn left(&self) -> Option<&Part> {
        self.left.as_ref()
    }

    /// Whether the last error means that the whole collection must be scanned again.
    pub fn is_position_lost(&self) -> bool {
        self.is_position_lost
    }

    fn connection(&self) -> &Connection {
        self.pinned.as_ref().map_or(&self.member.connection, |pinned| &pinned.connection)
    }

    /// The next documents, perhaps none. After an error, make a new reader.
    pub async fn next(&mut self) -> Result<Option<Batch>> {
        let Some(part) = self.left.clone() else { return Ok(None) };
        let mut cursor = match (self.cursor.take(), &part) {
            (Some(cursor), _) => cursor,
            (None, Part::Records { process, .. }) => {
                let opened = self.on(process.as_ref(), self.open(&part)).await?;
                opened.ok_or_else(|| self.lose_position())?
            }
            (None, _) => self.open(&part).await?,
        };
        let mut batch = cursor.next().await?.unwrap_or_default();
        let mut is_done = cursor.is_exhausted();
        let position = cursor.record_id();
        let reached = |record: i64| position.is_some_and(|position| position >= record);
        let left = match part {
            Part::Whole => {
                if let (None, Some(_), Some(pinned)) = (self.last_record, position, &self.pinned)
                    && !is_done
                {
                    let last = last_record(&pinned.connection, self.spec, self.at);
                    self.last_record = Some(pinned.without_reconnecting(last).await?.unwrap_or(i64::MIN));
                }
                is_done |= self.last_record.is_some_and(reached);
                Part::Whole
            }
            Part::Records { host, process, after, stop } => {
                match &stop {
                    Stop::Reaching { record } => is_done |= reached(*record),
                    Stop::Before { record, key } if is_done || reached(*record) => {
                        let count = self.count_before(&batch, &after, *record, key);
                        let count = self.on(process.as_ref(), count).await?;
                        batch = batch.slice(0..count.ok_or_else(|| self.lose_position())?);
                        is_done = true;
                    }
                    Stop::Before { .. } => {}
                }
                let after = match position {
                    Some(record) => token_at(&after, record)?,
                    None if is_done || batch.is_empty() => after,
                    None => return Err(Error::failed("the server gave no position for a batch")),
                };
                Part::Records { host, process, after, stop }
            }
            Part::Keys { min, max, min_is_read } if self.can_resume() => {
                let last = batch.documents().last().map(Key::of).transpose()?.flatten();
                if min_is_read
                    && min.as_ref().zip(batch.documents().next()).is_some_and(|(min, first)| min.is_of(first))
                {
                    batch = batch.slice(1..batch.len());
                }
                Part::Keys { min_is_read: min_is_read || last.is_some(), min: last.or(min), max }
            }
            unchanged => unchanged,
        };
        if is_done {
            self.left = None;
            self.pinned.take().into_iter().for_each(|pinned| self.member.keep_pinned(pinned));
        } else {
            (self.left, self.cursor) = (Some(left), Some(cursor));
        }
        Ok(Some(batch))
    }

    /// Runs `work`, which uses record ids of `process`. `None` means that they are no longer valid.
    async fn on<T>(
        &self,
        process: Option<&Process>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<Option<T>> {
        match self.pinned.as_ref().zip(process) {
            Some((pinned, process)) => pinned.on(process, work).await,
            None => Ok(None),
        }
    }

    fn lose_position(&mut self) -> Error {
        self.is_position_lost = true;
        Error::unavailable(format!("{} restarted, rolled back or is another server now", self.member.host))
    }

    /// How many documents of `batch`, which follows `after` and reaches `record`, lie before `record`.
    async fn count_before(
        &self,
        batch: &Batch,
        after: &RawDocumentBuf,
        record: i64,
        key: &Key,
    ) -> Result<usize> {
        let connection = self.connection();
        // A process never reuses a record id, so a document that is still there was there for the batch.
        let first = stop_after(connection, self.spec, self.at, token_at(after, record - 1)?).await?;
        if first.is_some_and(|first| first.0 == record && first.1 == *key)
            && let Some(count) = batch.documents().position(|document| key.is_of(document))
        {
            return Ok(count);
        }

        // It was deleted, and its `_id` may be back further on. So end with the last document that
        // still lies before the record. Any between the two have been deleted since they were read.
        let command = with(find(connection, self.spec, self.at)?, records_after(after.clone()))?;
        let ids = rawdoc! { "showRecordId": true, "projection": { "_id": 1 }, "batchSize": i64::from(IDS_PER_BATCH) };
        let mut cursor =
            connection.cursor(self.spec.namespace.database(), with(command, ids)?, IDS_PER_BATCH).await?;
        let mut before = HashSet::new();
        'scan: while let Some(found) = cursor.next().await? {
            for document in found.documents() {
                if RawDocument::from_bytes(document)?.get_i64("$recordId")? >= record {
                    break 'scan;
                }
                before.insert(id_hash(document)?);
            }
        }
        let mut count = 0;
        for (position, document) in batch.documents().enumerate() {
            if before.contains(&id_hash(document)?) {
                count = position + 1;
            }
        }
        Ok(count)
    }

    async fn open(&self, part: &Part) -> Result<Cursor> {
        // Unlike `$gte`, which matches one type only, `min` and `max` bound the whole index.
        let keys = |min: Option<&Key>, max: Option<&Key>| {
            let min = min.map(|key| key.0.clone()).unwrap_or_default();
            rawdoc! { "hint": { "_id": 1 }, "min": min, "max": max.cloned().unwrap_or_else(Key::greatest).0 }
        };
        let can_grow = !matches!(self.at, ReadAt::Snapshot(_));
        let range = match part {
            Part::Whole if can_grow && self.pinned.is_some() && !self.spec.is_clustered() => {
                rawdoc! { "hint": { "$natural": 1 }, "$_requestResumeToken": true }
            }
            Part::Whole => rawdoc! { "hint": { "$natural": 1 } },
            Part::Records { after, .. } => records_after(after.clone()),
            Part::Keys { min, max, .. } => keys(min.as_ref(), max.as_ref()),
            Part::Last(key) => with(keys(Some(key), None), rawdoc! { "limit": 1 })?,
            Part::MaxKey => rawdoc! { "hint": { "_id": 1 }, "filter": Key::greatest().0 },
        };
        let command = with(
            with(find(self.connection(), self.spec, self.at)?, range)?,
            rawdoc! { "batchSize": i64::from(self.batch_documents) },
        )?;
        self.connection().cursor(self.spec.namespace.database(), command, self.batch_documents).await
    }
}

fn id_hash(document: &[u8]) -> Result<Option<u128>> {
    Ok(raw::field(document, "_id")?.map(|id| xxh3_128_with_seed(id.value, id.kind.into())))
}
