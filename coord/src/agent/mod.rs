//! One agent's decisions, with no I/O and no clock of their own.
//!
//! [`Agent::step`] compares a [`View`] with the work that is running and says what to do. It
//! never learns whether a write succeeded, except from a later view. So a lost request, a lost
//! reply and a lost race are all the same to it.

mod bidding;
mod holding;
mod roles;
mod task;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bson::DateTime;

use self::bidding::Bidder;
use self::holding::Holding;
pub use self::task::{Command, Done, Fitness, Task, TaskEvent};
use crate::{JobState, LockKey, Presence, View, Write};

const POLL_IDLE: Duration = Duration::from_millis(500);
const POLL_BUSY: Duration = Duration::from_millis(50);
/// Polling slows with more agents, since both a view's size and the number of its readers grow with them.
const POLL_PER_AGENT: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug)]
pub struct Clocks {
    /// The latest known time of the server that holds the control collections.
    pub server: DateTime,
    /// This process's monotonic clock.
    pub local: Duration,
}

/// The inputs of one step, and the commands that it has produced so far.
struct Turn<'a> {
    me: &'a Presence,
    view: &'a View,
    clocks: Clocks,
    leaving: bool,
    /// The sets of a backup are agreeing on its end, which takes several quick rounds.
    in_a_hurry: bool,
    commands: Vec<Command>,
}

impl Turn<'_> {
    fn write(&mut self, write: Write) {
        self.commands.push(Command::Write(Box::new(write)));
    }

    fn lease(&self) -> Duration {
        self.me.lease()
    }

    fn poll(&self, base: Duration) -> Duration {
        (base + POLL_PER_AGENT * self.view.agents.len() as u32).min(self.lease() / 4)
    }
}

pub struct Agent {
    me: Presence,
    holdings: BTreeMap<LockKey, Holding>,
    /// The last epoch that was given up for each lock. It is never worked under again.
    retired: BTreeMap<LockKey, u64>,
    bidder: Bidder,
    unreadable_schedules: BTreeSet<String>,
    leaving: bool,
    poll: Duration,
}

impl Agent {
    /// `me.id` must be new: no earlier process may have used it.
    pub fn new(me: Presence) -> Self {
        Self {
            me,
            holdings: BTreeMap::new(),
            retired: BTreeMap::new(),
            bidder: Bidder::default(),
            unreadable_schedules: BTreeSet::new(),
            leaving: false,
            poll: POLL_IDLE,
        }
    }

    pub fn step(&mut self, view: &View, clocks: Clocks) -> Vec<Command> {
        let leaving = self.leaving;
        let mut turn =
            Turn { me: &self.me, view, clocks, leaving, in_a_hurry: leaving, commands: Vec::new() };
        let mine = view.all_locks().filter(|lock| !lock.released && lock.agent == self.me.id);
        let mine: Vec<_> = mine.map(|lock| (lock.key(), lock)).collect();
        for (key, lock) in &mine {
            if self.retired.get(key).is_none_or(|&epoch| epoch < lock.epoch) {
                self.holdings.entry(key.clone()).or_insert_with(|| Holding::new(lock));
            }
        }
        self.holdings.retain(|key, holding| {
            holding.tend(&mut self.bidder, &mut turn);
            if holding.is_finished() {
                self.retired.insert(key.clone(), holding.epoch());
            }
            !holding.is_finished()
        });
        for (_, lock) in mine.iter().filter(|(key, _)| !self.holdings.contains_key(key)) {
            turn.write(Write::Lock(lock.release()));
        }
        if !self.leaving {
            keep_queue(&mut self.unreadable_schedules, &mut turn);
            self.bidder.bid(|key| self.holdings.contains_key(key), &mut turn);
        }
        self.poll = turn.poll(if turn.in_a_hurry { POLL_BUSY } else { POLL_IDLE });
        turn.commands
    }

    pub fn hear(&mut self, event: TaskEvent, local: Duration) {
        match event {
            TaskEvent::Probed(set, fitness) => self.bidder.probed(set, fitness, local),
            TaskEvent::Discovered(sets) => self.bidder.discovered(sets),
            TaskEvent::Progressed(key, progress) => self.tell(&key, |holding| holding.progressed(progress)),
            TaskEvent::Proposed(key, proposal, receipt) => {
                self.tell(&key, |holding| holding.proposed(proposal, receipt));
            }
            TaskEvent::Ended(key, outcome) => self.tell(&key, |holding| holding.ended(outcome)),
        }
    }

    fn tell(&mut self, key: &LockKey, tell: impl FnOnce(&mut Holding)) {
        if let Some(holding) = self.holdings.get_mut(key) {
            tell(holding);
        }
    }

    /// Stops the work whose lease could not be renewed in time. It needs no view, and must be
    /// called at the [`deadline`](Self::deadline) however long the server takes to answer.
    pub fn expire(&mut self, local: Duration) -> Vec<Command> {
        let mut commands = Vec::new();
        self.holdings.values_mut().for_each(|holding| holding.expire(local, &mut commands));
        commands
    }

    /// When the first lease runs out, on the local clock.
    pub fn deadline(&self) -> Option<Duration> {
        self.holdings.values().filter_map(Holding::deadline).min()
    }

    /// How long to wait before the next step, if there is no event.
    pub fn poll(&self) -> Duration {
        self.poll
    }

    /// From now on, steps hand every lock over and take none.
    pub fn leave(&mut self) {
        self.leaving = true;
    }

    pub fn holds_nothing(&self) -> bool {
        self.holdings.is_empty()
    }
}

/// Queue maintenance that needs no lock, since it is idempotent.
fn keep_queue(unreadable: &mut BTreeSet<String>, turn: &mut Turn) {
    let (view, now) = (turn.view, turn.clocks.server);
    for lapsed in view.jobs.iter().filter_map(|job| job.lapse(now)) {
        turn.write(Write::Job(lapsed));
    }
    for schedule in &view.schedules {
        // While its last job has not begun, further slots count as missed and do not pile up.
        let is_behind = || {
            let mut queued = view.jobs.iter().filter(|job| job.state == JobState::Queued);
            queued.any(|job| job.schedule.as_ref() == Some(&schedule.name))
        };
        if let Some((job, schedule)) = schedule.hand_over() {
            turn.write(Write::Enqueue(job, schedule));
        } else if schedule.next <= now && !is_behind() {
            match schedule.advance(now) {
                Ok(schedule) => turn.write(Write::Schedule(schedule)),
                Err(error) if unreadable.insert(schedule.name.clone()) => {
                    tracing::warn!(schedule = schedule.name, %error, "leaving a schedule to other agents");
                }
                Err(_) => {}
            }
        }
    }
}
