//! What the agents are doing, and how fresh the backups are.

use std::collections::BTreeMap;
use std::time::Duration;

use derive_setters::Setters;
use humantime::format_duration;
use jiff::Timestamp;
use serde::Serialize;
use tidemark_coord::{ControlDb, Lock, View, timestamp};
use tidemark_pipeline::identity::recognise;
use tidemark_storage::Recognition;

use super::coverage::{BackupList, Health};
use crate::{
    Coverage, Deployment, ErrorKind, JobInfo, Repository, Result, ScheduleInfo, Selection, StandbyInfo,
};

const ENDED_JOBS_SHOWN: i32 = 20;

/// The limits that [`Status::read`] checks.
#[derive(Clone, Debug, Default, Setters)]
#[setters(prefix = "with_", strip_option)]
#[non_exhaustive]
pub struct StatusOptions {
    /// The name of the deployment to judge. The default is the connected one, or else all that are not retired.
    pub deployment: Option<String>,
    /// What a backup must hold in order to count.
    pub selection: Selection,
    /// The limit on the age of the last good backup.
    pub max_age: Option<Duration>,
    /// The limit on the time since the last moment that can be restored.
    pub max_oplog_lag: Option<Duration>,
    /// The limit on the lag of each standby beyond its delay. With it, there must be a standby.
    pub max_standby_lag: Option<Duration>,
}

/// A deployment's agents and their work, and the freshness of a repository.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The present; on the deployment's clock, if there is one.
    pub time: Timestamp,
    /// Where the repository is.
    pub repository: Option<String>,
    /// The agents that are alive.
    pub agents: Vec<AgentInfo>,
    /// The locks that are held.
    pub locks: Vec<LockInfo>,
    /// The running ones, the queued ones, and then the last 20 that ended, newest first.
    pub jobs: Vec<JobInfo>,
    /// The schedules, sorted by name.
    pub schedules: Vec<ScheduleInfo>,
    /// Whether the agents are to save the oplog.
    pub follow: bool,
    /// One for each deployment and selection that has a good backup.
    pub coverage: Vec<Coverage>,
    /// When `coverage` was read from the repository. It is earlier than `time` if the agents read it.
    pub coverage_time: Option<Timestamp>,
    /// The age of the last good backup that holds the selection; of several deployments, the greatest.
    pub backup_age_seconds: Option<u64>,
    /// Likewise, the time since the last moment that can be restored.
    pub oplog_lag_seconds: Option<u64>,
    /// The standbys that have not been promoted.
    pub standbys: Vec<StandbyInfo>,
    /// What stands in the way of a restore, however fresh the backups are.
    pub alarms: Vec<String>,
    /// What may need action.
    pub warnings: Vec<String>,
    /// The limits that are exceeded. If any limit is set, the alarms are included.
    pub problems: Vec<String>,
    /// Warnings from the repository, which are later appended to `warnings`.
    #[serde(skip)]
    doubts: Vec<String>,
}

/// A live agent.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct AgentInfo {
    /// Its host's name and a random ending.
    pub id: String,
    /// Its process on that host.
    pub pid: u32,
    /// Its version of Tidemark.
    pub version: String,
    /// The only replica set that it reads, if it is bound to one member.
    pub replset: Option<String>,
    /// The time of its last heartbeat.
    pub seen: Timestamp,
}

/// A lock that is held, and how far its holder is in the current phase.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LockInfo {
    /// A replica set; or `$` and the name of a command that works only on the repository.
    pub replset: String,
    /// The holder.
    pub agent: String,
    /// `None` for oplog capture.
    pub job: Option<String>,
    /// The command's name.
    pub kind: String,
    /// Rises with every holder.
    pub epoch: u64,
    /// When it lapses unless it is renewed.
    pub expires: Timestamp,
    /// A few words, such as "copying".
    pub phase: String,
    /// Documents handled.
    pub documents: u64,
    /// Bytes handled.
    pub bytes: u64,
    /// An estimate of the bytes to go through, or 0 if there is none.
    pub total_bytes: u64,
}

