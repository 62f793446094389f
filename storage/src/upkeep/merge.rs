//! Joining small oplog segments. The small ones stay until a sweep finds them covered.

use std::sync::Arc;

use futures::TryStreamExt;
use tidemark_model::{Context, OpTime, Result};

use super::examine::flaw_in;
use super::survey::Survey;
use crate::format::frame::{self, Place};
use crate::format::object::Envelope;
use crate::segments::joins;
use crate::timeline::chain::extend;
use crate::{Repository, SegmentRef, workers};

/// A segment of this size is never written again.
const SMALL_BYTES: u64 = 4 << 20;
const MERGED_BYTES_MAX: u64 = 16 << 20;
const FRAME_BYTES: usize = 2 << 20;

impl Survey {
    /// Runs of adjacent small segments. No run crosses midnight UTC, since oplog expires in whole segments.
    pub fn merges(&self, context: &Context) -> Vec<Vec<SegmentRef>> {
        let bytes_max = MERGED_BYTES_MAX.min(context.budget().bytes() as u64 / 4);
        let day = |segment: &SegmentRef| segment.span.last.point.seconds() / 86_400;
        let mut runs: Vec<Vec<SegmentRef>> = Vec::new();
        for chain in self.timeline.chains.values() {
            let mut run = Vec::<SegmentRef>::new();
            let mut bytes = 0;
            for segment in chain.widest() {
                let follows = |last: &SegmentRef| {
                    joins(last.span.last, segment.span.after)
                        && day(last) == day(segment)
                        && last.stored_bytes.max(segment.stored_bytes) < SMALL_BYTES
                };
                if !run.last().is_some_and(follows) || bytes + segment.stored_bytes > bytes_max {
                    runs.push(std::mem::take(&mut run));
                    bytes = 0;
                }
                bytes += segment.stored_bytes;
                run.push(segment.clone());
            }
            runs.push(run);
        }
        runs.retain(|run| run.len() > 1);
        runs
    }
}

impl Repository {
    /// Returns how many segments went into larger ones.
    pub(super) async fn merge_segments(&self, survey: &Survey, context: &Context) -> Result<u64> {
        let runs = survey.merges(context);
        let mut merged = 0;
        if !runs.is_empty() {
            context.phase("merging oplog", runs.iter().flatten().map(|segment| segment.stored_bytes).sum());
        }
        for run in runs {
            match flaw_in(self.merge(&run, context).await)? {
                Some(damage) => context.warn(format!("some oplog is not merged: {damage}")),
                None => merged += run.len() as u64,
            }
            context.progress(0, run.iter().map(|segment| segment.stored_bytes).sum());
        }
        Ok(merged)
    }

    async fn merge(&self, run: &[SegmentRef], context: &Context) -> Result<()> {
        let mut span = run[0].span;
        run.iter().for_each(|segment| extend(&mut span, &segment.span));
        // An object's key depends on its number of frames, so they are encrypted at the end.
        let compress = |entries: Vec<u8>| {
            workers::run_bulk(
                move || Ok(frame::encode(&entries, Place { cipher: None, serial: 0 })?.to_vec()),
            )
        };
        let mut frames = Vec::new();
        let mut entries = Vec::new();
        let mut newest = span.after.point;
        let mut batches = self.read_segments(run.to_vec(), context.budget().part(1, 4));
        while let Some(batch) = batches.try_next().await? {
            for entry in batch.documents() {
                let at = OpTime::of(entry)?.point;
                if at > newest {
                    entries.extend_from_slice(entry);
                    newest = at;
                }
                if entries.len() >= FRAME_BYTES {
                    frames.push(compress(std::mem::take(&mut entries)).await?);
                }
            }
        }
        if !entries.is_empty() || frames.is_empty() {
            frames.push(compress(entries).await?);
        }
        let key = run[0].track.segment(span);
        let name = key.to_string();
        let secrets = Arc::clone(&self.secrets);
        let content = workers::run_bulk(move || {
            let envelope = Envelope::new(&name, frames.len(), Some(&secrets))?;
            let sealed = frames
                .into_iter()
                .enumerate()
                .map(|(number, plain)| frame::seal(&plain, envelope.place(number)));
            Ok(envelope.wrap(&name, &sealed.collect::<Result<Vec<_>>>()?))
        });
        self.create_object(&key, content.await?).await.map(drop)
    }
}
