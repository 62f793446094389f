//! A Bloom filter that costs one memory access a key.

const BITS_PER_KEY: u64 = 16;
/// Past eight million keys the filter stops growing, and false positives rise. Its size must not depend on
/// the memory budget: false positives decide the order of documents, which a resumed restore relies on.
const WORDS_MAX: u64 = 2 << 20;

pub(crate) struct Filter(Vec<u64>);

impl Filter {
    pub fn for_keys(count: u64) -> Self {
        Self(vec![0; (count.saturating_mul(BITS_PER_KEY) / 64).clamp(64, WORDS_MAX) as usize])
    }

    /// Returns whether the key may have been there already.
    #[inline]
    pub fn insert(&mut self, key: &[u8]) -> bool {
        let (word, bits) = self.place(key);
        let before = self.0[word];
        self.0[word] |= bits;
        before & bits == bits
    }

    #[inline]
    pub fn may_contain(&self, key: &[u8]) -> bool {
        let (word, bits) = self.place(key);
        self.0[word] & bits == bits
    }

    #[inline]
    fn place(&self, key: &[u8]) -> (usize, u64) {
        let hash = xxhash_rust::xxh3::xxh3_64(key);
        let bits = (0..5).fold(0, |bits, nth| bits | 1 << (hash >> (6 * nth) & 63));
        ((((hash >> 32) * self.0.len() as u64) >> 32) as usize, bits)
    }
}
