//! Writes that keep a deployment busy while it is backed up.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bson::{Bson, DateTime, Document, RawDocumentBuf, bson, doc, rawdoc};
use mongodb::{Client, Collection, error::Result};
use rand::{
    RngExt, SeedableRng,
    rngs::SmallRng,
    seq::{IndexedRandom, IteratorRandom},
};
use tokio::task::JoinHandle;

use crate::{Deployment, chunks, compare::SCRATCH, wait_until};

/// The number of documents in `bank.accounts`.
pub const ACCOUNTS: i32 = 2000;
/// The sum of their `balance` fields, at every point.
pub const TOTAL_BALANCE: i32 = ACCOUNTS * 1000;
/// The number of documents that `app.profiles` starts with: about 4 MB.
pub const PROFILES: i32 = 8000;
/// The kinds that every layout with an oplog can run.
pub const BUSY: [Kind; 3] = [Kind::Transfers, Kind::Edits, Kind::Readings];

const REGIONS: i32 = 40;
/// Few names, some like array indexes or the sections of a diff, so that updates collide.
const FIELDS: [&str; 8] = ["a", "b", "0", "2", "d", "u", "sa", "l"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Transactions between `bank.accounts`, noted in `bank.ledger`. They cross shards.
    Transfers,
    /// Every kind of update, replacement, delete and new insert on `app.profiles`, which has a unique index.
    Edits,
    /// Inserts into the time series `app.readings` and the capped `app.recent`.
    Readings,
    /// Collections of `scratch` filled, indexed, renamed, replaced, changed and dropped.
    Ddl,
    /// Chunks of `app.profiles` moved between shards.
    Migrations,
}

/// Creates what the traffic works on. A sharded cluster also gets orphans in `app.archive`.
pub async fn prepare(deployment: &Deployment) {
    if deployment.is_sharded() {
        shard(deployment).await;
    }
    let accounts = (0..ACCOUNTS).map(|n| rawdoc! { "_id": n, "balance": TOTAL_BALANCE / ACCOUNTS });
    deployment.insert("bank.accounts", accounts).await;
    deployment.run("bank", doc! { "create": "ledger" }).await;
    let handles = doc! { "name": "handles", "key": { "region": 1, "handle": 1 }, "unique": true };
    deployment.run("app", doc! { "createIndexes": "profiles", "indexes": [handles] }).await;
    let mut random = SmallRng::seed_from_u64(1);
    let profiles = (0..PROFILES).map(|n| RawDocumentBuf::try_from(&profile(&mut random, n)).unwrap());
    deployment.insert("app.profiles", profiles).await;
    deployment
        .run("app", doc! { "create": "readings", "timeseries": { "timeField": "at", "metaField": "sensor" } })
        .await;
    deployment.run("app", doc! { "create": "recent", "capped": true, "size": 1 << 20, "max": 100 }).await;
}

async fn shard(cluster: &Deployment) {
    // Else a chunk that the balancer has moved could not go back for a quarter of an hour.
    let tidy =
        doc! { "q": { "_id": "balancer" }, "u": { "$set": { "_waitForDelete": true } }, "upsert": true };
    cluster.run("config", doc! { "update": "settings", "updates": [tidy] }).await;
    let home = cluster.shards()[0].name();
    for database in ["bank", "app"] {
        cluster.admin(doc! { "enableSharding": database, "primaryShard": home }).await;
    }
    let keys = [
        ("bank.accounts", doc! { "_id": "hashed" }),
        ("app.profiles", doc! { "region": 1 }),
        ("app.archive", doc! { "_id": 1 }),
    ];
    for (namespace, key) in keys {
        cluster.admin(doc! { "shardCollection": namespace, "key": key }).await;
    }
    for region in (10..REGIONS).step_by(10) {
        cluster.admin(doc! { "split": "app.profiles", "middle": { "region": region } }).await;
    }
    cluster.insert("app.archive", (0..100).map(|n| rawdoc! { "_id": n })).await;
    if let Some(away) = cluster.shards().get(1) {
        // The donor keeps its copies for many minutes, also of the documents that their new owner deletes.
        cluster.admin(doc! { "split": "app.archive", "middle": { "_id": 50 } }).await;
        cluster.admin(doc! { "moveChunk": "app.archive", "find": { "_id": 50 }, "to": away.name() }).await;
        cluster
            .run(
                "app",
                doc! { "delete": "archive", "deletes": [{ "q": { "_id": { "$gte": 80 } }, "limit": 0 }] },
            )
            .await;
    }
}

