//! Huffman coding of bytes, for streams in which a search for repeats is not worth its time.
//!
//! Groups of bytes are interleaved over several parts, so that the decoder has independent dependency chains.
//! Both sides multiply by powers of two, which costs less than a shift by a variable.

use crate::input::{Input, Malformed, push_varint, require};

const BITS_MAX: usize = 11;
const TABLE_SIZE: usize = 1 << BITS_MAX;
/// This many of the longest codes fit in a word that is read at any bit offset.
const GROUP: usize = 5;
const PARTS: usize = 6;

pub type Counts = [u32; 256];
/// The length of each byte's code, or 0 if it has none.
type Lengths = [u8; 256];

pub fn count(bytes: &[u8]) -> Counts {
    // Four tables, since with one, each increment in a run of equal bytes would stall on the previous one.
    let mut tables = [[0_u32; 256]; 4];
    let (groups, rest) = bytes.as_chunks::<4>();
    for group in groups {
        for (table, &byte) in tables.iter_mut().zip(group) {
            table[usize::from(byte)] += 1;
        }
    }
    rest.iter().for_each(|&byte| tables[0][usize::from(byte)] += 1);
    let [mut counts, others @ ..] = tables;
    others.iter().for_each(|other| counts.iter_mut().zip(other).for_each(|(count, more)| *count += more));
    counts
}

/// About how many bits the codes take for each of `total` bytes.
pub fn bits_per_byte(counts: &Counts, total: usize) -> f32 {
    // Only differences are used, so the exponent keeps its bias.
    let log2 = |number: f32| {
        let fraction = (number.to_bits() & 0x7f_ffff) as f32 / 8_388_608.0;
        (number.to_bits() >> 23) as f32 + fraction + 0.346 * fraction * (1.0 - fraction)
    };
    let whole = log2(total as f32);
    let mut lanes = [0.0; 8];
    for counts in counts.as_chunks::<8>().0 {
        for (bits, count) in lanes.iter_mut().zip(counts.iter().map(|&count| count as i32 as f32)) {
            *bits += count * (whole - log2(count)).max(1.0);
        }
    }
    lanes.iter().sum::<f32>() / total as f32
}

/// At least two of `counts` must be above zero.
fn lengths(counts: &Counts) -> Lengths {
    let mut sorted = [0_u64; 256];
    let mut leaves = 0;
    for (byte, &count) in counts.iter().enumerate() {
        sorted[leaves] = u64::from(count) << 8 | byte as u64;
        leaves += usize::from(count > 0);
    }
    let sorted = &mut sorted[..leaves];
    sorted.sort_unstable();
    // Rare bytes count as more frequent until no code is too long.
    let mut floor = u64::from(counts.iter().sum::<u32>()) >> BITS_MAX;
    loop {
        let (mut weights, mut parents) = ([u64::MAX; 512], [0_u16; 512]);
        weights.iter_mut().zip(&*sorted).for_each(|(weight, leaf)| *weight = floor.max(leaf >> 8));
        // Inner nodes are created in order of weight, so the lightest node is at the
        // front of one of two queues.
        let mut leaf = 0;
        let mut inner = leaves;
        let root = 2 * leaves - 2;
        for node in leaves..=root {
            let mut weight = 0;
            for _ in 0..2 {
                let is_leaf = leaf < leaves && weights[leaf] <= weights[inner];
                let lightest = if is_leaf { leaf } else { inner };
                leaf += usize::from(is_leaf);
                inner += usize::from(!is_leaf);
                weight += weights[lightest];
                parents[lightest] = node as u16;
            }
            weights[node] = weight;
        }
        let mut depths = [0_u8; 512];
        (0..root).rev().for_each(|node| depths[node] = depths[usize::from(parents[node])] + 1);
        if depths[..leaves].iter().all(|&depth| usize::from(depth) <= BITS_MAX) {
            let mut lengths = [0; 256];
            sorted.iter().zip(depths).for_each(|(&leaf, depth)| lengths[usize::from(leaf as u8)] = depth);
            return lengths;
        }
        floor = 2 * floor + 1;
    }
}

/// For each non-zero length: its index, the length, and its canonical code padded with zeros to 11 bits.
/// `None` unless the lengths form a complete prefix code.
fn codes(lengths: &[u8]) -> Option<impl Iterator<Item = (usize, u8, usize)>> {
    let mut counts = [0_usize; BITS_MAX + 1];
    for &length in lengths {
        *counts.get_mut(usize::from(length))? += 1;
    }
    let mut next = [0; BITS_MAX + 1];
    let mut used = 0;
    for length in 1..=BITS_MAX {
        next[length] = used;
        used += counts[length] << (BITS_MAX - length);
    }
    let coded = lengths.iter().enumerate().filter(|&(_, &length)| length > 0);
    (used == TABLE_SIZE).then_some(coded.map(move |(place, &length)| {
        let code = next[usize::from(length)];
        next[usize::from(length)] += TABLE_SIZE >> length;
        (place, length, code)
    }))
}

