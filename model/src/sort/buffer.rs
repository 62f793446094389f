//! Records in memory: one block of bytes, and a small index that is what gets sorted.

use std::cmp::Ordering;
use std::ops::Range;

const PREFIX_BYTES: usize = 16;
/// Up to this size a vector grows as usual, so that the many small sorts stay cheap.
const DOUBLING_BYTES_MAX: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Buffer {
    bytes: Vec<u8>,
    index: Vec<Place>,
}

struct Place {
    /// The start of the key, which settles nearly every comparison without a look at the bytes.
    prefix: [u8; PREFIX_BYTES],
    start: usize,
    group: u32,
    key_bytes: u32,
    value_bytes: u32,
}

impl Place {
    #[inline]
    fn key<'a>(&'a self, bytes: &'a [u8]) -> &'a [u8] {
        let length = self.key_bytes as usize;
        // Prefer the prefix: in sorted order, each access to `bytes` is a cache miss.
        self.prefix.get(..length).unwrap_or_else(|| &bytes[self.start..][..length])
    }

    /// Orders two keys that have the same prefix.
    fn compare_rest(&self, other: &Self, bytes: &[u8]) -> Ordering {
        if self.key_bytes.max(other.key_bytes) as usize <= PREFIX_BYTES {
            self.key_bytes.cmp(&other.key_bytes)
        } else {
            self.key(bytes).cmp(other.key(bytes))
        }
    }
}

/// Makes room for `more` items. A large vector gets all of `limit_bytes` at once, which costs nothing
/// until it is written to. Doubling would copy it, and leave as much again behind in the allocator.
#[inline]
fn make_room<T>(items: &mut Vec<T>, more: usize, limit_bytes: usize) {
    let needed = items.len() + more;
    if needed > items.capacity() && needed * size_of::<T>() > DOUBLING_BYTES_MAX {
        // If the system refuses that much, the vector falls back to doubling.
        let _ = items.try_reserve_exact((limit_bytes / size_of::<T>()).max(needed) - items.len());
    }
}

impl Buffer {
    #[inline]
    pub fn held_bytes(&self) -> usize {
        self.bytes.len() + self.index.len() * size_of::<Place>()
    }

    /// Makes room for a record of `record_bytes`, unless that would take a non-empty
    /// buffer past `limit_bytes`.
    #[inline]
    pub fn admit(&mut self, record_bytes: usize, limit_bytes: usize) -> bool {
        let held = self.held_bytes();
        if held > 0 && held + record_bytes + size_of::<Place>() > limit_bytes {
            return false;
        }
        make_room(&mut self.bytes, record_bytes, limit_bytes);
        make_room(&mut self.index, 1, limit_bytes);
        true
    }

    #[inline]
    pub fn push(&mut self, group: u32, key: &[u8], head: &[u8], body: &[u8]) {
        let (mut prefix, known) = ([0; PREFIX_BYTES], key.len().min(PREFIX_BYTES));
        prefix[..known].copy_from_slice(&key[..known]);
        self.index.push(Place {
            prefix,
            start: self.bytes.len(),
            group,
            key_bytes: key.len() as u32,
            value_bytes: (head.len() + body.len()) as u32,
        });
        // Even a short key is stored, so that `start` rises with every record and keeps equal keys in order.
        for part in [key, head, body] {
            self.bytes.extend_from_slice(part);
        }
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.index.clear();
    }

    pub fn sort(&mut self) {
        self.index.sort_unstable_by(|a, b| {
            (a.group, u128::from_be_bytes(a.prefix))
                .cmp(&(b.group, u128::from_be_bytes(b.prefix)))
                .then_with(|| a.compare_rest(b, &self.bytes).then(a.start.cmp(&b.start)))
        });
    }

    /// The positions of a group's records, once they are sorted.
    pub fn positions(&self, group: u32) -> Range<usize> {
        self.index.partition_point(|place| place.group < group)
            ..self.index.partition_point(|place| place.group <= group)
    }

    #[inline]
    pub fn record(&self, position: usize) -> (u32, &[u8], &[u8]) {
        let place = &self.index[position];
        let value = &self.bytes[place.start + place.key_bytes as usize..][..place.value_bytes as usize];
        (place.group, place.key(&self.bytes), value)
    }

    pub fn records(&self) -> impl Iterator<Item = (u32, &[u8], &[u8])> {
        (0..self.index.len()).map(|position| self.record(position))
    }
}
