//! Saves one replica set's oplog in segments, across outages, holes, gaps and forks.

use std::collections::BTreeSet;
use std::time::Duration;

use tidemark_cluster::{Source, SourceSet, Tailed};
use tidemark_model::{Backoff, Context, Error, ErrorKind, OpTime, Point, Result, Selection, SetRole};
use tidemark_storage::{Group, Repository, Unsaved};
use tokio::time::Instant;

use super::stretch::Stretch;
use super::{FollowOptions, Followed};
use crate::identity::{Asked, enrol};

/// An idle primary logs a no-op this often by itself.
const SERVER_NO_OP_INTERVAL: Duration = Duration::from_secs(10);
/// After this many intervals, the follower looks at the repository again for holes and forks.
const REVIEW_INTERVALS: u32 = 30;
const REVIEW_AFTER: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(300));

pub(super) struct Follower {
    pub repository: Repository,
    pub source: Source,
    pub set: SourceSet,
    pub options: FollowOptions,
    pub until: Option<Point>,
    pub segment_bytes: usize,
    pub context: Context,
    pub followed: Followed,
}

/// Why the saving of a stretch ended.
enum Ended {
    CaughtUp,
    Filled,
    ReviewIsDue,
    /// The server lacks the stretch's last entry, and goes on from this one.
    Gap(OpTime),
}

/// What earlier attempts found out about the server's oplog, for one deployment.
#[derive(Default)]
struct Tried {
    /// The last entry that the server lacked, and the entry at which its oplog resumes.
    gap: Option<(OpTime, OpTime)>,
    holes: BTreeSet<OpTime>,
}

impl Tried {
    fn is_left(&self, Unsaved { after, until }: &Unsaved) -> bool {
        let is_there =
            |(lacked, resumes): (OpTime, OpTime)| after.point > lacked.point && after.point >= resumes.point;
        self.gap.is_none_or(is_there) && !(until.is_some() && self.holes.contains(after))
    }
}

impl Follower {
    pub async fn run(mut self) -> Result<Followed> {
        match self.follow().await {
            // Cancellation is the normal end of following, but an error for a run that has yet to catch up.
            Err(error) if error.kind() == ErrorKind::Interrupted && self.until.is_none() => Ok(self.followed),
            outcome => outcome
                .map(|()| self.followed)
                .map_err(|error| error.context(format!("cannot follow {}", self.set.name))),
        }
    }

    async fn follow(&mut self) -> Result<()> {
        let context = self.context.clone();
        let mut tried = Tried::default();
        let mut running = None::<Stretch>;
        let mut last_group = None;
        loop {
            let (group, unsaved, served) =
                context.interruptible(self.retries().retry(|| self.review())).await?;
            if last_group.replace(group.clone()).is_some_and(|last| last != group) {
                (tried, running) = (Tried::default(), None);
            }
            let next = unsaved.into_iter().find(|next| tried.is_left(next));
            let goes_on = |running: &Stretch| next.is_none_or(|next| next.after >= running.span().settled);
            let (mut stretch, end) = match (running.take().filter(goes_on), next) {
                (Some(running), _) => (running, None),
                (None, Some(next)) => (Stretch::new(&self.set, group, next.after), next.until),
                (None, None) => {
                    let after = context.interruptible(self.start_anew(&tried)).await?;
                    (Stretch::new(&self.set, group, after), None)
                }
            };
            stretch.served = served;
            let ended = self.save_until(&mut stretch, end).await;
            stretch.note(&self.repository, &self.set.name).await;
            match ended? {
                Ended::CaughtUp => return Ok(()),
                Ended::Filled => drop(tried.holes.insert(stretch.span().after)),
                Ended::ReviewIsDue => (running, tried.holes) = (Some(stretch), BTreeSet::new()),
                Ended::Gap(resumes) => tried.gap = Some((stretch.span().last, resumes)),
            }
        }
    }

    /// The group that the server belongs to now, what it lacks, and the selections of its backups.
    async fn review(&self) -> Result<(Group, Vec<Unsaved>, BTreeSet<Selection>)> {
        let asked = Asked::for_oplog(std::slice::from_ref(&self.set));
        let name = self.options.deployment.as_deref();
        let (enrolled, _) = enrol(&self.repository, &self.source, &asked, name, &self.context).await?;
        let group = Group::of(&enrolled.deployment.id, &self.options.selection);
        let timeline = enrolled.timeline;
        self.repository.record_group(&group, &timeline).await?;
        Ok((group.clone(), timeline.unsaved(&group, &self.set.name), timeline.continued_selections(&group)))
    }

