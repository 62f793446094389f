//! Asking a deployment's agents for work, now or periodically.

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use tidemark_cluster::Topology;
use tidemark_cluster::target::blame_majority;
use tidemark_coord::{Hub, Job, Schedule, Style, timestamp};

use super::work::{Work, encode};
use super::worker::backup_of;
use crate::{
    CompactOptions, Consistency, Deployment, DrillOptions, Error, FollowOptions, JobState, Moment,
    Repository, Result,
};

/// The jobs and schedules of one deployment's agents.
#[derive(Clone)]
pub struct Queue {
    deployment: Deployment,
    pub(super) hub: Hub,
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

/// Periodic work.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ScheduleInfo {
    /// Its name.
    pub name: String,
    /// When it runs.
    pub cron: String,
    /// The time zone that `cron` is read in.
    pub zone: String,
    /// The command's name.
    pub kind: String,
    /// The command's options.
    pub options: serde_json::Value,
    /// Its next slot. One in the past is waiting for an agent, or for the job before it.
    pub next: Timestamp,
}

impl ScheduleInfo {
    pub(super) fn of(schedule: Schedule) -> Self {
        let work: serde_json::Value = serde_json::from_str(&schedule.spec.detail).unwrap_or_default();
        Self {
            name: schedule.name,
            cron: schedule.cron,
            zone: schedule.zone,
            options: work[&schedule.spec.kind].clone(),
            kind: schedule.spec.kind,
            next: timestamp(schedule.next),
        }
    }
}

impl Deployment {
    /// The queue that this deployment's [`Agent`](crate::Agent)s work from.
    pub fn queue(&self) -> Queue {
        Queue { deployment: self.clone(), hub: self.hub() }
    }
}

impl Queue {
    /// Where the agents' repository is, as [`Repository::open`] takes it, once one of them has registered it.
    pub async fn repository_location(&self) -> Result<Option<String>> {
        Ok(self.hub.registration().await?.map(|registration| registration.location + &registration.options))
    }

    /// Whether an agent is there to run a job.
    pub async fn has_agents(&self) -> Result<bool> {
        let (view, now) =
            self.hub.patiently(|| async { tokio::try_join!(self.hub.view(), self.hub.rough_now()) }).await?;
        Ok(view.agents.iter().any(|agent| agent.is_alive(now)))
    }

    /// Queues `work` to run as soon as its turn comes.
    pub async fn submit(&self, work: &Work) -> Result<JobInfo> {
        if work.restores_latest() {
            return Err(
                Error::usage("a queued restore needs a fixed point").with_hint("call Work::fix_point first")
            );
        }
        match self.hub.submit(work.spec(&self.deployment)?).await {
            Ok(job) => Ok(JobInfo::of(job)),
            Err(error) => Err(blame_majority(&self.deployment.connection, error).await),
        }
    }

    /// Reads one job.
    pub async fn job(&self, job: &str) -> Result<JobInfo> {
        self.hub.job(job).await.map(JobInfo::of)
    }

    /// Ends a queued job, or tells the agents to end a running one, and returns it as it then is.
    ///
    /// Given the agents' `repository`, this also bars a backup there, which even an agent that has
    /// not heard of it then cannot publish.
    pub async fn cancel(&self, job: &str, repository: Option<&Repository>) -> Result<JobInfo> {
        let job = self.hub.cancel(job).await?;
        if let (Some(plan), Some(repository)) = (&job.plan, repository)
            && let Err(error) = repository.storage.abandon(&backup_of(plan)?).await
        {
            tracing::debug!(%error, "leaving it to the agents to abandon the backup");
        }
        Ok(JobInfo::of(job))
    }

    /// Runs `work` at the times of `cron` in the IANA time zone `zone`.
    ///
    /// A backup that names no consistency gets the strongest of the deployment's layout, and fails
    /// where a one-shot would settle for less.
    pub async fn add_schedule(
        &self,
        name: &str,
        cron: &str,
        zone: &str,
        work: &Work,
    ) -> Result<ScheduleInfo> {
        let mut work = work.clone();
        if let Work::Backup(options) = &mut work {
            if options.resume {
                return Err(Error::usage("a scheduled backup cannot have --resume")
                    .with_hint("leave it out: agents continue an interrupted backup by themselves"));
            }
            options.consistency.get_or_insert(if self.has_oplog() {
                Consistency::Oplog
            } else {
                Consistency::None
            });
        }
        if let Work::Compact(CompactOptions { to: Some(Moment::At(_) | Moment::Second(_)), .. })
        | Work::Drill(DrillOptions { to: Some(Moment::At(_) | Moment::Second(_)), .. }) = work
        {
            return Err(Error::usage("--to names one fixed moment, also if it is written with \"ago\"")
                .with_hint("leave it out, and each run takes the latest"));
        }
        let spec = work.spec(&self.deployment)?;
        if spec.style == Style::Once {
            return Err(Error::usage("a restore cannot be scheduled")
                .with_hint("`tidemark submit restore` runs one; schedule `drill` to test restores"));
        }
        let now = self.hub.patiently(|| self.hub.now()).await?;
        self.hub.add_schedule(Schedule::new(name, cron, zone, spec, now)?).await.map(ScheduleInfo::of)
    }

    /// Jobs that the schedule has already queued stay.
    pub async fn remove_schedule(&self, name: &str) -> Result<()> {
        self.hub.remove_schedule(name).await
    }

    /// Has the agents save the oplog without a pause, or with `None` stop that.
    pub async fn set_follow(&self, options: Option<&FollowOptions>) -> Result<()> {
        if options.is_some() && !self.has_oplog() {
            return Err(Error::refused("a standalone server has no oplog")
                .with_hint("restart it as a replica set of one member, with --replSet"));
        }
        if options.is_some_and(|options| options.once || options.interval == Duration::ZERO) {
            return Err(Error::usage("the agents follow without an end, at an interval above zero"));
        }
        self.hub.set_follow(options.map(encode).transpose()?.as_deref()).await
    }

    fn has_oplog(&self) -> bool {
        self.deployment.connection.layout() != Topology::Standalone
    }
}
