//! The values of one node, as lists of numbers and streams of bytes.

use crate::dictionary::Dictionary;
use crate::input::{Malformed, require};
use crate::kinds::{DOUBLE, OBJECT_ID};
use crate::numbers;
use crate::streams::{Content, Reader, Writer};

const WHOLE: u8 = 0;
const PLANES: u8 = 1;
const NUMBERS: u8 = 2;
const DECIMALS: u8 = 3;
const DICTIONARY: u8 = 4;

/// Columns with fewer values are not worth analysing.
const VALUES_MIN: usize = 24;
const PLANES_MAX: usize = 40;
const POWERS_OF_TEN: [f64; 13] = [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12];
/// In the decoder's memory, a value of no fixed size is its start and its length, of 4 bytes each.
pub const SPAN_BYTES: usize = 8;

#[derive(Clone, Copy)]
pub struct Column<'a> {
    pub kind: u8,
    /// The size of each value, or 0 if `ends` says where each ends.
    pub width: usize,
    pub bytes: &'a [u8],
    pub ends: &'a [u32],
}

impl Column<'_> {
    fn count(&self) -> usize {
        self.bytes.len().checked_div(self.width).unwrap_or(self.ends.len())
    }
}

#[derive(Default)]
pub struct ValueWriter {
    dictionary: Dictionary,
    lists: Lists,
}

#[derive(Default)]
struct Lists {
    numbers: Vec<u64>,
    plane: Vec<u8>,
}

impl ValueWriter {
    pub fn held_bytes(&self) -> usize {
        self.dictionary.bytes.capacity() + 8 * self.dictionary.indexes.capacity() + self.lists.held_bytes()
    }

    pub fn write(&mut self, writer: &mut Writer, column: Column<'_>) {
        let dictionary = &mut self.dictionary;
        let count = column.count();
        let has_dictionary = count >= VALUES_MIN
            && match column.width {
                0 => dictionary.build(column.bytes, column.ends.iter().map(|&end| end as usize)),
                1 | 4 => false,
                width => dictionary.build(column.bytes, (1..count + 1).map(|values| values * width)),
            };
        if !has_dictionary {
            return self.lists.write(writer, column);
        }
        writer.head.push(DICTIONARY);
        writer.size(dictionary.ends.len());
        self.lists.write(writer, Column { bytes: &dictionary.bytes, ends: &dictionary.ends, ..column });
        numbers::write(writer, &mut dictionary.indexes, &mut self.lists.plane);
    }
}

impl Lists {
    fn held_bytes(&self) -> usize {
        8 * self.numbers.capacity() + self.plane.capacity()
    }

    fn write(&mut self, writer: &mut Writer, column: Column<'_>) {
        let Column { kind, width, bytes, ends } = column;
        if width == 0 {
            return self.write_texts(writer, bytes, ends);
        }
        if width == 1 || column.count() < VALUES_MIN {
            writer.head.push(WHOLE);
            return writer.stream(bytes, if width == 1 { Content::Plane } else { Content::Text });
        }
        if kind == DOUBLE
            && let Some(digits) = decimal_digits(bytes.as_chunks().0)
        {
            writer.head.extend([DECIMALS, digits as u8]);
            let power = POWERS_OF_TEN[digits];
            let doubles = bytes.as_chunks::<8>().0.iter().map(|&bytes| f64::from_le_bytes(bytes));
            self.write_list(writer, doubles.clone().map(|double| scaled(double, power) as u64));
            // The rounding error is stored too, so every bit pattern round-trips, NaNs included.
            let missed = |double: f64| double.to_bits().wrapping_sub(unscaled(scaled(double, power), power));
            return self.write_list(writer, doubles.map(missed));
        }
        writer.head.push(NUMBERS);
        match width {
            4 => self.write_list(
                writer,
                bytes.as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes) as u64),
            ),
            8 => self.write_list(writer, bytes.as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes))),
            12 => {
                let ids = bytes.as_chunks::<12>().0.iter();
                self.write_list(writer, ids.clone().map(|id| big_endian(&id[..4])));
                self.write_list(writer, ids.clone().map(|id| big_endian(&id[4..9])));
                self.write_list(writer, ids.map(|id| big_endian(&id[9..])));
            }
            _ => {
                let decimals = bytes.as_chunks().0.iter().map(|&bytes| u128::from_le_bytes(bytes));
                self.write_list(writer, decimals.clone().map(|decimal| decimal as u64));
                self.write_list(writer, decimals.map(|decimal| (decimal >> 64) as u64));
            }
        }
    }

    fn write_texts(&mut self, writer: &mut Writer, bytes: &[u8], ends: &[u32]) {
        let width = ends[0] as usize;
        let lengths = ends.iter().zip(&ends[1..]).map(|(start, end)| u64::from(end - start));
        if ends.len() >= VALUES_MIN
            && (1..=PLANES_MAX).contains(&width)
            && bytes.len() == width * ends.len()
            && lengths.clone().all(|length| length == width as u64)
        {
            writer.head.push(PLANES);
            writer.size(width);
            for place in 0..width {
                self.plane.clear();
                self.plane.extend(bytes.chunks_exact(width).map(|value| value[place]));
                writer.stream(&self.plane, Content::Plane);
            }
        } else {
            writer.head.push(WHOLE);
            self.write_list(writer, std::iter::once(width as u64).chain(lengths));
            writer.stream(bytes, Content::Text);
        }
    }

    fn write_list(&mut self, writer: &mut Writer, numbers: impl Iterator<Item = u64>) {
        self.numbers.clear();
        self.numbers.extend(numbers);
        numbers::write(writer, &mut self.numbers, &mut self.plane);
    }
}

