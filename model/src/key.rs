//! An `_id` as bytes that are equal exactly when the server considers the `_id`s equal.
//!
//! Object ids, whole numbers and strings also keep their order, so that folded documents
//! reach a server in `_id` index order, which inserts faster. Stored filters are made of
//! these bytes, so they are part of the format.

use crate::raw::{self, Element, kind};
use crate::{Error, Result};

/// No double has more significant decimal digits.
const DOUBLE_DIGITS_MAX: usize = 767;

/// Appends the key of `id` to `out`.
#[inline]
pub fn push_key(id: Element<'_>, out: &mut Vec<u8>) -> Result<()> {
    push_value(id, out, 0)
}

/// The key of `id`, in a buffer of its own.
pub fn key_of(id: Element<'_>) -> Result<Vec<u8>> {
    let mut key = Vec::new();
    push_key(id, &mut key).map(|()| key)
}

fn push_value(value: Element<'_>, out: &mut Vec<u8>, depth: usize) -> Result<()> {
    let malformed = |_| Error::damaged("malformed BSON in an _id");
    match value.kind {
        kind::INT32 | kind::INT64 => push_integer(value.as_integer().unwrap_or_default(), out),
        kind::DOUBLE => push_double(f64::from_le_bytes(value.value.try_into().map_err(malformed)?), out),
        kind::DECIMAL => push_decimal(value.value.try_into().map_err(malformed)?, out),
        kind::STRING | kind::SYMBOL => {
            // A string can contain a zero byte, so it needs its length when more of the key may follow.
            let (length, text) = value.value.split_at(value.value.len().min(4));
            out.push(kind::STRING);
            if depth > 0 {
                out.extend_from_slice(length);
            }
            out.extend_from_slice(text);
        }
        kind::DOCUMENT | kind::ARRAY => {
            if depth == raw::NESTING_MAX {
                return Err(Error::damaged(format!("an _id is nested over {} deep", raw::NESTING_MAX)));
            }
            out.push(value.kind);
            for field in raw::elements(value.value) {
                let field = field?;
                raw::push_element(out, 1, field.name, &[]);
                push_value(field, out, depth + 1)?;
            }
            out.push(0);
        }
        other => {
            out.push(other);
            out.extend_from_slice(value.value);
        }
    }
    Ok(())
}

fn push_integer(number: i64, out: &mut Vec<u8>) {
    out.push(kind::INT64);
    out.extend_from_slice(&(number ^ i64::MIN).to_be_bytes());
}

fn push_double(number: f64, out: &mut Vec<u8>) {
    if number.fract() == 0.0 && (i64::MIN as f64..-(i64::MIN as f64)).contains(&number) {
        return push_integer(number as i64, out);
    }
    out.push(kind::DOUBLE);
    out.extend_from_slice(&if number.is_nan() { f64::NAN } else { number }.to_be_bytes());
}

fn push_decimal(bytes: [u8; 16], out: &mut Vec<u8>) {
    let text = bson::Decimal128::from_bytes(bytes).to_string();
    let nearest: f64 = text.parse().unwrap_or(f64::NAN);
    let Some((digits, exponent)) = normalise(&text) else { return push_double(nearest, out) };
    let scale = u32::try_from(exponent).ok().and_then(|exponent| 10_i128.checked_pow(exponent));
    let whole = scale.and_then(|scale| digits.checked_mul(scale)).and_then(|whole| i64::try_from(whole).ok());
    if let Some(whole) = whole {
        push_integer(whole, out);
    } else if normalise(&format!("{nearest:.DOUBLE_DIGITS_MAX$E}")) == Some((digits, exponent)) {
        push_double(nearest, out);
    } else {
        out.push(kind::DECIMAL);
        out.extend_from_slice(&digits.to_be_bytes());
        out.extend_from_slice(&exponent.to_be_bytes());
    }
}

/// A number such as `-1.250E+3` as digits with no trailing zero and a power of ten: `(-125, 1)`.
/// `None` if it is not finite, or has more digits than a decimal can.
fn normalise(text: &str) -> Option<(i128, i32)> {
    let (mantissa, exponent) = text.split_once('E').unwrap_or((text, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let all = format!("{whole}{fraction}");
    let digits = all.trim_end_matches('0');
    if matches!(digits, "" | "-") {
        return Some((0, 0));
    }
    let shift = (all.len() - digits.len()) as i32 - fraction.len() as i32;
    Some((digits.parse().ok()?, exponent.parse::<i32>().ok()? + shift))
}
