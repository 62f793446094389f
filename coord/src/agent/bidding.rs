//! Which free locks this agent tries to take.
//!
//! All agents compute the same assignment of free locks, least loaded agent first, and each takes its own
//! share at once. A lock that stays free is then open to all.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Command, Fitness, POLL_IDLE, Turn};
use crate::lock::Bid;
use crate::{Job, JobState, Lane, Lock, LockKey, Presence, View, Write};

const PROBE_LIFETIME: Duration = Duration::from_secs(3);
/// After this many leases an unfit agent takes a job's lock, so that the job fails with the reason.
const UNSERVED_LEASES_MAX: u32 = 4;
/// The pause between sheds, so that a set does not bounce between a busy agent and an
/// idle one that cannot read it.
const SHED_INTERVAL_LEASES: u32 = 2;

/// A free lock that there is work for.
struct Opening<'a> {
    lane: Lane,
    name: &'a str,
    job: Option<&'a Job>,
}

impl Opening<'_> {
    fn needs_member(&self) -> bool {
        self.job.is_none_or(|job| job.spec.reads_members && job.stop.is_none())
    }

    fn suits(&self, agent: &Presence) -> bool {
        !self.needs_member() || agent.reads(self.name)
    }

    /// The agent that just lost or left this very work.
    fn last_holder<'v>(&self, view: &'v View) -> Option<&'v str> {
        let lock = view.lock(self.lane, self.name)?;
        self.job.is_none_or(|job| job.is_run(lock.run.as_ref())).then_some(&lock.agent)
    }
}

/// All times are on the local clock.
#[derive(Default)]
pub(super) struct Bidder {
    open_since: BTreeMap<LockKey, Duration>,
    /// For each set, the probe's result and when it expires; `None` while the probe runs.
    probes: BTreeMap<String, Option<(Fitness, Duration)>>,
    /// The sets whose capture failed here, and when to try again.
    resting: BTreeMap<String, Duration>,
    sets: Option<Vec<String>>,
    next_discovery: Duration,
    next_shed: Duration,
    /// How many more sets to release in this step.
    to_shed: usize,
    last_step: Option<Duration>,
    quiet_until: Duration,
}

impl Bidder {
    pub fn probed(&mut self, set: String, fitness: Fitness, local: Duration) {
        self.probes.insert(set, Some((fitness, local + PROBE_LIFETIME)));
    }

    pub fn discovered(&mut self, sets: Vec<String>) {
        self.sets = Some(sets);
    }

    pub fn rest_from(&mut self, set: String, turn: &Turn) {
        self.resting.insert(set, turn.clocks.local + turn.lease());
    }

    /// Whether to release the capture of `set`: it has left the cluster, or an agent that could read it holds
    /// at least two fewer sets.
    pub fn should_shed(&mut self, set: &str, turn: &Turn) -> bool {
        if self.sets.as_ref().is_some_and(|sets| !sets.iter().any(|known| known == set)) {
            return true;
        }
        if self.to_shed > 0 {
            self.to_shed -= 1;
            return true;
        }
        let held = turn.view.follow_leases.values().filter(|lock| lock.agent == turn.me.id);
        if turn.clocks.local < self.next_shed || held.count() < 2 {
            return false;
        }
        let loads = loads(Lane::Follow, turn);
        let mine = loads.keys().find(|(_, id)| *id == turn.me.id).map_or(0, |(load, _)| *load);
        let sheds = loads.iter().any(|((load, _), agent)| load + 2 <= mine && agent.reads(set));
        if sheds {
            let readers = loads.values().filter(|agent| agent.reads(set)).count();
            let fair_share = loads.keys().map(|(load, _)| load).sum::<usize>().div_ceil(readers);
            self.to_shed = mine.saturating_sub(fair_share + 1);
            self.next_shed = turn.clocks.local + turn.lease() * SHED_INTERVAL_LEASES;
        }
        sheds
    }

    pub fn bid(&mut self, holds: impl Fn(&LockKey) -> bool, turn: &mut Turn) {
        let local = turn.clocks.local;
        if turn.view.follow.is_some() && local >= self.next_discovery {
            self.next_discovery = local + turn.lease();
            turn.commands.push(Command::Discover);
        }
        self.to_shed = 0;
        let wait = turn.poll(POLL_IDLE) * 2;
        // Wait after an outage of the control database: all other agents look dead, so
        // the first one back would take every lock.
        if self.last_step.replace(local).is_some_and(|last| local - last > turn.lease() / 2) {
            self.quiet_until = local + wait;
        }
        if local < self.quiet_until {
            return;
        }
        let sets = self.sets.take();
        let was_open = std::mem::take(&mut self.open_since);
        let mut took_anothers = false;
        for (opening, is_mine) in share_out(openings(sets.as_deref().unwrap_or_default(), turn), turn) {
            let key = LockKey { lane: opening.lane, name: opening.name.into() };
            if holds(&key) {
                continue;
            }
            let since = was_open.get(&key).copied().unwrap_or(local);
            self.open_since.insert(key, since);
            // Take at most one lock of other agents' shares per step, so that those are spread out too.
            let is_overdue = local - since >= wait && !took_anothers;
            if !is_mine && !is_overdue {
                continue;
            }
            let takes = match self.fitness(&opening, turn) {
                Some(Fitness::Fit) => true,
                Some(Fitness::LastResort) => local - since >= wait * 2,
                Some(Fitness::Unfit) => {
                    opening.job.is_some() && local - since >= turn.lease() * UNSERVED_LEASES_MAX
                }
                None => false,
            };
            if takes {
                took_anothers |= !is_mine;
                take(&opening, turn);
            }
        }
        self.sets = sets;
    }

