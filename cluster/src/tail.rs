//! Reads a replica set's majority-committed oplog in order, from whichever member is fit.

use std::time::{Duration, Instant};

use bson::{Timestamp, rawdoc};
use tidemark_model::{Batch, EntryDigest, Error, OpTime, Point, Result};

use crate::{Cursor, Member, ReplicaSet};

/// How long the server holds a request before it says that there is nothing new.
const AWAIT_DATA: Duration = Duration::from_millis(500);
/// How often the member is checked: one that is cut off from its set still answers, but never
/// has new entries.
const RECHECK_MEMBER: Duration = Duration::from_secs(15);
/// How often the majority is checked: a set that has lost it looks the same as an idle one.
const RECHECK_MAJORITY: Duration = Duration::from_secs(3);
const BATCH_ENTRIES_MAX: u32 = 16_384;

pub enum Tailed {
    /// The entries that follow those returned before; there may be none.
    Entries(Batch),
    /// No fit member still has the last entry that was read. The oplog goes on from `resumes`.
    Gap { resumes: OpTime },
}

pub struct Tailer {
    set: ReplicaSet,
    last: OpTime,
    /// The digest of the entry `last`, once that has been read.
    digest: Option<EntryDigest>,
    open: Option<Open>,
    /// When the set last gave entries, or showed that it had none to give.
    advanced: Instant,
}

struct Open {
    cursor: Cursor,
    host: String,
    checked: Instant,
}

impl Tailer {
    pub fn new(set: ReplicaSet, after: OpTime) -> Self {
        Self { set, last: after, digest: None, open: None, advanced: Instant::now() }
    }

    /// Returns within about a second while the set is healthy. After an error, call it again: it
    /// continues from the last entry that it returned.
    pub async fn next(&mut self) -> Result<Tailed> {
        let open = self.open.take();
        if self.advanced.elapsed() > RECHECK_MAJORITY {
            self.require_majority().await?;
            self.advanced = Instant::now();
        }
        let Some(mut open) = open else {
            return self.reopen().await;
        };
        if open.checked.elapsed() > RECHECK_MEMBER {
            if !self.set.fit_members().await?.iter().any(|member| member.host == open.host) {
                return self.reopen().await;
            }
            open.checked = Instant::now();
        }
        let batch = open
            .cursor
            .next()
            .await?
            .ok_or_else(|| Error::unavailable("the server closed the cursor on its oplog"))?;
        if let Some(entry) = batch.documents().last() {
            (self.last, self.digest) = (OpTime::of(entry)?, Some(EntryDigest::of(entry)?));
            self.advanced = Instant::now();
        }
        self.open = Some(open);
        Ok(Tailed::Entries(batch))
    }

    /// Fails if the set has a write after the last entry, and no majority confirms it in time.
    async fn require_majority(&self) -> Result<()> {
        let member = self.set.pick_member().await?;
        if self.set.newest_write(&member).await?.point > self.last.point {
            member.catch_up(self.last.point.next()).await?;
        }
        Ok(())
    }

    async fn reopen(&mut self) -> Result<Tailed> {
        let mut resumes = OpTime { point: Point::MAX, term: 0 };
        for member in self.set.fit_members().await? {
            let (cursor, first, digest) = self.open_on(&member).await?;
            // After a rollback another entry can have the same timestamp, and on a reverted disk the same term.
            if first == self.last && *self.digest.get_or_insert(digest) == digest {
                self.open = Some(Open { cursor, host: member.host, checked: Instant::now() });
                return Ok(Tailed::Entries(Batch::default()));
            }
            resumes = resumes.min(first);
        }
        Ok(Tailed::Gap { resumes })
    }

    /// A cursor that has returned one entry: the last one read, if `member` still has it.
    async fn open_on(&self, member: &Member) -> Result<(Cursor, OpTime, EntryDigest)> {
        member.catch_up(self.last.point).await?;
        let command = rawdoc! {
            "find": "oplog.rs",
            "filter": { "ts": { "$gte": Timestamp::from(self.last.point) } },
            "tailable": true,
            "awaitData": true,
            "batchSize": 1,
            "readConcern": { "level": "majority" },
        };
        let mut cursor =
            Cursor::open(&member.connection, "local", command, BATCH_ENTRIES_MAX, Some(AWAIT_DATA)).await?;
        let batch = cursor.next().await?.unwrap_or_default();
        let first = batch.documents().next().ok_or_else(|| {
            Error::unavailable(format!("the oplog of {} has not reached {}", member.host, self.last.point))
        })?;
        Ok((cursor, OpTime::of(first)?, EntryDigest::of(first)?))
    }
}
