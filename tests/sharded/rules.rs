//! The rules of routing and placement, in cases that a real cluster is slow to get into.

use bson::{RawBson, RawDocumentBuf, rawdoc};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tidemark_history::routing::{DdlSpans, Held, Ownership, Routing};
use tidemark_model::{
    Chunk, CollectionId, CollectionSpec, ErrorKind, Namespace, Point, Selection, Sharding, Zone,
};
use tidemark_pipeline::presplit::{Shard, place};

const ID: CollectionId = CollectionId([1; 16]);

/// Chunk `n` of the key `field` starts at `10 * n`.
fn layout(field: &str, chunks: &[(&str, u64)]) -> Sharding {
    let bound = |n: usize| {
        let value = match n {
            0 => RawBson::MinKey,
            _ if n == chunks.len() => RawBson::MaxKey,
            _ => RawBson::Int32(10 * n as i32),
        };
        one_field(field, value)
    };
    let chunks = chunks.iter().enumerate();
    let chunks = chunks.map(|(n, &(shard, bytes))| Chunk {
        min: bound(n),
        max: bound(n + 1),
        shard: shard.into(),
        bytes,
    });
    Sharding { key: one_field(field, 1.into()), unique: false, chunks: chunks.collect(), zones: Vec::new() }
}

fn one_field(name: &str, value: RawBson) -> RawDocumentBuf {
    let mut document = RawDocumentBuf::new();
    document.append(<&bson::raw::CStr>::try_from(name).unwrap(), value);
    document
}

fn routing(chunks: &[Chunk]) -> Routing {
    let mut routing = Routing::default();
    routing.add("databases", rawdoc! { "_id": "d", "primary": "a" }.as_bytes()).unwrap();
    routing
        .add("collections", rawdoc! { "_id": "d.c", "uuid": ID.to_binary(), "key": { "k": 1 } }.as_bytes())
        .unwrap();
    for Chunk { min, max, shard, .. } in chunks.iter().rev().cloned() {
        routing
            .add(
                "chunks",
                rawdoc! { "uuid": ID.to_binary(), "min": min, "max": max, "shard": shard }.as_bytes(),
            )
            .unwrap();
    }
    routing
}

fn spec(name: &str, id: CollectionId, indexes: &[&str]) -> CollectionSpec {
    let indexes = indexes.iter().map(|&name| rawdoc! { "name": name }).collect();
    CollectionSpec { namespace: Namespace::parse(name), id: Some(id), options: rawdoc! {}, indexes }
}

fn held<'a>(set: &'a str, spec: &'a CollectionSpec) -> Held<'a> {
    Held { set, spec, documents: 1, bytes: 100 }
}

#[test]
fn a_compound_key_is_owned_as_a_search_of_every_chunk_says() {
    let mut random = SmallRng::seed_from_u64(4);
    for _ in 0..200 {
        let grid = (0..27).map(|n| [n / 9, n / 3 % 3, n % 3]);
        let starts: Vec<_> = grid.clone().filter(|&key| key == [0; 3] || random.random_bool(0.4)).collect();
        let owners: Vec<_> = starts.iter().map(|_| if random.random() { "a" } else { "b" }).collect();
        let chunks = starts.iter().zip(&owners).map(|(&[x, y, z], &shard)| Chunk {
            min: rawdoc! { "x": x, "n.y": y, "z": z },
            max: rawdoc! {},
            shard: shard.into(),
            bytes: 0,
        });
        let key = rawdoc! { "x": 1, "n.y": 1, "z": 1 };
        let ownership = Ownership::new(
            &Sharding { key, unique: false, chunks: chunks.collect(), zones: Vec::new() },
            "a",
        )
        .unwrap();
        for key @ [x, y, z] in grid {
            let owner = owners[starts.iter().rposition(|start| *start <= key).unwrap()];
            let document = rawdoc! { "z": f64::from(z), "n": { "y": i64::from(y) }, "x": x };
            assert_eq!(ownership.owns(document.as_bytes()).unwrap(), owner == "a", "{key:?} in {starts:?}");
        }
    }
}

#[test]
fn a_sole_owner_is_not_checked_and_a_former_one_is_not_read() {
    let (stale, fresh) = (spec("d.c", ID, &["_id_"]), spec("d.c", ID, &["_id_", "later"]));
    let routing = routing(&layout("k", &[("b", 0), ("b", 0)]).chunks);
    let routes =
        routing.route(&[held("a", &stale), held("b", &fresh)], &["a", "b"], &Selection::default()).unwrap();
    let [routed] = &routes.collections[..] else { panic!("{routes:?}") };
    assert!(matches!(&routed.parts[..], [part] if part.held == 1 && part.ownership.is_none()));
    assert_eq!((&routed.spec, routes.warnings.len()), (&fresh, 0));
}

#[test]
fn what_the_shards_disagree_on_is_reported() {
    let (left, right) =
        (spec("d.c", ID, &["_id_", "failed_elsewhere"]), spec("d.c", CollectionId([2; 16]), &["_id_"]));
    let stray = spec("d.stray", CollectionId([3; 16]), &[]);
    let copies = [held("a", &left), held("b", &right), held("b", &stray)];
    let routes = routing(&layout("k", &[("a", 0), ("b", 0)]).chunks)
        .route(&copies, &["a", "b"], &Selection::default())
        .unwrap();
    let [routed] = &routes.collections[..] else { panic!("{routes:?}") };
    assert_eq!((routed.parts.len(), &routed.spec.indexes), (2, &right.indexes));
    assert!(
        matches!(&routes.warnings[..], [index, copy] if index.contains("failed_elsewhere") && copy.contains("d.stray"))
    );
}

