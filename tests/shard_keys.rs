//! The order and the hash of shard keys equal the server's, for every BSON type.

use std::cmp::Ordering;

use bson::{Decimal128, RawDocumentBuf, doc};
use futures::TryStreamExt;
use mongodb::options::Hint;
use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use tidemark_model::order;
use tidemark_model::raw::{self, Element, kind::*};
use tidemark_testbed::Deployment;

const VALUES: usize = 6000;
const KINDS: [u8; 21] = [
    DOUBLE,
    STRING,
    DOCUMENT,
    ARRAY,
    BINARY,
    UNDEFINED,
    OBJECT_ID,
    BOOLEAN,
    DATE,
    NULL,
    REGEX,
    DB_POINTER,
    CODE,
    SYMBOL,
    CODE_WITH_SCOPE,
    INT32,
    TIMESTAMP,
    INT64,
    DECIMAL,
    MAX_KEY,
    MIN_KEY,
];
/// Where kinds of number round, overflow or tie. Each is tried as a double and as a decimal, with either sign.
const EDGES: [&str; 27] = [
    "0",
    "0.000",
    "0E+300",
    "0.1",
    "0.5",
    "1",
    "1.000",
    "1.5",
    "2.5",
    "2.500000000000000000000000000000001",
    "0.1000000000000000055511151231257827",
    "0.1000000000000000055511151231257828",
    "2147483648",
    "9007199254740992",
    "9007199254740993",
    "9223372036854775807",
    "9223372036854775807.5",
    "9223372036854775808",
    "9223372036854777856",
    "1E+19",
    "1.7976931348623157E+308",
    "1E+309",
    "5E-324",
    "1E-6176",
    "9.999999999999999999999999999999999E+6144",
    "Infinity",
    "NaN",
];

/// A type and its encoded value.
type Value = (u8, Vec<u8>);

struct Values(SmallRng);

impl Values {
    fn any(&mut self, depth: u32) -> Value {
        let is_number = self.0.random_bool(0.4);
        let kind = self.pick(if is_number { &[DOUBLE, INT32, INT64, DECIMAL] } else { &KINDS });
        let bytes = match kind {
            DOUBLE => self.double().to_le_bytes().into(),
            INT32 => (self.integer() as i32).to_le_bytes().into(),
            INT64 | DATE => self.integer().to_le_bytes().into(),
            // The server would put the time in the place of an empty timestamp.
            TIMESTAMP => (self.integer() | 1).to_le_bytes().into(),
            DECIMAL => self.decimal().into(),
            STRING | SYMBOL | CODE => self.string(),
            DOCUMENT | ARRAY => self.document(kind, depth),
            BINARY => {
                let length = self.0.random_range(0..4);
                [&(length as i32).to_le_bytes()[..], &[self.pick(&[0, 1, 0x80, 0xFF])], &self.bytes(length)]
                    .concat()
            }
            OBJECT_ID => self.bytes(12),
            BOOLEAN => vec![self.pick(&[0, 1])],
            REGEX => {
                format!("{}\0{}\0", self.pick(&["", "a", "ab", "é"]), self.pick(&["", "i", "im", "x"])).into()
            }
            // A namespace holds no NUL, and the server's indexes would cut it there.
            DB_POINTER => [encoded(self.pick(&["", "a.b", "a.é", "b"])), self.bytes(12)].concat(),
            CODE_WITH_SCOPE => {
                let parts = [self.string(), self.document(DOCUMENT, depth)].concat();
                [&(parts.len() as i32 + 4).to_le_bytes()[..], &parts].concat()
            }
            _ => Vec::new(),
        };
        (kind, bytes)
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.0).unwrap()
    }

    fn bytes(&mut self, length: usize) -> Vec<u8> {
        (0..length).map(|_| self.pick(&[0, 1, 0x7F, 0x80, 0xFF])).collect()
    }

    fn edge(&mut self) -> String {
        format!("{}{}", self.pick(&["", "-"]), self.pick(&EDGES))
    }

    fn integer(&mut self) -> i64 {
        match self.0.random_range(0..3) {
            0 => self.0.random_range(-3..4),
            1 => (self.edge().parse::<f64>().unwrap() as i64).saturating_add(self.0.random_range(-1..2)),
            _ => self.0.random::<i64>() >> self.0.random_range(0..64),
        }
    }

    fn double(&mut self) -> f64 {
        match self.0.random_range(0..4) {
            0 => self.integer() as f64 / 2.0,
            1 => f64::from_bits(self.0.random()),
            _ => self.edge().parse().unwrap(),
        }
    }

    fn decimal(&mut self) -> [u8; 16] {
        let text = match self.0.random_range(0..5) {
            0 => format!("{}E{}", self.integer(), self.0.random_range(-20..4)),
            1 => format!("{}.5", self.integer()),
            2 => format!("{:e}", self.double()),
            _ => self.edge(),
        };
        text.parse::<Decimal128>().unwrap_or_else(|error| panic!("{text}: {error}")).bytes()
    }

    fn string(&mut self) -> Vec<u8> {
        let text: String =
            (0..self.0.random_range(0..4)).map(|_| self.pick(&['a', 'B', '\0', 'é', '😀'])).collect();
        encoded(&text)
    }

    fn document(&mut self, kind: u8, depth: u32) -> Vec<u8> {
        let fields = (0..if depth < 3 { self.0.random_range(0..3) } else { 0 }).map(|position| {
            let name = if kind == ARRAY {
                format!("{position}")
            } else {
                format!("{}{position}", self.pick(&["", "a", "é"]))
            };
            (name, self.any(depth + 1))
        });
        document(fields.collect::<Vec<_>>().iter().map(|(name, value)| (&**name, value)))
    }
}

