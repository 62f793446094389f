//! Jobs, and the steps from one of their states to the next.

use std::fmt::{self, Display};
use std::time::Duration;

use bson::DateTime;
use serde::{Deserialize, Serialize};
use tidemark_model::{Error, ErrorKind};

const ATTEMPTS_MAX: u32 = 5;
/// A restore that starts long after it was asked for would surprise whoever asked.
const START_WITHIN: Duration = Duration::from_secs(10 * 60);

/// How a job is shared out, and what becomes of it when its agent is lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Style {
    /// A backup: one holder for each replica set, and each can be taken over.
    PerSet,
    /// One holder; the next one starts again.
    Repeatable,
    /// A restore: nothing fences its writes, so it is never started twice.
    Once,
}

/// What to do. It holds no secrets.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spec {
    /// The command's name.
    pub kind: String,
    pub style: Style,
    /// The lock whose holder leads the job.
    pub lock: String,
    /// Whether a holder must have a fit member of the set that its lock is named after.
    pub reads_members: bool,
    /// The command's options, which only the worker reads.
    pub detail: String,
}

/// What the leader of a backup fixes before any set is copied.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// The sets beside the leader's own.
    pub shards: Vec<String>,
    /// Only the worker reads it.
    pub detail: String,
}

/// One attempt at one job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub job: String,
    pub attempt: u32,
}

/// An [`Error`] as it is stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    /// `Failed` stands for every kind that is worth another attempt.
    pub cause: ErrorKind,
    pub message: String,
    pub hint: Option<String>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let cause = match error.kind() {
            kind @ (ErrorKind::Usage | ErrorKind::Damaged | ErrorKind::Refused | ErrorKind::NotFound) => kind,
            _ => ErrorKind::Failed,
        };
        Self { cause, message: error.to_string(), hint: error.hint().map(Into::into) }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.hint.into_iter().fold(Self::new(failure.cause, failure.message), Self::with_hint)
    }
}

/// What a command that ran to its end has to say.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// The command's own report.
    pub report: String,
    /// Set if the report tells of damage.
    pub failure: Option<Failure>,
}

/// Where a job stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum JobState {
    /// It waits for its time, or for its lock.
    Queued,
    /// An agent has begun it.
    Running,
    /// It ended well.
    Succeeded,
    /// It ended badly, and will not be tried again.
    Failed,
    /// It was cancelled, and published nothing.
    Cancelled,
}

impl JobState {
    /// Whether the job will never change again.
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }
}

impl Display for JobState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Why a running job is being wound up.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    Cancelled,
    Failed(Failure),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    #[serde(rename = "_id")]
    pub id: String,
    /// Rises with every write. A write takes effect only on the revision before its own.
    pub revision: u64,
    pub spec: Spec,
    pub state: JobState,
    pub run_at: DateTime,
    pub schedule: Option<String>,
    /// How many later slots of its schedule were missed, and are covered by this job.
    pub missed: u32,
    /// Counts from 1.
    pub attempt: u32,
    /// The epoch of the lock under which it is led. An earlier leader's writes no longer apply.
    pub epoch: u64,
    pub started: Option<DateTime>,
    pub ended: Option<DateTime>,
    pub plan: Option<Plan>,
    pub stop: Option<Stop>,
    /// The failure of the last attempt that ended.
    pub failure: Option<Failure>,
    pub report: Option<String>,
}

impl Job {
    pub fn new(id: String, spec: Spec, run_at: DateTime) -> Self {
        Self {
            id,
            revision: 1,
            spec,
            state: JobState::Queued,
            run_at,
            schedule: None,
            missed: 0,
            attempt: 1,
            epoch: 0,
            started: None,
            ended: None,
            plan: None,
            stop: None,
            failure: None,
            report: None,
        }
    }

    pub fn run(&self) -> Run {
        Run { job: self.id.clone(), attempt: self.attempt }
    }

    pub fn is_run(&self, run: Option<&Run>) -> bool {
        run.is_some_and(|run| run.attempt == self.attempt && run.job == self.id)
    }

    /// The write that cancels the job, if one is needed. A running job is ended by its leader,
    /// which alone can tell whether it was too late.
    pub fn cancel(&self, now: DateTime) -> Option<Self> {
        match self.state {
            JobState::Queued => Some(self.end(JobState::Cancelled, self.failure.clone(), now)),
            JobState::Running if self.stop != Some(Stop::Cancelled) => Some(self.wind_up(Stop::Cancelled)),
            _ => None,
        }
    }

    /// The write that ends a restore which has waited too long, if this is one.
    pub(crate) fn lapse(&self, now: DateTime) -> Option<Self> {
        let waits = self.spec.style == Style::Once && self.state == JobState::Queued;
        (waits && now > self.run_at.saturating_add_duration(START_WITHIN)).then(|| {
            let error = Error::refused("the job did not start within 10 minutes, so it lapsed")
                .with_hint("`tidemark status` shows what held it up; then submit it again");
            self.end(JobState::Failed, Some(error.into()), now)
        })
    }

    /// The write by which a new holder of the job's lock fences out the previous one.
    pub(crate) fn claim(&self, epoch: u64, now: DateTime) -> Self {
        let mut job = self.next();
        if self.spec.style == Style::Once && self.state == JobState::Running {
            job.stop.get_or_insert(Stop::Failed(cut_short("its agent was lost")));
        }
        Self { state: JobState::Running, epoch, started: self.started.or(Some(now)), ..job }
    }

    pub(crate) fn with_plan(&self, plan: Plan) -> Self {
        Self { plan: Some(plan), ..self.next() }
    }

    pub(crate) fn wind_up(&self, stop: Stop) -> Self {
        Self { stop: Some(stop), ..self.next() }
    }

    pub(crate) fn complete(&self, finding: Finding, now: DateTime) -> Self {
        let state = if finding.failure.is_some() { JobState::Failed } else { JobState::Succeeded };
        Self { report: Some(finding.report), ..self.end(state, finding.failure, now) }
    }

    /// Ends the attempt. The wait before the next starts at `backoff` and doubles.
    pub(crate) fn conclude(&self, stop: Stop, backoff: Duration, now: DateTime) -> Self {
        let Stop::Failed(failure) = stop else {
            return self.end(JobState::Cancelled, None, now);
        };
        let worth_retrying = failure.cause == ErrorKind::Failed
            && self.spec.style != Style::Once
            && self.stop != Some(Stop::Cancelled);
        if !worth_retrying || self.attempt >= ATTEMPTS_MAX {
            return self.end(JobState::Failed, Some(failure), now);
        }
        Self {
            state: JobState::Queued,
            run_at: now.saturating_add_duration(backoff * 2u32.pow(self.attempt.saturating_sub(1))),
            attempt: self.attempt + 1,
            plan: None,
            stop: None,
            failure: Some(failure),
            ..self.next()
        }
    }

    fn end(&self, state: JobState, failure: Option<Failure>, now: DateTime) -> Self {
        Self { state, failure, ended: Some(now), plan: None, stop: None, ..self.next() }
    }

    fn next(&self) -> Self {
        Self { revision: self.revision + 1, ..self.clone() }
    }
}

/// The failure of an interrupted job of [`Style::Once`].
pub(crate) fn cut_short(why: &str) -> Failure {
    Error::failed(format!("the job was cut short: {why}"))
        .with_hint("once that agent's process has ended, run the same command again, a restore with --resume")
        .into()
}