    /// Where to start when nothing in the repository can be continued.
    async fn start_anew(&self, tried: &Tried) -> Result<OpTime> {
        let Some((lacked, resumes)) = tried.gap else {
            let now = async || self.set.members.pick_member().await?.capture_start().await;
            return self.retries().retry(now).await;
        };
        self.context.warn(format!(
            "the oplog of {} has a gap from {} to {}: take a new backup, since no restore can cross it",
            self.set.name, lacked.point, resumes.point
        ));
        Ok(resumes)
    }

    /// Saves the stretch as it grows; with an `end`, only that far.
    async fn save_until(&mut self, stretch: &mut Stretch, end: Option<Point>) -> Result<Ended> {
        let context = self.context.clone();
        let interval = self.options.interval;
        let review_after = interval.saturating_mul(REVIEW_INTERVALS).clamp(REVIEW_AFTER.0, REVIEW_AFTER.1);
        let started = Instant::now();
        let mut backoff = self.retries();
        let mut due = started + interval;
        loop {
            let tailed = context.interruptible(self.read(stretch)).await;
            let has_reached =
                |point: Option<Point>| point.is_some_and(|point| stretch.span().settled.point >= point);
            let is_due = Instant::now() >= due;
            let ended = match &tailed {
                _ if has_reached(self.until) => Some(Ended::CaughtUp),
                _ if has_reached(end) => Some(Ended::Filled),
                Ok(Some(resumes)) => Some(Ended::Gap(*resumes)),
                Ok(None) if is_due && end.is_none() && started.elapsed() >= review_after => {
                    Some(Ended::ReviewIsDue)
                }
                _ => None,
            };
            if ended.is_some() || tailed.is_err() || is_due || stretch.held_bytes() >= self.segment_bytes {
                self.save(stretch).await?;
                due = Instant::now() + interval;
            }
            match (ended, tailed) {
                (Some(ended), _) => return Ok(ended),
                (None, Ok(_)) => backoff.reset(),
                (None, Err(error)) => self.wait_out(&mut backoff, error).await?,
            }
            // A cluster can be restored only up to the oldest of its sets' last entries, so
            // make an idle set log one.
            if is_due && interval < SERVER_NO_OP_INTERVAL && self.set.role != SetRole::Whole {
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
        stretch.accept(&batch)?;
        if let Some(until) = self.until.filter(|_| batch.is_empty()) {
            self.source.push_past(&self.set, until).await?;
        }
        Ok(None)
    }

    async fn save(&mut self, stretch: &mut Stretch) -> Result<()> {
        let mut backoff = self.retries();
        let saved = loop {
            match stretch.save(&self.repository, &self.set.name).await {
                Ok(saved) => break saved,
                // If cancelled during an outage, it cannot save its buffered entries, so it
                // reports the outage's error.
                Err(error) => self.wait_out(&mut backoff, error.clone()).await.map_err(|_| error)?,
            }
        };
        for found in saved.breaks {
            self.context.warn(format!("restores need a new backup to pass {}: {}", found.at, found.reason));
        }
        self.context.progress(saved.entries, saved.bytes);
        self.followed.entries += saved.entries;
        self.followed.bytes += saved.bytes;
        self.followed.through = Some(stretch.span().settled.point);
        self.followed.group = Some(stretch.group.clone());
        Ok(())
    }

    /// The retry limit: none for a continuous follower, and the usual one for a run that only catches up.
    fn retries(&self) -> Backoff {
        self.until.map_or(Backoff::for_up_to(Duration::MAX), |_| self.source.connection().backoff())
    }

    async fn wait_out(&self, backoff: &mut Backoff, error: Error) -> Result<()> {
        if error.kind() == ErrorKind::Unavailable && !backoff.is_failing() {
            self.context.warn(format!("following {} is held up: {error}", self.set.name));
        }
        self.context.interruptible(backoff.wait(error)).await
    }
}
