//! A value's stand-in: of the same type, the same for the same value, and meaningless without the key.
//!
//! Whole numbers and dates have too few bits to hash without collisions, so they are permuted.

use aws_lc_rs::hmac;
use tidemark_model::raw::{self, Element, kind};
use tidemark_model::{Error, Result};
use tidemark_oplog::push_key;

/// 94 bits. Only letters, since a collation can take `01` for `1`.
const TOKEN_LETTERS: usize = 20;
/// Reserved, so mail to it reaches nobody.
const DOMAIN: &str = "@example.com";
const FEISTEL_ROUNDS: u8 = 6;
/// The magnitudes that an int32, a double and an int64 hold exactly. A number stays in its class, so
/// equal numbers of different types stay equal.
const INTEGER_BITS: [u32; 3] = [31, 53, 63];
/// The years from 1900 to 2039.
const DATE_BITS: u32 = 41;
const FRACTION_BITS: usize = 21;

pub(super) struct Pseudonyms(hmac::Key);

impl Pseudonyms {
    pub fn new(key: &[u8]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, key))
    }

    pub fn fingerprint(&self) -> u64 {
        self.hash(b"\0fingerprint") as u64
    }

    /// Appends the stand-in of a value that is no document or array.
    pub fn push(&self, value: Element<'_>, out: &mut Vec<u8>) -> Result<()> {
        match value.kind {
            kind::NULL | kind::UNDEFINED | kind::MIN_KEY | kind::MAX_KEY => return Ok(()),
            // Always false: any mapping that kept true and false distinct would reveal both.
            kind::BOOLEAN => {
                out.push(0);
                return Ok(());
            }
            _ => {}
        }
        // Values that the server treats as equal have the same key. Building it in `out` saves an allocation.
        let start = out.len();
        push_key(value, out)?;
        let whole = match out[start..].split_first() {
            Some((&kind::INT64, bytes)) => {
                bytes.first_chunk().map(|bytes| i64::from_be_bytes(*bytes) ^ i64::MIN)
            }
            _ => None,
        };
        let hash = if whole.is_some() { 0 } else { self.hash(&out[start..]) };
        out.truncate(start);
        match value.kind {
            kind::INT32 | kind::INT64 | kind::DOUBLE | kind::DECIMAL => {
                self.push_number(value.kind, whole, hash, out)?
            }
            kind::DATE => {
                let millis = i64::from_le_bytes(value.value.first_chunk().copied().unwrap_or_default());
                out.extend_from_slice(&self.date(millis, hash).to_le_bytes());
            }
            kind::OBJECT_ID => out.extend_from_slice(&hash.to_le_bytes()[..12]),
            kind::TIMESTAMP => out.extend_from_slice(&hash.to_le_bytes()[..8]),
            kind::BINARY => {
                // The other subtypes require a particular structure.
                let subtype = value.value.get(4).copied().filter(|subtype| matches!(subtype, 3..=5 | 0x80..));
                out.extend_from_slice(&[16, 0, 0, 0, subtype.unwrap_or(0)]);
                out.extend_from_slice(&hash.to_le_bytes());
            }
            kind::REGEX => {
                out.extend_from_slice(&token(hash));
                out.extend_from_slice(&[0, 0]);
            }
            kind::DB_POINTER => {
                push_text(hash, "", out);
                out.extend_from_slice(&hash.to_le_bytes()[..12]);
            }
            kind::CODE_WITH_SCOPE => {
                // `close_document` writes the final zero, which here ends the empty scope.
                let start = raw::open_document(out);
                push_text(hash, "", out);
                out.extend_from_slice(&[5, 0, 0, 0]);
                raw::close_document(out, start);
            }
            _ => {
                let is_address = value.value.get(4..).is_some_and(|text| text.contains(&b'@'));
                push_text(hash, if is_address { DOMAIN } else { "" }, out);
            }
        }
        Ok(())
    }

    fn push_number(&self, of_kind: u8, whole: Option<i64>, hash: u128, out: &mut Vec<u8>) -> Result<()> {
        let whole = whole.map(|whole| self.integer(whole));
        // Odd in its last bit, so never a whole number, and exact in 31 decimal digits.
        let fraction = ((hash as u64 >> 12) | 1) as f64 / f64::from(1 << FRACTION_BITS);
        match (of_kind, whole) {
            (kind::INT32, Some(whole)) => out.extend_from_slice(&(whole as i32).to_le_bytes()),
            (kind::INT64, Some(whole)) => out.extend_from_slice(&whole.to_le_bytes()),
            (kind::DOUBLE, _) => {
                out.extend_from_slice(&whole.map_or(fraction, |whole| whole as f64).to_le_bytes())
            }
            _ => {
                let text =
                    whole.map_or_else(|| format!("{fraction:.FRACTION_BITS$}"), |whole| whole.to_string());
                out.extend_from_slice(&text.parse::<bson::Decimal128>().map_err(Error::failed)?.bytes());
            }
        }
        Ok(())
    }

    /// The pseudonym of an integer, with the same sign.
    fn integer(&self, number: i64) -> i64 {
        let sign = number >> 63;
        let magnitude = (number ^ sign) as u64;
        let class = INTEGER_BITS.iter().position(|&bits| magnitude >> bits == 0).unwrap_or(2);
        let least = class.checked_sub(1).map_or(0, |below| 1 << INTEGER_BITS[below]);
        let purpose = 1 + 2 * class as u8 + u8::from(number < 0);
        // Cycle walking: repeating until the result is back in the class keeps this a permutation.
        let mut permuted = self.permute(magnitude, INTEGER_BITS[class], purpose);
        while permuted < least {
            permuted = self.permute(permuted, INTEGER_BITS[class], purpose);
        }
        permuted as i64 ^ sign
    }

    /// A date that every driver can show.
    fn date(&self, millis: i64, hash: u128) -> i64 {
        let shifted = millis.wrapping_add(1 << DATE_BITS) as u64;
        let permuted = match shifted >> (DATE_BITS + 1) {
            0 => self.permute(shifted, DATE_BITS + 1, 0),
            _ => hash as u64 >> (63 - DATE_BITS),
        };
        permuted as i64 - (1 << DATE_BITS)
    }

    /// A Feistel network over numbers of `bits` bits.
    fn permute(&self, number: u64, bits: u32, purpose: u8) -> u64 {
        let widths = [bits / 2, bits - bits / 2];
        let mut halves = [number & ((1 << widths[0]) - 1), number >> widths[0]];
        for round in 0..FEISTEL_ROUNDS {
            let side = usize::from(round % 2);
            // No key of a value starts with a zero.
            let mut input = [0; 11];
            input[1..3].copy_from_slice(&[purpose, round]);
            input[3..].copy_from_slice(&halves[1 - side].to_le_bytes());
            halves[side] ^= self.hash(&input) as u64 & ((1 << widths[side]) - 1);
        }
        (halves[1] << widths[0]) | halves[0]
    }

    fn hash(&self, input: &[u8]) -> u128 {
        u128::from_le_bytes(hmac::sign(&self.0, input).as_ref().first_chunk().copied().unwrap_or_default())
    }
}

