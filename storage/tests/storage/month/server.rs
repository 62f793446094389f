//! A replica set as a list of writes. A database's content is a hash of the writes to it.

use async_trait::async_trait;
use bson::{RawDocumentBuf, rawdoc};
use tidemark_model::{Descent, EntryDigest, KnownEntry, OpTime, Point, Result};
use tidemark_storage::{Oplogs, Server};

use crate::rig::SET;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Write {
    pub time: OpTime,
    pub database: &'static str,
    pub value: i64,
}

impl Write {
    pub fn entry(&self) -> RawDocumentBuf {
        let ts = bson::Timestamp::from(self.time.point);
        rawdoc! { "ts": ts, "t": self.time.term, "ns": self.database, "o": self.value }
    }

    pub fn digest(&self) -> EntryDigest {
        EntryDigest::of(self.entry().as_bytes()).unwrap()
    }
}

pub fn apply(content: i64, value: i64) -> i64 {
    content.wrapping_mul(31).wrapping_add(value)
}

#[derive(Clone, Debug)]
pub struct SimulatedServer {
    pub uuid: u32,
    pub host: u32,
    pub term: i64,
    pub writes: Vec<Write>,
    /// The first write that its oplog still has.
    pub oldest: usize,
    /// In each database.
    pub documents: usize,
}

impl SimulatedServer {
    pub fn new(number: u32, now: u32) -> Self {
        let first =
            Write { time: OpTime { point: Point::new(now, 1), term: 1 }, database: "", value: number.into() };
        Self { uuid: number, host: number, term: 1, writes: vec![first], oldest: 0, documents: 8 }
    }

    pub fn last(&self) -> Write {
        *self.writes.last().unwrap()
    }

    pub fn oplog(&self) -> &[Write] {
        &self.writes[self.oldest..]
    }

    pub fn content(&self, database: &str, point: Point) -> i64 {
        let writes =
            self.writes.iter().filter(|write| write.database == database && write.time.point <= point);
        writes.fold(0, |content, write| apply(content, write.value))
    }

    pub fn identity(&self) -> Server {
        Server {
            uuid: Some(format!("{:032x}", self.uuid)),
            id_from_label: format!("label{}", self.host),
            label: SET.into(),
            hosts: vec![format!("host{}", self.host)],
            is_standalone: false,
        }
    }
}

#[async_trait]
impl Oplogs for SimulatedServer {
    fn sets(&self) -> Vec<String> {
        vec![SET.into()]
    }

    async fn descent(&self, _: &str, known: &KnownEntry) -> Result<Descent> {
        if self.last().time.term >= known.last.term && self.oplog()[0].time.point > known.last.point {
            return Ok(Descent::Unknown);
        }
        let has_digest = |digest: EntryDigest| self.writes.iter().any(|write| write.digest() == digest);
        let is_there =
            self.oplog().iter().any(|write| write.time == known.last) && known.digest.is_none_or(has_digest);
        Ok(if is_there { Descent::Proven } else { Descent::Forked })
    }
}
