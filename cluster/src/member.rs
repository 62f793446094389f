//! One server to read from, and its position in its replica set's oplog.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use bson::{RawDocumentBuf, Timestamp, rawdoc};
use tidemark_model::{Error, OpTime, Point, Result, raw};

use crate::Connection;
use crate::scan::Pinned;

const POLL_PAUSE: Duration = Duration::from_millis(5);
const POLL_PAUSE_MAX: Duration = Duration::from_millis(200);

/// A member of a replica set, a standalone server or a mongos.
#[derive(Clone)]
pub struct Member {
    pub host: String,
    pub connection: Connection,
    /// As of when the member was chosen.
    pub is_secondary: bool,
    /// The connections of finished scans, for the next ones.
    idle: Arc<Mutex<Vec<Pinned>>>,
}

impl Member {
    pub(crate) fn new(host: &str, connection: Connection, is_secondary: bool) -> Self {
        Self { host: host.to_owned(), connection, is_secondary, idle: Arc::default() }
    }

    pub(crate) fn take_pinned(&self) -> Result<Pinned> {
        let idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner).pop();
        idle.map_or_else(|| Pinned::new(&self.connection), Ok)
    }

    pub(crate) fn keep_pinned(&self, pinned: Pinned) {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner).push(pinned);
    }

    async fn op_time(&self, path: &str) -> Result<OpTime> {
        let hello = self.connection.command("admin", rawdoc! { "hello": 1 }).await?;
        let time = raw::path(hello.as_bytes(), path)?.ok_or_else(|| {
            Error::unavailable(format!("{} is neither a primary nor a secondary", self.host))
        })?;
        OpTime::of(time.value)
    }

    /// The last write that this member has applied. It may yet be rolled back.
    pub async fn last_applied(&self) -> Result<OpTime> {
        self.op_time("lastWrite.opTime").await
    }

    /// The last write that this member has applied and knows a majority to hold.
    pub async fn last_committed(&self) -> Result<OpTime> {
        Ok(self.op_time("lastWrite.majorityOpTime").await?.min(self.last_applied().await?))
    }

    /// Waits until majority reads on this member see every write up to `point`.
    pub async fn catch_up(&self, point: Point) -> Result<()> {
        let started = Instant::now();
        let mut pause = POLL_PAUSE;
        let limit = (self.connection.reply_limit() / 4).min(self.connection.backoff().limit());
        while self.last_committed().await?.point < point {
            if started.elapsed() > limit {
                return Err(Error::unavailable(format!(
                    "on {}, the writes up to {point} have not reached a majority",
                    self.host
                ))
                .with_hint(
                    "bring back enough data-bearing members for a majority; a backup can do without one, with --consistency none",
                ));
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(POLL_PAUSE_MAX);
        }
        Ok(())
    }

    /// Waits until `write` can no longer be rolled back, and fails if it has been.
    pub async fn confirm(&self, write: OpTime) -> Result<()> {
        self.catch_up(write.point).await?;
        // Within one term nothing is rolled back, and the entry itself may have left a short oplog.
        if self.last_committed().await?.term == write.term
            || self.first_entry_from(write.point).await? == Some(write)
        {
            return Ok(());
        }
        Err(Error::unavailable(format!("the write at {} was rolled back", write.point)))
    }

    pub async fn newest_entry(&self) -> Result<OpTime> {
        self.find_entry(rawdoc! {}, -1)
            .await?
            .ok_or_else(|| Error::unavailable(format!("the oplog of {} is empty", self.host)))
    }

    pub async fn first_entry_from(&self, point: Point) -> Result<Option<OpTime>> {
        self.find_entry(rawdoc! { "ts": { "$gte": Timestamp::from(point) } }, 1).await
    }

    async fn find_entry(&self, filter: RawDocumentBuf, direction: i32) -> Result<Option<OpTime>> {
        let command = rawdoc! { "find": "oplog.rs", "filter": filter, "sort": { "$natural": direction }, "projection": { "ts": 1, "t": 1 }, "limit": 1 };
        self.connection
            .query("local", command)
            .await?
            .first()
            .map(|entry| OpTime::of(entry.as_bytes()))
            .transpose()
    }

    /// The entry after which capture must start, for it to hold all of every transaction that is
    /// still open when this returns.
    pub async fn capture_start(&self) -> Result<OpTime> {
        // In this order: a transaction that prepares between the two reads lies after `committed`.
        let committed = self.last_committed().await?;
        let command = rawdoc! {
            "find": "transactions",
            "filter": { "state": { "$in": ["prepared", "inProgress"] } },
            "sort": { "startOpTime.ts": 1 },
            "limit": 1,
            "readConcern": { "level": "local", "afterClusterTime": Timestamp::from(committed.point) },
        };
        let oldest = self.connection.query("config", command).await?;
        let oldest = oldest
            .first()
            .map(|open| OpTime::of(open.get_document("startOpTime")?.as_bytes()))
            .transpose()?;
        let Some(oldest) = oldest.filter(|oldest| oldest.point <= committed.point) else {
            return Ok(committed);
        };
        self.find_entry(rawdoc! { "ts": { "$lt": Timestamp::from(oldest.point) } }, -1).await?.ok_or_else(
            || {
                Error::unavailable(format!(
                    "a transaction has been open since {}, as long as the oplog of {} reaches",
                    oldest.point, self.host
                ))
            },
        )
    }

    /// What a small collection of `config` held at a recent point.
    pub async fn config_at(&self, collection: &str, point: Point) -> Result<Vec<RawDocumentBuf>> {
        self.catch_up(point).await?;
        let concern = rawdoc! { "level": "snapshot", "atClusterTime": Timestamp::from(point) };
        self.connection.query("config", rawdoc! { "find": collection, "readConcern": concern }).await
    }
}
