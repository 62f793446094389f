//! Tasks, and the repository that they write to. No lease fences it.

use std::collections::BTreeMap;

use tidemark_coord::{Done, Failure, Finding, LockKey, Plan, Proposal, Run, Style, Task, TaskEvent};
use tidemark_model::{Error, Point};

use crate::world::{Event, Flaw, LEADER, Local, Verdict, World};

pub struct Running {
    pub task: Task,
    pub epoch: u64,
    pub run: Option<Run>,
    pub is_stopping: bool,
    serial: u64,
    copy_end: Option<Point>,
    candidate: Option<Point>,
}

/// One set's finished copy.
pub struct Receipt {
    pub backup: String,
    pub set: String,
    pub copy_end: Point,
    pub saved_through: Point,
}

#[derive(Default)]
pub struct Store {
    pub receipts: BTreeMap<String, Receipt>,
    /// Each backup's outcome key: whether it was published or abandoned.
    pub outcomes: BTreeMap<String, bool>,
    /// How often each job has published a backup, or begun a restore.
    pub effects: BTreeMap<String, u32>,
}

/// Stands for a point inside a cluster-wide DDL operation.
pub fn is_unsafe(set: &str, point: Point) -> bool {
    matches!((set, point.seconds() % 7), (LEADER, 0) | ("shard0", 1 | 2) | ("shard1", 3))
}

impl World {
    pub fn start(&mut self, index: usize, key: LockKey, epoch: u64, task: Task) -> Verdict {
        let run = self.control_db.runs.get(&(key.clone(), epoch)).cloned();
        let duration = match &task {
            Task::Copy { .. } | Task::Run(_) => 100..4000,
            Task::Follow { .. } => 1000..60_000,
            Task::Publish { .. } => 1..1500,
            _ => 1..400,
        };
        if let (Task::Run(spec), Some(run)) = (&task, &run)
            && spec.style == Style::Once
        {
            *self.store.effects.entry(run.job.clone()).or_default() += 1;
        }
        let serial = self.next_serial();
        let running =
            Running { task, epoch, run, is_stopping: false, serial, copy_end: None, candidate: None };
        self.check_start(index, &key, &running)?;
        self.processes[index].tasks.insert(key.clone(), running);
        self.soon(duration, Event::At(index, Local::Work(key, serial)));
        Ok(())
    }

    pub fn ask(&mut self, index: usize, key: LockKey, candidate: Point) {
        if let Some(running) = self.processes[index].tasks.get_mut(&key) {
            running.candidate = Some(candidate);
            let serial = running.serial;
            self.soon(1..200, Event::At(index, Local::Work(key, serial)));
        }
    }

    pub fn stop(&mut self, index: usize, key: LockKey) {
        if let Some(running) = self.processes[index].tasks.get_mut(&key) {
            running.is_stopping = true;
            let serial = running.serial;
            self.soon(1..200, Event::At(index, Local::Work(key, serial)));
        }
    }

    pub fn work(&mut self, index: usize, key: LockKey, serial: u64) -> Verdict {
        let Some(running) = self.processes[index].tasks.get(&key).filter(|task| task.serial == serial) else {
            return Ok(());
        };
        let (task, run, epoch, is_stopping) =
            (running.task.clone(), running.run.clone(), running.epoch, running.is_stopping);
        if self.control_db.view.lock(key.lane, &key.name).is_some_and(|lock| lock.epoch > epoch) {
            self.count("late task");
        }
        let job = run.map(|run| run.job).unwrap_or_default();
        let failed = |text| Err(Failure::from(Error::failed(text)));
        let found = || Ok(Done::Found(Finding { report: String::new(), failure: None }));
        let failure_rate = 0.1 / self.sets.len() as f64;
        let outcome = match task {
            // A request to the store that is under way goes through, told to stop or not.
            Task::Publish { plan, point, receipts } => {
                let outcome = self.store.outcomes.get(&plan.detail).copied();
                if outcome.is_none() || (outcome == Some(false) && self.has(Flaw::PublishesOverAnOutcome)) {
                    self.check_whole(&plan, point, &receipts)?;
                    self.store.outcomes.insert(plan.detail.clone(), true);
                    *self.store.effects.entry(job).or_default() += 1;
                    self.count("published");
                }
                if self.store.outcomes[&plan.detail] && !self.mishap(0.1) {
                    found()
                } else {
                    failed("publish")
                }
            }
            Task::Abandon(plan) if *self.store.outcomes.entry(plan.detail.clone()).or_insert(false) => {
                found()
            }
            Task::Abandon(_) => Ok(Done::Nothing),
            _ if is_stopping => failed("interrupted"),
            _ if self.mishap(failure_rate) => failed("the store is away"),
            Task::Run(_) => found(),
            Task::Plan { .. } => {
                Ok(Done::Planned(Plan { shards: self.sets[1..].to_vec(), detail: serial.to_string() }))
            }
            Task::Copy { plan, .. } => {
                let event = self.propose(index, key, plan);
                self.hear(index, event);
                return Ok(());
            }
            Task::Follow { .. } => return Ok(()),
        };
        self.processes[index].tasks.remove(&key);
        self.hear(index, TaskEvent::Ended(key, outcome));
        Ok(())
    }

    fn propose(&mut self, index: usize, key: LockKey, plan: Plan) -> TaskEvent {
        let present = Point::new((self.now / 100 + self.pick(0..20)) as u32, 0);
        let name = self.next_serial().to_string();
        let running = self.processes[index].tasks.get_mut(&key).unwrap();
        let copy_end = *running.copy_end.get_or_insert(present);
        let Some(candidate) = running.candidate.take() else {
            return TaskEvent::Proposed(key, Proposal::copied(copy_end), None);
        };
        if is_unsafe(&key.name, candidate) {
            self.count("later point");
            return TaskEvent::Proposed(
                key,
                Proposal::answered(candidate, Point::new(candidate.seconds() + 1, 0)),
                None,
            );
        }
        let saved_through = if self.has(Flaw::ConfirmsWithoutSaving) { copy_end } else { candidate };
        let receipt = Receipt { backup: plan.detail, set: key.name.clone(), copy_end, saved_through };
        self.store.receipts.insert(name.clone(), receipt);
        TaskEvent::Proposed(key, Proposal::answered(candidate, candidate), Some(name))
    }
}
