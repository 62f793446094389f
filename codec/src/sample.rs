//! Estimates from samples how well zstd alone would compress some content.

use std::io;

use zstd::bulk::Compressor;

use crate::streams::compress;

const STRETCH_BYTES: usize = 2 << 10;
const STRETCHES_MAX: usize = 16;
/// From this size on, content is searched for long repeats, and stored as it is if a sample
/// does not compress.
const LARGE_BYTES_MIN: usize = 256 << 10;
/// zstd's approximate compression ratio on content that is nothing but long repeats.
const REPEATED_RATIO: f32 = 0.02;

/// How much of `content_bytes` a trial may look at.
pub fn sample_bytes(content_bytes: usize) -> usize {
    (content_bytes / 32).min(STRETCHES_MAX * STRETCH_BYTES)
}

#[derive(Default)]
pub struct Sampler {
    sample: Vec<u8>,
    compressed: Vec<u8>,
    seen: Vec<u32>,
}

impl Sampler {
    /// zstd's estimated compression ratio on `content`, which has at least 2 KiB. `None`
    /// if it is incompressible.
    pub fn plain_ratio(&mut self, zstd: &mut Compressor<'_>, content: &[u8]) -> io::Result<Option<f32>> {
        let stretches = (sample_bytes(content.len()) / STRETCH_BYTES).max(1);
        let ratio = self.ratio(zstd, content, stretches)?;
        let is_large = content.len() >= LARGE_BYTES_MIN;
        if is_large
            && ratio > 0.97
            && (stretches == STRETCHES_MAX || self.ratio(zstd, content, STRETCHES_MAX)? > 0.97)
        {
            return Ok(None);
        }
        // The whole has more short repeats than a sample, and the more so the smaller the sample is.
        let ratio = ratio * (0.7 + stretches as f32 / 80.0);
        let repeated = if is_large {
            self.repeated_share(&content[..content.len().min(2 * LARGE_BYTES_MIN)])
        } else {
            0.0
        };
        Ok(Some(ratio.min(ratio * (1.0 - repeated) + REPEATED_RATIO * repeated)))
    }

    fn ratio(&mut self, zstd: &mut Compressor<'_>, content: &[u8], stretches: usize) -> io::Result<f32> {
        self.sample.clear();
        self.compressed.clear();
        for part in content.chunks_exact(content.len() / stretches) {
            self.sample.extend_from_slice(&part[..STRETCH_BYTES]);
        }
        Ok(compress(zstd, &self.sample, &mut self.compressed)? as f32 / self.sample.len() as f32)
    }

    /// The share of the last part of `content` that is long copies of earlier parts, as
    /// embedded documents often are.
    fn repeated_share(&mut self, content: &[u8]) -> f32 {
        const REPEAT_BYTES: usize = 192;
        /// Every `STEP`th offset is indexed, so probing `STEP` consecutive offsets finds any long repeat.
        const STEP: usize = 61;
        const SLOT_BITS: u32 = 14;
        const PROBES: usize = 48;
        let repeat = |at: usize| &content[at..at + REPEAT_BYTES];
        let slot = |at: usize| {
            let words = repeat(at).as_chunks::<8>().0.iter().step_by(3);
            let hash =
                words.fold(0_u64, |hash, &word| hash.rotate_left(7).wrapping_add(u64::from_le_bytes(word)));
            (hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOT_BITS)) as usize
        };
        let probed_from = content.len() * 3 / 4;
        self.seen.clear();
        self.seen.resize(1 << SLOT_BITS, 0);
        (0..probed_from - 2 * REPEAT_BYTES).step_by(STEP).for_each(|at| self.seen[slot(at)] = at as u32);
        let is_copy = |at: usize| {
            let (earlier, here) = (repeat(self.seen[slot(at)] as usize), repeat(at));
            earlier[..16] == here[..16] && earlier == here
        };
        let probes = (probed_from..)
            .step_by((content.len() - probed_from - REPEAT_BYTES - STEP) / PROBES)
            .take(PROBES);
        probes.filter(|&at| (at - REPEAT_BYTES..at + STEP).any(is_copy)).count() as f32 / PROBES as f32
    }
}
