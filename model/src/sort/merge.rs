//! Reads one group from several sorted sources as if they were one.

use std::ops::Range;
use std::sync::Arc;

use crate::Result;

use super::buffer::Buffer;
use super::run::{Run, RunReader};

enum MergeInput {
    File(RunReader),
    Memory(Arc<Buffer>, Range<usize>),
}

impl MergeInput {
    #[inline]
    fn key(&self) -> &[u8] {
        match self {
            Self::File(reader) => reader.key(),
            Self::Memory(buffer, positions) => buffer.record(positions.start).1,
        }
    }

    #[inline]
    fn advance(&mut self) -> Result<bool> {
        match self {
            Self::File(reader) => reader.advance(),
            Self::Memory(_, positions) => {
                positions.start += 1;
                Ok(positions.start < positions.end)
            }
        }
    }
}

/// A cursor over the records of one group.
pub struct Cursor {
    /// Oldest first.
    sources: Vec<MergeInput>,
    /// The sources that have records left, by their next key and then by age.
    order: Vec<usize>,
    large_value: Vec<u8>,
}

impl Cursor {
    pub(super) fn new(runs: &[Arc<Run>], newest: &Arc<Buffer>, group: u32) -> Result<Self> {
        let mut sources = Vec::new();
        for run in runs {
            sources.extend(RunReader::new(run, group)?.map(MergeInput::File));
        }
        let positions = newest.positions(group);
        if !positions.is_empty() {
            sources.push(MergeInput::Memory(Arc::clone(newest), positions));
        }
        let mut order: Vec<usize> = (0..sources.len()).collect();
        order.sort_by_key(|&source| sources[source].key());
        Ok(Self { sources, order, large_value: Vec::new() })
    }

    /// The key of the current record; `None` at the end.
    #[inline]
    pub fn key(&self) -> Option<&[u8]> {
        self.order.first().map(|&source| self.sources[source].key())
    }

    /// The current key and value; `None` at the end.
    #[inline]
    pub fn record(&mut self) -> Result<Option<(&[u8], &[u8])>> {
        Ok(match self.order.first().map(|&source| &self.sources[source]) {
            None => None,
            Some(MergeInput::File(reader)) => Some((reader.key(), reader.value(&mut self.large_value)?)),
            Some(MergeInput::Memory(buffer, positions)) => {
                let (_, key, value) = buffer.record(positions.start);
                Some((key, value))
            }
        })
    }

    /// The current value, if its key is `key`.
    #[inline]
    pub fn value_of(&mut self, key: &[u8]) -> Result<Option<&[u8]>> {
        if self.key() != Some(key) {
            return Ok(None);
        }
        Ok(self.record()?.map(|(_, value)| value))
    }

    #[inline]
    pub fn advance(&mut self) -> Result<()> {
        let Some(&moved) = self.order.first() else { return Ok(()) };
        if !self.sources[moved].advance()? {
            self.order.remove(0);
        } else if self.order.len() > 1 {
            let rank = |source: usize| (self.sources[source].key(), source);
            let ahead = self.order[1..].partition_point(|&other| rank(other) < rank(moved));
            self.order[..=ahead].rotate_left(1);
        }
        Ok(())
    }
}