impl Status {
    /// Reads either or both. Without `repository`, the agents' copy of its list stands in for it.
    pub async fn read(
        deployment: Option<&Deployment>,
        repository: Option<&Repository>,
        options: &StatusOptions,
    ) -> Result<Self> {
        let mut status = Self { time: Timestamp::now(), ..Self::default() };
        let mut agents_id = None;
        if let Some(deployment) = deployment {
            match status.add_agents(&deployment.control_db()).await {
                Err(error) if error.kind() == ErrorKind::Denied && repository.is_some() => {
                    status.warnings.push(format!("the agents are not shown: {error}"));
                }
                id => agents_id = id?,
            }
        }
        if let Some(repository) = repository {
            let (storage, timeline) = (&repository.storage, repository.storage.timeline().await?);
            let chosen = match (&options.deployment, deployment) {
                (Some(name), _) => vec![timeline.deployment_named(name)?],
                (None, None) => timeline.deployments().iter().filter(|known| !known.retired).collect(),
                (None, Some(live)) => {
                    match live.control_db().with_retry(|| recognise(storage, &timeline, &live.source)).await?
                    {
                        Recognition::Known(known) => vec![known],
                        Recognition::Forked(_) => Vec::new(),
                        Recognition::New => {
                            agents_id.and_then(|id| timeline.deployment(&id)).into_iter().collect()
                        }
                    }
                }
            };
            status
                .warnings
                .extend(timeline.damage().iter().map(|damage| format!("{damage}; run `tidemark verify`")));
            status.repository = Some(repository.location().into());
            status.set_health(Health::of(&timeline, chosen, storage.standbys().await?), status.time);
        } else if let Some(name) = &options.deployment {
            status.coverage.retain(|coverage| coverage.deployment == *name);
        }
        status.check_limits(options);
        status.check_standby_lag(options);
        Ok(status)
    }

    /// Returns the deployment's id as the agents know it, which a user with few rights cannot read.
    async fn add_agents(&mut self, control_db: &ControlDb) -> Result<Option<String>> {
        let (view, now, list) = control_db
            .with_retry(|| async {
                Ok((
                    control_db.view().await?,
                    control_db.rough_now().await?,
                    control_db.backups::<BackupList>().await?,
                ))
            })
            .await?;
        let ended = control_db.ended_jobs(ENDED_JOBS_SHOWN).await?;
        self.time = timestamp(now);
        self.locks = view.all_locks().filter(|lock| lock.is_held(now)).map(LockInfo::of).collect();
        let has_work = view.has_work();
        let View { registration, agents, follow_leases, mut jobs, schedules, follow, .. } = view;
        let alive = agents.into_iter().filter(|agent| agent.is_alive(now));
        self.warnings.extend(alive.clone().filter_map(|agent| {
            Some(format!("the agent {} cannot reach the repository: {}", agent.id, agent.store_failure?))
        }));
        self.agents.extend(alive.map(|agent| AgentInfo {
            id: agent.id,
            pid: agent.pid,
            version: agent.version,
            replset: agent.only,
            seen: timestamp(agent.seen),
        }));
        // A job can end between the two reads.
        jobs.retain(|job| ended.iter().all(|ended| ended.id != job.id));
        if self.agents.is_empty() && has_work {
            self.warnings
                .push("there is work, and no agent is alive; start one with `tidemark agent`".into());
        }
        self.jobs = jobs.into_iter().chain(ended).map(JobInfo::of).collect();
        self.schedules = schedules.into_iter().map(ScheduleInfo::of).collect();
        self.repository = registration.map(|registration| registration.location);
        self.follow = follow.is_some();
        for lease in follow_leases.values().filter(|_| self.follow) {
            let failure = lease.report.failure.as_ref();
            self.warnings.extend(failure.map(|failure| format!("oplog capture failed: {}", failure.message)));
        }
        let Some(list) = list else { return Ok(None) };
        self.set_health(list.health, timestamp(list.as_of));
        Ok(Some(list.deployment))
    }

