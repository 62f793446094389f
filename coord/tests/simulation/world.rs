//! True time, and the queue of what happens next.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use bson::DateTime;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use tidemark_coord::{LockKey, TaskEvent, View, Write};

use crate::control_db::ControlDb;
use crate::process::Process;
use crate::work::Store;

/// How long a calm cluster may take to finish everything.
const CALM_MS_MAX: u64 = 180_000;
pub const LEADER: &str = "config";

pub type Tally = BTreeMap<&'static str, u64>;
/// A broken promise, in words.
pub type Verdict = Result<(), String>;

#[derive(Clone, Copy)]
pub struct Shape {
    pub shards: usize,
    pub agents: usize,
    pub lease_ms: u64,
    /// Faults and new jobs stop after this long.
    pub storm_ms: u64,
}

/// A protocol bug that is put in on purpose, to show that the checks can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    WritesIgnoreRevision,
    LeaseOnOwnClock,
    WorksPastItsLease,
    ConfirmsWithoutSaving,
    PublishesOverAnOutcome,
    SlotJobsNamedByAgent,
    NobodyTakesOver,
}

pub enum Event {
    Fault,
    User,
    Spawn,
    /// A write reaches the control database, whatever has become of its sender.
    Arrive(usize, Box<Write>),
    At(usize, Local),
}

/// What happens inside a process, and so waits while it is paused.
pub enum Local {
    /// Carries the number of the rest that it ends.
    Wake(u64),
    Read,
    Viewed(Option<(Rc<View>, DateTime)>),
    Expire,
    Hear(TaskEvent),
    /// The task with this serial number gets further.
    Work(LockKey, u64),
}

pub struct World {
    pub shape: Shape,
    pub now: u64,
    pub control_db: ControlDb,
    pub store: Store,
    pub processes: Vec<Process>,
    pub sets: Vec<String>,
    /// Whether the control database's clock may jump, which lets a lease lapse before its holder expects it.
    pub clock_jumps: bool,
    pub flaw: Option<Flaw>,
    tally: Tally,
    rng: Xoshiro256PlusPlus,
    events: BTreeMap<(u64, u64), Event>,
    serial: u64,
}

impl World {
    pub fn new(seed: u64, shape: Shape, flaw: Option<Flaw>) -> Self {
        let shards = (0..shape.shards).map(|number| format!("shard{number}"));
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        Self {
            shape,
            now: 0,
            control_db: ControlDb::default(),
            store: Store::default(),
            processes: Vec::new(),
            sets: std::iter::once(LEADER.to_owned()).chain(shards).collect(),
            clock_jumps: rng.random_bool(0.3),
            flaw,
            tally: Tally::new(),
            rng,
            events: BTreeMap::new(),
            serial: 0,
        }
    }

    pub fn run(mut self) -> Result<Tally, String> {
        self.begin_storm();
        let mut next_look = self.shape.storm_ms;
        while let Some(((time, _), event)) = self.events.pop_first() {
            self.now = time;
            match event {
                Event::Fault => self.strike(),
                Event::User => self.act_as_user(),
                Event::Spawn => self.spawn(),
                Event::Arrive(sender, write) => self.arrive(sender, *write)?,
                Event::At(process, event) => self.deliver(process, event)?,
            }
            if self.now >= next_look {
                next_look = self.now + 1000;
                match self.unfinished() {
                    None => break,
                    Some(what) if self.now > self.shape.storm_ms + CALM_MS_MAX => return Err(what),
                    Some(_) => {}
                }
            }
        }
        self.tally.insert("seconds", self.now / 1000);
        self.check_outcomes()?;
        Ok(self.tally)
    }

    pub fn after(&mut self, delay_ms: u64, event: Event) {
        let order = self.next_serial();
        self.events.insert((self.now + delay_ms, order), event);
    }

    pub fn soon(&mut self, delay_ms: Range<u64>, event: Event) {
        let delay_ms = self.pick(delay_ms);
        self.after(delay_ms, event);
    }

    /// Whether a write or a task from the past could still take effect.
    pub fn has_stragglers(&self) -> bool {
        let is_renewal = |write: &Write| matches!(write, Write::Lock(lock) if lock.run.is_none());
        self.events.values().any(|event| matches!(event, Event::Arrive(_, write) if !is_renewal(write)))
            || self.processes.iter().any(|process| process.is_alive && process.paused_until > self.now)
    }

    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn pick(&mut self, range: Range<u64>) -> u64 {
        self.rng.random_range(range)
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.rng.random_bool(probability)
    }

    pub fn is_stormy(&self) -> bool {
        self.now < self.shape.storm_ms
    }

    pub fn mishap(&mut self, probability: f64) -> bool {
        self.is_stormy() && self.chance(probability)
    }

    pub fn has(&self, flaw: Flaw) -> bool {
        self.flaw == Some(flaw)
    }

    pub fn count(&mut self, event: &'static str) {
        *self.tally.entry(event).or_default() += 1;
    }
}
