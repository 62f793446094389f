//! The distinct values of a column, where it has few.

use xxhash_rust::xxh3::xxh3_64;

use crate::kinds::{mask, window};

const ENTRIES_MAX: usize = 8 << 10;
const PROBES_MAX: usize = 32;
/// The dictionary is abandoned if this many values have hardly a repeat.
const TRIAL_VALUES: usize = 192;

#[derive(Default)]
pub struct Dictionary {
    /// The entries back to back, and where each ends.
    pub bytes: Vec<u8>,
    pub ends: Vec<u32>,
    /// The entry of each value.
    pub indexes: Vec<u64>,
    /// An entry's number plus one, or 0.
    slots: Vec<u16>,
    /// The first 16 bytes of each entry, its start and its length.
    entries: Vec<(u128, u32, u32)>,
}

impl Dictionary {
    /// Whether the values of `bytes`, which end at `ends`, repeat enough for a dictionary.
    pub fn build(&mut self, bytes: &[u8], ends: impl ExactSizeIterator<Item = usize>) -> bool {
        let count = ends.len();
        let entries_max = ENTRIES_MAX.min(ends.len() / 2);
        let slots = (4 * entries_max).next_power_of_two();
        self.slots.clear();
        self.slots.resize(slots, 0);
        self.entries.clear();
        self.indexes.clear();
        self.indexes.reserve(count);
        let mut start = 0;
        for (number, end) in ends.enumerate() {
            if number == TRIAL_VALUES.min(count / 2) && self.entries.len() + number / 24 >= number {
                return false;
            }
            let length = end - start;
            let front = window(bytes, start) & mask(length);
            let hash = if length <= 16 {
                let product = u128::from(front as u64 ^ 0x9e37_79b9_7f4a_7c15)
                    * u128::from((front >> 64) as u64 ^ 0xbf58_476d_1ce4_e5b9);
                (product as u64 ^ (product >> 64) as u64).wrapping_mul(0x94d0_49bb_1331_11eb)
            } else {
                xxh3_64(&bytes[start..end])
            };
            let mut probes = 0;
            let index = loop {
                let slot = &mut self.slots[((hash >> 40) as usize + probes) & (slots - 1)];
                let Some(&(known, at, known_length)) = self.entries.get(usize::from(*slot).wrapping_sub(1))
                else {
                    if self.entries.len() == entries_max {
                        return false;
                    }
                    self.entries.push((front, start as u32, length as u32));
                    *slot = self.entries.len() as u16;
                    break *slot - 1;
                };
                if known == front
                    && known_length as usize == length
                    && (length <= 16 || bytes[at as usize..][..length] == bytes[start..end])
                {
                    break *slot - 1;
                }
                probes += 1;
                if probes == PROBES_MAX {
                    return false;
                }
            };
            self.indexes.push(index.into());
            start = end;
        }
        self.bytes.clear();
        self.ends.clear();
        for &(_, at, length) in &self.entries {
            self.bytes.extend_from_slice(&bytes[at as usize..][..length as usize]);
            self.ends.push(self.bytes.len() as u32);
        }
        true
    }
}
