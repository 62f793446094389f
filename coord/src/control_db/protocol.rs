//! What an agent asks of the control database in every round: its view, its writes and the time.

use std::collections::BTreeMap;

use bson::{DateTime, Document, doc, rawdoc, serialize_to_document};
use tidemark_model::Result;

use super::{AGENTS, ControlDb, FOLLOW_LEASES, JOBS, LOCKS, SCHEDULES, SETTINGS};
use crate::{Lane, Lock, Presence, Schedule, View, Write};

/// Jobs further back in the queue are seen once they move up.
const JOBS_IN_VIEW_MAX: i32 = 1000;

impl ControlDb {
    /// Reads once, with no retry.
    pub async fn view(&self) -> Result<View> {
        let unfinished = doc! {
            "filter": { "state": { "$in": ["running", "queued"] } },
            "sort": { "state": -1, "run_at": 1 },
            "limit": JOBS_IN_VIEW_MAX,
        };
        // One after another, so that an agent needs one connection. The locks come before the jobs,
        // so a job is never older than the lock that names it.
        let locks = self.locks(LOCKS).await?;
        let follow_leases = self.locks(FOLLOW_LEASES).await?;
        let jobs = self.find(JOBS, unfinished).await?;
        let schedules = self.find(SCHEDULES, doc! { "sort": { "_id": 1 } }).await?;
        let agents = self.find(AGENTS, doc! {}).await?;
        let (registration, follow) = self.settings().await?;
        Ok(View { registration, agents, locks, follow_leases, jobs, schedules, follow })
    }

    async fn locks(&self, collection: &str) -> Result<BTreeMap<String, Lock>> {
        let locks: Vec<Lock> = self.find(collection, doc! {}).await?;
        Ok(locks.into_iter().map(|lock| (lock.replset.clone(), lock)).collect())
    }

    /// Writes once, with no retry. `false` means that another write came first.
    pub async fn write(&self, write: &Write) -> Result<bool> {
        match write {
            Write::Lock(lock) => {
                let collection = if lock.lane() == Lane::Jobs { LOCKS } else { FOLLOW_LEASES };
                let mut fields = serialize_to_document(lock)?;
                fields.remove("renewed");
                let update = doc! { "$set": fields, "$currentDate": { "renewed": true } };
                self.update(collection, before(&lock.replset, lock.revision), update, lock.revision == 1)
                    .await
            }
            Write::Job(job) => {
                self.update(JOBS, before(&job.id, job.revision), serialize_to_document(job)?, false).await
            }
            Write::Schedule(schedule) => self.write_schedule(schedule).await,
            Write::Enqueue(job, schedule) => {
                self.insert(JOBS, serialize_to_document(job)?).await?;
                self.write_schedule(schedule).await
            }
        }
    }

    async fn write_schedule(&self, schedule: &Schedule) -> Result<bool> {
        let filter = before(&schedule.name, schedule.revision);
        self.update(SCHEDULES, filter, serialize_to_document(schedule)?, false).await
    }

    /// Writes the agent's heartbeat, and returns the server's time.
    pub(crate) async fn announce(&self, me: &Presence) -> Result<DateTime> {
        let mut fields = serialize_to_document(me)?;
        fields.remove("_id");
        fields.remove("seen");
        self.stamp(AGENTS, &me.id, fields).await
    }

    /// Records why the agent cannot reach its repository, or that it can. `false` if it is not listed.
    pub async fn report_store(&self, agent: &str, failure: Option<&str>) -> Result<bool> {
        self.update(AGENTS, doc! { "_id": agent }, doc! { "$set": { "store_failure": failure } }, false).await
    }

    pub(crate) async fn withdraw(&self, me: &Presence) -> Result<()> {
        self.delete(AGENTS, &me.id).await.map(drop)
    }

    /// The clock that leases run on. Reading it is a write.
    pub async fn now(&self) -> Result<DateTime> {
        self.stamp(SETTINGS, "clock", doc! { "purpose": "to read the time" }).await
    }

    /// The time without a write. Through mongos it is that router's, so it is only for showing.
    pub async fn rough_now(&self) -> Result<DateTime> {
        Ok(self.connection.command("admin", rawdoc! { "hello": 1 }).await?.get_datetime("localTime")?)
    }
}

/// Matches the document `id` only at the revision before `revision`.
fn before(id: &str, revision: u64) -> Document {
    doc! { "_id": id, "revision": revision as i64 - 1 }
}
