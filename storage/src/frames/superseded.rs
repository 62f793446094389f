//! The documents of an earlier backup's frame that were changed or deleted by the time of a layer.
//!
//! They are named by position, so a reader drops them with no look at an `_id`, no sort and no more memory.

use std::iter::{from_fn, repeat, repeat_n};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidemark_model::{Error, Result, raw};

use super::FrameRef;

#[derive(Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Superseded {
    /// Run lengths in LEB128, alternating between kept and dropped documents. Those after
    /// the last run are kept.
    #[serde(with = "serde_bytes")]
    runs: Vec<u8>,
    /// The sum of the sizes of those that are left out.
    bytes: u64,
}

impl Superseded {
    /// For each position in the frame, and without end, whether its document is left out.
    fn flags(&self) -> impl Iterator<Item = bool> {
        let mut runs = self.runs.iter();
        let lengths = from_fn(move || {
            let mut length = 0;
            for shift in (0..usize::BITS).step_by(7) {
                let byte = *runs.next()?;
                length |= usize::from(byte & 0x7f) << shift;
                if byte < 0x80 {
                    break;
                }
            }
            Some(length)
        });
        let flags = lengths.enumerate().flat_map(|(run, length)| repeat_n(run % 2 == 1, length));
        flags.chain(repeat(false))
    }

    fn of(flags: &[bool], bytes: u64) -> Self {
        let through_last = &flags[..flags.iter().rposition(|&flag| flag).map_or(0, |last| last + 1)];
        let mut runs = if through_last.first() == Some(&true) { vec![0] } else { Vec::new() };
        for run in through_last.chunk_by(|a, b| a == b) {
            let mut length = run.len();
            while length >= 0x80 {
                runs.push(length as u8 | 0x80);
                length >>= 7;
            }
            runs.push(length as u8);
        }
        Self { runs, bytes }
    }

    /// The other documents of a frame's `content`.
    pub fn remove_from(&self, content: &[u8]) -> Result<Vec<u8>> {
        let kept_bytes = (content.len() as u64).saturating_sub(self.bytes) as usize;
        let mut kept = Vec::with_capacity(kept_bytes);
        let mut rest = content;
        let mut flags = self.flags();
        while !rest.is_empty() {
            let document;
            (document, rest) = raw::split_document(rest)?;
            if flags.next() == Some(false) {
                kept.extend_from_slice(document);
            }
        }
        if kept.len() != kept_bytes {
            return Err(Error::damaged("a frame does not hold the documents that the manifest leaves out"));
        }
        Ok(kept)
    }
}

impl FrameRef {
    /// The size of all its documents, the superseded ones too.
    pub(crate) fn content_bytes(&self) -> u64 {
        self.bytes.saturating_add(self.superseded.as_ref().map_or(0, |superseded| superseded.bytes))
    }

    /// What naming its superseded documents adds to a manifest.
    pub(crate) fn run_bytes(&self) -> u64 {
        self.superseded.as_ref().map_or(0, |superseded| superseded.runs.len() as u64)
    }

    /// The same frame without some of the documents that it gives, or `None` if that leaves none.
    ///
    /// Each of `gone` is a position among those documents and that document's size, in rising order.
    pub fn without(&self, gone: &[(u64, u64)]) -> Option<Self> {
        if gone.is_empty() {
            return Some(self.clone());
        }
        let documents = self.documents.checked_sub(gone.len() as u64).filter(|&left| left > 0)?;
        let gone_bytes: u64 = gone.iter().map(|&(_, bytes)| bytes).sum();
        let earlier = self.superseded.clone().unwrap_or_default();
        let mut positions = gone.iter().map(|&(position, _)| position).peekable();
        let mut flags = Vec::new();
        let mut given = 0;
        for was_left_out in earlier.flags() {
            if given == self.documents && !was_left_out {
                break;
            }
            flags.push(was_left_out || positions.next_if_eq(&given).is_some());
            given += u64::from(!was_left_out);
        }
        let superseded = Some(Arc::new(Superseded::of(&flags, earlier.bytes + gone_bytes)));
        Some(Self { documents, bytes: self.bytes.saturating_sub(gone_bytes), superseded, ..self.clone() })
    }
}