#[test]
fn a_missing_chunk_or_shard_is_an_error_and_never_a_fragment() {
    let (copy, chunks) = (spec("d.c", ID, &[]), layout("k", &[("a", 0), ("new", 0), ("a", 0)]).chunks);
    let route = |chunks: &[Chunk]| {
        routing(chunks).route(&[held("a", &copy)], &["a"], &Selection::default()).unwrap_err()
    };
    assert!(route(&chunks).to_string().contains("the shard new"));
    for missing in 0..3 {
        let mut rest = chunks.clone();
        rest.remove(missing);
        assert_eq!(route(&rest).kind(), ErrorKind::Damaged);
    }
}

#[test]
fn operations_that_overlap_make_one_span() {
    let (mut spans, at) = (DdlSpans::new(&Selection::new(&["d"], &[]).unwrap()), |n| Point::new(1, n));
    let sections = [
        ("a", "d.x", rawdoc! { "command": "rename" }, 10, 20),
        ("b", "d.y", rawdoc! { "command": "dropCollection" }, 20, 30),
        ("a", "d.x", rawdoc! { "recvChunk": 1 }, 28, 40),
        ("b", "other.x", rawdoc! { "command": "rename" }, 30, 40),
    ];
    for (set, name, reason, from, to) in sections {
        let entry = rawdoc! { "_id": name, "reason": reason };
        for (point, op) in [(from, b'i'), (to, b'd')] {
            spans
                .written(set, "collection_critical_sections", at(point), op, entry.as_bytes(), None)
                .unwrap();
        }
    }
    // A lock that is taken again for the same reason logs only its state.
    spans
        .copied("config", "locks", rawdoc! { "_id": "d.z", "state": 0, "why": "dropCollection" }.as_bytes())
        .unwrap();
    let (diff, id) = (rawdoc! { "$v": 2, "diff": { "u": { "state": 2 } } }, rawdoc! { "_id": "d.z" });
    spans.written("config", "locks", at(50), b'u', diff.as_bytes(), Some(id.as_bytes())).unwrap();
    for n in 1..60 {
        let wanted = match n {
            10..30 => Some((at(9), Some(at(30)))),
            50.. => Some((at(49), None)),
            _ => None,
        };
        assert_eq!(spans.around(at(n)).map(|span| (span.before, span.after)), wanted, "at {n}");
    }
}

/// Each placement as its least key and its shard, on shards `t0`, `t1` and so on with these zones.
fn placed(sharding: &Sharding, zones: &[&[&str]]) -> Vec<String> {
    let shard = |(n, zones): (usize, &&[&str])| Shard {
        name: format!("t{n}"),
        zones: zones.iter().map(|&zone| zone.into()).collect(),
    };
    let shards: Vec<_> = zones.iter().enumerate().map(shard).collect();
    let field = sharding.key.iter().next().unwrap().unwrap().0.as_str();
    let placements = place(sharding, &shards, &layout(field, &[("t1", 0)]).chunks).unwrap();
    let start = |min: &RawDocumentBuf| min.iter().next().unwrap().unwrap().1.as_i32().unwrap_or(0);
    placements.iter().map(|placement| format!("{} {}", start(&placement.min), placement.shard)).collect()
}

#[test]
fn chunks_are_dealt_by_their_bytes() {
    let chunks = [("a", 600), ("b", 100), ("a", 200), ("b", 300)];
    assert_eq!(placed(&layout("_id", &chunks), &[&[], &[]]), ["0 t1", "10 t0"]);
    assert_eq!(placed(&layout("_id", &chunks), &[&[], &[], &[]]), ["0 t1", "10 t0", "30 t2"]);
    assert!(placed(&layout("_id", &chunks), &[&[]]).is_empty());
}

#[test]
fn shards_that_may_share_an_id_stay_apart_while_that_is_cheap() {
    let chunks = [("a", 500), ("b", 100), ("a", 500), ("b", 100)];
    assert_eq!(placed(&layout("k", &chunks), &[&[], &[]]), ["0 t1", "10 t0", "20 t1", "30 t0"]);
    assert_eq!(placed(&layout("k", &chunks), &[&[], &[], &[]]), ["0 t1", "10 t0", "20 t2", "30 t0"]);
    assert_eq!(placed(&layout("k", &chunks.repeat(500)), &[&[], &[]]), ["0 t1", "10000 t0"]);
}

#[test]
fn a_zone_goes_to_its_shards_even_from_the_middle_of_a_chunk() {
    let mut sharding = layout("k", &[("a", 100)]);
    let zone = |name: &str, min, max| Zone {
        name: name.into(),
        min: rawdoc! { "k": min },
        max: rawdoc! { "k": max },
    };
    sharding.zones = vec![zone("east", 3, 5), zone("absent", 6, 7)];
    assert_eq!(placed(&sharding, &[&[], &[], &["east"]]), ["0 t1", "3 t2", "5 t0"]);
}
