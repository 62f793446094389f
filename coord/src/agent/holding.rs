//! A lock that this agent holds: its lease, and the one task that runs under it.

use std::time::Duration;

use tidemark_model::Error;

use super::bidding::Bidder;
use super::{Command, Done, Task, Turn};
use crate::{Failure, Lock, LockKey, Progress, Proposal, Report, Write};

/// Limits takeovers, so that work which crashes every agent is not retried for ever.
const TAKEOVERS_MAX: u32 = 20;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

/// A [`Task`] without its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WorkStep {
    Run,
    Plan,
    Copy,
    Publish,
    Abandon,
    Follow,
}

pub(super) struct Holding {
    pub key: LockKey,
    epoch: u64,
    deadline: Duration,
    /// No task will start again, and the lock goes once the last has ended.
    given_up: bool,
    pub running: Option<WorkStep>,
    stopping: bool,
    /// How the last task ended.
    pub outcome: Option<(WorkStep, Result<Done, Failure>)>,
    pub report: Report,
    progress: Progress,
    /// The task has not answered the last candidate yet.
    pub asked: bool,
    /// The newest revision of the job that was seen. Older ones come from a deposed primary.
    pub job_revision: u64,
    /// What the leader publishes, once the sets have agreed.
    pub agreed: Option<Task>,
    /// The options that oplog capture was started with.
    pub followed: Option<String>,
}

impl Holding {
    pub fn new(lock: &Lock) -> Self {
        let worn_out = (lock.takeovers > TAKEOVERS_MAX).then(|| {
            Error::failed(format!("{} changed hands more than {TAKEOVERS_MAX} times", lock.replset))
                .with_hint("see in the agents' logs why they stop; on a slow network, raise --lease")
        });
        let job = lock.run.as_ref().map(|run| run.job.as_str());
        tracing::info!(lock = lock.replset, kind = lock.kind, job, epoch = lock.epoch, "took a lock");
        Self {
            key: lock.key(),
            epoch: lock.epoch,
            deadline: lock.deadline(),
            given_up: false,
            running: None,
            stopping: false,
            outcome: worn_out.map(|error| (WorkStep::Run, Err(error.into()))),
            report: Report::default(),
            progress: Progress::default(),
            asked: false,
            job_revision: 0,
            agreed: None,
            followed: None,
        }
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn deadline(&self) -> Option<Duration> {
        (!self.given_up).then_some(self.deadline)
    }

    pub fn is_finished(&self) -> bool {
        self.given_up && self.running.is_none()
    }

    pub fn tend(&mut self, bidder: &mut Bidder, turn: &mut Turn) {
        let lock = turn.view.lock(self.key.lane, &self.key.name);
        let Some(lock) = lock.filter(|lock| lock.epoch == self.epoch) else {
            if lock.is_some_and(|lock| lock.epoch > self.epoch) {
                self.give_up(&mut turn.commands);
            }
            return self.expire(turn.clocks.local, &mut turn.commands);
        };
        self.deadline = self.deadline.max(lock.deadline());
        self.expire(turn.clocks.local, &mut turn.commands);
        if !self.given_up {
            self.play_role(lock, bidder, turn);
        }
        if !self.is_finished() {
            self.renew(lock, turn);
        }
    }

    fn renew(&self, lock: &Lock, turn: &mut Turn) {
        let age = turn.clocks.local.saturating_sub(Duration::from_millis(lock.sent_ms));
        let has_changed =
            lock.report != self.report || (age >= PROGRESS_INTERVAL && lock.progress != self.progress);
        if has_changed || age >= turn.lease() / 5 {
            let report = self.report.clone();
            let progress = self.progress.clone();
            turn.write(Write::Lock(Lock { report, progress, ..lock.renew(turn.clocks.local) }));
        }
    }

    pub fn expire(&mut self, local: Duration, commands: &mut Vec<Command>) {
        if !self.given_up && local >= self.deadline {
            tracing::warn!(lock = self.key.name, epoch = self.epoch, "the lease ran out; stopping");
            self.give_up(commands);
        }
    }

    pub fn give_up(&mut self, commands: &mut Vec<Command>) {
        self.given_up = true;
        self.stop(commands);
    }

    pub fn stop(&mut self, commands: &mut Vec<Command>) {
        if self.running.is_some() && !self.stopping {
            self.stopping = true;
            commands.push(Command::Stop(self.key.clone()));
        }
    }

    /// Sees to it that `step` runs, once any other has ended.
    pub fn work(&mut self, step: WorkStep, task: impl FnOnce() -> Task, turn: &mut Turn) {
        match self.running {
            None => {
                self.running = Some(step);
                turn.commands.push(Command::Start(self.key.clone(), self.epoch, task()));
            }
            Some(running) if running != step => self.stop(&mut turn.commands),
            Some(_) => {}
        }
    }

    pub fn progressed(&mut self, progress: Progress) {
        self.progress = progress;
    }

    pub fn proposed(&mut self, proposal: Proposal, receipt: Option<String>) {
        self.report = Report { proposal: Some(proposal), receipt, failure: None };
        self.asked = false;
    }

    pub fn ended(&mut self, outcome: Result<Done, Failure>) {
        // If the task was told to stop, its outcome counts only if it had completed the work.
        let counts = !self.stopping || matches!(outcome, Ok(Done::Found(_)));
        if let (Some(step), true) = (self.running.take(), counts) {
            self.outcome = Some((step, outcome));
        }
        self.stopping = false;
    }
}