fn encoded(text: &str) -> Vec<u8> {
    [&(text.len() as i32 + 1).to_le_bytes(), text.as_bytes(), &[0]].concat()
}

fn document<'a>(fields: impl IntoIterator<Item = (&'a str, &'a Value)>) -> Vec<u8> {
    let mut out = Vec::new();
    let start = raw::open_document(&mut out);
    for (name, (kind, bytes)) in fields {
        raw::push_element(&mut out, *kind, name.as_bytes(), bytes);
    }
    raw::close_document(&mut out, start);
    out
}

fn element((kind, value): &Value) -> Element<'_> {
    Element { kind: *kind, name: b"", value }
}

fn show(value: &Value) -> String {
    let holder = RawDocumentBuf::from_bytes(document([("v", value)])).unwrap();
    bson::Document::try_from(&*holder).map_or_else(|_| format!("{value:?}"), |parsed| format!("{parsed:?}"))
}

#[tokio::test]
async fn order_and_hash_equal_the_servers() {
    let server = Deployment::standalone().await;
    for seed in 0..3 {
        let mut source = Values(SmallRng::seed_from_u64(seed));
        let values: Vec<_> = (0..VALUES).map(|_| source.any(0)).collect();
        assert!(KINDS.iter().all(|kind| values.iter().any(|value| value.0 == *kind)));

        // An index sorts as the chunk map does, and breaks ties by the order of insertion. Every value
        // goes in twice, so equal ones interleave. The wrapper keeps an array from being taken apart.
        let wrapped = |value: &Value| (DOCUMENT, document([("v", value)]));
        let hashable = |value: &Value| if value.0 == ARRAY { wrapped(value) } else { value.clone() };
        let stored = values.iter().chain(&values).enumerate().map(|(n, value)| {
            let id = (INT32, (n as i32).to_le_bytes().into());
            let fields = [("_id", &id), ("sorted", &wrapped(value)), ("hashed", &hashable(value))];
            RawDocumentBuf::from_bytes(document(fields)).unwrap()
        });
        let name = format!("seed{seed}");
        let indexes = [
            doc! { "name": "sorted", "key": { "sorted": 1 } },
            doc! { "name": "hashed", "key": { "hashed": "hashed" } },
        ];
        server.run("keys", doc! { "createIndexes": &name, "indexes": indexes.to_vec() }).await;
        server.insert(&format!("keys.{name}"), stored).await;
        let collection = server.client().database("keys").collection::<RawDocumentBuf>(&name);
        let scan = async |index: &str, projection| -> Vec<RawDocumentBuf> {
            let rows = collection.find(doc! {}).projection(projection).hint(Hint::Name(index.into()));
            let rows: Vec<_> = rows.await.unwrap().try_collect().await.unwrap();
            assert_eq!(rows.len(), 2 * VALUES);
            rows
        };
        let number = |row: &RawDocumentBuf| row.get_i32("_id").unwrap() as usize;

        for row in scan("hashed", doc! { "_id": 1, "key": { "$meta": "indexKey" } }).await {
            let value = hashable(&values[number(&row) % VALUES]);
            let hash = row.get_document("key").unwrap().get_i64("hashed").unwrap();
            assert_eq!(
                order::hash(element(&value)).unwrap(),
                hash,
                "seed {seed}: the hash of {}",
                show(&value)
            );
        }

        let rows: Vec<_> = scan("sorted", doc! { "_id": 1 }).await.iter().map(number).collect();
        let (mut rank, mut ranks) = (0, vec![0; VALUES]);
        for pair in rows.windows(2) {
            // A run of equal values ends where the second copies give way to a first one.
            rank += usize::from(pair[0] >= VALUES && pair[1] < VALUES);
            ranks[pair[1] % VALUES] = rank;
        }
        let neighbours = rows.windows(2).map(|pair| (pair[0] % VALUES, pair[1] % VALUES));
        let strangers =
            (0..20 * VALUES).map(|_| (source.0.random_range(0..VALUES), source.0.random_range(0..VALUES)));
        for (a, b) in neighbours.chain(strangers) {
            let found = order::compare(element(&values[a]), element(&values[b])).unwrap();
            assert_eq!(
                found,
                ranks[a].cmp(&ranks[b]),
                "seed {seed}: {} and {}",
                show(&values[a]),
                show(&values[b])
            );
        }
    }
}

#[test]
fn nesting_is_followed_as_deep_as_a_server_allows_and_no_deeper() {
    let nested =
        |depth| (0..depth).fold((NULL, Vec::new()), |inner, _| (DOCUMENT, document([("a", &inner)])));
    let (deep, too_deep) = (nested(200), nested(5000));
    assert_eq!(order::compare(element(&deep), element(&deep)).unwrap(), Ordering::Equal);
    order::hash(element(&deep)).unwrap();
    assert!(
        order::compare(element(&too_deep), element(&too_deep)).unwrap_err().to_string().contains("nested")
    );
    assert!(order::hash(element(&too_deep)).unwrap_err().to_string().contains("nested"));
}

#[test]
fn a_value_that_is_cut_short_is_an_error() {
    for kind in [DOUBLE, INT32, INT64, DECIMAL, STRING, DOCUMENT, DATE, TIMESTAMP, CODE_WITH_SCOPE] {
        let value = (kind, vec![1, 0, 0]);
        assert!(order::compare(element(&value), element(&value)).is_err(), "type {kind}");
    }
}
