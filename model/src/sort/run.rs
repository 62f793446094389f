//! Sorted records in a temporary file.
//!
//! The file is a row of blocks, each of one group: a length, a serial number, and records that are
//! encrypted together. A record is two lengths, the key and the value. A large value has the next
//! block to itself, so that a merge of many runs holds only one such value at a time.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::Result;

use super::Scratch;

const BLOCK_BYTES: usize = 32 << 10;
const INLINE_VALUE_BYTES_MAX: usize = 16 << 10;
const BLOCK_HEAD_BYTES: usize = 12;
const RECORD_HEAD_BYTES: usize = 8;

pub(super) struct Run {
    file: File,
    scratch: Scratch,
    /// Where each group lies, in order.
    groups: Vec<(u32, Range<u64>)>,
    /// How many merges its records have been through.
    pub level: u32,
}

pub(super) struct RunWriter {
    file: BufWriter<File>,
    scratch: Scratch,
    groups: Vec<(u32, Range<u64>)>,
    level: u32,
    block: Vec<u8>,
}

impl RunWriter {
    pub fn new(scratch: &Scratch, level: u32) -> Result<Self> {
        let file = BufWriter::with_capacity(8 * BLOCK_BYTES, scratch.create_file()?);
        Ok(Self { file, scratch: scratch.clone(), groups: Vec::new(), level, block: Vec::new() })
    }

    pub fn push(&mut self, group: u32, key: &[u8], value: &[u8]) -> Result<()> {
        if self.groups.last().is_none_or(|(last, _)| *last != group) {
            self.end_block()?;
            let end = self.groups.last().map_or(0, |(_, place)| place.end);
            self.groups.push((group, end..end));
        }
        self.block.extend_from_slice(&(key.len() as u32).to_le_bytes());
        self.block.extend_from_slice(&(value.len() as u32).to_le_bytes());
        self.block.extend_from_slice(key);
        let is_apart = value.len() > INLINE_VALUE_BYTES_MAX;
        if is_apart {
            self.end_block()?;
        }
        self.block.extend_from_slice(value);
        if is_apart || self.block.len() >= BLOCK_BYTES { self.end_block() } else { Ok(()) }
    }

    fn end_block(&mut self) -> Result<()> {
        let Some((_, place)) = self.groups.last_mut().filter(|_| !self.block.is_empty()) else {
            return Ok(());
        };
        let serial = self.scratch.seal(&mut self.block)?;
        for part in [&(self.block.len() as u32).to_le_bytes()[..], &serial.to_le_bytes(), &self.block] {
            self.file.write_all(part).map_err(|error| self.scratch.failure(&error))?;
            place.end += part.len() as u64;
        }
        self.block.clear();
        Ok(())
    }

    pub fn finish(mut self) -> Result<Arc<Run>> {
        self.end_block()?;
        let file = self.file.into_inner().map_err(|error| self.scratch.failure(error.error()))?;
        Ok(Arc::new(Run { file, scratch: self.scratch, groups: self.groups, level: self.level }))
    }
}

impl Run {
    pub fn groups(&self) -> impl Iterator<Item = u32> {
        self.groups.iter().map(|(group, _)| *group)
    }

    /// The length and the serial number of the block at `offset`.
    fn block_head(&self, offset: u64) -> Result<(usize, u64)> {
        let mut head = [0; BLOCK_HEAD_BYTES];
        self.file.read_exact_at(&mut head, offset).map_err(|error| self.scratch.failure(&error))?;
        let [a, b, c, d, serial @ ..] = head;
        Ok((u32::from_le_bytes([a, b, c, d]) as usize, u64::from_le_bytes(serial)))
    }

    /// Returns where the next block starts.
    fn read_block(&self, offset: u64, block: &mut Vec<u8>) -> Result<u64> {
        let (length, serial) = self.block_head(offset)?;
        let start = offset + BLOCK_HEAD_BYTES as u64;
        block.resize(length, 0);
        self.file.read_exact_at(block, start).map_err(|error| self.scratch.failure(&error))?;
        self.scratch.open(serial, block)?;
        Ok(start + length as u64)
    }
}

/// A cursor over one group's records in a run.
pub(super) struct RunReader {
    run: Arc<Run>,
    /// The file range of the group's blocks that are not read yet.
    unread: Range<u64>,
    block: Vec<u8>,
    key: Range<usize>,
    /// `None` if the value is the next block.
    value: Option<Range<usize>>,
}

impl RunReader {
    /// `None` if the run has nothing of the group.
    pub fn new(run: &Arc<Run>, group: u32) -> Result<Option<Self>> {
        let Ok(at) = run.groups.binary_search_by_key(&group, |(group, _)| *group) else { return Ok(None) };
        let unread = run.groups[at].1.clone();
        let mut reader =
            Self { run: Arc::clone(run), unread, block: Vec::new(), key: 0..0, value: Some(0..0) };
        Ok(reader.advance()?.then_some(reader))
    }

    #[inline]
    pub fn key(&self) -> &[u8] {
        &self.block[self.key.clone()]
    }

    /// A large value is read into `room`.
    #[inline]
    pub fn value<'a>(&'a self, room: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        match &self.value {
            Some(value) => Ok(&self.block[value.clone()]),
            None => self.run.read_block(self.unread.start, room).map(|_| &room[..]),
        }
    }

    /// Returns false at the end of the group.
    pub fn advance(&mut self) -> Result<bool> {
        let mut start = self.value.as_ref().map_or(self.block.len(), |value| value.end);
        if self.value.is_none() {
            self.unread.start += (BLOCK_HEAD_BYTES + self.run.block_head(self.unread.start)?.0) as u64;
        }
        if start == self.block.len() {
            if self.unread.is_empty() {
                return Ok(false);
            }
            self.unread.start = self.run.read_block(self.unread.start, &mut self.block)?;
            start = 0;
        }
        let changed = || self.run.scratch.failure(&"it was changed after it was written");
        let &[a, b, c, d, e, f, g, h] = self.block[start..].first_chunk().ok_or_else(changed)?;
        let key_end = start + RECORD_HEAD_BYTES + u32::from_le_bytes([a, b, c, d]) as usize;
        let value_bytes = u32::from_le_bytes([e, f, g, h]) as usize;
        let value = (value_bytes <= INLINE_VALUE_BYTES_MAX).then(|| key_end..key_end + value_bytes);
        if value.as_ref().map_or(key_end, |value| value.end) > self.block.len() {
            return Err(changed());
        }
        (self.key, self.value) = (start + RECORD_HEAD_BYTES..key_end, value);
        Ok(true)
    }
}
