//! An agent's process: the loop around its decisions, its own clock, and its line to the control database.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use bson::DateTime;
use tidemark_coord::{Agent, Clocks, Command, Fitness, LockKey, Presence, TaskEvent, View};

use crate::work::Running;
use crate::world::{Event, Flaw, Local, Verdict, World};

pub struct Process {
    pub me: Presence,
    pub agent: Agent,
    pub tasks: BTreeMap<LockKey, Running>,
    pub is_alive: bool,
    pub is_leaving: bool,
    pub paused_until: u64,
    pub cut_off_until: u64,
    /// Its steady clock's ticks in a thousand true ones.
    rate: u64,
    /// How wrong its wall clock is.
    skew_ms: i64,
    announced: Option<(DateTime, Duration)>,
    /// The number of its rest, if it is between two rounds.
    resting: Option<u64>,
    has_event: bool,
    alarm: Option<Duration>,
}

impl Process {
    fn local(&self, now: u64) -> Duration {
        Duration::from_micros(now * self.rate)
    }
}

impl World {
    pub fn spawn(&mut self) {
        let index = self.processes.len();
        // Agents that are bound to one member come beside those that are not.
        let is_bound = self.processes.iter().any(|other| other.is_alive && other.me.only.is_none())
            && index < self.shape.agents
            && self.chance(0.25);
        let set = self.pick(0..self.sets.len() as u64) as usize;
        let only = is_bound.then(|| self.sets[set].clone());
        let me = Presence::new(format!("a{index}"), only, Duration::from_millis(self.shape.lease_ms));
        let process = Process {
            agent: Agent::new(me.clone()),
            me,
            tasks: BTreeMap::new(),
            is_alive: true,
            is_leaving: false,
            paused_until: 0,
            cut_off_until: 0,
            rate: self.pick(980..1021),
            skew_ms: self.pick(0..120_000) as i64 - 60_000,
            announced: None,
            resting: None,
            has_event: false,
            alarm: None,
        };
        self.processes.push(process);
        self.soon(0..500, Event::At(index, Local::Read));
    }

    pub fn deliver(&mut self, index: usize, event: Local) -> Verdict {
        let (process, now) = (&mut self.processes[index], self.now);
        if !process.is_alive {
            return Ok(());
        }
        if process.paused_until > now {
            // On waking, its threads go on in any order.
            let wait = process.paused_until - now;
            self.soon(wait..wait + 5, Event::At(index, event));
            return Ok(());
        }
        match event {
            Local::Wake(rest) if process.resting == Some(rest) => self.read(index),
            Local::Wake(_) => {}
            Local::Read => self.read(index),
            Local::Viewed(view) => self.step(index, view)?,
            Local::Expire if self.flaw == Some(Flaw::WorksPastItsLease) => {}
            Local::Expire => {
                let commands = process.agent.expire(process.local(now));
                process.alarm = None;
                self.obey(index, commands)?;
                self.set_alarm(index);
            }
            Local::Hear(event) => self.hear(index, event),
            Local::Work(key, serial) => self.work(index, key, serial)?,
        }
        Ok(())
    }

    pub fn hear(&mut self, index: usize, event: TaskEvent) {
        let process = &mut self.processes[index];
        process.agent.hear(event, process.local(self.now));
        process.has_event = true;
        if process.resting.is_some() {
            self.read(index);
        }
    }

    fn reaches_control_db(&self, index: usize) -> bool {
        self.now >= self.control_db.down_until && self.now >= self.processes[index].cut_off_until
    }

    fn latency(&mut self) -> u64 {
        if self.mishap(0.02) { self.pick(0..self.shape.lease_ms / 2) } else { self.pick(1..15) }
    }

