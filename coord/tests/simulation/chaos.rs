//! What goes wrong, and what users ask for meanwhile.

use std::rc::Rc;

use tidemark_coord::{Job, Schedule, Spec, Style};

use crate::world::{Event, LEADER, World};

pub const SLOT_MS: i64 = 10_000;

fn spec(kind: &str, style: Style, lock: &str) -> Spec {
    Spec {
        kind: kind.into(),
        style,
        lock: lock.into(),
        reads_members: style == Style::PerSet,
        detail: String::new(),
    }
}

impl World {
    pub fn begin_storm(&mut self) {
        (0..self.shape.agents).for_each(|_| self.spawn());
        let backup = spec("backup", Style::PerSet, LEADER);
        self.control_db.put_job(Job::new("first".into(), backup.clone(), self.server_time()));
        let periodic = if self.sets.len() < 10 && self.chance(0.5) {
            backup
        } else {
            spec("prune", Style::Repeatable, "prune")
        };
        let schedule = Schedule::new("often", "*/10 * * * * *", "UTC", periodic, self.server_time()).unwrap();
        self.control_db.first_slot = Some(schedule.next);
        self.control_db.edit().schedules.push(schedule);
        if self.sets.len() > 10 || self.chance(0.5) {
            self.control_db.edit().follow = Some(String::new());
        }
        self.soon(0..2000, Event::Fault);
        self.soon(0..5000, Event::User);
    }

    pub fn act_as_user(&mut self) {
        if !self.is_stormy() {
            return;
        }
        let (id, now) = (format!("job{}", self.next_serial()), self.server_time());
        match self.pick(0..7) {
            0 | 1 => self.control_db.put_job(Job::new(id, spec("backup", Style::PerSet, LEADER), now)),
            2 | 3 => self.control_db.put_job(Job::new(id, spec("restore", Style::Once, LEADER), now)),
            4 => self.control_db.put_job(Job::new(id, spec("verify", Style::Repeatable, "verify"), now)),
            _ => self.cancel_a_job(),
        }
        self.soon(0..10_000, Event::User);
    }

    /// The first job of a large cluster is spared, so that its one run has a backup to check.
    fn cancel_a_job(&mut self) {
        let first = self.control_db.view.jobs.first().filter(|job| self.sets.len() < 50 || job.id != "first");
        if let Some(job) = first.and_then(|job| job.cancel(self.server_time())) {
            self.control_db.put_job(job);
        }
    }

    pub fn strike(&mut self) {
        if !self.is_stormy() {
            return;
        }
        let (now, lease) = (self.now, self.shape.lease_ms);
        let (index, until) = (self.victim(), now + self.pick(0..lease * 3));
        let kind = if self.chance(0.1) { 5 } else { self.pick(0..5) };
        let process = &mut self.processes[index];
        let (fault, is_gone) = match kind {
            _ if !process.is_alive || process.is_leaving => ("miss", false),
            0 => {
                process.is_alive = false;
                ("crash", true)
            }
            1 => {
                process.is_leaving = true;
                process.agent.leave();
                ("hand-over", true)
            }
            2 | 3 => {
                process.paused_until = process.paused_until.max(until);
                ("pause", false)
            }
            4 => {
                process.cut_off_until = until;
                ("partition", false)
            }
            _ => {
                self.control_db.down_until = now + self.pick(0..lease * 3 / 2);
                self.control_db.deposed =
                    Some((Rc::clone(&self.control_db.view), self.control_db.down_until + lease / 2));
                if self.clock_jumps {
                    self.control_db.skew_ms += self.pick(0..lease * 2) as i64 - lease as i64;
                }
                ("failover", false)
            }
        };
        self.count(fault);
        // The hardest case for a cancel is a leader that sleeps through it.
        if fault == "pause" && self.chance(0.3) {
            self.cancel_a_job();
        }
        if is_gone {
            self.soon(0..lease * 2, Event::Spawn);
        }
        let gap = 6000 / (1 + self.shape.agents as u64 / 20);
        self.soon(0..gap, Event::Fault);
    }

    /// Most often a process in the middle of something, and best of all one about to publish.
    fn victim(&mut self) -> usize {
        let with = |wanted: fn(&str) -> bool| {
            let processes = self.processes.iter().enumerate().filter(|(_, process)| process.is_alive);
            let busy =
                processes.filter(|(_, process)| process.tasks.values().any(|task| wanted(task.task.name())));
            busy.map(|(index, _)| index).collect::<Vec<_>>()
        };
        let (publishing, busy) = (with(|task| task == "publish"), with(|task| task != "follow"));
        match publishing.first() {
            Some(&index) => index,
            None if !busy.is_empty() && self.chance(0.7) => busy[self.pick(0..busy.len() as u64) as usize],
            None => self.pick(0..self.processes.len() as u64) as usize,
        }
    }
}
