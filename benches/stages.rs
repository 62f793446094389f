//! The cost of each stage on one core, with no server and no store.

use std::hint::black_box;

use bson::{RawArrayBuf, RawBson, RawDocumentBuf, Timestamp, rawdoc};
use bytes::Bytes;
use criterion::{BatchSize, Criterion, Throughput, criterion_group, criterion_main};
use tidemark_history::routing::Ownership;
use tidemark_model::sort::Scratch;
use tidemark_model::{
    Batch, Chunk, CollectionId, CollectionSpec, Namespace, OpTime, Point, Selection, Sharding,
};
use tidemark_oplog::{Bounds, Capture, FoldOutput, Window};
use tidemark_storage::format::{
    cipher::Cipher,
    frame::{self, Place},
};
use tidemark_testbed::orders::{CUSTOMERS, STATUSES, numbered_order, order};

/// About 4 MB: one frame.
const ORDERS: usize = 8000;
const ENTRIES: usize = 100_000;
const MEMORY_BYTES: usize = 256 << 20;
const COLLECTION: CollectionId = CollectionId([1; 16]);
const PLAIN: Place<'static> = Place { cipher: None, serial: 0 };

fn batch(documents: impl Iterator<Item = RawDocumentBuf>) -> Batch {
    Batch::from_stream(documents.flat_map(RawDocumentBuf::into_bytes).collect::<Vec<_>>()).unwrap()
}

/// Throughput is in bytes of documents, also where a stage sees them compressed.
fn frames(criterion: &mut Criterion) {
    let reply = Bytes::copy_from_slice((0..ORDERS).map(order).collect::<RawArrayBuf>().as_bytes());
    let orders = Batch::from_array(reply.clone()).unwrap();
    let compressed = frame::encode_batch(orders.clone(), PLAIN).unwrap().freeze();
    let cipher = Cipher::new(&[7; 32]).unwrap();

    let mut group = criterion.benchmark_group("frames");
    group.throughput(Throughput::BytesDecimal(orders.document_bytes() as u64));
    group.bench_function("batch framing", |timer| timer.iter(|| Batch::from_array(reply.clone()).unwrap()));
    group.bench_function("compress", |timer| {
        timer.iter(|| frame::encode_batch(orders.clone(), PLAIN).unwrap())
    });
    group.bench_function("encrypt", |timer| {
        let with_room_for_a_tag = || [&compressed[..], &compressed[..]].concat();
        let seal = |message: &mut Vec<u8>| {
            message.truncate(compressed.len());
            cipher.seal(0, message, 0).unwrap();
        };
        timer.iter_batched_ref(with_room_for_a_tag, seal, BatchSize::PerIteration);
    });
    group.bench_function("decompress", |timer| {
        timer.iter(|| Batch::from_stream(frame::decode(&compressed, PLAIN).unwrap()).unwrap());
    });
}

/// Entry `n` of an oplog of half inserts, four tenths updates and one tenth deletes, after a copy of `ORDERS`.
fn entry(n: usize) -> RawDocumentBuf {
    let newest = ORDERS + n / 2;
    let (op, id, o) = match n % 10 {
        0 | 2 | 4 | 6 | 8 => ("i", newest, numbered_order(newest)),
        9 => ("d", newest, rawdoc! { "_id": newest as i64 }),
        _ => {
            let diff = rawdoc! { "u": { "status": STATUSES[n % 6] }, "i": { "revision": n as i32 } };
            ("u", newest - 5 * (n * 7 % 40), rawdoc! { "$v": 2, "diff": diff })
        }
    };
    rawdoc! {
        "op": op, "ns": "shop.orders", "ui": COLLECTION.to_binary(), "o": o, "o2": { "_id": id as i64 },
        "ts": Timestamp { time: 1, increment: n as u32 + 1 }, "t": 1_i64, "v": 2_i64, "wall": bson::DateTime::MIN,
    }
}

/// Returns how many documents there are at the end.
fn fold(copy: &Batch, entries: &Batch) -> usize {
    let namespace = Namespace::new("shop", "orders");
    let spec = CollectionSpec { namespace, id: Some(COLLECTION), options: rawdoc! {}, indexes: Vec::new() };
    let bounds = Bounds { copy_start: Point::MIN, mark: Point::MIN, point: Point::MAX };
    let scratch = Scratch::new(&std::env::temp_dir(), None);
    let mut window = Window::new([&spec], bounds, &Selection::default(), &scratch, MEMORY_BYTES);
    window.accept(entries).unwrap();
    let mut fold = window.finish().unwrap().fold(0, FoldOutput::Present, MEMORY_BYTES).unwrap();
    let (untouched, mut rest) = (fold.pass_untouched(copy.clone()).unwrap(), fold.finish().unwrap());
    std::iter::from_fn(|| rest.next_batch().unwrap()).chain([untouched]).map(|batch| batch.len()).sum()
}

/// Throughput is in entries.
fn oplog(criterion: &mut Criterion) {
    let (copy, entries) = (batch((0..ORDERS).map(numbered_order)), batch((0..ENTRIES).map(entry)));
    assert_eq!(fold(&copy, &entries), ORDERS + ENTRIES * 4 / 10);

    let mut group = criterion.benchmark_group("oplog");
    group.throughput(Throughput::Elements(ENTRIES as u64)).sample_size(10);
    group.bench_function("capture", |timer| {
        let mut kept = Vec::new();
        timer.iter(|| {
            kept.clear();
            Capture::new(OpTime::default(), &Selection::default()).accept(&entries, &mut kept).unwrap()
        });
    });
    group.bench_function("fold", |timer| timer.iter(|| fold(&copy, black_box(&entries))));
}

/// Throughput is in documents. Two shards take turns at 1,000 chunks.
fn ownership(criterion: &mut Criterion) {
    const CHUNKS: i64 = 1000;
    let orders = batch((0..ORDERS).map(order));
    let mut group = criterion.benchmark_group("ownership");
    group.throughput(Throughput::Elements(ORDERS as u64));
    let ranged = ("ranged", RawBson::from(1), 0, CUSTOMERS as i64 / CHUNKS);
    for (name, kind, first, width) in [ranged, ("hashed", "hashed".into(), i64::MIN, i64::MAX / CHUNKS * 2)] {
        let bound = |n: i64| rawdoc! { "customer": first.wrapping_add(n.wrapping_mul(width)) };
        let chunk = |n| Chunk { min: bound(n), max: bound(n + 1), shard: (n % 2).to_string(), bytes: 0 };
        let key = rawdoc! { "customer": kind };
        let chunks = (0..CHUNKS).map(chunk).collect();
        let ownership =
            Ownership::new(&Sharding { key, unique: false, chunks, zones: Vec::new() }, "0").unwrap();
        group.bench_function(name, |timer| {
            timer.iter(|| orders.documents().filter(|order| ownership.owns(order).unwrap()).count());
        });
    }
}

criterion_group! {
    name = stages;
    config = Criterion::default()
        .warm_up_time(std::time::Duration::from_millis(500))
        .measurement_time(std::time::Duration::from_secs(2))
        .sample_size(20);
    targets = frames, oplog, ownership
}
criterion_main!(stages);
