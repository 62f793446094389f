//! The odd documents, names, collections and indexes that real deployments hold.
//!
//! They go into databases whose names start with `zoo`, as far as the server's version has them.

use bson::{
    Binary, Bson, DateTime, Decimal128, Document, JavaScriptCodeWithScope, RawDocumentBuf, Regex, Timestamp,
    cstr, doc, oid::ObjectId, rawdoc, spec::BinarySubtype,
};
use futures::AsyncWriteExt;

use crate::Deployment;

const DOCUMENT_BYTES_MAX: usize = 16 << 20;
const MINUTE_MILLIS: i64 = 60_000;
const YEAR_2026_MILLIS: i64 = 1_767_225_600_000;
/// Expiry that never takes effect during a test.
const FIFTY_YEARS_SECONDS: i32 = 50 * 365 * 86_400;

pub async fn load(deployment: &Deployment) {
    let zoo = Zoo(deployment);
    futures::join!(
        zoo.values(),
        zoo.ids(),
        zoo.names(),
        zoo.kinds(),
        zoo.time_series(),
        zoo.views(),
        zoo.indexes()
    );
}

struct Zoo<'a>(&'a Deployment);

impl Zoo<'_> {
    async fn run(&self, command: Document) {
        self.0.run("zoo", command).await;
    }

    async fn insert(&self, name: &str, documents: impl IntoIterator<Item = Document>) {
        let raw = documents.into_iter().map(|document| RawDocumentBuf::try_from(&document).unwrap());
        self.0.insert(&format!("zoo.{name}"), raw).await;
    }

    async fn values(&self) {
        let text = |content: &[u8]| [&(content.len() as i32 + 1).to_le_bytes(), content, b"\0"].concat();
        let number = 7_i32.to_le_bytes();
        let unusual: [&[&[u8]]; 7] = [
            &[b"\x06undefined\0\x0esymbol\0", &text(b"sym"), b"\x0cpointer\0", &text(b"d.c"), &[9; 12]],
            &[b"\x10again\0", &number, b"\x02again\0", &text(b"second")],
            &[b"\x02not utf-8\0", &text(b"\xff\xfe\xe9"), b"\x02inner nul\0", &text(b"x\0y")],
            &[b"\x0ana\xefve name\0"],
            &[b"\x01nan with payload\0", &0xfff8_0000_0000_beef_u64.to_le_bytes()],
            &[b"\x0bunsorted flags\0^z\0xmi\0"],
            &[b"\x04misnumbered\0", &framed(&[b"\x105\0", &number, b"\x105\0", &number])],
        ];
        let by_hand = unusual.iter().zip(0_i32..).map(|(elements, id)| {
            RawDocumentBuf::from_bytes(framed(&[b"\x10_id\0", &id.to_le_bytes(), &elements.concat()]))
                .unwrap()
        });
        self.0.insert("zoo.values", by_hand).await;

        let filler = |bytes| rawdoc! { "_id": "largest", "fill": binary(0, vec![0x5a; bytes]) };
        self.0.insert("zoo.values", [filler(DOCUMENT_BYTES_MAX - filler(0).as_bytes().len())]).await;

        let scoped = JavaScriptCodeWithScope { code: "g(y)".into(), scope: doc! { "y": 2_i64 } };
        let deep = (0..170).fold(doc! {}, |inner, _| doc! { "in": inner });
        self.insert("values", [
            doc! { "_id": "numbers", "int": 1, "long": 1_i64, "double": 1.0, "decimal": decimal("1.000"), "zero": -0.0 },
            doc! { "_id": "ends", "from": DateTime::MIN, "to": DateTime::MAX, "min": Bson::MinKey, "max": Bson::MaxKey },
            doc! { "_id": "code", "plain": Bson::JavaScriptCode("g()".into()), "scoped": scoped },
            doc! { "_id": "binary", "old": binary(2, vec![1, 2]), "uuid": binary(3, vec![3; 16]), "own": binary(200, vec![]) },
            doc! { "_id": "keys", "with.dot": 1, "": { "": [] }, "like json": { "$oid": "no", "$numberLong": "7" } },
            doc! { "_id": "deep", "in": deep },
            doc! { "_id": "empty timestamp" },
        ])
        .await;
        // An insert would replace it with the current time.
        let empty = doc! { "$set": { "at": Timestamp { time: 0, increment: 0 } } };
        self.run(doc! { "update": "values", "updates": [{ "q": { "_id": "empty timestamp" }, "u": empty }] })
            .await;
    }

    async fn ids(&self) {
        let ids = bson::bson!([
            Bson::MinKey, null, f64::NAN, f64::NEG_INFINITY, i64::MIN, -3, 0.25, decimal("0.3"),
            9_007_199_254_740_992.0, 9_007_199_254_740_993_i64, decimal("1E+6000"), "", "x\0", "é",
            Bson::Symbol("symbol".into()), {}, { "p": 1, "q": 2 }, { "q": 2, "p": 1 }, { "list": [1, [2]] },
            binary(0, vec![]), binary(4, vec![4; 16]), ObjectId::from_bytes([0xff; 12]), false, true,
            DateTime::from_millis(-1), Timestamp { time: 2, increment: 3 }, Bson::MaxKey,
        ]);
        self.insert("ids", ids.as_array().unwrap().iter().map(|id| doc! { "_id": id })).await;
    }

    async fn names(&self) {
        let long = "w".repeat(220);
        let names = [
            "x/y",
            "x%2Fy",
            "/../up",
            "back\\slash",
            "two words",
            "Upper",
            "upper",
            "a.b.c",
            "счета-請求",
            "any*",
            "oplog",
            "\"quoted\"\n",
            &long,
        ];
        for name in names {
            self.0.insert(&format!("zoo-names.{name}"), [rawdoc! { "_id": name }]).await;
        }
    }

    async fn kinds(&self) {
        self.run(doc! { "create": "empty" }).await;
        self.run(doc! { "create": "capped", "capped": true, "size": 1 << 16, "max": 40 }).await;
        self.insert("capped", (0..97).map(|n| doc! { "_id": n * 31 % 97 })).await;
        self.insert("validated", [doc! { "_id": 1, "size": "from before the rule" }]).await;
        let schema = doc! { "properties": { "size": { "bsonType": "int", "minimum": 0_i64 } } };
        self.run(doc! { "collMod": "validated", "validator": { "$jsonSchema": schema } }).await;
        let engine = doc! { "wiredTiger": { "configString": "block_compressor=zlib" } };
        self.run(doc! { "create": "tuned", "storageEngine": engine, "validator": { "n": 1 }, "validationAction": "warn" })
            .await;
        self.insert(
            "system.js",
            [doc! { "_id": "half", "value": Bson::JavaScriptCode("x => x / 2".into()) }],
        )
        .await;
        if self.0.version() >= (6, 0) {
            self.run(
                doc! { "create": "clustered", "clusteredIndex": { "key": { "_id": 1 }, "unique": true } },
            )
            .await;
            self.insert("clustered", (0..120).map(|n| doc! { "_id": format!("key {n}") })).await;
            self.run(doc! { "create": "images", "changeStreamPreAndPostImages": { "enabled": true } }).await;
        }
        let bucket = self.0.client().database("zoo").gridfs_bucket(None);
        let mut file = bucket.open_upload_stream("file").await.unwrap();
        file.write_all(&b"0123456789".repeat(70_000)).await.unwrap();
        file.close().await.unwrap();
    }

    async fn time_series(&self) {
        let readings = |start: i64, count: i64| {
            (0..count).map(move |n| {
                doc! { "at": DateTime::from_millis(start + n * MINUTE_MILLIS), "sensor": n % 3, "v": n as f64 / 8.0 }
            })
        };
        let options = doc! { "timeField": "at", "metaField": "sensor", "granularity": "minutes" };
        self.run(
            doc! { "create": "series", "timeseries": options, "expireAfterSeconds": FIFTY_YEARS_SECONDS },
        )
        .await;
        self.insert("series", readings(YEAR_2026_MILLIS, 2500)).await;
        let key = if self.0.version() >= (6, 0) {
            doc! { "v": 1 }
        } else {
            doc! { "sensor": 1, "at": -1 }
        };
        self.run(doc! { "createIndexes": "series", "indexes": [{ "name": "chosen", "key": key }] }).await;
        if self.0.version() >= (7, 0) {
            let options =
                doc! { "timeField": "at", "bucketMaxSpanSeconds": 900, "bucketRoundingSeconds": 900 };
            self.run(doc! { "create": "series before 1970", "timeseries": options }).await;
            self.insert("series before 1970", readings(-YEAR_2026_MILLIS, 50)).await;
        }
    }

    async fn views(&self) {
        let french = doc! { "locale": "fr", "strength": 2 };
        self.run(doc! { "create": "collated", "collation": &french }).await;
        self.insert("collated", ["peche", "pêche", "Péché"].map(|word| doc! { "_id": word, "word": word }))
            .await;
        let simple = doc! { "name": "simple", "key": { "word": 1 }, "collation": { "locale": "simple" } };
        self.run(doc! { "createIndexes": "collated", "indexes": [simple, { "name": "inherited", "key": { "word": -1 } }] })
            .await;
        let starts = Regex { pattern: cstr!("^p").into(), options: cstr!("i").into() };
        let views = [
            ("view", "collated", doc! { "$match": { "word": starts } }),
            ("a view on the view", "view", doc! { "$limit": 2_i64 }),
            ("dangling view", "absent", doc! { "$project": { "z": 1.0, "a": true } }),
        ];
        for (name, on, stage) in views {
            self.run(doc! { "create": name, "viewOn": on, "pipeline": [stage], "collation": &french }).await;
        }
    }

    async fn indexes(&self) {
        let rows = (0..400).map(|n| doc! { "_id": n, "z": n, "a": n % 9, "body": format!("term{n}"), "at": [n % 80, 2], "tags": [n, -n] });
        self.insert("indexed", rows).await;
        let mut indexes = vec![
            doc! { "name": "types and order", "key": { "z": 1_i64, "a": -1.0 }, "unique": true },
            doc! { "name": "text", "key": { "body": "text" }, "weights": { "body": 3 }, "default_language": "dutch", "language_override": "tongue" },
            doc! { "name": "sphere", "key": { "at": "2dsphere" }, "2dsphereIndexVersion": 2 },
            doc! { "name": "plane", "key": { "at": "2d" }, "bits": 18, "min": -90, "max": 90 },
            doc! { "name": "hashed id", "key": { "_id": "hashed" } },
            doc! { "name": "wildcard", "key": { "$**": 1 }, "wildcardProjection": { "tags": 1 } },
            doc! { "name": "partial", "key": { "tags": 1 }, "partialFilterExpression": { "z": { "$gt": 5_i64 }, "a": 1 } },
            doc! { "name": "hidden", "key": { "body": 1 }, "sparse": true, "hidden": true },
            doc! { "name": "expiry", "key": { "seen": 1 }, "expireAfterSeconds": FIFTY_YEARS_SECONDS },
            doc! { "name": "old format", "key": { "a": -1 }, "v": 1 },
        ];
        if self.0.version() >= (7, 0) {
            indexes.push(doc! { "name": "compound wildcard", "key": { "a": 1, "extra.$**": 1 } });
            indexes.push(doc! { "name": "soon unique", "key": { "z": -1 }, "prepareUnique": true });
        }
        self.run(doc! { "createIndexes": "indexed", "indexes": indexes }).await;
    }
}

/// A document or array around elements that no encoder would write.
fn framed(parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [&(body.len() as i32 + 5).to_le_bytes(), &body[..], b"\0"].concat()
}

fn binary(subtype: u8, bytes: Vec<u8>) -> Binary {
    Binary { subtype: BinarySubtype::from(subtype), bytes }
}

fn decimal(text: &str) -> Decimal128 {
    text.parse().unwrap()
}
