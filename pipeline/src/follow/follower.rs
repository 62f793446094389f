//! Saves one replica set's oplog in segments, across outages and gaps.

use std::time::Duration;

use tidemark_cluster::{Backoff, SetKind, Source, SourceSet, Tailed, Tailer};
use tidemark_model::{Batch, Break, Context, Error, ErrorKind, OpTime, OplogSpan, Point, Result};
use tidemark_oplog::Capture;
use tidemark_storage::{Group, Repository};
use tokio::time::Instant;

use super::{Followed, OPLOG_FRAME_BYTES};

/// An idle primary logs a no-op this often by itself.
const SERVER_NO_OP_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Follower {
    repository: Repository,
    source: Source,
    set: SourceSet,
    group: Group,
    until: Option<Point>,
    context: Context,
    followed: Followed,
}

/// A stretch of oplog with no gap, and the part of it that is not saved yet.
struct Stretch {
    tailer: Tailer,
    capture: Capture,
    saved: OpTime,
    frames: Vec<Batch>,
    entries: Vec<u8>,
    breaks: Vec<Break>,
}

impl Stretch {
    fn held_bytes(&self) -> usize {
        self.entries.len() + self.frames.iter().map(Batch::document_bytes).sum::<usize>()
    }

    fn end_frame(&mut self) -> Result<()> {
        if !self.entries.is_empty() {
            self.frames.push(Batch::from_stream(std::mem::take(&mut self.entries))?);
        }
        Ok(())
    }
}

impl Follower {
    pub fn new(
        repository: &Repository,
        source: &Source,
        set: SourceSet,
        group: &Group,
        until: Option<Point>,
        context: &Context,
    ) -> Self {
        let (repository, source, group, context) =
            (repository.clone(), source.clone(), group.clone(), context.clone());
        Self { repository, source, set, group, until, context, followed: Followed::default() }
    }

    pub async fn run(mut self, interval: Duration, segment_bytes: usize) -> Result<Followed> {
        match self.follow(interval, segment_bytes).await {
            // Being stopped is how following ends, but catching up is not done until it has caught up.
            Err(error) if error.kind() == ErrorKind::Interrupted && self.until.is_none() => Ok(self.followed),
            outcome => outcome
                .map(|()| self.followed)
                .map_err(|error| error.context(format!("cannot follow {}", self.set.name))),
        }
    }

    async fn follow(&mut self, interval: Duration, segment_bytes: usize) -> Result<()> {
        let context = self.context.clone();
        let mut stretch = match context.interruptible(self.start_after(None)).await? {
            Some(start) => self.stretch(start),
            None => {
                let now = async || self.set.members.pick_member().await?.capture_start().await;
                self.stretch(context.interruptible(self.patience().retry(now)).await?)
            }
        };
        let (mut due, mut backoff) = (Instant::now() + interval, self.patience());
        loop {
            let tailed = context.interruptible(self.read(&mut stretch)).await;
            let is_caught_up = self.until.is_some_and(|until| stretch.capture.span().settled.point >= until);
            let is_due = Instant::now() >= due;
            if !matches!(tailed, Ok(None)) || is_caught_up || is_due || stretch.held_bytes() >= segment_bytes
            {
                self.save(&mut stretch).await?;
                due = Instant::now() + interval;
            }
            match tailed {
                _ if is_caught_up => return Ok(()),
                Ok(None) => backoff.reset(),
                Ok(Some(resumes)) => {
                    stretch = context.interruptible(self.after_gap(stretch.saved, resumes)).await?
                }
                Err(error) => self.wait_out(&mut backoff, error).await?,
            }
            // A cluster can be restored only as far as its idlest set.
            if is_due && interval < SERVER_NO_OP_INTERVAL && self.set.kind != SetKind::Whole {
                let push = async {
                    self.source.push_past(&self.set, self.source.whole().members.now().await?).await
                };
                if let Ok(Err(error)) = tokio::time::timeout(interval.max(Duration::from_secs(1)), push).await
                {
                    tracing::debug!(%error, "waiting for the set's own no-op");
                }
            }
        }
    }

