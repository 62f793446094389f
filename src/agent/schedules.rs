//! What a deployment's agents do periodically.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tidemark_coord::{Schedule, Style, timestamp};
use tidemark_model::Layout;

use super::Queue;
use super::work::{Work, decode, encode};
use crate::{CompactOptions, Consistency, DrillOptions, Error, FollowOptions, Moment, Repository, Result};

/// All of a deployment's periodic work, in a form that another deployment can take.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Schedules {
    /// By name.
    pub jobs: BTreeMap<String, ScheduledWork>,
    /// The options of oplog capture, if it is on.
    pub follow: Option<FollowOptions>,
}

/// A command and its times.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ScheduledWork {
    /// When it runs.
    pub cron: String,
    /// The IANA time zone that `cron` is read in.
    pub zone: String,
    /// What runs.
    pub work: Work,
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

impl Repository {
    /// The schedules that the agents last saved here. `deployment` is needed where several have some.
    pub async fn saved_schedules(&self, deployment: Option<&str>) -> Result<Schedules> {
        decode(&self.storage.saved_schedules(deployment).await?)
    }
}

impl Queue {
    /// Reads the schedules, and whether oplog capture is on.
    pub async fn schedules(&self) -> Result<Schedules> {
        let view = self.control_db.with_retry(|| self.control_db.view()).await?;
        let job = |Schedule { name, cron, zone, spec, .. }| {
            Ok((name, ScheduledWork { cron, zone, work: Work::of(&spec)? }))
        };
        Ok(Schedules {
            jobs: view.schedules.into_iter().map(job).collect::<Result<_>>()?,
            follow: view.follow.as_deref().map(decode).transpose()?,
        })
    }

    /// Adds or changes these schedules, once all are checked. With `remove_others`, what they do not
    /// name is removed, and oplog capture is turned off unless they have it. Returns the removed names.
    pub async fn apply(&self, wanted: &Schedules, remove_others: bool) -> Result<Vec<String>> {
        let follow = self.checked_follow(wanted.follow.as_ref())?;
        let mut checked = Vec::new();
        for (name, job) in &wanted.jobs {
            let schedule = self.checked(name, &job.cron, &job.zone, &job.work).await;
            checked.push(schedule.map_err(|error| error.context(name))?);
        }
        for schedule in &checked {
            self.control_db.put_schedule(schedule).await?;
        }
        if follow.is_some() || remove_others {
            self.control_db.set_follow(follow.as_deref()).await?;
        }
        let stored = self
            .control_db
            .with_retry(|| self.control_db.view())
            .await?
            .schedules
            .into_iter()
            .map(|schedule| schedule.name);
        let others: Vec<String> =
            stored.filter(|name| remove_others && !wanted.jobs.contains_key(name)).collect();
        for name in &others {
            self.control_db.remove_schedule(name).await?;
        }
        Ok(others)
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
        self.control_db.add_schedule(self.checked(name, cron, zone, work).await?).await.map(ScheduleInfo::of)
    }

    /// Refuses now what would fail in every run.
    async fn checked(&self, name: &str, cron: &str, zone: &str, work: &Work) -> Result<Schedule> {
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
            if !self.has_oplog() && options.consistency != Some(Consistency::None) {
                return Err(Error::refused("a standalone server has neither an oplog nor snapshot reads")
                    .with_hint("leave out --consistency, or restart it as a replica set of one member"));
            }
            tidemark_storage::checked_label(options.label.as_deref())?;
        }
        if let Work::Copy(options) = &work {
            tidemark_storage::check_location(&options.to)?;
        }
        if let Work::Compact(CompactOptions { to: Some(Moment::At(_) | Moment::Second(_)), .. })
        | Work::Drill(DrillOptions { to: Some(Moment::At(_) | Moment::Second(_)), .. }) = work
        {
            return Err(Error::usage("--to names one fixed moment, also if it is written with \"ago\"")
                .with_hint("leave it out, and each run takes the latest"));
        }
        let spec = work.spec(&self.deployment)?;
        if spec.style == Style::Once {
            return Err(Error::usage("a restore, an undo or a rewind cannot be scheduled")
                .with_hint("`tidemark submit` runs one; schedule `drill` to test restores"));
        }
        let now = self.control_db.with_retry(|| self.control_db.now()).await?;
        Schedule::new(name, cron, zone, spec, now)
    }

    /// Jobs that the schedule has already queued stay.
    pub async fn remove_schedule(&self, name: &str) -> Result<()> {
        self.control_db.remove_schedule(name).await
    }

    /// Has the agents save the oplog without a pause, or with `None` stop that.
    pub async fn set_follow(&self, options: Option<&FollowOptions>) -> Result<()> {
        self.control_db.set_follow(self.checked_follow(options)?.as_deref()).await
    }

    fn checked_follow(&self, options: Option<&FollowOptions>) -> Result<Option<String>> {
        if options.is_some() && !self.has_oplog() {
            return Err(Error::refused("a standalone server has no oplog")
                .with_hint("restart it as a replica set of one member, with --replSet"));
        }
        if options.is_some_and(|options| options.once || options.interval == Duration::ZERO) {
            return Err(Error::usage("the agents follow without an end, at an interval above zero"));
        }
        options.map(encode).transpose()
    }

    fn has_oplog(&self) -> bool {
        self.deployment.connection.layout() != Layout::Standalone
    }
}
