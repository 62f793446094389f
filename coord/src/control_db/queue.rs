//! Users' operations on the queue. Each is idempotent, and is retried through an election.

use bson::{doc, serialize_to_document};
use tidemark_model::{Error, ErrorKind, Result};

use super::{ControlDb, JOBS, SCHEDULES};
use crate::{Job, Schedule, Spec, Write, unique_name};

impl ControlDb {
    pub async fn submit(&self, spec: Spec) -> Result<Job> {
        let job = Job::new(unique_name(&spec.kind), spec, self.with_retry(|| self.now()).await?);
        let document = serialize_to_document(&job)?;
        self.with_retry(|| self.insert(JOBS, document.clone())).await?;
        Ok(job)
    }

    pub async fn job(&self, id: &str) -> Result<Job> {
        self.with_retry(|| self.find_by_id(JOBS, id)).await?.ok_or_else(|| {
            Error::new(ErrorKind::NotFound, format!("there is no job {id:?}"))
                .with_hint("`tidemark status` lists the jobs; those that ended 30 days ago are gone")
        })
    }

    /// The jobs that ended last, newest first.
    pub async fn ended_jobs(&self, limit: i32) -> Result<Vec<Job>> {
        let query =
            doc! { "filter": { "ended": { "$type": "date" } }, "sort": { "ended": -1 }, "limit": limit };
        self.with_retry(|| self.find(JOBS, query.clone())).await
    }

    /// The last job of `schedule` that succeeded or failed.
    pub async fn last_job_of(&self, schedule: &str) -> Result<Option<Job>> {
        let filter = doc! { "schedule": schedule, "state": { "$in": ["succeeded", "failed"] } };
        let query = doc! { "filter": filter, "sort": { "ended": -1 }, "limit": 1 };
        Ok(self.with_retry(|| self.find(JOBS, query.clone())).await?.pop())
    }

    /// The last jobs of no schedule that succeeded or failed, newest first.
    pub async fn last_submitted_jobs(&self, limit: i32) -> Result<Vec<Job>> {
        let filter = doc! { "schedule": null, "state": { "$in": ["succeeded", "failed"] } };
        let query = doc! { "filter": filter, "sort": { "ended": -1 }, "limit": limit };
        self.with_retry(|| self.find(JOBS, query.clone())).await
    }

    /// Ends a queued job, or tells a running one's leader to. Returns the job as it then is.
    pub async fn cancel(&self, id: &str) -> Result<Job> {
        loop {
            let job = self.job(id).await?;
            let Some(cancelled) = job.cancel(self.with_retry(|| self.now()).await?) else { return Ok(job) };
            let write = Write::Job(cancelled);
            self.with_retry(|| self.write(&write)).await?;
        }
    }

    /// Adding a schedule that already exists with the same settings changes nothing.
    pub async fn add_schedule(&self, schedule: Schedule) -> Result<Schedule> {
        let document = serialize_to_document(&schedule)?;
        self.with_retry(|| self.insert(SCHEDULES, document.clone())).await?;
        let stored: Option<Schedule> = self.with_retry(|| self.find_by_id(SCHEDULES, &schedule.name)).await?;
        stored.filter(|stored| stored.is_like(&schedule)).ok_or_else(|| {
            Error::refused(format!("another schedule is named {}", schedule.name)).with_hint(format!(
                "choose another name, or first run `tidemark schedule remove {}`",
                schedule.name
            ))
        })
    }

    /// Adds the schedule, or changes the one of its name. A slot that is due still runs.
    pub async fn put_schedule(&self, schedule: &Schedule) -> Result<()> {
        let document = serialize_to_document(schedule)?;
        loop {
            match self.with_retry(|| self.find_by_id::<Schedule>(SCHEDULES, &schedule.name)).await? {
                Some(stored) if stored.is_like(schedule) => return Ok(()),
                Some(Schedule { revision, due, .. }) => {
                    let write = Write::Schedule(Schedule { revision: revision + 1, due, ..schedule.clone() });
                    self.with_retry(|| self.write(&write)).await?
                }
                None => self.with_retry(|| self.insert(SCHEDULES, document.clone())).await?,
            };
        }
    }

    /// Jobs that it has already put in the queue stay.
    pub async fn remove_schedule(&self, name: &str) -> Result<()> {
        let stored: Option<bson::Document> = self.with_retry(|| self.find_by_id(SCHEDULES, name)).await?;
        if stored.is_none() {
            return Err(Error::new(ErrorKind::NotFound, format!("there is no schedule {name:?}"))
                .with_hint("`tidemark schedule list` shows the names"));
        }
        self.commit(|| self.delete(SCHEDULES, name)).await.map(drop)
    }
}
