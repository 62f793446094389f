//! Searches the saved oplog for the changes that users made.

mod change;
pub(crate) mod gone;
mod search;
mod summary;

use derive_setters::Setters;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use tidemark_model::sort::{Cursor, Sorter};
use tidemark_model::{Batch, Context, Error, Layout, Moment, Point, Result, Selection};
use tidemark_storage::{BackupId, Plan, Repository, Timeline, Wanted};

use crate::routing::DdlSpans;
use crate::state::entries::{self, blocking};
use crate::state::markers::{self, Markers};
pub(crate) use change::Found;
pub use change::{Change, ChangeKind};
use search::Search;
pub(crate) use search::Sink;
pub use summary::Interval;
use summary::Seconds;

/// Reading starts this long before `since`, for the first parts of transactions that commit after it.
const LOOK_BACK_SECONDS: u32 = 3600;
const CHANGES_AT_ONCE: usize = 1024;

/// Which changes a search of the oplog finds. The default is all of them.
#[derive(Clone, Debug, Default, Serialize, Deserialize, Setters)]
#[setters(prefix = "with_", strip_option)]
#[serde(default)]
#[non_exhaustive]
pub struct LogOptions {
    /// The collections that they were made to.
    pub selection: Selection,
    /// What they did; empty for anything.
    pub kinds: Vec<ChangeKind>,
    /// Their document's `_id`: Extended JSON, a bare word, or `ObjectId("…")` or `UUID("…")`.
    pub id: Option<String>,
    /// Only the updates that wrote one of these dotted paths, or something inside or around it. A
    /// replacement writes every path.
    pub fields: Vec<String>,
    /// The first point that counts.
    pub since: Option<Moment>,
    /// The last point that counts.
    pub until: Option<Moment>,
    /// The name of the deployment, where the repository holds several.
    pub deployment: Option<String>,
    /// Search only the deployment and the collections of this backup.
    pub backup: Option<BackupId>,
}

impl LogOptions {
    fn check(&self) -> Result<()> {
        self.id.as_deref().map(crate::ids::parse).transpose()?;
        if self.fields.iter().any(String::is_empty) {
            return Err(
                Error::usage("--field is empty").with_hint("write a path such as price or address.city")
            );
        }
        if !self.fields.is_empty() && self.kinds.iter().any(|&kind| kind != ChangeKind::Update) {
            return Err(Error::usage("--field finds only updates").with_hint("leave out --op"));
        }
        Ok(())
    }
}

/// The matching changes, oldest first. Any number of them fits, since they spill as the fold does.
pub async fn changes(
    repository: &Repository,
    filter: &LogOptions,
    context: &Context,
) -> Result<BoxStream<'static, Result<Change>>> {
    let sorting = context.budget().part(1, 2);
    let sorter = Sorter::new(&entries::scratch(repository, context)?, sorting.bytes());
    let (sorter, unsafe_points) = context.interruptible(search(repository, filter, sorter, context)).await?;
    let cursor = blocking(move || sorter.finish()?.read(0)).await?;
    let next = |(mut cursor, unsafe_points): (Cursor, UnsafePoints)| {
        blocking(move || {
            let mut changes = Vec::new();
            while let Some((_, value)) = cursor.record()?.filter(|_| changes.len() < CHANGES_AT_ONCE) {
                changes.push(Ok(bson::deserialize_from_slice::<Found>(value)?.into_change(&unsafe_points)));
                cursor.advance()?;
            }
            Ok((!changes.is_empty()).then(|| (stream::iter(changes), (cursor, unsafe_points))))
        })
    };
    Ok(stream::try_unfold((cursor, unsafe_points), next).try_flatten().boxed())
}

impl Sink for Sorter {
    const WANTS_DETAILS: bool = true;

    fn take(&mut self, found: &Found) -> Result<()> {
        let key = u64::from(found.point.seconds()) << 32 | u64::from(found.point.increment());
        self.push(0, &key.to_be_bytes(), &[], &bson::serialize_to_vec(found)?)
    }
}

/// The matching changes, counted in a few dozen intervals of equal length.
pub async fn summary(
    repository: &Repository,
    filter: &LogOptions,
    context: &Context,
) -> Result<Vec<Interval>> {
    let (seconds, unsafe_points) =
        context.interruptible(search(repository, filter, Seconds::default(), context)).await?;
    Ok(seconds.into_intervals(&unsafe_points))
}

/// For each stretch that was read: the point after which it begins, and its cluster-wide DDL.
pub(crate) struct UnsafePoints(Vec<(Point, DdlSpans)>);

