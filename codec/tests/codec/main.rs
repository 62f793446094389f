//! Whatever goes in comes back, and whatever is stored cannot make the decoder panic.

mod shapes;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use shapes::{document, documents, element, string};
use tidemark_codec::{Filter, KeyNumber, bound, decode, encode, encode_as_columns};

fn decoded(stored: &[u8], content_bytes: usize) -> Option<Vec<u8>> {
    let mut content = vec![0xaa; 3];
    decode(stored, content_bytes, &mut content).ok().map(|()| content)
}

/// Returns the stored size.
fn assert_comes_back(content: &[u8]) -> usize {
    let mut stored = Vec::with_capacity(1 + bound(content.len()));
    stored.push(7);
    let room = stored.capacity();
    let pays = encode(content, &mut stored).unwrap();
    assert_eq!(stored.capacity(), room);
    if !pays {
        assert_eq!(stored, [7]);
        return content.len();
    }
    assert!(stored.len() <= content.len() && decoded(&stored[1..], content.len()).unwrap() == content);
    stored.len() - 1
}

/// Says whether columns can express it.
fn comes_back_from_columns(content: &[u8]) -> bool {
    let stored = encode_as_columns(content);
    stored.inspect(|stored| assert!(decoded(stored, content.len()).unwrap() == content)).is_some()
}

fn mutate(bytes: &mut Vec<u8>, random: &mut SmallRng) {
    let at = random.random_range(0..bytes.len());
    match random.random_range(0..8) {
        0 => bytes.truncate(at + 1),
        1 => bytes.insert(at, random.random()),
        2 => bytes[at] = random.random(),
        3 => bytes[at] = [0, 1, 3, 4, 0x7f, 0xff][random.random_range(0..6)],
        4 => bytes[at] = bytes[at].wrapping_add(1),
        5 => bytes[at] = bytes[at].wrapping_sub(1),
        _ => bytes[at] ^= 1 << random.random_range(0..8),
    }
}

fn shapes_come_back(seeds: std::ops::Range<u64>) {
    for seed in seeds {
        let content = documents(seed, 1 << (seed % 19));
        assert!(comes_back_from_columns(&content), "seed {seed}");
        assert_comes_back(&content);
    }
}

#[test]
fn documents_of_any_shape_come_back() {
    shapes_come_back(0..1500);
}

#[test]
#[ignore = "slow"]
fn documents_of_many_more_shapes_come_back() {
    shapes_come_back(1500..15_000);
}

#[test]
fn content_comes_back_whose_shape_changes_or_that_stops_being_bson() {
    for seed in 0..12 {
        let mut content = [documents(seed, 2 << 20), documents(seed + 100, 1 << 20)].concat();
        assert_comes_back(&content);
        content.extend(b"not BSON");
        content.extend(documents(seed, 1 << 10));
        assert_comes_back(&content);
    }
}

#[test]
fn malformed_documents_come_back() {
    let mut random = SmallRng::seed_from_u64(1);
    let mut as_columns = 0;
    for seed in 0..600 {
        let sound = documents(seed, 1 << (seed % 13));
        for _ in 0..60 {
            let mut content = sound.clone();
            (0..random.random_range(1..3)).for_each(|_| mutate(&mut content, &mut random));
            as_columns += u32::from(comes_back_from_columns(&content));
        }
        let mut content = documents(seed, 40 << 10);
        mutate(&mut content, &mut random);
        assert_comes_back(&content);
    }
    assert!((3600..32_400).contains(&as_columns), "{as_columns}");
    for content in [&[][..], &[0], &[0; 50_000], &[0xff; 50_000]] {
        assert_comes_back(content);
    }
}