/// Writes the lengths of the codes and parts to `head`, and the parts to `body`.
/// At least two of `counts` must be above zero.
pub fn encode(bytes: &[u8], counts: &Counts, head: &mut Vec<u8>, body: &mut Vec<u8>) {
    let lengths = lengths(counts);
    let pairs = lengths.as_chunks::<2>().0;
    let first = pairs.iter().position(|&pair| pair != [0, 0]).unwrap_or(0);
    let last = pairs.iter().rposition(|&pair| pair != [0, 0]).unwrap_or(0);
    head.extend([first as u8, (last - first + 1) as u8]);
    head.extend(pairs[first..=last].iter().map(|[even, odd]| even | odd << 4));

    let mut table = CodeTable { powers: [0; 256], codes: [0; 256], lengths: [0; 256] };
    let mut bits = 0;
    let coded =
        codes(&lengths[2 * first..2 * last + 2]).expect("the depths of a tree's leaves are a complete code");
    for (place, length, code) in coded {
        let byte = 2 * first + place;
        table.powers[byte] = 1 << length;
        table.lengths[byte] = length.into();
        table.codes[byte] = (code >> (BITS_MAX - usize::from(length))) as u64;
        bits += counts[byte] as usize * usize::from(length);
    }
    let mut at = body.len();
    body.resize(at + bits / 8 + PARTS + 8, 0);
    let (rounds, rest) = bytes.as_chunks::<{ PARTS * GROUP }>();
    for part in 0..PARTS {
        let mut bits = Bits { out: &mut body[at..], written: 0, word: 0, filled: 0 };
        for round in rounds {
            bits.put(&table, &round.as_chunks::<GROUP>().0[part]);
        }
        if let Some(group) = rest.chunks(GROUP).nth(part) {
            bits.put(&table, group);
        }
        let part_bytes = bits.written as usize + usize::from(bits.filled > 0);
        push_varint(head, part_bytes as u64);
        at += part_bytes;
    }
    body.truncate(at);
}

/// For each byte: its code, the code's length, and 2^length.
struct CodeTable {
    codes: [u64; 256],
    lengths: [u32; 256],
    powers: [u64; 256],
}

struct Bits<'a> {
    out: &'a mut [u8],
    written: u32,
    /// Its lowest `filled` bits do not make a whole byte yet.
    word: u64,
    filled: u32,
}

impl Bits<'_> {
    #[inline(always)]
    fn put(&mut self, table: &CodeTable, group: &[u8]) {
        const POWERS: [u64; 64] = {
            let mut powers = [1; 64];
            let mut bits = 1;
            while bits < 64 {
                powers[bits] = 1 << bits;
                bits += 1;
            }
            powers
        };
        let (mut joined, mut length) = (0, 0);
        for &byte in group {
            joined = joined * table.powers[usize::from(byte)] + table.codes[usize::from(byte)];
            length += table.lengths[usize::from(byte)];
        }
        self.word = self.word.wrapping_mul(POWERS[length as usize % 64]) | joined;
        self.filled += length;
        let at_top = self.word.wrapping_mul(POWERS[self.filled.wrapping_neg() as usize % 64]);
        let at = self.written as usize;
        self.out[at..at + 8].copy_from_slice(&at_top.to_be_bytes());
        self.written += self.filled / 8;
        self.filled &= 7;
    }
}

/// The decoding table: for each value of the next bits, the decoded byte and 2^(length of its code).
struct Table {
    bytes: [u8; TABLE_SIZE],
    powers: [u16; TABLE_SIZE],
}

pub fn decode(head: &mut Input<'_>, body: &mut Input<'_>, out: &mut [u8]) -> Result<(), Malformed> {
    let mut table = Table { bytes: [0; TABLE_SIZE], powers: [0; TABLE_SIZE] };
    table.read(head)?;
    let coded = body.0;
    let mut positions = [0; PARTS];
    let mut ends = [0; PARTS];
    let mut total = 0;
    for (position, end) in positions.iter_mut().zip(&mut ends) {
        *position = total * 8;
        total += head.size(coded.len())?;
        *end = total;
    }
    body.take(total)?;

    let (rounds, rest) = out.as_chunks_mut::<{ PARTS * GROUP }>();
    for round in rounds {
        for (group, position) in round.as_chunks_mut::<GROUP>().0.iter_mut().zip(&mut positions) {
            table.decode(coded, position, group);
        }
    }
    rest.chunks_mut(GROUP)
        .zip(&mut positions)
        .for_each(|(group, position)| table.decode(coded, position, group));
    require(positions.map(|position| position.div_ceil(8)) == ends)
}

impl Table {
    fn read(&mut self, head: &mut Input<'_>) -> Result<(), Malformed> {
        let first = usize::from(head.byte()?);
        let count = usize::from(head.byte()?);
        require(first + count <= 128)?;
        let mut pairs = [[0; 2]; 128];
        pairs.iter_mut().zip(head.take(count)?).for_each(|(pair, both)| *pair = [both & 15, both >> 4]);
        for (place, length, code) in codes(pairs[..count].as_flattened()).ok_or(Malformed)? {
            let entries = code..code + (TABLE_SIZE >> length);
            self.bytes[entries.clone()].fill((2 * first + place) as u8);
            self.powers[entries].fill(1 << length);
        }
        Ok(())
    }

    #[inline(always)]
    fn decode(&self, coded: &[u8], position: &mut usize, group: &mut [u8]) {
        let at = *position / 8;
        let word = match coded.get(at..at + 8).and_then(<[u8]>::first_chunk) {
            Some(&word) => u64::from_be_bytes(word),
            None => last_word(coded, at),
        };
        // The low 1 is a sentinel bit. It shifts up with each code, so its position counts the bits consumed.
        let mut word = word << (*position % 8) | 1;
        for byte in group {
            let entry = (word >> (64 - BITS_MAX)) as usize;
            *byte = self.bytes[entry];
            word = word.wrapping_mul(self.powers[entry].into());
        }
        *position += (word | 1 << 63).trailing_zeros() as usize;
    }
}

#[cold]
fn last_word(coded: &[u8], at: usize) -> u64 {
    u64::from_be_bytes(std::array::from_fn(|place| coded.get(at + place).copied().unwrap_or(0)))
}
