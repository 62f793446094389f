//! Locks, jobs, schedules and agreement among Tidemark's agents.
//!
//! An [`Agent`] decides, from a [`View`] of the control collections, and does no I/O. The [`ControlDb`]
//! is those collections in MongoDB, a [`Worker`] does the work, and [`serve`] joins the three.
//! A command that runs outside the agents takes their lock as a [`OneShotLock`].

mod agent;
mod agreement;
mod control_db;
mod job;
mod lock;
mod one_shot_lock;
mod schedule;
mod service;
mod view;

pub use agent::{Agent, Clocks, Command, Done, Fitness, Task, TaskEvent};
pub use agreement::{Agreement, Proposal};
pub use control_db::{ControlDb, Registration};
pub use job::{Failure, Finding, Job, JobState, Plan, Run, Spec, Stop, Style};
pub use lock::{Lane, Lock, LockKey, Progress, Report};
pub use one_shot_lock::OneShotLock;
pub use schedule::{Schedule, Slot};
pub use service::{Assignment, Heartbeat, Worker, serve};
pub use view::{Presence, View, Write};

/// A stored time, for people and for JSON.
pub fn timestamp(time: bson::DateTime) -> jiff::Timestamp {
    jiff::Timestamp::from_millisecond(time.timestamp_millis()).unwrap_or(jiff::Timestamp::MAX)
}

/// `prefix` and a random ending.
pub fn unique_name(prefix: &str) -> String {
    format!("{prefix}-{:012x}", rand::random::<u64>() >> 16)
}