impl UnsafePoints {
    /// The last point at or before `before` that can be restored.
    fn avoid(&self, before: Point) -> Point {
        let Some((_, spans)) = self.0.iter().rfind(|(after, _)| *after <= before) else { return before };
        spans.around(before).map_or(before, |span| span.before)
    }

    /// The first point at or after `point` that can be restored; `None` if the saved oplog ends before it.
    pub fn leave(&self, point: Point) -> Option<Point> {
        let Some((_, spans)) = self.0.iter().rfind(|(after, _)| *after < point) else { return Some(point) };
        spans.around(point).map_or(Some(point), |span| span.after)
    }
}

async fn search<S: Sink>(
    repository: &Repository,
    filter: &LogOptions,
    sink: S,
    context: &Context,
) -> Result<(S, UnsafePoints)> {
    filter.check()?;
    let stretches = stretches(&repository.timeline().await?, filter, context)?;
    scan(repository, filter, stretches, sink, context).await
}

pub(crate) async fn scan<S: Sink>(
    repository: &Repository,
    filter: &LogOptions,
    stretches: Vec<(Point, Plan)>,
    sink: S,
    context: &Context,
) -> Result<(S, UnsafePoints)> {
    let held = context.budget().part(1, 16);
    let mut search = Search::new(filter, sink, entries::scratch(repository, context)?, held.bytes())?;
    let _activity = repository
        .begin_activity("log", stretches.iter().map(|(_, plan)| plan.base.id.clone()).collect())
        .await;
    context.phase("reading the oplog", 0);
    let budget = context.budget().part(1, 4);
    let mut unsafe_points = Vec::new();
    for (after, plan) in stretches {
        let manifest = repository.manifest(&plan.base.id).await?;
        let mut all_markers = Vec::new();
        for set in &manifest.sets {
            let mut segments = plan.segments(&set.name);
            // Whether a point of a sharded cluster is safe depends on all that came before it.
            if manifest.layout != Layout::Sharded {
                let start = Point::new(after.seconds().saturating_sub(LOOK_BACK_SECONDS), 0);
                segments = &segments[segments.iter().take_while(|old| old.span.last.point < start).count()..];
            }
            search.begin(set, after, plan.point.unwrap_or(after));
            let take = |(search, markers): &mut (Search<S>, Markers), batch: &Batch| {
                markers.accept(batch)?;
                search.accept(batch).map(|()| false)
            };
            let stored = entries::read(repository, set, segments, &budget);
            let markers = Markers::new(set);
            let read = entries::feed(stored, (search, markers), take, context).await?;
            search = read.0;
            all_markers.push(read.1);
        }
        let spans = markers::spans(repository, &manifest, &all_markers, &filter.selection, context).await?;
        unsafe_points.push((after, spans));
    }
    Ok((search.finish()?, UnsafePoints(unsafe_points)))
}

/// Plans that cover each restorable point of the wanted time once, each with the point after which it counts.
pub(crate) fn stretches(
    timeline: &Timeline,
    filter: &LogOptions,
    context: &Context,
) -> Result<Vec<(Point, Plan)>> {
    let since = filter.since.unwrap_or(Moment::At(Point::MIN));
    if let (Some(since), Some(until)) = (since.point(), filter.until.and_then(Moment::point))
        && since > until
    {
        return Err(Error::usage(format!("--since {since} is after --until {until}")));
    }
    let wanted = Wanted::new(filter.backup.clone(), filter.until).of(filter.deployment.clone());
    let (stretches, end) = timeline.stretches(&wanted, &filter.selection, since).map_err(|error| {
        // If no backup has the collections at all, report that instead.
        let is_held =
            timeline.backups().iter().any(|backup| backup.group.selection.overlaps(&[&filter.selection]));
        if is_held { error } else { timeline.plan(&wanted, &filter.selection).err().unwrap_or(error) }
    })?;
    if let Some((_, plan)) = stretches.first() {
        context.notice(format!("Searching the oplog of {}", plan.deployment));
    }
    let until = filter.until.and_then(Moment::point).unwrap_or(Point::MAX);
    let mut covered = filter.since.and_then(Moment::point);
    let searched = stretches.iter().map(|(after, plan)| (*after, plan.point));
    for (after, through) in searched.chain([(until.min(end), None)]) {
        if let Some(covered) = covered.filter(|&covered| covered < after) {
            context.warn(format!(
                "No oplog can be searched from {} to {}, since that time cannot be restored",
                covered.utc(),
                after.utc()
            ));
        }
        covered = through;
    }
    if until > end {
        context.notice(format!(
            "What can be restored ends at {end} ({}); `tidemark follow --once` saves what the server has since",
            end.utc()
        ));
    }
    Ok(stretches)
}
