//! Lists of 64-bit numbers, as the few byte planes in which they differ. All arithmetic wraps.

use crate::input::{Malformed, push_varint, require};
use crate::streams::{Content, Reader, Writer};

/// Added to the number of planes if the list holds the differences between neighbours.
const DIFFERENCES: u8 = 16;
const SAMPLES: usize = 32;

/// Overwrites `numbers`. Their count is not stored, so the reader must know it.
pub fn write(writer: &mut Writer, numbers: &mut [u64], plane: &mut Vec<u8>) {
    let first = numbers.first().copied().unwrap_or(0);
    if numbers.iter().all(|&number| number == first) {
        writer.head.push(0);
        return push_varint(&mut writer.head, first);
    }
    let has_differences = differences_are_smaller(numbers);
    if has_differences {
        // Make the first difference equal the second, so that it needs no extra planes.
        let mut previous = first.wrapping_sub(numbers[1].wrapping_sub(first));
        for number in &mut *numbers {
            (*number, previous) = (number.wrapping_sub(previous), *number);
        }
    }
    let start = first.wrapping_sub(numbers[0]);
    let least = numbers.iter().fold(i64::MAX, |least, &number| least.min(number as i64)) as u64;
    let mut bits = 0;
    for number in &mut *numbers {
        *number = number.wrapping_sub(least);
        bits |= *number;
    }
    let factor = if bits > 255 { divide(numbers) } else { 1 };
    if factor > 1 {
        bits = numbers.iter().fold(0, |bits, number| bits | number);
    }
    let planes = (64 - bits.leading_zeros()).div_ceil(8);
    writer.head.push(planes as u8 + if has_differences { DIFFERENCES } else { 0 });
    push_varint(&mut writer.head, least);
    if has_differences {
        push_varint(&mut writer.head, start);
    }
    if planes > 0 {
        push_varint(&mut writer.head, factor);
    }
    for shift in (0..planes).map(|plane| plane * 8) {
        plane.clear();
        plane.extend(numbers.iter().map(|number| (number >> shift) as u8));
        writer.stream(plane, Content::Plane);
    }
}

/// Compares how much numbers vary with how much their differences do, in pairs that lie far apart.
fn differences_are_smaller(numbers: &[u64]) -> bool {
    let half = numbers.len() / 2;
    let bits = |a: u64, b: u64| 64 - (a.wrapping_sub(b) as i64).unsigned_abs().leading_zeros();
    let difference = |at: usize| numbers[at].wrapping_sub(numbers[at - 1]);
    let (mut plain, mut differences) = (0, 0);
    for at in (1..half).step_by((half / SAMPLES) | 1) {
        let other = half + (at * 7 + 3) % half;
        plain += bits(numbers[at], numbers[other]);
        differences += bits(difference(at), difference(other));
    }
    differences < plain
}

/// Divides all by their greatest common divisor, and returns it. Dates often have whole seconds or days.
fn divide(numbers: &mut [u64]) -> u64 {
    let mut divisor = 0;
    for &number in &*numbers {
        let mut rest = number;
        while divisor != 0 {
            (rest, divisor) = (divisor, rest % divisor);
        }
        divisor = rest;
        if divisor == 1 {
            return 1;
        }
    }
    numbers.iter_mut().for_each(|number| *number /= divisor);
    divisor
}

/// Reads the next list, of `count` numbers, into `numbers`.
pub fn read(
    reader: &mut Reader<'_>,
    count: usize,
    numbers: &mut Vec<u64>,
    plane: &mut Vec<u8>,
) -> Result<(), Malformed> {
    let mode = reader.head.byte()?;
    let planes = u32::from(mode & !DIFFERENCES);
    require(planes <= 8)?;
    let least = reader.head.varint()?;
    let start = (mode & DIFFERENCES != 0).then(|| reader.head.varint()).transpose()?;
    numbers.clear();
    if planes == 0 {
        numbers.resize(count, least);
    } else {
        let factor = reader.head.varint()?;
        let base = if factor == 1 { least } else { 0 };
        plane.resize(count, 0);
        reader.stream(plane)?;
        numbers.extend(plane.iter().map(|&byte| base.wrapping_add(byte.into())));
        for shift in (1..planes).map(|plane| plane * 8) {
            reader.stream(plane)?;
            for (number, &byte) in numbers.iter_mut().zip(&*plane) {
                *number = number.wrapping_add(u64::from(byte) << shift);
            }
        }
        if factor != 1 {
            numbers.iter_mut().for_each(|number| *number = number.wrapping_mul(factor).wrapping_add(least));
        }
    }
    if let Some(mut sum) = start {
        for number in numbers {
            sum = sum.wrapping_add(*number);
            *number = sum;
        }
    }
    Ok(())
}
