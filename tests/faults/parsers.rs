//! The fuzz targets' checks, on their seeds and on seeded mutations of them.

#[path = "../../fuzz/src/checks/mod.rs"]
mod checks;

use std::cell::RefCell;

use bson::{doc, rawdoc};
use rand::{RngExt, SeedableRng, rngs::SmallRng};

const CHAINS: u64 = 60;
const MUTATIONS_IN_A_CHAIN: usize = 4;

fn shake(seeds: Vec<Vec<u8>>, check: fn(&[u8])) {
    let random = RefCell::new(SmallRng::seed_from_u64(1));
    let scramble = |bytes: &mut Vec<u8>, _| {
        let (at, byte) = random.borrow_mut().random::<(u16, u8)>();
        let length = bytes.len().max(1);
        bytes.resize(length, 0);
        bytes[usize::from(at) % length] = byte;
    };
    for seed in seeds {
        check(&seed);
        for _ in 0..CHAINS {
            let mut input = seed.clone();
            for _ in 0..MUTATIONS_IN_A_CHAIN {
                let number = random.borrow_mut().random();
                input = checks::mutate(&input, number, &scramble);
                check(&input);
            }
        }
    }
}

#[test]
fn padding_at_every_level_of_a_diff_is_bounded() {
    let (mut array, mut diff) = (bson::bson!([]), doc! { "a": true, "l": 5_000_000 });
    for _ in 0..3 {
        (array, diff) = (bson::bson!([array]), doc! { "a": true, "l": 5_000_000, "s0": diff });
    }
    let input = [doc! { "_id": 1, "list": array }, doc! { "$v": 2, "diff": { "slist": diff } }];
    checks::diffs::check(&input.map(|document| document.to_vec().unwrap()).concat());
}

#[test]
fn an_entry_that_repeats_its_object_is_stored_well_formed() {
    let insert = rawdoc! { "op": "i", "ns": "d.c", "o": { "_id": 1 } };
    let entry = rawdoc! {
        "op": "c", "ns": "admin.$cmd", "o": "text", "o": { "applyOps": [insert] },
        "ts": bson::Timestamp { time: 1, increment: 1 }, "t": 1_i64,
    };
    checks::oplog_entries::check(entry.as_bytes());
}

macro_rules! tests {
    ($($target:ident),*) => {$(
        #[test]
        fn $target() {
            shake(checks::$target::seeds(), checks::$target::check);
        }
    )*};
}

tests!(codec_decoder, codec_round_trip, diffs, dumps, frames, manifests, oplog_entries, points, shard_keys);