#[test]
fn documents_at_the_limits_come_back() {
    let nested = |depth| (0..depth).fold(document(&[]), |inner, _| document(&element(3, b"", &inner)));
    let list = |names: &mut dyn Iterator<Item = usize>, kind, value: &[u8]| {
        let items = names.flat_map(|name| element(kind, name.to_string().as_bytes(), value));
        document(&items.collect::<Vec<_>>())
    };
    let array = |items: Vec<u8>| document(&element(4, b"list", &items));
    let successors =
        |count: usize| (0..count).flat_map(|name| list(&mut (name..=name), 10, &[])).collect::<Vec<_>>();
    let cases = [
        (nested(256), true),
        (nested(257), false),
        (array(list(&mut (0..450_000), 10, &[])), true),
        (array(list(&mut [0, 2].into_iter(), 10, &[])), false),
        (array(list(&mut [0, 0].into_iter(), 10, &[])), false),
        (array(document(&element(10, b"00", &[]))), false),
        (successors(256), true),
        (successors(257), false),
        (list(&mut (0..8000), 8, &[1]), true),
        (list(&mut (0..9000), 8, &[1]), false),
        (document(&element(11, b"", &[0, 0]).repeat(1_000_000)), true),
        (document(&[element(11, b"", &[0, 0]), element(10, b"", &[])].concat().repeat(600_000)), true),
        (document(&element(2, &[b'n'; 100_000], &string(&vec![b't'; 3 << 20]))), true),
        (document(&element(2, b"large", &string(&vec![b't'; 16 << 20]))), false),
        (document(&element(2, b"unended", &[2, 0, 0, 0, b'a', b'b'])), false),
        (document(&element(0x20, b"unknown", &[])), false),
    ];
    for (number, (content, as_columns)) in cases.into_iter().enumerate() {
        assert_eq!(comes_back_from_columns(&content), as_columns, "case {number}");
        assert_comes_back(&content);
        assert_comes_back(&[documents(1, 1 << 20), content].concat());
    }
}

#[test]
fn bytes_of_any_frequencies_come_back() {
    let mut random = SmallRng::seed_from_u64(2);
    for round in 0..1500 {
        let count = random.random_range(90..3000) << (round % 5);
        let highest = random.random::<u8>();
        let mut byte = || match round % 3 {
            0 => random.random_range(0..=highest),
            1 => highest.wrapping_add(random.random::<u32>().trailing_zeros() as u8),
            _ => (random.random::<f32>().powi(9) * 256.0) as u8,
        };
        let flags: Vec<_> = (0..count).flat_map(|_| [8, 0, byte()]).collect();
        assert!(comes_back_from_columns(&document(&flags)));
    }
}

/// The same block with a mutated head, which compression would otherwise shield.
fn with_mutated_head(stored: &[u8], random: &mut SmallRng) -> Vec<u8> {
    let mut rest = stored;
    let mut varint = || {
        let bytes = rest.split_off(..=rest.iter().position(|&byte| byte < 0x80).unwrap()).unwrap();
        bytes.iter().rev().fold(0, |number, &byte| number << 7 | usize::from(byte & 0x7f))
    };
    let [block_bytes, head_bytes, stored_head_bytes] = [varint(), varint(), varint()];
    let (head, body) = rest.split_at(stored_head_bytes);
    let mut head = zstd::bulk::decompress(head, head_bytes).unwrap();
    (0..random.random_range(1..4)).for_each(|_| mutate(&mut head, random));
    let stored_head = zstd::bulk::compress(&head, -9).unwrap();
    let padded = |number: usize| [number as u8 | 0x80, (number >> 7) as u8 | 0x80, (number >> 14) as u8];
    [[block_bytes, head.len(), stored_head.len()].map(padded).as_flattened(), &stored_head, body].concat()
}

#[test]
fn damaged_blocks_are_refused_or_give_content_of_the_stated_size() {
    let mut random = SmallRng::seed_from_u64(3);
    let mut accepted = 0;
    for seed in 0..400 {
        let content = documents(seed, 1 << (seed % 16));
        let sound = encode_as_columns(&content).unwrap();
        assert_eq!(decoded(&sound, content.len() - 1).or(decoded(&sound, content.len() + 1)), None);
        assert_eq!(decoded(&[&sound[..], &[0]].concat(), content.len()), None);
        for round in 0..150 {
            let mut stored = sound.clone();
            if round % 3 == 0 {
                mutate(&mut stored, &mut random);
            } else {
                stored = with_mutated_head(&sound, &mut random);
            }
            if let Some(other) = decoded(&stored, content.len()) {
                assert_eq!(other.len(), content.len());
                accepted += 1;
            }
        }
        assert!(decoded(&sound, content.len()).unwrap() == content);
    }
    assert!((1000..50_000).contains(&accepted), "{accepted}");
}