    /// `None` until a probe has answered.
    fn fitness(&mut self, opening: &Opening, turn: &mut Turn) -> Option<Fitness> {
        let local = turn.clocks.local;
        if !opening.needs_member() {
            return Some(Fitness::Fit);
        }
        let rests = opening.job.is_none() && self.resting.get(opening.name).is_some_and(|&end| local < end);
        if rests || !opening.suits(turn.me) {
            return Some(Fitness::Unfit);
        }
        match self.probes.get(opening.name) {
            Some(Some((fitness, until))) if local < *until => Some(*fitness),
            Some(None) => None,
            _ => {
                self.probes.insert(opening.name.into(), None);
                turn.commands.push(Command::Probe(opening.name.into()));
                None
            }
        }
    }
}

fn take(opening: &Opening, turn: &mut Turn) {
    let bid = Bid {
        name: opening.name,
        agent: &turn.me.id,
        kind: opening.job.map_or("follow", |job| &job.spec.kind),
        run: opening.job.map(Job::run),
        lease: turn.lease(),
    };
    let lock = Lock::take(turn.view.lock(opening.lane, opening.name), bid, turn.clocks.local);
    turn.write(Write::Lock(lock));
}

fn openings<'a, 'v: 'a>(sets: &'a [String], turn: &Turn<'v>) -> Vec<Opening<'a>> {
    let (view, now) = (turn.view, turn.clocks.server);
    let is_free = |lane, name: &str| !view.lock(lane, name).is_some_and(|lock| lock.is_held(now));
    let mut openings = Vec::new();
    let mut spoken_for = BTreeSet::new();
    // A late claim can leave two jobs running on one lock. The one that had it last goes on, since
    // its shards' locks keep the other out.
    let leads = |job: &Job| view.locks.get(&job.spec.lock).is_some_and(|lock| job.is_run(lock.run.as_ref()));
    let (led, others): (Vec<_>, Vec<_>) = view.jobs.iter().partition(|job| leads(job));
    for job in led.into_iter().chain(others) {
        let is_ready = job.state == JobState::Running || (job.run_at <= now && job.lapse(now).is_none());
        if !is_ready {
            continue;
        }
        let opening = |name| Opening { lane: Lane::Jobs, name, job: Some(job) };
        if spoken_for.insert(&job.spec.lock) && view.obstacle(&job.spec.lock, &job.run(), now).is_none() {
            openings.push(opening(&job.spec.lock));
        }
        // Shards go only to the job that has the leader's lock, so two jobs never hold half each.
        if let (Some(plan), None, true) = (&job.plan, &job.stop, leads(job)) {
            let free = plan.shards.iter().filter(|shard| is_free(Lane::Jobs, shard));
            openings.extend(free.map(|shard| opening(shard)));
        }
    }
    if view.follow.is_some() {
        let free = sets.iter().filter(|set| is_free(Lane::Follow, set));
        openings.extend(free.map(|name| Opening { lane: Lane::Follow, name, job: None }));
    }
    openings
}

/// Pairs each opening with whether it is assigned to this agent.
fn share_out<'a>(openings: Vec<Opening<'a>>, turn: &Turn) -> Vec<(Opening<'a>, bool)> {
    let mut lanes = BTreeMap::new();
    let share = |opening: Opening<'a>| {
        let loads = lanes.entry(opening.lane).or_insert_with(|| loads(opening.lane, turn));
        let last_holder = opening.last_holder(turn.view);
        let chosen = loads.iter().find(|((_, id), agent)| Some(*id) != last_holder && opening.suits(agent));
        let Some((&(load, id), &agent)) = chosen else { return (opening, true) };
        loads.remove(&(load, id));
        loads.insert((load + 1, id), agent);
        (opening, id == turn.me.id)
    };
    openings.into_iter().map(share).collect()
}

/// The live agents, in the order of how many locks of `lane` each holds.
fn loads<'v>(lane: Lane, turn: &Turn<'v>) -> BTreeMap<(usize, &'v str), &'v Presence> {
    let (view, now) = (turn.view, turn.clocks.server);
    let mut counts = BTreeMap::<&str, usize>::new();
    for lock in view.all_locks().filter(|lock| lock.lane() == lane && lock.is_held(now)) {
        *counts.entry(&lock.agent).or_default() += 1;
    }
    let alive = view.agents.iter().filter(|agent| agent.is_alive(now));
    alive.map(|agent| ((counts.get(&*agent.id).copied().unwrap_or(0), &*agent.id), agent)).collect()
}
