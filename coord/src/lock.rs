//! Locks: leases on the server's clock, fenced by an epoch.

use std::time::Duration;

use bson::DateTime;
use serde::{Deserialize, Serialize};

use crate::{Failure, Proposal, Run};

/// Locks of different lanes never exclude each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Jobs,
    Follow,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LockKey {
    pub lane: Lane,
    pub name: String,
}

/// How far a holder is in the current phase of its work.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub phase: String,
    pub documents: u64,
    pub bytes: u64,
    /// 0 if there is no estimate.
    pub total_bytes: u64,
}

/// A holder's status for the other agents. It is stored in the lock, so only the current holder can write it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub proposal: Option<Proposal>,
    /// With a confirmed proposal: where the set's finished copy is stored.
    pub receipt: Option<String>,
    pub failure: Option<Failure>,
}

/// A lock's document. It is never removed, so its epoch outlives every holder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lock {
    pub replset: String,
    /// Rises with every write. A write takes effect only on the revision before its own.
    pub revision: u64,
    /// Rises with every holder.
    pub epoch: u64,
    pub agent: String,
    /// The command, such as `backup` or `follow`.
    pub kind: String,
    /// `None` for oplog capture.
    pub run: Option<Run>,
    /// How many holders this run has had here before this one.
    pub takeovers: u32,
    pub released: bool,
    /// Set by the server at every write.
    pub renewed: DateTime,
    pub lease_ms: u64,
    /// The holder's own clock when it sent the write, from which it reckons its deadline.
    pub sent_ms: u64,
    pub report: Report,
    pub progress: Progress,
}

/// Who asks for a lock, and for what.
pub(crate) struct Bid<'a> {
    pub name: &'a str,
    pub agent: &'a str,
    pub kind: &'a str,
    pub run: Option<Run>,
    pub lease: Duration,
}

impl Lock {
    /// The write that takes the lock from `previous`, which is free or lapsed.
    pub(crate) fn take(previous: Option<&Self>, bid: Bid, local: Duration) -> Self {
        let same_run = previous.filter(|lock| lock.run.is_some() && lock.run == bid.run);
        Self {
            replset: bid.name.into(),
            revision: previous.map_or(0, |lock| lock.revision) + 1,
            epoch: previous.map_or(0, |lock| lock.epoch) + 1,
            agent: bid.agent.into(),
            kind: bid.kind.into(),
            takeovers: same_run.map_or(0, |lock| lock.takeovers + 1),
            run: bid.run,
            released: false,
            renewed: DateTime::MIN,
            lease_ms: bid.lease.as_millis() as u64,
            sent_ms: local.as_millis() as u64,
            report: Report::default(),
            progress: Progress::default(),
        }
    }

    pub(crate) fn renew(&self, local: Duration) -> Self {
        Self { revision: self.revision + 1, sent_ms: local.as_millis() as u64, ..self.clone() }
    }

    pub(crate) fn release(&self) -> Self {
        Self { revision: self.revision + 1, released: true, ..self.clone() }
    }

    pub fn lane(&self) -> Lane {
        if self.run.is_some() { Lane::Jobs } else { Lane::Follow }
    }

    pub fn key(&self) -> LockKey {
        LockKey { lane: self.lane(), name: self.replset.clone() }
    }

    pub fn lapses(&self) -> DateTime {
        self.renewed.saturating_add_millis(self.lease_ms as i64)
    }

    pub fn is_held(&self, now: DateTime) -> bool {
        !self.released && now < self.lapses()
    }

    /// When the holder must have stopped, on its own clock. The lease began after the write was
    /// sent, and a tenth of it is left for clocks that run at different rates.
    pub(crate) fn deadline(&self) -> Duration {
        Duration::from_millis(self.sent_ms + self.lease_ms - self.lease_ms / 10)
    }
}
