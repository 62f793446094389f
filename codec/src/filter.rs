//! Which keys a frame may hold.
//!
//! Each key maps to a position, out of 4096 per document, and the filter lists the gaps between the occupied
//! positions. Sequential keys get neighbouring positions, so their filter compresses to a few bytes.

use xxhash_rust::xxh3::xxh3_64;

use crate::input::{Input, Malformed, push_varint, require};
use crate::kinds::OBJECT_ID;

const POSITIONS_PER_KEY: u64 = 4096;
const WHOLE_NUMBER: u8 = 0x12;

/// What a filter needs to know of the key of an `_id`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyNumber(u64);

impl KeyNumber {
    pub fn of(key: &[u8]) -> Self {
        let counting = |rest: &[u8], &[high, middle, low]: &[u8; 3]| {
            (xxh3_64(rest) >> 1) + u64::from_be_bytes([0, 0, 0, 0, 0, high, middle, low])
        };
        Self(match (key.split_last_chunk(), key.len()) {
            (Some((rest @ [WHOLE_NUMBER, ..], count)), 9) => counting(rest, count),
            // Drop the timestamp's last byte, so that the ids of about four minutes form one sequence.
            (Some((&[OBJECT_ID, a, b, c, _, d, e, f, g, h], count)), _) => {
                counting(&[OBJECT_ID, a, b, c, d, e, f, g, h], count)
            }
            _ => xxh3_64(key),
        })
    }
}

pub struct Filter {
    positions: u64,
    /// In rising order.
    taken: Vec<u64>,
}

impl Filter {
    pub fn of(keys: Vec<KeyNumber>) -> Self {
        // Odd, so that keys which step by a power of two spread over all positions.
        let positions = keys.len() as u64 * POSITIONS_PER_KEY + 1;
        let mut taken: Vec<_> = keys.into_iter().map(|key| key.0 % positions).collect();
        // This sort is quick on a few rising runs.
        taken.sort();
        Self { positions, taken }
    }

    /// Never `false` for a key that the filter was built from.
    pub fn may_hold(&self, key: KeyNumber) -> bool {
        self.taken.binary_search(&(key.0 % self.positions)).is_ok()
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(2 * self.taken.len() + 16);
        push_varint(&mut bytes, self.positions);
        let mut previous = 0;
        for &position in &self.taken {
            push_varint(&mut bytes, position - previous);
            previous = position;
        }
        bytes
    }

    /// A filter of at most `keys_max` keys.
    pub fn from_bytes(bytes: &[u8], keys_max: usize) -> Result<Self, Malformed> {
        let mut input = Input(bytes);
        let positions = input.varint()?;
        let mut taken = Vec::new();
        let mut position = 0_u64;
        while !input.0.is_empty() {
            position = position.saturating_add(input.varint()?);
            require(position < positions && taken.len() < keys_max)?;
            taken.push(position);
        }
        require(positions > 0).map(|()| Self { positions, taken })
    }
}
