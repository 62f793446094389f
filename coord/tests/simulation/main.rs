//! The agents' real decisions, run against a made-up control database, network, clock and store.
//!
//! A seed fixes everything, so `SEED=17 cargo test --test simulation one_seed` replays a failure.

mod chaos;
mod checks;
mod control_db;
mod process;
mod work;
mod world;

use std::ops::Range;

use self::world::{Flaw, Shape, Tally, World};

fn simulate(seeds: Range<u64>, shape: fn(u64) -> Shape) -> Tally {
    let mut tally = Tally::new();
    for seed in seeds {
        let counts = World::new(seed, shape(seed), None).run();
        for (event, count) in counts.unwrap_or_else(|violation| panic!("seed {seed}: {violation}")) {
            *tally.entry(event).or_default() += count;
        }
    }
    println!("{tally:?}");
    tally
}

fn small(seed: u64) -> Shape {
    Shape {
        shards: (seed % 4) as usize,
        agents: 1 + (seed / 4 % 5) as usize,
        lease_ms: 4000,
        storm_ms: 30_000,
    }
}

fn large(_: u64) -> Shape {
    Shape { shards: 100, agents: 300, lease_ms: 8000, storm_ms: 12_000 }
}

#[test]
fn small_clusters_keep_every_promise() {
    let tally = simulate(0..300, small);
    // Otherwise the storms would prove little.
    let events = [
        "crash",
        "pause",
        "partition",
        "hand-over",
        "failover",
        "lost reply",
        "fenced write",
        "takeover",
        "published",
        "later point",
        "cancelled",
        "retried",
        "missed slot",
        "restore cut short",
        "late task",
    ];
    for event in events {
        assert!(tally.get(event).is_some_and(|&count| count >= 10), "too few of {event:?}: {tally:?}");
    }
}

#[test]
fn a_hundred_shards_and_three_hundred_agents_keep_every_promise() {
    let tally = simulate(0..1, large);
    assert!(tally.contains_key("published") && tally.contains_key("takeover"), "{tally:?}");
}

#[test]
#[ignore = "slow"]
fn many_more_seeds_keep_every_promise() {
    simulate(300..2000, small);
}

#[test]
#[ignore = "slow"]
fn more_large_clusters_keep_every_promise() {
    simulate(1..5, large);
    simulate(0..20, |seed| Shape {
        shards: 20,
        agents: 3 + seed as usize * 2,
        lease_ms: 4000,
        storm_ms: 30_000,
    });
}

#[test]
fn one_seed_gives_the_same_run_twice() {
    let seed = std::env::var("SEED").map_or(7, |seed| seed.parse().unwrap());
    assert_eq!(simulate(seed..seed + 1, small), simulate(seed..seed + 1, small));
}

#[test]
fn planted_flaws_are_caught() {
    let flaws = [
        (Flaw::WritesIgnoreRevision, "two holders"),
        (Flaw::LeaseOnOwnClock, "two holders"),
        (Flaw::WorksPastItsLease, "two holders"),
        (Flaw::ConfirmsWithoutSaving, "not whole"),
        (Flaw::PublishesOverAnOutcome, "was published"),
        (Flaw::SlotJobsNamedByAgent, "slots"),
        (Flaw::NobodyTakesOver, "never"),
    ];
    for (flaw, symptom) in flaws {
        let violations = (0..300).filter_map(|seed| World::new(seed, small(seed), Some(flaw)).run().err());
        let found = violations.take(20).find(|violation| violation.contains(symptom));
        println!("{flaw:?}: {}", found.unwrap_or_else(|| panic!("{flaw:?} went unnoticed")));
    }
}
