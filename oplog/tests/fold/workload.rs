//! Random writes and commands. Many are invalid, and the server's refusal changes nothing.

use bson::{Binary, Bson, DateTime, Document, bson, doc, spec::BinarySubtype};
use mongodb::Client;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

pub const DATABASES: [&str; 2] = ["one", "two"];
const NAMES: [&str; 3] = ["c0", "c1", "c2"];
/// Among them are the names of a diff's own sections, and array indexes.
const KEYS: [&str; 9] = ["a", "b", "d", "i", "l", "s", "u", "0", "1"];

pub struct Workload {
    client: Client,
    random: StdRng,
    clock: i64,
}

impl Workload {
    pub fn new(client: &Client, seed: u64) -> Self {
        Self { client: client.clone(), random: StdRng::seed_from_u64(seed), clock: 0 }
    }

    fn below(&mut self, limit: i32) -> i32 {
        self.random.random_range(0..limit)
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.random).unwrap().clone()
    }

    async fn run(&self, database: &str, command: Document) {
        let _refusal = self.client.database(database).run_command(command).await;
    }

    fn value(&mut self, depth: u32) -> Bson {
        match self.below(if depth < 2 { 9 } else { 5 }) {
            0 => self.below(9).into(),
            1 => i64::from(self.below(9)).into(),
            2 => "x".repeat(self.below(80) as usize).into(),
            3 => Binary { subtype: BinarySubtype::Generic, bytes: vec![7; self.below(9) as usize] }.into(),
            4 => Bson::Null,
            5 | 6 => self.fields(depth + 1).into(),
            _ => (0..self.below(5)).map(|_| self.value(depth + 1)).collect::<Vec<_>>().into(),
        }
    }

    fn fields(&mut self, depth: u32) -> Document {
        (0..self.below(6)).map(|_| (self.pick(&KEYS).to_owned(), self.value(depth))).collect()
    }

    /// A few `_id`s, each in several types that the server takes for equal.
    fn id(&mut self) -> Bson {
        let whole = self.below(3);
        let decimal = |text: String| Bson::Decimal128(text.parse().unwrap());
        let number = match self.below(6) {
            0 => f64::from(whole).into(),
            1 => i64::from(whole).into(),
            2 => decimal(format!("{whole}.00")),
            3 => self.pick(&[0.5.into(), decimal("0.50".into()), 0.1.into(), decimal("0.1".into())]),
            _ => whole.into(),
        };
        if self.below(6) == 0 { bson!({ "nested": [number] }) } else { number }
    }

    /// The padding makes a diff smaller than its document, or the server would log a replacement.
    fn document(&mut self, id: Bson) -> Document {
        let mut document = doc! { "_id": id, "pad": "p".repeat(600) };
        document.extend(self.fields(0));
        document
    }

    fn path(&mut self) -> String {
        (0..=self.below(3)).map(|_| self.pick(&KEYS)).collect::<Vec<_>>().join(".")
    }

    fn change(&mut self) -> Bson {
        let (path, other, key, value) = (self.path(), self.path(), self.pick(&KEYS), self.value(0));
        match self.below(12) {
            0 => bson!({ "$set": { path: value } }),
            1 => bson!({ "$set": { path: value, other: self.value(0) } }),
            2 => bson!({ "$unset": { path: 1, key: 1 } }),
            3 => bson!({ "$inc": { path: 1 } }),
            4 => bson!({ "$push": { key: value } }),
            5 => bson!({ "$pop": { key: self.pick(&[1, -1]) } }),
            6 => bson!({ "$rename": { key: other } }),
            7 => bson!({ "$set": { format!("{key}.{}", self.below(12)): value } }),
            8 => bson!({ "$set": (0..12).map(|n| (format!("w{n}"), self.value(2))).collect::<Document>() }),
            9 => bson!([{ "$unset": key }, { "$set": { key: { "$literal": value } } }]),
            10 => bson!([{ "$set": { key: { "$literal": value } } }]),
            _ => {
                bson!([{ "$set": { key: { "$cond": [{ "$isArray": format!("${key}") }, { "$slice": [format!("${key}"), 1] }, "$b"] } } }])
            }
        }
    }

    fn write(&mut self, name: &str) -> Document {
        let id = self.id();
        match self.below(14) {
            0 | 1 => {
                let documents: Vec<_> = (0..=self.below(4)).map(|_| self.id()).collect();
                let documents: Vec<_> = documents.into_iter().map(|id| self.document(id)).collect();
                doc! { "insert": name, "documents": documents, "ordered": false }
            }
            2 => doc! { "delete": name, "deletes": [{ "q": { "_id": id }, "limit": 1 }] },
            3 => {
                doc! { "delete": name, "deletes": [{ "q": { self.pick(&KEYS): { "$type": "array" } }, "limit": 0 }] }
            }
            4 | 5 => {
                doc! { "update": name, "updates": [{ "q": { "_id": &id }, "u": self.document(id), "upsert": true }] }
            }
            6 => doc! { "findAndModify": name, "query": { "_id": id }, "update": self.change() },
            _ => doc! { "update": name, "updates": [{ "q": {}, "u": self.change(), "multi": true }] },
        }
    }

    async fn transaction(&mut self) {
        let mut session = self.client.start_session().await.unwrap();
        session.start_transaction().await.unwrap();
        for _ in 0..=self.below(4) {
            let name = self.pick(&["documents", "documents", "c0"]);
            let command = self.write(name);
            if self.client.database("one").run_command(command).session(&mut session).await.is_err() {
                break;
            }
        }
        let _refusal = if self.below(5) == 0 {
            session.abort_transaction().await
        } else {
            session.commit_transaction().await
        };
    }

    async fn define(&mut self) {
        let (database, name, other) =
            (self.pick(&["one", "one", "two"]), self.pick(&NAMES), self.pick(&NAMES));
        let (index, flag) = (self.pick(&["x", "y"]), self.below(2) == 0);
        let command = match self.below(24) {
            0 => doc! { "drop": name },
            1 => {
                doc! { "create": name, "validator": { "pad": { "$exists": true } }, "collation": { "locale": "fr" } }
            }
            2 => doc! { "create": name, "clusteredIndex": { "key": { "_id": 1 }, "unique": true } },
            3 => doc! { "create": "view", "viewOn": name, "pipeline": [{ "$limit": 3 }] },
            4 => doc! { "collMod": "view", "viewOn": other, "pipeline": [] },
            5 => doc! { "drop": "view" },
            6..=8 => {
                let spec =
                    doc! { "key": { index: 1 }, "name": index, "expireAfterSeconds": 1000, "sparse": true };
                doc! { "createIndexes": name, "indexes": [spec] }
            }
            9 => doc! { "dropIndexes": name, "index": self.pick(&[index, "*"]) },
            10 => {
                doc! { "collMod": name, "index": { "name": index, "hidden": flag, "expireAfterSeconds": 2000 } }
            }
            11 => {
                doc! { "collMod": name, "index": { "keyPattern": { index: 1 }, self.pick(&["prepareUnique", "unique", "forceNonUnique"]): true } }
            }
            12 => doc! { "collMod": name, "validator": if flag { doc! {} } else { doc! { "never": null } } },
            13 => doc! { "collMod": name, "validationAction": "warn" },
            14 => doc! { "collMod": name, "changeStreamPreAndPostImages": { "enabled": flag } },
            15 => {
                doc! { "collMod": "capped", "cappedMax": 3 + self.below(4), "cappedSize": 4096 * (2 + self.below(4)) }
            }
            16 => {
                doc! { "collMod": "series", "timeseries": { "granularity": self.pick(&["minutes", "hours"]) } }
            }
            17 => {
                doc! { "collMod": "series", "expireAfterSeconds": if flag { bson!("off") } else { bson!(2_000_000_000) } }
            }
            18 => doc! { "aggregate": "documents", "pipeline": [{ "$out": name }], "cursor": {} },
            19 => doc! { "convertToCapped": name, "size": 65536 },
            20 => return self.run("two", doc! { "dropDatabase": 1 }).await,
            _ => {
                let (from, to) = (format!("{database}.{name}"), format!("{}.{other}", self.pick(&DATABASES)));
                return self
                    .run("admin", doc! { "renameCollection": from, "to": to, "dropTarget": true })
                    .await;
            }
        };
        self.run(database, command).await;
    }

    pub async fn prepare(&self) {
        self.run("one", doc! { "create": "capped", "capped": true, "size": 8192, "max": 5 }).await;
        self.run("one", doc! { "create": "series", "timeseries": { "timeField": "at", "metaField": "by" } })
            .await;
    }

    pub async fn step(&mut self) {
        self.clock += 1;
        let (database, command) = match self.below(20) {
            0..=4 => return self.define().await,
            5 | 6 => return self.transaction().await,
            7 | 8 => {
                let at = DateTime::from_millis(1_767_225_600_000 + self.clock * 1000);
                let reading = doc! { "at": at, "by": self.below(2), "value": self.below(100) };
                ("one", doc! { "insert": "series", "documents": [reading] })
            }
            9 => (
                "one",
                doc! { "insert": "capped", "documents": [{ "_id": self.below(12), "n": 0 }, { "_id": self.below(12), "n": 0 }] },
            ),
            10 => (
                "one",
                doc! { "update": "capped", "updates": [{ "q": { "_id": { "$lt": self.below(12) } }, "u": { "$inc": { "n": 1 } }, "multi": true }] },
            ),
            11..=13 => {
                let name = self.pick(&NAMES);
                (self.pick(&DATABASES), self.write(name))
            }
            _ => ("one", self.write("documents")),
        };
        self.run(database, command).await;
    }
}
