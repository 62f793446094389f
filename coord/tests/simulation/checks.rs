//! The promises.

use std::collections::BTreeMap;

use tidemark_coord::{Job, JobState, Lane, Lock, LockKey, Plan, Style};
use tidemark_model::Point;

use crate::chaos::SLOT_MS;
use crate::process::Process;
use crate::work::{Running, is_unsafe};
use crate::world::{LEADER, Verdict, World};

fn require(holds: bool, violation: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(violation()) }
}

impl World {
    /// An epoch has one holder, and a lock changes hands only once it is free.
    pub fn check_lock_write(&self, stored: &Lock, written: &Lock) -> Verdict {
        let is_sound = if written.epoch == stored.epoch {
            written.agent == stored.agent && !stored.released
        } else {
            // An agent's idea of the server's time can run ahead by the drift of its own clock.
            let now = self.server_time().saturating_add_millis(self.shape.lease_ms as i64 / 100);
            written.epoch == stored.epoch + 1 && (self.clock_jumps || !stored.is_held(now))
        };
        require(is_sound, || {
            format!("two holders at {} ms: {written:?} was written over {stored:?}", self.now)
        })
    }

    pub fn check_job_write(&mut self, written: &Job) -> Verdict {
        let stored = &self.control_db.jobs[&written.id];
        require(written.epoch >= stored.epoch && !stored.state.has_ended(), || {
            format!("two holders at {} ms: {written:?} was written over {stored:?}", self.now)
        })?;
        if written.attempt > stored.attempt {
            self.count("retried");
        }
        Ok(())
    }

    /// No two processes that are awake work under one lock, and no restore runs beside a backup.
    /// A process that sleeps or wakes up late cannot know; what it may change is checked elsewhere.
    pub fn check_start(&self, index: usize, key: &LockKey, started: &Running) -> Verdict {
        require(!self.processes[index].tasks.contains_key(key), || format!("two tasks under {key:?}"))?;
        let is_awake = |process: &Process| process.is_alive && process.paused_until + 10 < self.now;
        let job_on_cluster = |task: &Running| {
            let job = &self.control_db.jobs[&task.run.as_ref()?.job];
            let goes_on = job.is_run(task.run.as_ref()) && !job.state.has_ended();
            (goes_on && job.spec.lock == LEADER).then_some(&job.id)
        };
        if self.clock_jumps || !is_awake(&self.processes[index]) {
            return Ok(());
        }
        let mine = job_on_cluster(started);
        let tasks =
            self.processes.iter().filter(|process| is_awake(process)).flat_map(|process| &process.tasks);
        for (other_key, other) in tasks.filter(|(_, other)| !other.is_stopping) {
            let overlaps = mine.is_some() && job_on_cluster(other).is_some_and(|other| Some(other) != mine);
            require(other_key != key && !overlaps, || {
                format!("two holders at {} ms: {:?} began beside {:?}", self.now, started.task, other.task)
            })?;
        }
        Ok(())
    }

    pub fn check_whole(&self, plan: &Plan, point: Point, names: &[String]) -> Verdict {
        let receipts: Vec<_> = names.iter().map(|name| &self.store.receipts[name]).collect();
        let is_whole = receipts.iter().map(|receipt| &receipt.set).eq(&self.sets)
            && receipts.iter().all(|receipt| {
                receipt.backup == plan.detail
                    && (receipt.copy_end..=receipt.saved_through).contains(&point)
                    && !is_unsafe(&receipt.set, point)
            });
        require(is_whole, || format!("the backup {} at {point} is not whole", plan.detail))
    }

    /// What a calm cluster has yet to do.
    pub fn unfinished(&self) -> Option<String> {
        let (view, now) = (&self.control_db.view, self.server_time());
        if view.follow.is_some() && !self.is_followed_evenly() {
            let holders: Vec<_> = view.follow_leases.values().map(|lock| &lock.agent).collect();
            return Some(format!("oplog capture is never spread evenly over all sets: {holders:?}"));
        }
        if self.has_stragglers() {
            return Some("the writes never cease".into());
        }
        if let Some(job) = view.jobs.first() {
            return Some(format!("a job never ends: {job:?}"));
        }
        if let Some(lock) = view.locks.values().find(|lock| lock.is_held(now)) {
            return Some(format!("a lock is never freed: {lock:?}"));
        }
        if view.schedules[0].due.is_some() || view.schedules[0].next <= now {
            return Some(format!("the schedule never catches up: {:?}", view.schedules[0]));
        }
        let alive = self.processes.iter().filter(|process| process.is_alive);
        let working = alive.flat_map(|process| process.tasks.values()).find(|task| task.run.is_some());
        working.map(|task| format!("a task never ends: {:?}", task.task))
    }

    /// Each set has one follower, and no agent has two more sets than another.
    fn is_followed_evenly(&self) -> bool {
        let (mut followers, mut loads) = (BTreeMap::<&str, usize>::new(), Vec::new());
        for process in self.processes.iter().filter(|process| process.is_alive) {
            let sets = process.tasks.keys().filter(|key| key.lane == Lane::Follow);
            sets.clone().for_each(|key| *followers.entry(&key.name).or_default() += 1);
            loads.extend(process.me.only.is_none().then(|| sets.count()));
        }
        loads.iter().max() <= loads.iter().min().map(|least| least + 1).as_ref()
            && followers.len() == self.sets.len()
            && followers.values().all(|&count| count == 1)
    }

    pub fn check_outcomes(&mut self) -> Verdict {
        let mut slots = Vec::new();
        for job in self.control_db.jobs.clone().values() {
            let effects = self.store.effects.get(&job.id).copied().unwrap_or(0);
            match job.spec.style {
                Style::PerSet => require(effects == u32::from(job.state == JobState::Succeeded), || {
                    format!("a backup was published {effects} times by {job:?}")
                })?,
                _ => require(effects <= 1, || format!("a restore began {effects} times: {job:?}"))?,
            }
            if job.failure.as_ref().is_some_and(|failure| failure.message.contains("cut short")) {
                self.count("restore cut short");
            }
            if job.state == JobState::Cancelled {
                self.count("cancelled");
            }
            if job.schedule.is_some() {
                slots.push(job.missed + 1);
                (0..job.missed).for_each(|_| self.count("missed slot"));
            }
        }
        let (first, next) = (self.control_db.first_slot.unwrap(), self.control_db.view.schedules[0].next);
        let passed = (next.timestamp_millis() - first.timestamp_millis()) / SLOT_MS;
        require(i64::from(slots.iter().sum::<u32>()) == passed, || {
            format!("{passed} slots passed, and jobs stand for {slots:?}")
        })
    }
}
