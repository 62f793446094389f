//! Saving the oplog as it grows.

use std::collections::HashMap;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use tidemark_cluster::{Backoff, SetKind, Source, SourceSet, Tailed, Tailer};
use tidemark_model::{Batch, Break, Context, Error, ErrorKind, OpTime, OplogSpan, Point, Result, Selection};
use tidemark_oplog::Capture;
use tidemark_storage::{Consistency, Group, Repository};
use tokio::time::Instant;

pub(crate) const OPLOG_FRAME_BYTES: usize = 2 << 20;
const SEGMENT_BYTES_MAX: usize = 32 << 20;
/// An idle primary logs a no-op this often by itself.
const SERVER_NO_OP_INTERVAL: Duration = Duration::from_secs(10);
const LIST_SHARDS_AGAIN: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct FollowSettings {
    pub selection: Selection,
    /// The longest that an entry is held before it is saved.
    pub interval: Duration,
}

/// What was saved of one or several sets.
#[derive(Clone, Copy, Debug, Default)]
pub struct Followed {
    pub entries: u64,
    pub bytes: u64,
    /// Every set is saved through this point.
    pub through: Option<Point>,
}

/// Follows every set until `context` is cancelled or, with `once`, up to the present.
pub async fn follow(
    repository: &Repository,
    source: &Source,
    settings: &FollowSettings,
    once: bool,
    context: &Context,
) -> Result<Followed> {
    let backoff = source.connection().backoff();
    let mut sets = context.interruptible(backoff.retry(|| source.readable_sets())).await?;
    let group = context.interruptible(group_of(source, settings)).await?;
    context.interruptible(warn_without_base(repository, &group, context)).await?;
    let whole = source.whole().members;
    let until = if once { Some(backoff.retry(|| whole.now()).await?) } else { None };
    context.phase("saving the oplog", 0);

    let (mut running, mut stops, mut total) = (FuturesUnordered::new(), HashMap::new(), Followed::default());
    let (segment_bytes, is_sharded) = (segment_bytes(context, sets.len()), sets[0].kind != SetKind::Whole);
    loop {
        stops.retain(|name, stop: &mut Context| {
            let is_listed = sets.iter().any(|set| &set.name == name);
            if !is_listed {
                stop.cancel();
            }
            is_listed
        });
        for set in sets.iter().filter(|set| !stops.contains_key(&set.name)).cloned().collect::<Vec<_>>() {
            let stop = stops.entry(set.name.clone()).or_insert_with(|| context.child());
            let follower = Follower::new(repository, source, set, &group, until, stop);
            let run = follower.run(settings.interval, segment_bytes);
            running.push(tokio_util::task::AbortOnDropHandle::new(tokio::spawn(run)));
        }
        let list_again = async {
            tokio::time::sleep(LIST_SHARDS_AGAIN).await;
            source.sets().await
        };
        tokio::select! {
            ended = running.next() => {
                let Some(followed) = ended.transpose()?.transpose()? else { return Ok(total) };
                total.entries += followed.entries;
                total.bytes += followed.bytes;
                total.through = total.through.into_iter().chain(followed.through).min();
            }
            listed = list_again, if is_sharded && !once && !context.is_cancelled() => sets = listed.unwrap_or(sets),
        }
    }
}

/// Follows one set until `context` is cancelled.
pub async fn follow_set(
    repository: &Repository,
    source: &Source,
    name: &str,
    settings: &FollowSettings,
    context: &Context,
) -> Result<Followed> {
    let sets = context.interruptible(source.connection().backoff().retry(|| source.sets())).await?;
    let set = sets.iter().find(|set| set.name == name).cloned();
    let set =
        set.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("the cluster has no shard {name}")))?;
    let group = context.interruptible(group_of(source, settings)).await?;
    Follower::new(repository, source, set, &group, None, context)
        .run(settings.interval, segment_bytes(context, sets.len()))
        .await
}

async fn group_of(source: &Source, settings: &FollowSettings) -> Result<Group> {
    let deployment = source.connection().backoff().retry(|| source.deployment_id()).await?;
    Ok(Group { deployment, selection: settings.selection.clone() })
}

/// A segment is held twice, plain and compressed, beside the reply that comes next.
fn segment_bytes(context: &Context, sets: usize) -> usize {
    context.budget().part(1, 4 * sets).bytes().min(SEGMENT_BYTES_MAX)
}

async fn warn_without_base(repository: &Repository, group: &Group, context: &Context) -> Result<()> {
    let timeline = repository.timeline().await?;
    let bases: Vec<&Group> = (timeline.backups().iter())
        .filter(|backup| {
            backup.consistency == Consistency::Oplog && backup.group.deployment == group.deployment
        })
        .map(|backup| &backup.group)
        .collect();
    match bases.last() {
        _ if bases.iter().any(|base| base.selection.covers(&group.selection) && group.selection.covers(&base.selection)) => {}
        Some(other) => context.warn(format!(
            "this oplog of {} does not continue the backups of {}: give follow the same --include and --exclude",
            group.selection, other.selection
        )),
        None => context.warn("no backup of this deployment holds its oplog yet; restores reach back to the first that does"),
    }
    Ok(())
}

struct Follower {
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
    fn new(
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

    async fn run(mut self, interval: Duration, segment_bytes: usize) -> Result<Followed> {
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