#[test]
fn columns_store_less_than_zstd_alone_or_give_way_to_it() {
    let mut random = SmallRng::seed_from_u64(4);
    let mut ratio = |make: &dyn Fn(u32, u64) -> Vec<u8>| {
        let content: Vec<_> =
            (0..30_000).flat_map(|number| document(&make(number, random.random()))).collect();
        assert_comes_back(&content) as f64 / zstd::bulk::compress(&content, 1).unwrap().len() as f64
    };
    let reading = |number: u32, bits: u64| {
        let price = ((bits % 20_000) as f64 / 100.0).to_le_bytes();
        let state = string([&b"open"[..], b"paid", b"shipped"][(bits >> 32) as usize % 3]);
        [
            element(16, b"_id", &number.to_le_bytes()),
            element(1, b"price", &price),
            element(2, b"state", &state),
        ]
        .concat()
    };
    assert!(ratio(&reading) < 0.4);
    let keyed_by_id =
        |number: u32, bits: u64| element(16, format!("{bits:x}").as_bytes(), &number.to_le_bytes());
    assert!(ratio(&keyed_by_id) < 1.001);
    let repeated =
        |_, bits: u64| (b'a'..=b'h').flat_map(|name| element(18, &[name], &bits.to_le_bytes())).collect();
    assert!(ratio(&repeated) < 1.001);
    let embedded = |_, bits: u64| {
        let mut random = SmallRng::seed_from_u64(bits % 200);
        (b'A'..=b'z')
            .flat_map(|name| element(16, &[name], &random.random_range(0..9999_u32).to_le_bytes()))
            .collect()
    };
    assert!(ratio(&embedded) < 1.001);
}

#[test]
fn a_filter_holds_its_keys_and_few_others() {
    fn whole(number: u64) -> Vec<u8> {
        [&[0x12][..], &number.to_be_bytes()].concat()
    }
    let object_id = |number: u64| {
        [&[7][..], &(number as u32 / 10).to_be_bytes(), &[9; 5], &number.to_be_bytes()[5..]].concat()
    };
    type Key = fn(u64) -> Vec<u8>;
    let cases: [(Key, usize); 5] = [
        (whole, 50),
        (object_id, 100),
        (|number| whole(number << 12), 20_000),
        (|number| whole(number.wrapping_mul(0x9e37_79b9_7f4a_7c15)), 20_000),
        (|number| format!("\x02user {number}").into_bytes(), 20_000),
    ];
    for (key, stored_bytes_max) in cases {
        let number = |number| KeyNumber::of(&key(number));
        let bytes = Filter::of((0..8000).map(number).collect()).to_bytes();
        assert!(assert_comes_back(&bytes) <= stored_bytes_max);
        assert!(Filter::from_bytes(&bytes, 7999).is_err());
        let filter = Filter::from_bytes(&bytes, 8000).unwrap();
        assert!((0..8000).all(|held| filter.may_hold(number(held))));
        assert!((8000..2_000_000).filter(|&other| filter.may_hold(number(other))).count() < 2000);
    }
    assert!([&[][..], &[0], &[5, 5], &[5, 0x80]].iter().all(|bytes| Filter::from_bytes(bytes, 9).is_err()));
}

/// The file has blocks with every mode and method of format 2. It must never change.
#[test]
fn blocks_of_format_2_decode() {
    let content = decoded(include_bytes!("format-2.blocks"), 241_624).unwrap();
    assert_eq!(xxhash_rust::xxh3::xxh3_64(&content), 0xe2a0_4fec_e78a_558e);
}
