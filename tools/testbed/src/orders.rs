//! The order of a web shop: the document that the benchmarks are made of.

use std::sync::LazyLock;

use bson::RawDocumentBuf;
use rand::{RngExt, SeedableRng, rngs::SmallRng};

pub const CUSTOMERS: usize = 200_000;
pub const STATUSES: [&str; 6] = ["placed", "paid", "packed", "shipped", "delivered", "returned"];

const YEAR_2026_SECONDS: usize = 1_767_225_600;

static WORDS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let letters = b"etaoinshrdlucmfwyp";
    let mut random = SmallRng::seed_from_u64(7);
    let mut word = || {
        let length = random.random_range(3..=9);
        (0..length).map(|_| char::from(letters[random.random_range(0..letters.len())])).collect()
    };
    (0..5000).map(|_| word()).collect()
});

/// Order number `n`: about 500 bytes, always the same. Its `_id` is an ObjectId that rises with `n`.
pub fn order(n: usize) -> RawDocumentBuf {
    let mut id = [0x11; 12];
    id[..4].copy_from_slice(&((YEAR_2026_SECONDS + n / 10) as u32).to_be_bytes());
    id[9..].copy_from_slice(&(n as u32).to_be_bytes()[1..]);
    build(n, b"\x07_id\0", &id)
}

/// The same order with `n` itself, a 64-bit integer, as its `_id`.
pub fn numbered_order(n: usize) -> RawDocumentBuf {
    build(n, b"\x12_id\0", &(n as i64).to_le_bytes())
}

/// At least `bytes` of words, which compress as an order's note does.
pub fn prose(seed: usize, bytes: usize) -> String {
    let mut dice = Dice(seed as u64);
    let mut text = String::with_capacity(bytes + 10);
    while text.len() < bytes {
        text.push_str(dice.word());
        text.push(' ');
    }
    text
}

fn build(n: usize, id_head: &[u8], id: &[u8]) -> RawDocumentBuf {
    let mut dice = Dice((n as u64) << 32);
    let mut out = Encoder(Vec::with_capacity(800));
    let customer = dice.below(CUSTOMERS);
    out.document(b"", |out| {
        out.put(id_head, id);
        out.put(b"\x12customer\0", &(customer as i64).to_le_bytes());
        out.text(b"\x02email\0", &format!("{}.{customer}@example.com", WORDS[customer % 5000]));
        out.text(b"\x02status\0", STATUSES[dice.below(STATUSES.len())]);
        let placed = YEAR_2026_SECONDS * 1000 + n * 100 + dice.below(100);
        out.put(b"\x09placedAt\0", &(placed as i64).to_le_bytes());
        out.document(b"\x03address\0", |out| {
            out.text(b"\x02street\0", &[dice.word(), dice.word()].join(" "));
            out.text(b"\x02city\0", &WORDS[customer % 300]);
            out.text(b"\x02zip\0", &format!("{:05}", customer % 99_999));
        });
        out.document(b"\x04items\0", |out| {
            for index in b'0'..=b'0' + dice.below(6) as u8 {
                out.document(&[3, index, 0], |out| {
                    out.text(b"\x02sku\0", &format!("SKU-{:06}", dice.below(50_000)));
                    out.put(b"\x10quantity\0", &(1 + dice.below(5) as i32).to_le_bytes());
                    out.put(b"\x01price\0", &((100 + dice.below(19_900)) as f64 / 100.0).to_le_bytes());
                });
            }
        });
        out.text(b"\x02note\0", &(0..dice.below(26)).map(|_| dice.word()).collect::<Vec<_>>().join(" "));
    });
    RawDocumentBuf::from_bytes(out.0).unwrap()
}

/// SplitMix64. With [`Encoder`], it makes millions of orders quickly even in a build with no optimisation.
struct Dice(u64);

impl Dice {
    fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed >> 32) as usize % end
    }

    fn word(&mut self) -> &'static str {
        &WORDS[self.below(5000)]
    }
}

/// Writes BSON elements. A `head` is an element's type byte, name and NUL.
struct Encoder(Vec<u8>);

impl Encoder {
    fn put(&mut self, head: &[u8], value: &[u8]) {
        self.0.extend_from_slice(head);
        self.0.extend_from_slice(value);
    }

    fn text(&mut self, head: &[u8], text: &str) {
        self.put(head, &(text.len() as i32 + 1).to_le_bytes());
        self.put(text.as_bytes(), b"\0");
    }

    fn document(&mut self, head: &[u8], fill: impl FnOnce(&mut Self)) {
        self.put(head, &[0; 4]);
        let start = self.0.len() - 4;
        fill(self);
        self.0.push(0);
        let length = (self.0.len() - start) as i32;
        self.0[start..start + 4].copy_from_slice(&length.to_le_bytes());
    }
}
