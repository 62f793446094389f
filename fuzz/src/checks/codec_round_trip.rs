//! Any bytes come back from the codec.

use bson::doc;
use tidemark_codec::{decode, encode, encode_as_columns};

use super::{documents, every_type, stream};

pub fn check(input: &[u8]) {
    // Many documents reach the dictionaries and the planes. They come in no short cycle, which zstd would take.
    let whole = documents(input);
    let pick = |turn: u32| (turn.wrapping_mul(turn).wrapping_mul(0x9e37_79b9) >> 16) as usize % whole.len();
    let many: Vec<_> = (0..200).filter(|_| !whole.is_empty()).map(|turn| whole[pick(turn)]).collect();
    let many = many.iter().take((64 << 10) / many.iter().map(|document| document.len()).max().unwrap_or(1));
    for content in [input, &many.copied().collect::<Vec<_>>().concat()] {
        let (mut stored, mut decoded) = (Vec::new(), Vec::new());
        let chosen = encode(content, &mut stored).unwrap().then_some(stored);
        for stored in chosen.into_iter().chain(encode_as_columns(content)) {
            decode(&stored, content.len(), &mut decoded).unwrap();
            assert!(decoded == content, "other bytes came back");
        }
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let order = |n: i32| {
        let id = bson::oid::ObjectId::from_parts(n as u32, [1; 5], [0, 0, n as u8]);
        let price = f64::from(n * 37 % 101) / 100.0;
        let list = vec![n; n as usize % 4];
        doc! { "_id": id, "n": i64::from(n * n) * 1000, "p": price, "c": format!("{:03}", n * 7), "l": list }
    };
    let flags = |n: u32| doc! { "f": (0..12).map(|at| (n * n + at).count_ones().is_multiple_of(3)).collect::<Vec<_>>() };
    vec![
        stream([every_type(), doc! {}, every_type()]),
        stream((0..40).map(order)),
        stream((0..40).map(flags)),
    ]
}
