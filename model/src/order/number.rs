//! BSON's four kinds of number, compared by their exact values.

use std::cmp::Ordering;

use num_bigint::BigUint;

use super::{fixed, malformed};
use crate::Result;
use crate::raw::{Element, kind};

const DECIMAL_DIGITS: u32 = 34;
const DECIMAL_BIAS: i32 = 6176;
const TWO_TO_THE_63: f64 = -(i64::MIN as f64);

#[derive(Clone, Copy, Debug)]
pub(super) enum Number {
    NaN,
    Integer(i64),
    /// Never NaN.
    Double(f64),
    Decimal(Decimal),
}

/// `coefficient` times ten to the `exponent`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Decimal {
    is_negative: bool,
    coefficient: u128,
    exponent: i32,
}

impl Number {
    #[inline]
    pub fn of(element: Element<'_>) -> Result<Self> {
        Ok(match element.kind {
            kind::INT32 => Self::Integer(i32::from_le_bytes(fixed(element)?).into()),
            kind::INT64 => Self::Integer(i64::from_le_bytes(fixed(element)?)),
            kind::DOUBLE => match f64::from_le_bytes(fixed(element)?) {
                double if double.is_nan() => Self::NaN,
                double => Self::Double(double),
            },
            kind::DECIMAL => Self::of_decimal(u128::from_le_bytes(fixed(element)?)),
            _ => return Err(malformed()),
        })
    }

    fn of_decimal(bits: u128) -> Self {
        let is_negative = bits >> 127 == 1;
        let coefficient = bits & ((1 << 113) - 1);
        match (bits >> 122) & 0b11111 {
            0b11111 => Self::NaN,
            0b11110 => Self::Double(if is_negative { f64::NEG_INFINITY } else { f64::INFINITY }),
            // IEEE 754 reads a coefficient of more than 34 digits as zero.
            head if head >= 0b11000 || coefficient >= 10u128.pow(DECIMAL_DIGITS) => Self::Integer(0),
            _ => {
                let exponent = ((bits >> 113) & 0x3FFF) as i32 - DECIMAL_BIAS;
                Self::Decimal(Decimal { is_negative, coefficient, exponent })
            }
        }
    }

    #[inline]
    pub fn compare(self, other: Self) -> Ordering {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => a.cmp(&b),
            (Self::NaN, Self::NaN) => Ordering::Equal,
            (Self::NaN, _) => Ordering::Less,
            (Self::Double(a), Self::Double(b)) => compare_doubles(a, b),
            (Self::Integer(a), Self::Double(b)) => {
                // Rounding keeps the order, so only a tie needs an exact comparison, and
                // then `b` is an integer.
                compare_doubles(a as f64, b).then_with(|| i128::from(a).cmp(&(b as i128)))
            }
            (Self::Decimal(a), Self::Decimal(b)) => a.compare(b),
            (Self::Decimal(a), Self::Integer(b)) => {
                a.compare(Decimal { is_negative: b < 0, coefficient: b.unsigned_abs().into(), exponent: 0 })
            }
            (Self::Decimal(a), Self::Double(b)) => a.compare_with_double(b),
            (_, Self::NaN | Self::Decimal(_)) | (Self::Double(_), Self::Integer(_)) => {
                other.compare(self).reverse()
            }
        }
    }

    /// The integer that stands for the number in a hash.
    #[inline]
    pub fn for_hash(self) -> i64 {
        match self {
            Self::NaN => 0,
            Self::Integer(integer) => integer,
            // The server keeps an old overflow here, so that stored hashes stay valid.
            Self::Double(TWO_TO_THE_63) => i64::MIN,
            Self::Double(double) => double as i64,
            Self::Decimal(decimal) => decimal.rounded(),
        }
    }
}

/// Unlike `total_cmp`, this holds the two zeros equal.
fn compare_doubles(a: f64, b: f64) -> Ordering {
    a.partial_cmp(&b).unwrap_or(Ordering::Equal)
}

impl Decimal {
    fn sign(self) -> Ordering {
        self.signed(self.coefficient.cmp(&0))
    }

    /// Turns an order of magnitudes into the order of numbers with this one's sign.
    fn signed(self, by_magnitude: Ordering) -> Ordering {
        if self.is_negative { by_magnitude.reverse() } else { by_magnitude }
    }

    /// The exponent and coefficient with exactly 34 digits, which sort as the magnitude does.
    fn normal_form(self) -> Option<(i32, u128)> {
        let padding = DECIMAL_DIGITS - 1 - self.coefficient.checked_ilog10()?;
        Some((self.exponent - padding as i32, self.coefficient * 10u128.pow(padding)))
    }

    fn compare(self, other: Self) -> Ordering {
        self.sign().cmp(&other.sign()).then_with(|| self.signed(self.normal_form().cmp(&other.normal_form())))
    }

    fn compare_with_double(self, double: f64) -> Ordering {
        let by_sign = self.sign().cmp(&compare_doubles(double, 0.0));
        if by_sign.is_ne() || self.coefficient == 0 {
            return by_sign;
        }
        if double.is_infinite() {
            return self.signed(Ordering::Less);
        }
        let biased = (double.to_bits() >> 52) as i32 & 0x7FF;
        let fraction = double.to_bits() & ((1 << 52) - 1);
        let (mantissa, twos) =
            if biased == 0 { (fraction, -1074) } else { (fraction | 1 << 52, biased - 1075) };
        // Move negative powers to the other side of the comparison, so that both sides stay integers.
        let scaled = |digits: u128, tens: i32, twos: i32| {
            (BigUint::from(digits) * BigUint::from(10u8).pow(tens.max(0) as u32)) << twos.max(0)
        };
        let own = scaled(self.coefficient, self.exponent, -twos);
        self.signed(own.cmp(&scaled(mantissa.into(), -self.exponent, twos)))
    }

    /// The nearest integer, a tie going to the even one, within the range of `i64`.
    fn rounded(self) -> i64 {
        let scale = 10u128.saturating_pow(self.exponent.unsigned_abs());
        let magnitude = if self.exponent >= 0 {
            self.coefficient.saturating_mul(scale)
        } else {
            let whole = self.coefficient / scale;
            let rest = self.coefficient % scale;
            whole + u128::from((rest * 2, whole % 2) > (scale, 0))
        };
        let magnitude = magnitude.min(1 << 63) as i128;
        (if self.is_negative { -magnitude } else { magnitude.min(i64::MAX.into()) }) as i64
    }
}