    fn set_health(&mut self, Health { coverage, alarms, doubts, standbys }: Health, as_of: Timestamp) {
        self.standbys = standbys;
        (self.coverage, self.alarms, self.doubts, self.coverage_time) =
            (coverage, alarms, doubts, Some(as_of));
    }

    fn check_standby_lag(&mut self, options: &StatusOptions) {
        self.standbys
            .retain(|standby| options.deployment.as_ref().is_none_or(|name| *name == standby.deployment));
        let limit = options.max_standby_lag;
        if limit.is_some() && self.standbys.is_empty() {
            self.problems.push("there is no standby".into());
        }
        for standby in &mut self.standbys {
            standby.lag_seconds =
                (self.time.as_second() - i64::from(standby.point.seconds())).max(0).unsigned_abs();
            let late = Duration::from_secs(standby.lag_seconds.saturating_sub(standby.delay_seconds));
            let target = &standby.target;
            let findings = if limit.is_some() { &mut self.problems } else { &mut self.warnings };
            if let Some(failure) = &standby.failure {
                findings.push(format!("the standby on {target} has stopped: {failure}"));
            } else if !standby.loaded {
                findings.push(format!("the standby on {target} is not loaded yet"));
            } else if let Some(limit) = limit.filter(|&limit| late > limit) {
                let (late, limit) = (format_duration(late), format_duration(limit));
                findings.push(format!("the standby on {target} is {late} late, and the limit is {limit}"));
            }
        }
    }

    fn check_limits(&mut self, options: &StatusOptions) {
        let mut newest = BTreeMap::new();
        for coverage in self.coverage.iter().filter(|coverage| coverage.selection.covers(&options.selection))
        {
            let (time, until) = newest.entry(&coverage.deployment).or_insert((coverage.time, None));
            (*time, *until) = (coverage.time.max(*time), coverage.restorable_until.max(*until));
        }
        let since = |time: Timestamp| (self.time.as_second() - time.as_second()).max(0).unsigned_abs();
        let age = newest.values().map(|(time, _)| *time).min().map(since);
        let lag = newest.values().map(|(_, until)| *until).min().flatten().map(since);
        let advice = match newest.len() {
            0 if !self.coverage.is_empty() => {
                "; to check_limits partial backups, give their --include and --exclude"
            }
            0 | 1 => "",
            _ => "; that is the worst of several deployments, and --deployment picks one",
        };
        let limits = [
            (age, options.max_age, "the last good backup", "good backup"),
            (lag, options.max_oplog_lag, "the saved oplog's end", "backup with an oplog"),
        ];
        for (seconds, limit, subject, absent) in limits {
            match (seconds.map(Duration::from_secs), limit) {
                (Some(age), Some(limit)) if age > limit => self.problems.push(format!(
                    "{subject} is {} old, and the limit is {}{advice}",
                    format_duration(age),
                    format_duration(limit)
                )),
                (None, Some(_)) => {
                    self.problems.push(format!("there is no {absent} of {}{advice}", options.selection))
                }
                _ => {}
            }
        }
        self.warnings.append(&mut self.doubts);
        let has_limit = options.max_age.or(options.max_oplog_lag).is_some();
        if has_limit { &mut self.problems } else { &mut self.warnings }.extend_from_slice(&self.alarms);
        (self.backup_age_seconds, self.oplog_lag_seconds) = (age, lag);
    }
}

impl LockInfo {
    fn of(lock: &Lock) -> Self {
        Self {
            replset: lock.replset.clone(),
            agent: lock.agent.clone(),
            job: lock.run.as_ref().map(|run| run.job.clone()),
            kind: lock.kind.clone(),
            epoch: lock.epoch,
            expires: timestamp(lock.lapses()),
            phase: lock.progress.phase.clone(),
            documents: lock.progress.documents,
            bytes: lock.progress.bytes,
            total_bytes: lock.progress.total_bytes,
        }
    }
}
