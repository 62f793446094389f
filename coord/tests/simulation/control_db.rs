//! The control collections, as MongoDB keeps them.

use std::collections::BTreeMap;
use std::rc::Rc;

use bson::DateTime;
use tidemark_coord::{Job, JobState, Lane, Lock, LockKey, Presence, Run, Schedule, View, Write};

use crate::world::{Flaw, Verdict, World};

const START_MS: i64 = 1_800_000_000_000;
/// Signs of life reach the view this often at most, which keeps large clusters cheap to simulate.
const PRESENCE_DELAY_MS: u64 = 200;

#[derive(Default)]
pub struct ControlDb {
    pub view: Rc<View>,
    pub jobs: BTreeMap<String, Job>,
    /// What each epoch of each lock was taken for.
    pub runs: BTreeMap<(LockKey, u64), Run>,
    pub first_slot: Option<DateTime>,
    pub skew_ms: i64,
    pub down_until: u64,
    /// What a deposed primary still answers, and until when.
    pub deposed: Option<(Rc<View>, u64)>,
    agents: BTreeMap<String, Presence>,
    agents_shown: u64,
}

impl ControlDb {
    pub fn edit(&mut self) -> &mut View {
        Rc::make_mut(&mut self.view)
    }

    pub fn put_job(&mut self, job: Job) {
        self.jobs.insert(job.id.clone(), job);
        let mut jobs: Vec<_> = self.jobs.values().filter(|job| !job.state.has_ended()).cloned().collect();
        jobs.sort_by_key(|job| (job.state != JobState::Running, job.run_at));
        self.edit().jobs = jobs;
    }
}

impl World {
    pub fn server_time(&self) -> DateTime {
        DateTime::from_millis(START_MS + self.now as i64 + self.control_db.skew_ms)
    }

    pub fn announce(&mut self, me: &Presence) {
        self.control_db.agents.insert(me.id.clone(), Presence { seen: self.server_time(), ..me.clone() });
        if self.now >= self.control_db.agents_shown + PRESENCE_DELAY_MS {
            self.control_db.agents_shown = self.now;
            self.control_db.edit().agents = self.control_db.agents.values().cloned().collect();
        }
    }

    pub fn arrive(&mut self, sender: usize, write: Write) -> Verdict {
        match write {
            Write::Lock(lock) => self.write_lock(lock),
            Write::Job(job) if self.fits(self.control_db.jobs[&job.id].revision, job.revision) => {
                self.check_job_write(&job)?;
                self.control_db.put_job(job);
                Ok(())
            }
            Write::Job(_) => Ok(()),
            Write::Schedule(schedule) => {
                self.write_schedule(schedule);
                Ok(())
            }
            Write::Enqueue(mut job, schedule) => {
                if self.has(Flaw::SlotJobsNamedByAgent) {
                    job.id += &sender.to_string();
                }
                if !self.control_db.jobs.contains_key(&job.id) {
                    self.control_db.put_job(job);
                }
                // The two writes are not atomic.
                if !self.mishap(0.2) {
                    self.write_schedule(schedule);
                }
                Ok(())
            }
        }
    }

    fn fits(&mut self, stored: u64, written: u64) -> bool {
        let fits = written == stored + 1 || self.has(Flaw::WritesIgnoreRevision);
        if !fits {
            self.count("fenced write");
        }
        fits
    }

    fn write_lock(&mut self, lock: Lock) -> Verdict {
        let stored = self.control_db.view.lock(lock.lane(), &lock.replset).cloned();
        let is_takeover = stored.as_ref().is_some_and(|stored| !stored.released && stored.epoch < lock.epoch);
        if !self.fits(stored.as_ref().map_or(0, |stored| stored.revision), lock.revision)
            || (is_takeover && self.has(Flaw::NobodyTakesOver))
        {
            return Ok(());
        }
        if let Some(stored) = &stored {
            self.check_lock_write(stored, &lock)?;
        }
        if is_takeover {
            self.count("takeover");
        }
        self.control_db.runs.extend(lock.run.clone().map(|run| ((lock.key(), lock.epoch), run)));
        let lock = Lock { renewed: self.server_time(), ..lock };
        let view = self.control_db.edit();
        let locks = if lock.lane() == Lane::Jobs { &mut view.locks } else { &mut view.follow_leases };
        locks.insert(lock.replset.clone(), lock);
        Ok(())
    }

    fn write_schedule(&mut self, schedule: Schedule) {
        if self.fits(self.control_db.view.schedules[0].revision, schedule.revision) {
            self.control_db.edit().schedules[0] = schedule;
        }
    }
}
