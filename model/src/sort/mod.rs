//! A stable sort of records that may not fit in memory.
//!
//! A record is a key and a value within a numbered group, and each group is read back alone. Full
//! buffers are sorted and written out as runs on another thread, while the next buffer fills.

mod buffer;
mod merge;
mod run;
mod scratch;

use std::sync::Arc;
use std::thread::JoinHandle;

use crate::{Error, Result};

use buffer::Buffer;
pub use merge::Cursor;
use run::{Run, RunWriter};
pub use scratch::{Cipher, Scratch};

/// The most runs that are read side by side. It bounds open files and read buffers.
const FAN_IN: usize = 16;
const BUFFER_BYTES_MIN: usize = 64 << 10;

/// Takes records in any order.
pub struct Sorter {
    scratch: Scratch,
    buffer: Buffer,
    buffer_bytes: usize,
    spilling: Option<JoinHandle<Result<Spilled>>>,
}

/// All runs so far, oldest first, and the buffer that was emptied into the last.
type Spilled = (Vec<Arc<Run>>, Buffer);

/// Records in order of key, and in order of arrival within a key.
pub struct Sorted {
    runs: Vec<Arc<Run>>,
    newest: Arc<Buffer>,
    spilled_buffer_bytes: usize,
}

impl Sorter {
    /// Uses up to `memory_bytes`, and keeps at most half of that once it is finished.
    pub fn new(scratch: &Scratch, memory_bytes: usize) -> Self {
        let buffer_bytes = (memory_bytes / 2).max(BUFFER_BYTES_MIN);
        Self { scratch: scratch.clone(), buffer: Buffer::default(), buffer_bytes, spilling: None }
    }

    /// The value is `head` and `body` joined.
    #[inline]
    pub fn push(&mut self, group: u32, key: &[u8], head: &[u8], body: &[u8]) -> Result<()> {
        while !self.buffer.admit(key.len() + head.len() + body.len(), self.buffer_bytes) {
            self.spill()?;
        }
        self.buffer.push(group, key, head, body);
        Ok(())
    }

    fn spill(&mut self) -> Result<()> {
        let (mut runs, spare) = self.wait()?;
        let mut full = std::mem::replace(&mut self.buffer, spare);
        let scratch = self.scratch.clone();
        let work = move || {
            full.sort();
            let mut writer = RunWriter::new(&scratch, 0)?;
            full.records().try_for_each(|(group, key, value)| writer.push(group, key, value))?;
            full.clear();
            runs.push(writer.finish()?);
            while runs.last_chunk::<FAN_IN>().is_some_and(|tail| tail[0].level == tail[FAN_IN - 1].level) {
                merge_newest(&mut runs, FAN_IN, &scratch)?;
            }
            Ok((runs, full))
        };
        let thread = std::thread::Builder::new().name("tidemark-spill".into()).spawn(work);
        self.spilling =
            Some(thread.map_err(|error| Error::failed(format!("cannot start a thread: {error}")))?);
        Ok(())
    }

    fn wait(&mut self) -> Result<Spilled> {
        let Some(thread) = self.spilling.take() else { return Ok(Default::default()) };
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    pub fn finish(mut self) -> Result<Sorted> {
        self.buffer.sort();
        let (mut runs, _) = self.wait()?;
        while runs.len() > FAN_IN {
            let count = (runs.len() - FAN_IN + 1).min(FAN_IN);
            merge_newest(&mut runs, count, &self.scratch)?;
        }
        let spilled_buffer_bytes = if runs.is_empty() { 0 } else { self.buffer_bytes };
        Ok(Sorted { runs, newest: Arc::new(self.buffer), spilled_buffer_bytes })
    }
}

/// Only neighbours are merged, which keeps the sort stable.
fn merge_newest(runs: &mut Vec<Arc<Run>>, count: usize, scratch: &Scratch) -> Result<()> {
    let merged =
        Sorted { runs: runs.split_off(runs.len() - count), newest: Arc::default(), spilled_buffer_bytes: 0 };
    let mut groups: Vec<u32> = merged.runs.iter().flat_map(|run| run.groups()).collect();
    groups.sort_unstable();
    groups.dedup();
    let mut writer = RunWriter::new(scratch, merged.runs[0].level + 1)?;
    for group in groups {
        let mut cursor = merged.read(group)?;
        while let Some((key, value)) = cursor.record()? {
            writer.push(group, key, value)?;
            cursor.advance()?;
        }
    }
    runs.push(writer.finish()?);
    Ok(())
}

impl Sorted {
    pub fn read(&self, group: u32) -> Result<Cursor> {
        Cursor::new(&self.runs, &self.newest, group)
    }

    /// The memory that it holds. After a spill, the full buffer counts, however little is in it now.
    pub fn held_bytes(&self) -> usize {
        self.newest.held_bytes().max(self.spilled_buffer_bytes)
    }

    pub fn has_spilled(&self) -> bool {
        !self.runs.is_empty()
    }
}
