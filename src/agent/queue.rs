//! Asking a deployment's agents for work.

use jiff::Timestamp;
use serde::Serialize;
use tidemark_coord::{ControlDb, Job, timestamp};

use super::work::Work;
use super::worker::backup_of;
use crate::{Deployment, Error, JobState, Repository, Result};

const SUBMITTED_JOBS_READ: i32 = 20;

/// The jobs and schedules of one deployment's agents.
#[derive(Clone)]
pub struct Queue {
    pub(super) deployment: Deployment,
    pub(super) control_db: ControlDb,
}

/// A job as it stood when it was read.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct JobInfo {
    /// Its name.
    pub job: String,
    /// The command's name.
    pub kind: String,
    /// Where it stands.
    pub state: JobState,
    /// When it is or was due; after a failure, when it is tried again.
    pub run_at: Timestamp,
    /// When its first attempt began.
    pub started: Option<Timestamp>,
    /// When it ended.
    pub ended: Option<Timestamp>,
    /// Counts from 1.
    pub attempt: u32,
    /// The schedule that queued it.
    pub schedule: Option<String>,
    /// The further slots of that schedule that were missed, and that it stands in for.
    pub missed: u32,
    /// Why it failed, or why its last attempt did.
    #[serde(serialize_with = "as_message")]
    pub failure: Option<Error>,
    /// The command's own report, as `--json` prints it.
    #[serde(skip)]
    pub report: Option<serde_json::Value>,
}

fn as_message<S: serde::Serializer>(error: &Option<Error>, serializer: S) -> Result<S::Ok, S::Error> {
    error.as_ref().map(Error::to_string).serialize(serializer)
}

impl JobInfo {
    pub(super) fn of(job: Job) -> Self {
        Self {
            job: job.id,
            kind: job.spec.kind,
            state: job.state,
            run_at: timestamp(job.run_at),
            started: job.started.map(timestamp),
            ended: job.ended.map(timestamp),
            attempt: job.attempt,
            schedule: job.schedule,
            missed: job.missed,
            failure: job.failure.map(Into::into),
            report: job.report.and_then(|report| serde_json::from_str(&report).ok()),
        }
    }
}

impl Deployment {
    /// The queue that this deployment's [`Agent`](crate::Agent)s work from.
    pub fn queue(&self) -> Queue {
        Queue { deployment: self.clone(), control_db: self.control_db() }
    }
}

impl Queue {
    /// Where the agents' repository is, as [`Repository::open`] takes it, once one of them has registered it.
    pub async fn repository_location(&self) -> Result<Option<String>> {
        Ok(self
            .control_db
            .registration()
            .await?
            .map(|registration| registration.location + &registration.options))
    }

    /// Whether an agent is there to run a job.
    pub async fn has_agents(&self) -> Result<bool> {
        let (view, now) = self
            .control_db
            .with_retry(|| async { tokio::try_join!(self.control_db.view(), self.control_db.rough_now()) })
            .await?;
        Ok(view.agents.iter().any(|agent| agent.is_alive(now)))
    }

    /// Queues `work` to run as soon as its turn comes.
    pub async fn submit(&self, work: &Work) -> Result<JobInfo> {
        if work.restores_latest() {
            return Err(
                Error::usage("a queued restore needs a fixed point").with_hint("call Work::fix_point first")
            );
        }
        self.control_db.submit(work.spec(&self.deployment)?).await.map(JobInfo::of)
    }

    /// Reads one job.
    pub async fn job(&self, job: &str) -> Result<JobInfo> {
        self.control_db.job(job).await.map(JobInfo::of)
    }

    /// The last job that succeeded or failed: one for each schedule, and one for each kind of submitted job.
    pub async fn last_jobs(&self) -> Result<Vec<JobInfo>> {
        let mut last = self.control_db.last_submitted_jobs(SUBMITTED_JOBS_READ).await?;
        let mut kinds = std::collections::BTreeSet::new();
        last.retain(|job| kinds.insert(job.spec.kind.clone()));
        for schedule in self.control_db.with_retry(|| self.control_db.view()).await?.schedules {
            last.extend(self.control_db.last_job_of(&schedule.name).await?);
        }
        Ok(last.into_iter().map(JobInfo::of).collect())
    }

    /// Ends a queued job, or tells the agents to end a running one, and returns it as it then is.
    ///
    /// Given the agents' `repository`, this also marks a backup as abandoned there, so that even an agent
    /// that has missed the cancellation cannot publish it.
    pub async fn cancel(&self, job: &str, repository: Option<&Repository>) -> Result<JobInfo> {
        let job = self.control_db.cancel(job).await?;
        if let (Some(plan), Some(repository)) = (&job.plan, repository)
            && let Err(error) = repository.storage.abandon(&backup_of(plan)?).await
        {
            tracing::debug!(%error, "leaving it to the agents to abandon the backup");
        }
        Ok(JobInfo::of(job))
    }
}