/// Traffic under way. It ends on drop.
pub struct Running {
    stopping: Arc<AtomicBool>,
    writers: Vec<(Kind, Arc<AtomicU64>, JoinHandle<()>)>,
}

/// Starts one writer for each kind, after [`prepare`].
pub fn start(deployment: &Deployment, kinds: &[Kind]) -> Running {
    static STARTED: AtomicU64 = AtomicU64::new(0);
    let stopping = Arc::new(AtomicBool::new(false));
    let writers = kinds.iter().map(|&kind| {
        let stopping = stopping.clone();
        let accepted = Arc::new(AtomicU64::new(0));
        let mut writer = Writer {
            client: deployment.client().clone(),
            random: SmallRng::seed_from_u64(STARTED.fetch_add(1, Relaxed)),
            shards: deployment.shards().iter().map(|shard| shard.name().into()).collect(),
        };
        let counter = accepted.clone();
        let task = tokio::spawn(async move {
            while !stopping.load(Relaxed) {
                // Many random writes are invalid, and a test may take the primary away.
                counter.fetch_add(writer.step(kind).await.is_ok().into(), Relaxed);
                tokio::time::sleep(kind.pause()).await;
            }
        });
        (kind, accepted, task)
    });
    Running { writers: writers.collect(), stopping }
}

impl Running {
    /// Waits until the server has accepted `steps` more of every kind.
    pub async fn advance(&self, steps: u64) {
        let goals: Vec<_> =
            self.writers.iter().map(|(_, accepted, _)| accepted.load(Relaxed) + steps).collect();
        for ((kind, accepted, _), goal) in self.writers.iter().zip(goals) {
            wait_until(&format!("{kind:?} to be accepted"), || async { accepted.load(Relaxed) >= goal })
                .await;
        }
    }

    /// Returns once no write is under way and every kind has had effect, with the number of accepted steps.
    pub async fn stop(mut self) -> u64 {
        self.advance(1).await;
        self.stopping.store(true, Relaxed);
        let mut total = 0;
        for (_, accepted, task) in self.writers.drain(..) {
            task.await.unwrap();
            total += accepted.load(Relaxed);
        }
        total
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stopping.store(true, Relaxed);
    }
}

impl Kind {
    /// Leaves the processor to the program under test.
    fn pause(self) -> Duration {
        Duration::from_millis(match self {
            Self::Edits => 1,
            Self::Transfers | Self::Readings => 8,
            Self::Ddl => 40,
            Self::Migrations => 200,
        })
    }
}

struct Writer {
    client: Client,
    random: SmallRng,
    shards: Vec<String>,
}

impl Writer {
    async fn step(&mut self, kind: Kind) -> Result<()> {
        match kind {
            Kind::Transfers => self.transfer().await,
            Kind::Edits => self.edit().await,
            Kind::Readings => self.reading().await,
            Kind::Ddl => self.ddl().await,
            Kind::Migrations => self.migrate().await,
        }
    }

    fn collection(&self, database: &str, name: &str) -> Collection<Document> {
        self.client.database(database).collection(name)
    }

    async fn transfer(&mut self) -> Result<()> {
        let [from, to, amount] = [ACCOUNTS, ACCOUNTS, 50].map(|end| self.random.random_range(0..end));
        let accounts = self.collection("bank", "accounts");
        let mut session = self.client.start_session().await?;
        session.start_transaction().await?;
        for (id, change) in [(from, -amount), (to, amount)] {
            accounts
                .update_one(doc! { "_id": id }, doc! { "$inc": { "balance": change } })
                .session(&mut session)
                .await?;
        }
        let line = doc! { "from": from, "to": to, "amount": amount };
        self.collection("bank", "ledger").insert_one(line).session(&mut session).await?;
        session.commit_transaction().await
    }

