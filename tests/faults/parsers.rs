//! The fuzz targets' checks, on their seeds and on seeded mutations of them.

#[path = "../../fuzz/src/checks/mod.rs"]
mod checks;

use std::cell::RefCell;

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

macro_rules! tests {
    ($($target:ident),*) => {$(
        #[test]
        fn $target() {
            shake(checks::$target::seeds(), checks::$target::check);
        }
    )*};
}

tests!(diffs, dumps, frames, manifests, oplog_entries, points, shard_keys);
