//! Encodes content as blocks of columns while that is worthwhile, and the rest with zstd alone.
//!
//! Only the framing of blocks is part of the format. Everything else here is heuristics.

use std::io;

use crate::input::push_varint;
use crate::kinds::{BLOCK_BYTES_MAX, NODES_MAX, head_bytes_max};
use crate::pool::{HELD_BYTES_MAX, Pool};
use crate::sample::{Sampler, sample_bytes};
use crate::split::{Counts, Splitter};
use crate::streams::{Writer, compress};
use crate::values::ValueWriter;

/// Larger blocks compress hardly better, and do not fit the processor's cache.
const BLOCK_BYTES: usize = 1 << 20;
/// Below this size, setting up columns costs more than it saves.
const CONTENT_BYTES_MIN: usize = 24 << 10;
const CONTENT_BYTES_PER_NODE: usize = 2 << 10;
/// The smallest trial that shows whether columns compress text better.
const TEXT_TRIAL_BYTES_MIN: usize = 16 << 10;

static ENCODERS: Pool<Encoder> = Pool::new();

/// The room that [`encode`] needs in its output.
pub fn bound(content_bytes: usize) -> usize {
    zstd::zstd_safe::compress_bound(content_bytes) + 1
}

/// Appends `content` to `out` in less than its own size, or else appends nothing and returns `false`.
pub fn encode(content: &[u8], out: &mut Vec<u8>) -> io::Result<bool> {
    let start = out.len();
    let pays = ENCODERS.with(|encoder| encoder.encode(content, out))? && out.len() - start < content.len();
    if !pays {
        out.truncate(start);
    }
    Ok(pays)
}

/// `content` as one block of columns whatever that costs, or `None` if columns cannot express it.
/// With this, tests reach the columns with little content.
pub fn encode_as_columns(content: &[u8]) -> Option<Vec<u8>> {
    ENCODERS.with(|encoder| {
        encoder.splitter.reset(NODES_MAX);
        let is_whole = (1..=BLOCK_BYTES_MAX).contains(&content.len())
            && encoder.splitter.split(content, 0, content.len()) == Some(content.len());
        let mut out = Vec::new();
        (is_whole && encoder.prepare(content).is_some()).then(|| encoder.append(content, &mut out))?;
        Some(out)
    })
}

#[derive(Default)]
struct Encoder {
    splitter: Splitter,
    values: ValueWriter,
    writer: Writer,
    /// The compressed head of the block that is prepared.
    head: Vec<u8>,
    sampler: Sampler,
}

impl Encoder {
    /// `false` if a sample shows that the content does not compress.
    fn encode(&mut self, mut content: &[u8], out: &mut Vec<u8>) -> io::Result<bool> {
        if content.len() >= CONTENT_BYTES_MIN {
            let Some(mut plain_ratio) = self.sampler.plain_ratio(&mut self.writer.zstd, content)? else {
                return Ok(false);
            };
            let mut trial_bytes = Some(sample_bytes(content.len()));
            while !content.is_empty() {
                let block = self.split_block(content, plain_ratio, trial_bytes.take());
                let prepared = block.and_then(|block| Some((block, self.prepare(block)?)));
                if self.splitter.held_bytes() + self.values.held_bytes() > HELD_BYTES_MAX {
                    self.splitter = Splitter::default();
                    self.values = ValueWriter::default();
                }
                let Some((block, stored_bytes)) = prepared.filter(|(block, bytes)| *bytes < block.len())
                else {
                    break;
                };
                // Columns miss values that repeat across fields, so when the gain is
                // small, both ways are tried.
                if stored_bytes as f32 > 0.92 * plain_ratio * block.len() as f32 {
                    let start = out.len();
                    out.push(0);
                    let plain_bytes = compress(&mut self.writer.zstd, block, out)?;
                    let plain_wins = plain_bytes < stored_bytes + stored_bytes / 32;
                    if plain_wins && block.len() == content.len() {
                        return Ok(true);
                    }
                    out.truncate(start);
                    if plain_wins {
                        break;
                    }
                    plain_ratio = 1.05 * plain_bytes as f32 / block.len() as f32;
                }
                self.append(block, out);
                content = &content[block.len()..];
            }
        }
        if !content.is_empty() {
            out.push(0);
            compress(&mut self.writer.zstd, content, out)?;
        }
        Ok(true)
    }

    /// Splits the next block of `content` into columns, unless a trial on its first
    /// `trial_bytes` favours zstd.
    fn split_block<'a>(
        &mut self,
        content: &'a [u8],
        plain_ratio: f32,
        trial_bytes: Option<usize>,
    ) -> Option<&'a [u8]> {
        let wanted_bytes = content.len() / (content.len() / BLOCK_BYTES).max(1);
        let content = &content[..content.len().min(BLOCK_BYTES_MAX)];
        self.splitter.reset(32 + wanted_bytes / CONTENT_BYTES_PER_NODE);
        let mut end = 0;
        if let Some(trial_bytes) = trial_bytes {
            end = self.splitter.split(content, 0, trial_bytes).filter(|&end| end > 0)?;
            let counts = self.splitter.counts();
            if is_slower(&counts, end, wanted_bytes, plain_ratio) {
                return None;
            }
            let gains_on_text = |encoder: &mut Self| {
                (TEXT_TRIAL_BYTES_MIN..4 * trial_bytes).contains(&end)
                    && encoder
                        .prepare(&content[..end])
                        .is_some_and(|bytes| (bytes as f32) < 0.95 * plain_ratio * end as f32)
            };
            if counts.text_bytes > end / 2 && !gains_on_text(self) {
                return None;
            }
        }
        self.splitter.split(content, end, wanted_bytes).filter(|&end| end > 0).map(|end| &content[..end])
    }

    /// Compresses the columns of `block`, and returns their approximate size.
    fn prepare(&mut self, block: &[u8]) -> Option<usize> {
        let writer = &mut self.writer;
        writer.head.clear();
        writer.body.clear();
        writer.is_mostly_text = self.splitter.counts().text_bytes > block.len() * 3 / 10;
        self.splitter.write(block, writer, &mut self.values);
        self.head.clear();
        compress(&mut writer.zstd, &writer.head, &mut self.head).ok()?;
        (writer.head.len() <= head_bytes_max(block.len())).then(|| 16 + self.head.len() + writer.body.len())
    }

    fn append(&self, block: &[u8], out: &mut Vec<u8>) {
        push_varint(out, block.len() as u64);
        push_varint(out, self.writer.head.len() as u64);
        for part in [&self.head, &self.writer.body] {
            push_varint(out, part.len() as u64);
            out.extend_from_slice(part);
        }
    }
}

/// Whether columns would be slower than zstd alone, extrapolating from the block's first `seen_bytes`. The
/// costs are nanoseconds, fitted to the data sets of `docs/performance.md`. Only their ratio counts.
fn is_slower(counts: &Counts, seen_bytes: usize, block_bytes: usize, plain_ratio: f32) -> bool {
    let walk = 15 * counts.visits + 40 * counts.surprises + 8 * counts.tries + 3 * counts.text_bytes;
    // A column has tables of its own once it has some hundred values.
    let values = counts.visits as f32 * block_bytes as f32 / seen_bytes as f32;
    let columns = (6000.0 * counts.nodes as f32).min(500.0 * counts.nodes as f32 + 25.0 * values);
    0.5 + walk as f32 / seen_bytes as f32 + columns / block_bytes as f32
        > 1.1 * (0.9 + 13.0 * plain_ratio.max(0.05))
}
