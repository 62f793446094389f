//! The commands and events that pass between an agent's decisions and its tasks.

use tidemark_model::Point;

use crate::{Failure, Finding, LockKey, Plan, Progress, Proposal, Spec, Write};

/// A piece of work. A lock has at most one at a time, so the lock's key names it.
#[derive(Clone, Debug)]
pub enum Task {
    /// A whole job that is not a backup. Ends with [`Done::Found`].
    Run(Spec),
    /// Ends with [`Done::Planned`].
    Plan {
        spec: Spec,
        /// Counts from 1.
        attempt: u32,
    },
    /// Copies one set, proposes its end, and then answers candidates until it is stopped.
    Copy {
        plan: Plan,
        /// `None` for the leader's own set.
        shard: Option<String>,
    },
    /// Ends with [`Done::Found`].
    Publish { plan: Plan, point: Point, receipts: Vec<String> },
    /// Ends with [`Done::Nothing`], or with [`Done::Found`] if the backup was published first.
    Abandon(Plan),
    /// Saves one set's oplog until it is stopped.
    Follow { set: String, options: String },
}

impl Task {
    /// For logs.
    pub fn name(&self) -> &str {
        match self {
            Self::Run(spec) => &spec.kind,
            Self::Plan { .. } => "plan",
            Self::Copy { .. } => "copy",
            Self::Publish { .. } => "publish",
            Self::Abandon(_) => "abandon",
            Self::Follow { .. } => "follow",
        }
    }
}

#[derive(Clone, Debug)]
pub enum Done {
    Nothing,
    Planned(Plan),
    Found(Finding),
}

/// Whether an agent has a member of a set to read from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fitness {
    Fit,
    /// It is bound to the primary, and leaves the set to an agent with a secondary if one comes.
    LastResort,
    Unfit,
}

#[derive(Clone, Debug)]
pub enum Command {
    Write(Box<Write>),
    /// To be answered with [`TaskEvent::Probed`].
    Probe(String),
    /// To be answered with [`TaskEvent::Discovered`], unless that fails.
    Discover,
    /// With the lock's epoch. To be answered with [`TaskEvent::Ended`], also after a [`Command::Stop`].
    Start(LockKey, u64, Task),
    /// To be answered with [`TaskEvent::Proposed`].
    SaveThrough(LockKey, Point),
    Stop(LockKey),
}

#[derive(Clone, Debug)]
pub enum TaskEvent {
    Probed(String, Fitness),
    /// The deployment's replica sets.
    Discovered(Vec<String>),
    Progressed(LockKey, Progress),
    /// With a receipt if the proposal confirms the candidate.
    Proposed(LockKey, Proposal, Option<String>),
    Ended(LockKey, Result<Done, Failure>),
}
