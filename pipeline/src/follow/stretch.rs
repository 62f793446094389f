//! A stretch of one replica set's oplog with no gap, and the part of it that is not saved yet.

use std::collections::BTreeSet;

use tidemark_cluster::{SourceSet, Tailer};
use tidemark_model::{Batch, Break, OpTime, OplogSpan, Result, Selection};
use tidemark_oplog::Capture;
use tidemark_storage::{Group, Repository};

use super::OPLOG_FRAME_BYTES;

pub(super) struct Stretch {
    pub tailer: Tailer,
    pub group: Group,
    /// The selections of the backups that it continues. A rename can be a break for one of them alone.
    pub served: BTreeSet<Selection>,
    capture: Capture,
    /// The span of the fully accepted batches. After a failed batch, the capture's own span is ahead of it.
    span: OplogSpan,
    saved: OpTime,
    /// How far the repository has a record that it was saved.
    noted: Option<OpTime>,
    frames: Vec<Batch>,
    entries: Vec<u8>,
    entry_count: u64,
    breaks: Vec<(Group, Break)>,
}

/// What one segment held.
#[derive(Default)]
pub(super) struct Saved {
    pub entries: u64,
    pub bytes: u64,
    pub breaks: Vec<Break>,
}

impl Stretch {
    pub fn new(set: &SourceSet, group: Group, after: OpTime) -> Self {
        let capture = Capture::new(after, &group.selection);
        Self {
            tailer: Tailer::new(set.members.clone(), after),
            group,
            served: BTreeSet::new(),
            span: capture.span(),
            capture,
            saved: after,
            noted: None,
            frames: Vec::new(),
            entries: Vec::new(),
            entry_count: 0,
            breaks: Vec::new(),
        }
    }

    pub fn span(&self) -> OplogSpan {
        self.span
    }

    pub fn held_bytes(&self) -> usize {
        self.entries.len() + self.frames.iter().map(Batch::document_bytes).sum::<usize>()
    }

    /// Takes in all of the batch or, with an error, none of it.
    pub fn accept(&mut self, batch: &Batch) -> Result<()> {
        let held_before = self.entries.len();
        let kept_before = self.capture.kept();
        // Reserve the exact size, since a reply can be 16 MiB and a vector that doubles would
        // take twice that.
        if batch.document_bytes() >= OPLOG_FRAME_BYTES {
            self.entries.reserve_exact(batch.document_bytes());
        }
        let accepted = self.capture.accept(batch, &mut self.entries);
        let breaks = accepted.inspect_err(|_| self.entries.truncate(held_before))?;
        self.breaks.extend(breaks.into_iter().map(|found| (self.group.clone(), found)));
        for selection in self.served.iter().filter(|&selection| *selection != self.group.selection) {
            let breaks = self.capture.renames().iter().filter_map(|rename| rename.break_for(selection));
            self.breaks.extend(breaks.map(|found| (Group::of(&self.group.deployment, selection), found)));
        }
        self.entry_count += self.capture.kept() - kept_before;
        self.span = self.capture.span();
        if self.entries.len() >= OPLOG_FRAME_BYTES {
            self.end_frame()?;
        }
        Ok(())
    }

    fn end_frame(&mut self) -> Result<()> {
        if !self.entries.is_empty() {
            self.entries.shrink_to_fit();
            self.frames.push(Batch::from_stream(std::mem::take(&mut self.entries))?);
        }
        Ok(())
    }

    /// Stores what it holds as one segment. After an error it still holds all of it.
    pub async fn save(&mut self, repository: &Repository, set: &str) -> Result<Saved> {
        if self.span.last == self.saved {
            return Ok(Saved::default());
        }
        self.end_frame()?;
        // Before the segment, so that no crash leaves a range that runs past a break.
        for (group, found) in &self.breaks {
            repository.record_break(group, found.clone()).await?;
        }
        let span = OplogSpan { after: self.saved, ..self.span };
        repository.append_segment(&self.group, set, span, self.frames.clone()).await?;
        let saved = Saved {
            entries: std::mem::take(&mut self.entry_count),
            bytes: self.held_bytes() as u64,
            breaks: self.breaks.drain(..).map(|(_, found)| found).collect(),
        };
        self.frames.clear();
        self.capture.begin_segment();
        self.saved = span.last;
        Ok(saved)
    }

    /// Records how far the oplog is saved, so that a loss of the last segments can be detected.
    pub async fn note(&mut self, repository: &Repository, set: &str) {
        let OplogSpan { after, last, settled } = self.span;
        if self.saved == last && settled != after && self.noted != Some(settled) {
            repository.note_oplog(&self.group, set, settled, self.noted.replace(settled)).await;
        }
    }
}
