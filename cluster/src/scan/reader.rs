//! Reads one part, and keeps track of how much of it is left.

use bson::rawdoc;
use tidemark_model::{Batch, CollectionSpec, Error, Result};

use super::{Key, Part, ReadAt, Stop, find, records_after, stop_after, token_at, with};
use crate::{Connection, Cursor, Member, Topology};

pub struct Reader<'a> {
    connection: Connection,
    spec: &'a CollectionSpec,
    at: ReadAt,
    batch_documents: u32,
    /// `None` once all is read.
    left: Option<Part>,
    cursor: Option<Cursor>,
}

impl<'a> Reader<'a> {
    pub fn new(
        member: &Member,
        spec: &'a CollectionSpec,
        at: ReadAt,
        part: Part,
        batch_documents: u32,
    ) -> Self {
        Self {
            connection: member.connection.clone(),
            spec,
            at,
            batch_documents,
            left: Some(part),
            cursor: None,
        }
    }

    /// Whether a new reader of [`left`](Self::left) continues where this one is. If not, it starts
    /// the part again: through mongos an `_id` can repeat, so it is no position.
    pub fn can_resume(&self) -> bool {
        self.left != Some(Part::Whole) && self.connection.layout() != Topology::Sharded
    }

    pub fn left(&self) -> Option<&Part> {
        self.left.as_ref()
    }

    /// The next documents, perhaps none. After an error, make a new reader.
    pub async fn next(&mut self) -> Result<Option<Batch>> {
        let Some(part) = self.left.clone() else { return Ok(None) };
        let mut cursor = match self.cursor.take() {
            Some(cursor) => cursor,
            None => self.open(&part).await?,
        };
        let mut batch = cursor.next().await?.unwrap_or_default();
        let mut is_done = cursor.is_exhausted();
        let left = match part {
            Part::Records { host, after, stop } => {
                let reached = |record: i64| cursor.record_id().is_some_and(|position| position >= record);
                match &stop {
                    Stop::Reaching { record } => is_done |= reached(*record),
                    Stop::Before { record, key } if is_done || reached(*record) => {
                        let Some(end) = batch.documents().position(|document| key.is_of(document)) else {
                            // That document is gone. Stop before the next one instead, and read this batch again.
                            let next = stop_after(
                                &self.connection,
                                self.spec,
                                self.at,
                                token_at(&after, record - 1)?,
                            )
                            .await?;
                            if next.as_ref().is_some_and(|(next, _)| next == record) {
                                return Err(Error::unavailable(format!(
                                    "the scan passed the record {record} without seeing it"
                                )));
                            }
                            let stop = next.map_or(Stop::Reaching { record: *record }, |(record, key)| {
                                Stop::Before { record, key }
                            });
                            self.left = Some(Part::Records { host, after, stop });
                            return Ok(Some(Batch::default()));
                        };
                        (batch, is_done) = (batch.slice(0..end), true);
                    }
                    Stop::Before { .. } => {}
                }
                let after = match cursor.record_id() {
                    Some(record) => token_at(&after, record)?,
                    None if is_done || batch.is_empty() => after,
                    None => return Err(Error::failed("the server gave no position for a batch")),
                };
                Part::Records { host, after, stop }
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
        (self.left, self.cursor) = if is_done { (None, None) } else { (Some(left), Some(cursor)) };
        Ok(Some(batch))
    }

    async fn open(&self, part: &Part) -> Result<Cursor> {
        let range = match part {
            Part::Whole => rawdoc! { "hint": { "$natural": 1 } },
            Part::Records { after, .. } => records_after(after.clone()),
            // Unlike `$gte`, which matches one type only, `min` and `max` bound the whole index.
            Part::Keys { min, max, .. } => {
                let bound = |key: &Option<Key>| key.as_ref().map(|key| key.0.clone()).unwrap_or_default();
                rawdoc! { "hint": { "_id": 1 }, "min": bound(min), "max": bound(max) }
            }
            Part::Last(key) => rawdoc! { "hint": { "_id": 1 }, "min": key.0.clone(), "limit": 1 },
        };
        let command = with(
            with(find(&self.connection, self.spec, self.at)?, range)?,
            rawdoc! { "batchSize": i64::from(self.batch_documents) },
        )?;
        self.connection.cursor(self.spec.namespace.database(), command, self.batch_documents).await
    }
}