#[inline(always)]
fn big_endian(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[8 - bytes.len()..].copy_from_slice(bytes);
    u64::from_be_bytes(word)
}

/// The whole number nearest to the product, if that is under 2^51; otherwise some other number.
#[inline(always)]
fn scaled(double: f64, power: f64) -> i64 {
    // Adding this rounds the fraction away. Unlike a cast, it vectorises.
    const SHIFT: f64 = (3_u64 << 51) as f64;
    let product = double * power;
    let product = if product.abs() < SHIFT / 3.0 { product } else { 0.0 };
    (product + SHIFT).to_bits().wrapping_sub(SHIFT.to_bits()) as i64
}

#[inline(always)]
fn unscaled(number: i64, power: f64) -> u64 {
    (number as f64 / power).to_bits()
}

/// The number of digits after the point that nearly all of a sample has at most.
fn decimal_digits(doubles: &[[u8; 8]]) -> Option<usize> {
    let (mut digits, mut samples, mut misses) = (0, 0, 0);
    for double in doubles.iter().step_by((doubles.len() / 48) | 1).map(|&bytes| f64::from_le_bytes(bytes)) {
        let fits = |&power: &f64| double.to_bits().abs_diff(unscaled(scaled(double, power), power)) <= 1;
        match POWERS_OF_TEN[digits..].iter().position(fits) {
            Some(more) => digits += more,
            None => misses += 1,
        }
        samples += 1;
        if misses > 2 + samples / 8 {
            return None;
        }
    }
    Some(digits)
}

/// The decoded streams and values of one block.
#[derive(Default)]
pub struct Arena {
    /// Never shortened, so that no block has to zero it again. Some bytes always follow those in use.
    pub bytes: Vec<u8>,
    used: usize,
    limit: usize,
    lists: Lists,
}

impl Arena {
    pub fn reset(&mut self, limit: usize) {
        self.used = 0;
        self.limit = limit;
    }

    pub fn held_bytes(&self) -> usize {
        self.bytes.capacity() + self.lists.held_bytes()
    }

    fn allocate(&mut self, count: usize, width: usize) -> Result<std::ops::Range<usize>, Malformed> {
        let start = self.used;
        self.used +=
            count.checked_mul(width).filter(|&bytes| bytes <= self.limit - start).ok_or(Malformed)?;
        if self.bytes.len() < self.used + 64 {
            self.bytes.resize(self.used + 64, 0);
        }
        Ok(start..self.used)
    }

    /// Reads a stream of `bytes`, and returns where it is.
    pub fn read_stream(&mut self, reader: &mut Reader<'_>, bytes: usize) -> Result<usize, Malformed> {
        let place = self.allocate(bytes, 1)?;
        reader.stream(&mut self.bytes[place.clone()])?;
        Ok(place.start)
    }

    /// Reads `count` values, and returns where they lie back to back: as spans if `width` is 0.
    pub fn read(
        &mut self,
        reader: &mut Reader<'_>,
        kind: u8,
        width: usize,
        count: usize,
    ) -> Result<usize, Malformed> {
        let mode = reader.head.byte()?;
        if mode != DICTIONARY {
            return self.read_plain(reader, mode, kind, width, count);
        }
        let entries = reader.head.size(count)?;
        let mode = reader.head.byte()?;
        let entries_at = self.read_plain(reader, mode, kind, width, entries)?;
        let width = if width == 0 { SPAN_BYTES } else { width };
        let place = self.allocate(count, width)?;
        let (earlier, values) = self.bytes[..place.end].split_at_mut(place.start);
        let entries = &earlier[entries_at..][..entries * width];
        let indexes = self.lists.read(reader, count)?;
        match width {
            8 => look_up::<8>(entries, indexes, values),
            12 => look_up::<12>(entries, indexes, values),
            16 => look_up::<16>(entries, indexes, values),
            _ => Err(Malformed),
        }?;
        Ok(place.start)
    }