    fn read(&mut self, index: usize) {
        let (local, lease) = (self.processes[index].local(self.now), self.processes[index].me.lease());
        self.processes[index].resting = None;
        let mut announced = self.processes[index].announced.filter(|(_, heard)| local - *heard < lease / 4);
        let mut view =
            self.control_db.deposed.clone().filter(|(_, until)| self.now < *until).map(|(view, _)| view);
        if self.reaches_control_db(index) {
            if announced.is_none() {
                self.announce(&self.processes[index].me.clone());
                announced = Some((self.server_time(), local));
            }
            if view.is_none() || self.chance(0.7) {
                view = Some(Rc::clone(&self.control_db.view));
            }
        }
        self.processes[index].announced = announced;
        let mut time = announced.map(|(seen, heard)| seen.saturating_add_duration(local - heard));
        if self.has(Flaw::LeaseOnOwnClock) {
            time = Some(self.server_time().saturating_add_millis(self.processes[index].skew_ms));
        }
        if self.mishap(0.02) {
            self.count("lost reply");
            view = None;
        }
        let reply = view.zip(time);
        let delay = if reply.is_some() { self.latency() } else { self.pick(1..self.shape.lease_ms / 2) };
        self.after(delay, Event::At(index, Local::Viewed(reply)));
    }

    fn step(&mut self, index: usize, view: Option<(Rc<View>, DateTime)>) -> Verdict {
        let process = &mut self.processes[index];
        process.has_event = false;
        let local = process.local(self.now);
        let commands =
            view.as_ref().map(|(view, server)| process.agent.step(view, Clocks { server: *server, local }));
        let written_by = self.obey(index, commands.unwrap_or_default())?;
        self.set_alarm(index);

        let rest = self.next_serial();
        let process = &mut self.processes[index];
        if let Some(delay) = written_by {
            self.after(delay + 1, Event::At(index, Local::Read));
        } else if process.is_leaving && view.is_some() && process.agent.holds_nothing() {
            process.is_alive = false;
        } else {
            process.resting = Some(rest);
            let poll = if process.has_event { 0 } else { process.agent.poll().as_millis() as u64 };
            self.after(poll, Event::At(index, Local::Wake(rest)));
        }
        Ok(())
    }

    fn set_alarm(&mut self, index: usize) {
        let process = &mut self.processes[index];
        let deadline = process.agent.deadline();
        if let Some(deadline) =
            deadline.filter(|&deadline| process.alarm.is_none_or(|alarm| deadline < alarm))
        {
            process.alarm = Some(deadline);
            let due = deadline.as_micros() as u64 / process.rate + 1;
            self.after(due.saturating_sub(self.now), Event::At(index, Local::Expire));
        }
    }

    /// Returns how long the process waits for its writes, if it made any.
    fn obey(&mut self, index: usize, commands: Vec<Command>) -> Result<Option<u64>, String> {
        let mut written_by = None;
        for command in commands {
            match command {
                Command::Write(write) => {
                    // Some arrive long after the sender has given up on them.
                    let is_late = self.mishap(0.01);
                    let delay = if is_late { self.pick(0..self.shape.lease_ms * 3) } else { self.latency() };
                    written_by = written_by.max(Some(delay.min(self.shape.lease_ms / 2)));
                    if self.reaches_control_db(index) && !self.mishap(0.02) {
                        self.after(delay, Event::Arrive(index, write));
                    }
                }
                Command::Probe(set) => {
                    let fitness = match () {
                        () if self.mishap(0.1) => Fitness::Unfit,
                        () if self.mishap(0.1) => Fitness::LastResort,
                        () => Fitness::Fit,
                    };
                    self.soon(1..30, Event::At(index, Local::Hear(TaskEvent::Probed(set, fitness))));
                }
                Command::Discover => {
                    self.soon(1..30, Event::At(index, Local::Hear(TaskEvent::Discovered(self.sets.clone()))));
                }
                Command::Start(key, epoch, task) => self.start(index, key, epoch, task)?,
                Command::SaveThrough(key, point) => self.ask(index, key, point),
                Command::Stop(key) => self.stop(index, key),
            }
        }
        Ok(written_by)
    }
}
