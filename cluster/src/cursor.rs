//! A server's cursor as a series of batches that borrow the reply's buffer without copying it.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use bson::RawDocumentBuf;
use bytes::Bytes;
use futures::TryStreamExt;
use mongodb::options::CursorType;
use mongodb::raw_batch_cursor::{RawBatch, RawBatchCursor};
use tidemark_model::{Batch, Error, Result, raw};

use crate::Connection;

/// The most that one reply of a cursor can hold.
pub(crate) const REPLY_BYTES_MAX: usize = raw::DOCUMENT_BYTES_MAX;

struct Reply(RawBatch);

impl AsRef<[u8]> for Reply {
    fn as_ref(&self) -> &[u8] {
        self.0.as_raw_document().as_bytes()
    }
}

pub struct Cursor {
    connection: Connection,
    /// `None` after a failure: polled again, the driver would skip the lost reply or report a clean end. The
    /// mutex is never locked, and only makes the cursor `Sync`.
    batches: Option<Mutex<RawBatchCursor>>,
    exhausted: bool,
    resume_token: Option<RawDocumentBuf>,
}

impl Cursor {
    /// With `await_data` the cursor is tailable, and an empty batch comes after that long.
    pub(crate) async fn open(
        connection: &Connection,
        database: &str,
        command: RawDocumentBuf,
        batch_size: u32,
        await_data: Option<Duration>,
    ) -> Result<Self> {
        let mut options = mongodb::options::RunCursorCommandOptions::default();
        options.selection_criteria = Some(connection.criteria());
        options.batch_size = Some(batch_size).filter(|&size| size > 0);
        options.cursor_type = await_data.map(|_| CursorType::TailableAwait);
        options.max_time = await_data;
        let database = connection.client().database(database);
        let batches = connection
            .in_time(
                async move { database.run_raw_cursor_command(command).with_options(options).batch().await },
            )
            .await?;
        Ok(Self {
            connection: connection.clone(),
            batches: Some(Mutex::new(batches)),
            exhausted: false,
            resume_token: None,
        })
    }

    /// The next batch, which may be empty. After an error, open a new cursor.
    pub async fn next(&mut self) -> Result<Option<Batch>> {
        if self.exhausted {
            return Ok(None);
        }
        let broken = || Error::unavailable("the cursor ended before the server said that it was done");
        let batches = self.batches.take().ok_or_else(broken)?;
        let mut batches = batches.into_inner().unwrap_or_else(PoisonError::into_inner);
        let (reply, batches) =
            self.connection.in_time(async move { Ok((batches.try_next().await?, batches)) }).await?;
        let reply = Bytes::from_owner(Reply(reply.ok_or_else(broken)?));

        if let Some(point) = raw::field(&reply, "operationTime")?.and_then(|time| time.as_point()) {
            self.connection.note_seen(point);
        }
        let mut documents = None;
        self.resume_token = None;
        for field in raw::elements(raw::field(&reply, "cursor")?.map_or(&[], |cursor| cursor.value)) {
            let field = field?;
            match field.name {
                b"firstBatch" | b"nextBatch" => {
                    documents = Some(Batch::from_array(reply.slice_ref(field.value))?)
                }
                b"id" => self.exhausted = field.as_integer() == Some(0),
                b"postBatchResumeToken" => self.resume_token = Some(raw::to_owned(field.value)?),
                _ => {}
            }
        }
        self.batches = Some(Mutex::new(batches));
        documents.map(Some).ok_or_else(|| Error::failed("a cursor's reply holds no batch"))
    }

    /// Whether the last batch has been returned.
    pub fn is_exhausted(&self) -> bool {
        self.exhausted
    }

    /// The record id of the last batch's last document, if `$_requestResumeToken` asked for it.
    pub(crate) fn record_id(&self) -> Option<i64> {
        self.resume_token.as_ref()?.get_i64("$recordId").ok()
    }

    pub(crate) fn resume_token(&self) -> Option<&RawDocumentBuf> {
        self.resume_token.as_ref()
    }
}
