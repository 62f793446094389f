//! What the encoder and the decoder must both know: BSON's types, and the limits of a block.

pub const DOUBLE: u8 = 0x01;
pub const ARRAY: u8 = 0x04;
pub const BINARY: u8 = 0x05;
pub const OBJECT_ID: u8 = 0x07;
pub const REGEX: u8 = 0x0B;
pub const DB_POINTER: u8 = 0x0C;

/// The node that stands for the end of any document or array.
pub const END: usize = 0;
/// The node that stands for the start of a whole document.
pub const ROOT: usize = 1;
pub const NODES_MAX: usize = 8 << 10;
/// One byte tells the successors of a node apart.
pub const SUCCESSORS_MAX: usize = 256;
pub const DEPTH_MAX: usize = 256;
/// The most content in one block. It bounds the memory of both sides.
pub const BLOCK_BYTES_MAX: usize = 4 << 20;

pub fn head_bytes_max(block_bytes: usize) -> usize {
    4 * block_bytes + 256
}

/// How the values of a type are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Class {
    /// No value: the start or the end of a document or an array.
    #[default]
    Edge,
    /// Always of the same size.
    Fixed,
    /// Without its length and its last zero.
    Text,
    /// Of any size, and stored whole.
    Other,
    /// A document or an array. The next node stands for its start.
    Nested,
}

/// The class of a BSON type, and for [`Class::Fixed`] the size of its values.
pub fn class_of(kind: u8) -> Option<(Class, usize)> {
    Some(match kind {
        0x06 | 0x0A | 0x7F | 0xFF => (Class::Fixed, 0),
        0x08 => (Class::Fixed, 1),
        0x10 => (Class::Fixed, 4),
        DOUBLE | 0x09 | 0x11 | 0x12 => (Class::Fixed, 8),
        OBJECT_ID => (Class::Fixed, 12),
        0x13 => (Class::Fixed, 16),
        0x02 | 0x0D | 0x0E => (Class::Text, 0),
        BINARY | REGEX | DB_POINTER | 0x0F => (Class::Other, 0),
        0x03 | ARRAY => (Class::Nested, 0),
        _ => return None,
    })
}

/// An array item's name and terminating zero, packed in the low bytes of a word, and their length. `index`
/// must be under ten million, as it is in any block.
#[inline(always)]
pub fn item_name(index: u32) -> (u64, usize) {
    if index < 10 {
        return (u64::from(index) + 0x30, 2);
    }
    let mut name = 0;
    let mut bytes = 1;
    let mut rest = index;
    while rest > 0 {
        name = name << 8 | u64::from(rest % 10 + 0x30);
        bytes += 1;
        rest /= 10;
    }
    (name, bytes)
}

/// The 16 bytes from `at`, with zeros for those past the end.
#[inline(always)]
pub fn window(bytes: &[u8], at: usize) -> u128 {
    match bytes.get(at..at + 16).and_then(<[u8]>::first_chunk) {
        Some(&window) => u128::from_le_bytes(window),
        None => last_window(bytes, at),
    }
}

#[cold]
fn last_window(bytes: &[u8], at: usize) -> u128 {
    bytes.iter().skip(at).rev().fold(0, |window, &byte| window << 8 | u128::from(byte))
}

/// Keeps the first `bytes` of a [`window`], or all of it.
#[inline(always)]
pub fn mask(bytes: usize) -> u128 {
    const MASKS: [u128; 17] = {
        let mut masks = [u128::MAX; 17];
        let mut bytes = 0;
        while bytes < 16 {
            masks[bytes] = (1 << (8 * bytes)) - 1;
            bytes += 1;
        }
        masks
    };
    MASKS[bytes.min(16)]
}

/// `at` is 32 bits wide, so the end offset needs no overflow check.
#[inline(always)]
pub fn chunk<const BYTES: usize>(bytes: &[u8], at: u32) -> Option<&[u8; BYTES]> {
    bytes.get(at as usize..(at as usize).wrapping_add(BYTES))?.first_chunk()
}
