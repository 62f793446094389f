//! Oplog entries, captured and then folded into a small copy.

use std::sync::LazyLock;

use bson::{Document, Timestamp, doc, rawdoc};
use tidemark_model::sort::Scratch;
use tidemark_model::{Batch, CollectionId, CollectionSpec, Namespace, OpTime, Point, Result, Selection};
use tidemark_oplog::{Bounds, Capture, FoldOutput, Window};

use super::{binary, documents, every_type, is_framed, stream};

const MEMORY_BYTES: usize = 1 << 20;

static SEEDS: LazyLock<Vec<Vec<u8>>> = LazyLock::new(seeds);

pub fn check(input: &[u8]) {
    let documents = documents(input);
    let entries = Batch::from_stream(documents.concat()).unwrap();
    let is_sound = documents.iter().all(|entry| is_framed(entry));
    for selection in [Selection::default(), Selection::new(&["d.c"], &[]).unwrap()] {
        let mut kept = Vec::new();
        if Capture::new(OpTime::default(), &selection).accept(&entries, &mut kept).is_ok() && is_sound {
            assert!(
                Batch::from_stream(kept).unwrap().documents().all(is_framed),
                "a malformed entry was stored"
            );
        }
    }
    for point in [Point::new(3, 1), Point::MAX] {
        let _ = fold(&entries, point, &mut |document| assert!(!is_sound || is_framed(document)));
    }
    // A fold that refused everything would pass the checks above.
    if let Some(seed) = SEEDS.iter().position(|seed| seed == input) {
        let mut arrays = Vec::new();
        let mut visit = |document: &[u8]| {
            let document = Document::from_reader(document).unwrap();
            arrays.extend(document.get_array("a").ok().cloned());
        };
        fold(&entries, Point::MAX, &mut visit).expect("sound entries were refused");
        arrays.sort_by_key(|array| array[0].as_i32());
        assert_eq!(bson::bson!(arrays), arrays_after(seed), "seed {seed} was folded wrongly");
    }
}

/// The field `a` of the copied documents after each seed.
fn arrays_after(seed: usize) -> bson::Bson {
    match seed {
        0 | 1 => bson::bson!([[0], [1, 2]]),
        2 => bson::bson!([[0], [1], [2]]),
        _ => bson::bson!([]),
    }
}

fn fold(entries: &Batch, point: Point, visit: &mut dyn FnMut(&[u8])) -> Result<()> {
    let spec = CollectionSpec {
        namespace: Namespace::new("d", "c"),
        id: Some(CollectionId([1; 16])),
        options: rawdoc! {},
        indexes: vec![rawdoc! { "v": 2, "key": { "_id": 1 }, "name": "_id_" }],
    };
    let copy = Batch::from_stream(stream((0..3).map(|n| doc! { "_id": n, "a": [n] })))?;
    let bounds = Bounds { copy_start: Point::MIN, mark: Point::new(1, 1), point };
    let scratch = Scratch::new(&std::env::temp_dir(), None);
    let mut window = Window::new([&spec], bounds, &Selection::default(), &scratch, MEMORY_BYTES);
    window.accept(entries)?;
    let folded = window.finish()?;
    for (position, collection) in folded.collections.iter().enumerate() {
        collection
            .spec
            .indexes
            .iter()
            .chain([&collection.spec.options])
            .for_each(|part| visit(part.as_bytes()));
        let mut fold = folded.fold(position, FoldOutput::Present, MEMORY_BYTES)?;
        if collection.copy.is_some() {
            fold.pass_untouched(copy.clone())?.documents().for_each(&mut *visit);
        }
        let mut rest = fold.finish()?;
        while let Some(batch) = rest.next_batch()? {
            batch.documents().for_each(&mut *visit);
        }
    }
    Ok(())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let at = |time| Timestamp { time, increment: 1 };
    let write = |op, o: Document| doc! { "op": op, "ns": "d.c", "ui": binary(4, &[1; 16]), "o": o, "o2": { "_id": 1 } };
    let command = |id, o: Document| doc! { "op": "c", "ns": "d.$cmd", "ui": binary(4, &[id; 16]), "o": o };
    let step = |previous: u32, o: Document| {
        let before = doc! { "ts": Timestamp { time: previous, increment: previous.min(1) }, "t": 1_i64 };
        doc! { "op": "c", "ns": "admin.$cmd", "o": o, "lsid": { "id": binary(4, &[9; 16]) }, "txnNumber": 1_i64, "prevOpTime": before }
    };
    let insert = write("i", doc! { "_id": { "n": 7.0 }, "all": every_type() });
    let update = write("u", doc! { "$v": 2, "diff": { "sa": { "a": true, "u1": 2 } } });
    let delete = write("d", doc! { "_id": 2 });
    let index = doc! { "v": 2, "key": { "a": 1 }, "name": "a" };
    let view = doc! { "_id": "d.v", "viewOn": "c", "pipeline": [] };
    let histories = [
        vec![insert.clone(), update.clone(), delete.clone(), write("n", doc! { "msg": "idle" })],
        vec![
            step(0, doc! { "applyOps": [&insert], "partialTxn": true }),
            step(1, doc! { "applyOps": [&update, &delete], "prepare": true }),
            step(2, doc! { "commitTransaction": 1, "commitTimestamp": at(2) }),
            step(0, doc! { "applyOps": [&delete], "prepare": true }),
            step(4, doc! { "abortTransaction": 1 }),
        ],
        vec![
            command(1, doc! { "createIndexes": "c", "v": 2, "key": { "b": 1 }, "name": "b" }),
            command(1, doc! { "commitIndexBuild": "c", "indexes": [&index] }),
            command(
                1,
                doc! { "collMod": "c", "validator": { "a": 1 }, "index": { "name": "a", "hidden": true } },
            ),
            command(1, doc! { "dropIndexes": "c", "index": "b" }),
            command(1, doc! { "renameCollection": "d.c", "to": "d.e", "stayTemp": false }),
        ],
        vec![
            command(1, doc! { "drop": "c" }),
            command(1, doc! { "create": "c", "capped": true, "size": 4096, "idIndex": &index }),
            insert,
            doc! { "op": "i", "ns": "d.system.views", "ui": binary(4, &[3; 16]), "o": view },
            command(
                2,
                doc! { "create": "system.buckets.s", "timeseries": { "timeField": "t", "granularity": "seconds" } },
            ),
            command(
                2,
                doc! { "collMod": "system.buckets.s", "timeseries": { "granularity": "hours" }, "expireAfterSeconds": 5 },
            ),
            command(0, doc! { "dropDatabase": 1 }),
        ],
    ];
    let stamp = |(mut entry, time): (Document, u32)| {
        entry.extend(doc! { "ts": at(time), "t": 1_i64, "v": 2 });
        entry
    };
    histories.map(|history| stream(history.into_iter().zip(1..).map(stamp))).into()
}
