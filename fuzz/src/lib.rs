//! Joins the checks to libFuzzer. The ordinary tests run the same checks on a few mutations.

pub mod checks;

/// Makes a fuzz target of one module of [`checks`]. It starts by putting the seeds into its corpus.
#[macro_export]
macro_rules! target {
    ($name:ident) => {
        use libfuzzer_sys::{fuzz_mutator, fuzz_target};
        use $crate::checks::$name::{check, seeds};

        fuzz_target!(init: $crate::plant(stringify!($name), seeds()), |input: &[u8]| check(input));
        fuzz_mutator!(|room: &mut [u8], length: usize, length_max: usize, seed: u32| {
            $crate::mutate(room, length, length_max, seed)
        });
    };
}

pub fn plant(target: &str, seeds: Vec<Vec<u8>>) {
    let corpus = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    std::fs::create_dir_all(&corpus).unwrap();
    for (number, seed) in seeds.iter().enumerate() {
        std::fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
    }
}

pub fn mutate(room: &mut [u8], length: usize, length_max: usize, seed: u32) -> usize {
    let scramble = |bytes: &mut Vec<u8>, length_max: usize| {
        let length = bytes.len();
        bytes.resize(length_max, 0);
        let length = libfuzzer_sys::fuzzer_mutate(bytes, length.min(length_max), length_max);
        bytes.truncate(length);
    };
    let mutant = checks::mutate(&room[..length], seed.into(), &scramble);
    let length = mutant.len().min(length_max).min(room.len());
    room[..length].copy_from_slice(&mutant[..length]);
    length
}
