//! The control collections as one agent has read them, and the writes that change them.

use std::collections::BTreeMap;
use std::time::Duration;

use bson::DateTime;
use serde::{Deserialize, Serialize};

use crate::{Job, Lane, Lock, Registration, Run, Schedule};

/// An agent's heartbeat record. It is used to share out work, and safety never depends on it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Presence {
    #[serde(rename = "_id")]
    pub id: String,
    pub pid: u32,
    pub version: String,
    /// The only replica set that it reads, if it is bound to one member.
    pub only: Option<String>,
    pub lease_ms: u64,
    /// Set by the server at every write.
    pub seen: DateTime,
    /// Why it cannot reach its repository. It is written separately from the heartbeats.
    #[serde(default, skip_serializing)]
    pub store_failure: Option<String>,
}

impl Presence {
    pub fn new(id: String, only: Option<String>, lease: Duration) -> Self {
        let pid = std::process::id();
        let version = env!("CARGO_PKG_VERSION").into();
        Self {
            id,
            pid,
            version,
            only,
            lease_ms: lease.as_millis() as u64,
            seen: DateTime::MIN,
            store_failure: None,
        }
    }

    pub fn lease(&self) -> Duration {
        Duration::from_millis(self.lease_ms)
    }

    pub fn is_alive(&self, now: DateTime) -> bool {
        now < self.seen.saturating_add_millis(self.lease_ms as i64)
    }

    pub(crate) fn reads(&self, set: &str) -> bool {
        self.only.as_deref().is_none_or(|only| only == set)
    }
}

/// A read of the control collections. Each is read separately, so they can be of different ages.
#[derive(Clone, Debug, Default)]
pub struct View {
    pub registration: Option<Registration>,
    pub agents: Vec<Presence>,
    pub locks: BTreeMap<String, Lock>,
    pub follow_leases: BTreeMap<String, Lock>,
    /// Those that have not ended: first the running ones, then the queued ones by `run_at`.
    pub jobs: Vec<Job>,
    pub schedules: Vec<Schedule>,
    /// The options of oplog capture, if it is on. Only the worker reads them.
    pub follow: Option<String>,
}

impl View {
    pub fn lock(&self, lane: Lane, name: &str) -> Option<&Lock> {
        match lane {
            Lane::Jobs => self.locks.get(name),
            Lane::Follow => self.follow_leases.get(name),
        }
    }

    /// Whether anything waits for an agent, now or later.
    pub fn has_work(&self) -> bool {
        self.follow.is_some() || !self.jobs.is_empty() || !self.schedules.is_empty()
    }

    pub fn all_locks(&self) -> impl Iterator<Item = &Lock> {
        self.locks.values().chain(self.follow_leases.values())
    }

    /// The lock that keeps `run` from taking the leader's lock `name`: that lock if it is held, or else one
    /// still held by the different run that last had it.
    pub(crate) fn obstacle(&self, name: &str, run: &Run, now: DateTime) -> Option<&Lock> {
        let lock = self.locks.get(name)?;
        if lock.is_held(now) {
            Some(lock)
        } else if lock.run.as_ref() == Some(run) {
            None
        } else {
            self.locks.values().find(|other| other.is_held(now) && other.run == lock.run)
        }
    }
}

/// A document's next revision. It takes effect only if the stored one is the revision before, so
/// a write that is late, repeated or based on an old view changes nothing.
#[derive(Clone, Debug)]
pub enum Write {
    Lock(Lock),
    Job(Job),
    Schedule(Schedule),
    /// Inserts the job unless it exists, and only then writes the schedule.
    Enqueue(Job, Schedule),
}