    async fn edit(&mut self) -> Result<()> {
        let profiles = self.collection("app", "profiles");
        let random = &mut self.random;
        // Most edits fall on a few documents, so that their diffs pile up.
        let among = if random.random_bool(0.7) { 50 } else { PROFILES };
        let n = random.random_range(0..among);
        let chosen = doc! { "_id": n, "region": n % REGIONS };
        let at = path(random);
        let other = path(random);
        let new = value(random, 0);
        let update = match random.random_range(0..13) {
            0 => return profiles.delete_one(chosen).await.map(drop),
            1 | 2 => return profiles.replace_one(chosen, profile(random, n)).upsert(true).await.map(drop),
            3 => {
                let stage = doc! { "$set": { *FIELDS.choose(random).unwrap(): { "$literal": new } } };
                return profiles.update_one(chosen, vec![stage]).await.map(drop);
            }
            4 => {
                let stage = doc! { "$set": { "b": { "$cond": [{ "$isArray": "$b" }, { "$slice": ["$b", 1] }, "$a"] } } };
                return profiles.update_one(chosen, vec![stage]).await.map(drop);
            }
            // A unique value passes from one document to another.
            5 => doc! { "$set": { "handle": format!("shared {}", random.random_range(0..2)) } },
            6 => doc! { "$set": { at: new } },
            7 => doc! { "$set": { at: new }, "$unset": { other: true } },
            8 => doc! { "$inc": { at: 1 } },
            9 => doc! { "$push": { at: new } },
            10 => doc! { "$pop": { at: if random.random() { 1 } else { -1 } } },
            11 => doc! { "$rename": { at: other } },
            _ => doc! { "$unset": { at: true } },
        };
        profiles.update_one(chosen, update).await.map(drop)
    }

    async fn reading(&mut self) -> Result<()> {
        let sensor = self.random.random_range(0..3);
        let level = self.random.random_range(0..500);
        let reading = doc! { "at": DateTime::now(), "sensor": sensor, "level": f64::from(level) / 4.0 };
        self.collection("app", "readings").insert_one(reading).await?;
        self.collection("app", "recent")
            .insert_one(doc! { "_id": self.random.random::<i64>() })
            .await
            .map(drop)
    }

    async fn ddl(&mut self) -> Result<()> {
        let random = &mut self.random;
        let [from, to] = SCRATCH.sample_array(random).unwrap();
        let [name, other] = [from, to].map(|namespace| namespace.split_once('.').unwrap().1);
        let command = match random.random_range(0..9) {
            0..3 => {
                let rows: Vec<_> = (0..40).map(|_| doc! { "k": random.random::<f64>() }).collect();
                doc! { "insert": name, "documents": rows }
            }
            3 => {
                doc! { "createIndexes": name, "indexes": [{ "name": "k", "key": { "k": 1 }, "unique": true }] }
            }
            4 => doc! { "dropIndexes": name, "index": "k" },
            5 => doc! { "renameCollection": from, "to": to, "dropTarget": true },
            6 => doc! { "aggregate": name, "pipeline": [{ "$limit": 25 }, { "$out": other }], "cursor": {} },
            7 => doc! { "collMod": name, "validator": { "k": { "$lt": random.random_range(2..1000) } } },
            _ => doc! { "drop": name },
        };
        let database = if command.contains_key("renameCollection") { "admin" } else { "scratch" };
        self.client.database(database).run_command(command).await.map(drop)
    }

    async fn migrate(&mut self) -> Result<()> {
        let chunks = chunks(&self.client, "app.profiles").await?;
        let chunk = chunks.choose(&mut self.random).unwrap();
        let others = self.shards.iter().filter(|shard| *shard != chunk.get_str("shard").unwrap());
        let to = others.choose(&mut self.random).expect("migrations need two shards");
        let bounds = [chunk.get("min"), chunk.get("max")].to_vec();
        let command =
            doc! { "moveChunk": "app.profiles", "bounds": bounds, "to": to, "_waitForDelete": true };
        self.client.database("admin").run_command(command).await.map(drop)
    }
}

fn profile(random: &mut SmallRng, n: i32) -> Document {
    // The padding makes the server log diffs, not whole documents.
    doc! { "_id": n, "region": n % REGIONS, "handle": format!("user {n}"), "pad": "·".repeat(200), "a": value(random, 0), "b": value(random, 0) }
}

fn path(random: &mut SmallRng) -> String {
    let steps = (0..random.random_range(1..=3)).map(|_| *FIELDS.choose(random).unwrap());
    steps.collect::<Vec<_>>().join(".")
}

fn value(random: &mut SmallRng, depth: u32) -> Bson {
    let size = random.random_range(0..5);
    match random.random_range(0..if depth < 2 { 8 } else { 4 }) {
        0 => Bson::Null,
        1 => bson!(size as i32),
        2 => bson!(size as i64),
        3 => bson!("text ".repeat(size * 3)),
        4 | 5 => (0..size).map(|_| value(random, depth + 1)).collect(),
        _ => {
            let fields =
                (0..size).map(|_| (FIELDS.choose(random).unwrap().to_string(), value(random, depth + 1)));
            Bson::Document(fields.collect())
        }
    }
}