    /// Takes in the next entries. At a gap, returns where the server's oplog goes on.
    async fn read(&self, stretch: &mut Stretch) -> Result<Option<OpTime>> {
        let batch = match stretch.tailer.next().await? {
            Tailed::Entries(batch) => batch,
            Tailed::Gap { resumes } => return Ok(Some(resumes)),
        };
        // Entries are kept apart until all are accepted, so that nothing is saved of a batch that failed.
        let mut entries = Vec::new();
        stretch.breaks.extend(stretch.capture.accept(&batch, &mut entries)?);
        stretch.entries.append(&mut entries);
        if stretch.entries.len() >= OPLOG_FRAME_BYTES {
            stretch.end_frame()?;
        }
        if let Some(until) = self.until.filter(|_| batch.is_empty()) {
            self.source.push_past(&self.set, until).await?;
        }
        Ok(None)
    }

    async fn save(&mut self, stretch: &mut Stretch) -> Result<()> {
        stretch.end_frame()?;
        let (span, mut backoff) =
            (OplogSpan { after: stretch.saved, ..stretch.capture.span() }, self.patience());
        while span.last != span.after
            && let Err(error) = self.store(stretch, span).await
        {
            // Stopped during an outage, it cannot save what it holds, and must say so.
            self.wait_out(&mut backoff, error.clone()).await.map_err(|_| error)?;
        }
        for found in stretch.breaks.drain(..) {
            self.context.warn(format!("restores need a new backup to pass {}: {}", found.at, found.reason));
        }
        for frame in stretch.frames.drain(..) {
            self.followed.entries += frame.len() as u64;
            self.followed.bytes += frame.document_bytes() as u64;
            self.context.progress(frame.len() as u64, frame.document_bytes() as u64);
        }
        (stretch.saved, self.followed.through) = (span.last, Some(span.settled.point));
        Ok(())
    }

    async fn store(&self, stretch: &Stretch, span: OplogSpan) -> Result<()> {
        // Before the segment, so that no crash leaves a range that runs past a break.
        for found in &stretch.breaks {
            self.repository.record_break(&self.group, found.clone()).await?;
        }
        self.repository
            .append_segment(&self.group, &self.set.name, span, stretch.frames.clone())
            .await
            .map(drop)
    }

    /// Goes on from the next backup or segment, which the server may still continue, or else from `resumes`.
    async fn after_gap(&self, last: OpTime, resumes: OpTime) -> Result<Stretch> {
        if self.patience().retry(|| self.source.deployment_id()).await? != self.group.deployment {
            return Err(Error::refused("another deployment now answers at this address")
                .with_hint("take a backup of it, and start follow again"));
        }
        let start = self.start_after(Some(last)).await?.unwrap_or(resumes);
        if start == resumes {
            self.context.warn(format!(
                "the oplog of {} has a gap from {} to {}: take a new backup, since no restore can cross it",
                self.set.name, last.point, resumes.point
            ));
        }
        Ok(self.stretch(start))
    }

    /// The earliest place to go on from, so that the time between two backups is filled too.
    async fn start_after(&self, last: Option<OpTime>) -> Result<Option<OpTime>> {
        let timeline = self.patience().retry(|| self.repository.timeline()).await?;
        let ends = timeline.backup_ends(&self.group, &self.set.name);
        let saved = timeline.resume_after(&self.group, &self.set.name).filter(|saved| !ends.contains(saved));
        Ok(saved.into_iter().chain(ends).find(|&start| Some(start) > last))
    }

    fn stretch(&self, after: OpTime) -> Stretch {
        Stretch {
            tailer: Tailer::new(self.set.members.clone(), after),
            capture: Capture::new(after, &self.group.selection),
            saved: after,
            frames: Vec::new(),
            entries: Vec::new(),
            breaks: Vec::new(),
        }
    }

    /// A follower waits out any outage; one that only catches up gives up as other commands do.
    fn patience(&self) -> Backoff {
        self.until.map_or(Backoff::for_up_to(Duration::MAX), |_| self.source.connection().backoff())
    }

    async fn wait_out(&self, backoff: &mut Backoff, error: Error) -> Result<()> {
        if error.kind() == ErrorKind::Unavailable && !backoff.is_failing() {
            self.context.warn(format!("following {} is held up: {error}", self.set.name));
        }
        self.context.interruptible(backoff.wait(error)).await
    }
}