    fn read_plain(
        &mut self,
        reader: &mut Reader<'_>,
        mode: u8,
        kind: u8,
        width: usize,
        count: usize,
    ) -> Result<usize, Malformed> {
        if width == 0 {
            return self.read_texts(reader, mode, count);
        }
        let place = self.allocate(count, width)?;
        let values = &mut self.bytes[place.clone()];
        let lists = &mut self.lists;
        match (mode, width) {
            (WHOLE, _) => reader.stream(values)?,
            (DECIMALS, _) if kind == DOUBLE => {
                let power = *POWERS_OF_TEN.get(usize::from(reader.head.byte()?)).ok_or(Malformed)?;
                lists.read_into(reader, values, |value, number| {
                    *value = unscaled(number as i64, power).to_le_bytes()
                })?;
                lists.read_into(reader, values, |value, missed| {
                    *value = u64::from_le_bytes(*value).wrapping_add(missed).to_le_bytes()
                })?;
            }
            (NUMBERS, 4) => {
                lists.read_into(reader, values, |value, number| *value = (number as u32).to_le_bytes())?
            }
            (NUMBERS, 8) => lists.read_into(reader, values, |value, number| *value = number.to_le_bytes())?,
            (NUMBERS, _) if kind == OBJECT_ID => {
                lists.read_into::<12>(reader, values, |id, time| {
                    id[..4].copy_from_slice(&time.to_be_bytes()[4..])
                })?;
                lists.read_into::<12>(reader, values, |id, source| {
                    id[4..9].copy_from_slice(&source.to_be_bytes()[3..])
                })?;
                lists.read_into::<12>(reader, values, |id, counter| {
                    id[9..].copy_from_slice(&counter.to_be_bytes()[5..])
                })?;
            }
            (NUMBERS, 16) => {
                lists.read_into::<16>(reader, values, |value, low| {
                    value[..8].copy_from_slice(&low.to_le_bytes())
                })?;
                lists.read_into::<16>(reader, values, |value, high| {
                    value[8..].copy_from_slice(&high.to_le_bytes())
                })?;
            }
            _ => return Err(Malformed),
        }
        Ok(place.start)
    }

    fn read_texts(&mut self, reader: &mut Reader<'_>, mode: u8, count: usize) -> Result<usize, Malformed> {
        let place = self.allocate(count, SPAN_BYTES)?;
        let spans = &mut self.bytes[place.clone()];
        let mut at = place.end as u64;
        let mut next_span = |span: &mut [u8; SPAN_BYTES], length: u64| {
            *span = (at | length << 32).to_le_bytes();
            at = at.saturating_add(length);
        };
        if mode == WHOLE {
            self.lists.read_into(reader, spans, next_span)?;
            self.read_stream(reader, usize::try_from(at).map_err(|_| Malformed)? - place.end)?;
            return Ok(place.start);
        }
        let width = reader.head.size(PLANES_MAX)?;
        require(mode == PLANES && width > 0)?;
        spans.as_chunks_mut().0.iter_mut().for_each(|span| next_span(span, width as u64));
        let texts = self.allocate(count, width)?;
        self.lists.plane.resize(count, 0);
        for place in 0..width {
            reader.stream(&mut self.lists.plane)?;
            for (text, &byte) in self.bytes[texts.clone()].chunks_exact_mut(width).zip(&self.lists.plane) {
                text[place] = byte;
            }
        }
        Ok(place.start)
    }
}

impl Lists {
    fn read(&mut self, reader: &mut Reader<'_>, count: usize) -> Result<&[u64], Malformed> {
        numbers::read(reader, count, &mut self.numbers, &mut self.plane)?;
        Ok(&self.numbers)
    }

    /// Reads a list with a number for each of `values`.
    fn read_into<const WIDTH: usize>(
        &mut self,
        reader: &mut Reader<'_>,
        values: &mut [u8],
        mut put: impl FnMut(&mut [u8; WIDTH], u64),
    ) -> Result<(), Malformed> {
        let values = values.as_chunks_mut().0;
        let numbers = self.read(reader, values.len())?;
        values.iter_mut().zip(numbers).for_each(|(value, &number)| put(value, number));
        Ok(())
    }
}

fn look_up<const WIDTH: usize>(entries: &[u8], indexes: &[u64], values: &mut [u8]) -> Result<(), Malformed> {
    let entries = entries.as_chunks::<WIDTH>().0;
    for (value, &index) in values.as_chunks_mut().0.iter_mut().zip(indexes) {
        *value = *usize::try_from(index).ok().and_then(|index| entries.get(index)).ok_or(Malformed)?;
    }
    Ok(())
}