fn token(hash: u128) -> [u8; TOKEN_LETTERS] {
    // Each half gives ten letters, since dividing 128 bits is slow.
    let mut halves = [hash as u64, (hash >> 64) as u64];
    std::array::from_fn(|position| {
        let half = &mut halves[position % 2];
        let letter = b'a' + (*half % 26) as u8;
        *half /= 26;
        letter
    })
}

fn push_text(hash: u128, ending: &str, out: &mut Vec<u8>) {
    out.extend_from_slice(&((TOKEN_LETTERS + ending.len() + 1) as u32).to_le_bytes());
    out.extend_from_slice(&token(hash));
    out.extend_from_slice(ending.as_bytes());
    out.push(0);
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn numbers_stay_apart_and_in_their_class() {
        let pseudonyms = Pseudonyms::new(b"a key");
        let small: HashSet<u64> = (0..512).map(|number| pseudonyms.permute(number, 9, 0)).collect();
        assert_eq!(small, (0..512).collect());
        for (least, most) in [(0, (1 << 31) - 1), (1 << 31, (1 << 53) - 1), (1 << 53, i64::MAX)] {
            for number in [least, least + 1, most] {
                assert!((least..=most).contains(&pseudonyms.integer(number)), "{number}");
                assert!((!most..=!least).contains(&pseudonyms.integer(!number)), "{number}");
            }
        }
    }
}
