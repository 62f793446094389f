//! Streams of bytes, each stored in the way that suits it.
//!
//! A block has a head and a body. Large streams go to the body. All else goes to the head, which is
//! compressed as one, so that a small stream costs no tables of its own.

use std::io::{self, Cursor};

use zstd::bulk::{Compressor, Decompressor};

use crate::huffman;
use crate::input::{Input, Malformed, push_varint, require};

const INLINE: u8 = 0;
const CONSTANT: u8 = 1;
const RAW: u8 = 2;
const HUFFMAN: u8 = 3;
const ZSTD: u8 = 4;

const INLINE_PLANE_BYTES_MAX: usize = 96;
const INLINE_TEXT_BYTES_MAX: usize = 1 << 10;
/// Up to this size, zstd's level 2 uses as simple a search as level 1, and stores about 5% less.
const SMALL_BYTES_MAX: usize = 128 << 10;

/// What a stream holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Content {
    /// One byte of each value.
    Plane,
    /// Whole values.
    Text,
}

/// Appends one zstd frame.
pub fn compress(zstd: &mut Compressor<'_>, bytes: &[u8], out: &mut Vec<u8>) -> io::Result<usize> {
    zstd.set_compression_level(if bytes.len() <= SMALL_BYTES_MAX { 2 } else { 1 })?;
    out.reserve(zstd::zstd_safe::compress_bound(bytes.len()));
    let mut end = Cursor::new(out);
    end.set_position(end.get_ref().len() as u64);
    zstd.compress_to_buffer(bytes, &mut end)
}

#[derive(Default)]
pub struct Writer {
    pub head: Vec<u8>,
    pub body: Vec<u8>,
    pub zstd: Compressor<'static>,
    /// Whether so much of the block is text that even its short repeats count.
    pub is_mostly_text: bool,
}

impl Writer {
    pub fn size(&mut self, size: usize) {
        push_varint(&mut self.head, size as u64);
    }

    /// The reader must know the length.
    pub fn stream(&mut self, bytes: &[u8], content: Content) {
        if bytes.len() > 1 && bytes[1..] == bytes[..bytes.len() - 1] {
            return self.head.extend([CONSTANT, bytes[0]]);
        }
        if bytes.len()
            <= if content == Content::Text { INLINE_TEXT_BYTES_MAX } else { INLINE_PLANE_BYTES_MAX }
        {
            self.head.push(INLINE);
            return self.head.extend_from_slice(bytes);
        }
        let always_search = content == Content::Text && self.is_mostly_text;
        if always_search && self.try_zstd(bytes, bytes.len()) {
            return;
        }
        let counts = huffman::count(bytes);
        let bits = huffman::bits_per_byte(&counts, bytes.len());
        let table_bytes = 12 + counts.iter().filter(|&&count| count > 0).count() * 2 / 3;
        let coded_bytes = (bits * bytes.len() as f32 / 8.0) as usize + table_bytes;
        if !always_search && has_repeats(bytes, bits) && self.try_zstd(bytes, coded_bytes.min(bytes.len())) {
            return;
        }
        if coded_bytes < bytes.len() - bytes.len() / 16 {
            self.head.push(HUFFMAN);
            huffman::encode(bytes, &counts, &mut self.head, &mut self.body);
        } else {
            self.head.push(RAW);
            self.body.extend_from_slice(bytes);
        }
    }

    fn try_zstd(&mut self, bytes: &[u8], to_beat: usize) -> bool {
        let start = self.body.len();
        match compress(&mut self.zstd, bytes, &mut self.body) {
            Ok(stored_bytes) if stored_bytes < to_beat => {
                self.head.push(ZSTD);
                self.size(stored_bytes);
                true
            }
            _ => {
                self.body.truncate(start);
                false
            }
        }
    }
}

/// Whether samples find enough repeats that are cheaper to refer to than to code at `bits` a byte.
fn has_repeats(bytes: &[u8], bits: f32) -> bool {
    const SLOTS: usize = 2 << 10;
    const REFERENCE_BITS: f32 = 28.0;
    const LENGTH_MAX: usize = 64;
    let bytes = &bytes[..bytes.len().min(32 << 10)];
    let word = |at: usize| bytes[at..].first_chunk().map_or(0, |&word| u64::from_le_bytes(word));
    let slot = |word: u64| (word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 53) as usize % SLOTS;
    let step = if bytes.len() < 2 << 10 { 32 } else { 128 };
    let mut seen = [0_u16; SLOTS];
    let mut samples = 0.0;
    let mut saved = 0.0;
    for at in (step..bytes.len().saturating_sub(16)).step_by(step) {
        // Every eighth offset is indexed, so probing eight consecutive offsets finds any long repeat.
        (at - step..at).step_by(8).for_each(|earlier| seen[slot(word(earlier))] = earlier as u16);
        let repeat = (at..at + 8).find_map(|here| {
            let earlier = usize::from(seen[slot(word(here))]);
            (word(earlier) == word(here)).then_some((earlier, here))
        });
        if let Some((earlier, here)) = repeat {
            let length = bytes[here..]
                .iter()
                .zip(&bytes[earlier..])
                .take(LENGTH_MAX)
                .take_while(|(a, b)| a == b)
                .count();
            saved += (1.0 - REFERENCE_BITS / (bits * length as f32)).max(0.0);
        }
        samples += 1.0;
    }
    saved > samples * 0.08
}

pub struct Reader<'a> {
    pub head: Input<'a>,
    pub body: Input<'a>,
    pub zstd: &'a mut Decompressor<'static>,
}

impl Reader<'_> {
    /// Fills `out` with the next stream.
    pub fn stream(&mut self, out: &mut [u8]) -> Result<(), Malformed> {
        match self.head.byte()? {
            INLINE => out.copy_from_slice(self.head.take(out.len())?),
            CONSTANT => out.fill(self.head.byte()?),
            RAW => out.copy_from_slice(self.body.take(out.len())?),
            HUFFMAN => huffman::decode(&mut self.head, &mut self.body, out)?,
            ZSTD => {
                let stored = self.body.take(self.head.size(usize::MAX)?)?;
                require(self.zstd.decompress_to_buffer(stored, out).ok() == Some(out.len()))?;
            }
            _ => return Err(Malformed),
        }
        Ok(())
    }
}
