//! An operator's month, from a seed and with no server: backups, layers, imports, follows, forks, wrong clocks,
//! lost and damaged objects, prunes and copies on a real repository, held against a model of the truth.
//!
//! `SEED=17 cargo test -p tidemark-storage month` repeats one seed, and a failure prints its steps.

mod checks;
mod clock;
mod server;
mod steps;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tidemark_model::{Point, Selection};
use tidemark_storage::{BackupId, Consistency, Repository};

use self::clock::ClockedStore;
use self::server::SimulatedServer;
use crate::rig;

const STEPS: usize = 20;
const DATABASES: [&str; 3] = ["shop", "billing", "logs"];

/// Today's rules, or one of the first release's in their place.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Rules {
    Current,
    /// The newest backup of everything or of the very selection, as far as its oplog goes.
    OldChoice,
    /// A deployment is its UUID.
    OldIdentity,
    /// The newest of each selection stays, unread.
    OldRetention,
}

/// What was truly stored.
#[derive(Clone, Debug)]
struct Stored {
    deployment: String,
    selection: Selection,
    position: Point,
    /// `None` for oplog.
    backup: Option<(BackupId, Consistency)>,
}

/// A repository, and the backups in it that the simulation has damaged.
struct Place {
    repository: Repository,
    store: Arc<ClockedStore>,
    /// With each object that was hit, as it was.
    damaged: BTreeMap<BackupId, Vec<(String, Bytes)>>,
}

struct World {
    rules: Rules,
    random: StdRng,
    /// One deployment, one way to back it up, and no accident: nothing may be refused.
    is_calm: bool,
    usual: Selection,
    main: Place,
    mirror: Option<Place>,
    has_damaged_oplog: bool,
    servers: Vec<SimulatedServer>,
    /// By deployment, each server as it was when it wrote.
    histories: BTreeMap<String, Vec<SimulatedServer>>,
    stored: Vec<Stored>,
    /// For each layer, the backups whose packs it names.
    needs: BTreeMap<BackupId, BTreeSet<BackupId>>,
    steps: Vec<String>,
}

impl World {
    /// Whether one of the backup's own objects was hit, or a pack that it borrows.
    fn is_damaged(&self, place: &Place, id: &BackupId) -> bool {
        let of_needs = self.needs.get(id).into_iter().flatten().filter_map(|need| place.damaged.get(need));
        place.damaged.contains_key(id) || of_needs.flatten().any(|(key, _)| key.contains("/pack-"))
    }
}

fn selections() -> [Selection; 4] {
    let of = |include: &[&str], exclude: &[&str]| Selection::new(include, exclude).unwrap();
    [of(&[], &[]), of(&[], &["logs.*"]), of(&["shop"], &[]), of(&["billing", "logs"], &[])]
}

fn databases(selection: &Selection) -> BTreeSet<&'static str> {
    DATABASES.into_iter().filter(|database| selection.contains_name(database, "c")).collect()
}

async fn run(seed: u64, rules: Rules) -> Result<(), String> {
    let (mut random, store) = (StdRng::seed_from_u64(seed), Arc::new(ClockedStore::new("main")));
    let repository = Repository::on_store(store.clone(), &rig::options(None)).await.unwrap();
    let mut world = World {
        rules,
        is_calm: seed.is_multiple_of(4),
        usual: selections()[random.random_range(0..2)].clone(),
        random,
        servers: vec![SimulatedServer::new(0, store.now())],
        main: Place { repository, store, damaged: BTreeMap::new() },
        mirror: None,
        has_damaged_oplog: false,
        histories: BTreeMap::new(),
        stored: Vec::new(),
        needs: BTreeMap::new(),
        steps: Vec::new(),
    };
    for _ in 0..STEPS {
        let outcome = async {
            world.step().await?;
            world.check_choices().await
        };
        outcome.await.map_err(|fault| format!("seed {seed}: {fault}\n{}", world.steps.join("\n")))?;
    }
    world
        .check_listed_points()
        .await
        .map_err(|fault| format!("seed {seed}: {fault}\n{}", world.steps.join("\n")))
}

async fn holds_for(seeds: impl Iterator<Item = u64>) {
    let only = std::env::var("SEED").ok().map(|seed| seed.parse::<u64>().unwrap());
    let mut faults = Vec::new();
    for seed in seeds.filter(|&seed| only.is_none_or(|only| only == seed)) {
        faults.extend(run(seed, Rules::Current).await.err());
    }
    assert!(
        faults.is_empty(),
        "{} seeds fail:\n\n{}",
        faults.len(),
        faults[..faults.len().min(5)].join("\n\n")
    );
}

#[tokio::test]
async fn no_month_ends_in_a_wrong_state() {
    holds_for(0..1000).await;
}

#[tokio::test]
async fn nor_do_a_thousand_more() {
    holds_for(1000..2000).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn nor_do_many_more() {
    holds_for(2000..12_000).await;
}

#[tokio::test]
async fn the_rules_of_the_first_release_are_caught() {
    for (rules, faults) in [
        (Rules::OldChoice, &["an older state", "only a part", "a guess"][..]),
        (Rules::OldIdentity, &["mixes histories"]),
        (Rules::OldRetention, &["last sound backup"]),
    ] {
        let mut left: BTreeSet<_> = faults.iter().collect();
        for seed in 0..1000 {
            let fault = run(seed, rules).await.err().unwrap_or_default();
            left.retain(|&&expected| !fault.contains(expected));
            if left.is_empty() {
                break;
            }
        }
        assert!(left.is_empty(), "{rules:?} never showed {left:?}");
    }
}
