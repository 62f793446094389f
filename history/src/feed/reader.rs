//! Reads on from a point, in stretches that fit the memory and end outside cluster-wide DDL operations.

use std::collections::BTreeMap;

use futures::TryStreamExt;
use futures::stream::BoxStream;
use tidemark_model::{Batch, Budget, Error, Layout, Point, Purpose, Result, Selection};
use tidemark_oplog::{Action, Command, Committed, CommittedOperation, Operation};
use tidemark_storage::{Plan, Repository};

use crate::routing::{DdlSpan, DdlSpans, MARKER_COLLECTIONS};
use crate::state::entries;

pub struct Feed {
    repository: Repository,
    selection: Selection,
    point: Point,
    /// By the name of the replica set.
    sets: BTreeMap<String, Committed>,
}

/// How far one stretch goes towards the point of a plan.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// As far as the memory allows, and not into a cluster-wide DDL operation.
    Near,
    /// As `Near`, but a point inside such an operation is refused.
    Exact,
    /// All the way, to repeat an earlier attempt that went that far.
    Whole,
}

/// All that happened after one point and up to another.
pub struct Stretch {
    pub point: Point,
    /// Whether this is the plan's last stretch.
    pub is_last: bool,
    /// In order, each with the number of its replica set.
    pub(super) operations: Vec<(usize, CommittedOperation)>,
}

impl Stretch {
    pub fn operations(&self) -> impl Iterator<Item = Result<Operation<'_>>> {
        self.operations.iter().map(|(_, operation)| operation.parse())
    }
}

impl Feed {
    /// `needed_after` is what [`Self::needed_after`] gave at `point`; without it, reading starts at the base.
    pub fn new(
        repository: &Repository,
        selection: &Selection,
        point: Point,
        needed_after: &[(String, Point)],
    ) -> Self {
        let sets = needed_after.iter().map(|(set, read)| (set.clone(), Committed::new(point, *read)));
        Self { repository: repository.clone(), selection: selection.clone(), point, sets: sets.collect() }
    }

    /// For each replica set, the entry after which a later feed must read.
    pub fn needed_after(&self) -> Vec<(String, Point)> {
        self.sets.iter().map(|(set, committed)| (set.clone(), committed.needed_after())).collect()
    }

    /// The next stretch towards the point of `plan`, whose base must not be later than the last stretch.
    /// Only a single transaction or DDL operation can take it beyond `budget`.
    pub async fn read(&mut self, plan: &Plan, reach: Reach, budget: &Budget) -> Result<Stretch> {
        let goal = plan.point.unwrap_or(self.point);
        let mut streams = self.open(plan, &budget.part(1, 4)).await?;
        let queue_bytes_max = budget.bytes() / 4 * 3;
        loop {
            let complete = |(set, committed): (&String, &Committed)| (committed.complete(), set.clone());
            let (complete, slowest) = self.sets.iter().map(complete).min().unwrap_or((goal, String::new()));
            let is_last = complete >= goal;
            let queued_bytes: usize = self.sets.values().map(Committed::queued_bytes).sum();
            if is_last || (reach != Reach::Whole && queued_bytes > queue_bytes_max) {
                let span = if plan.base.layout == Layout::Sharded {
                    self.span_around(complete.min(goal))?
                } else {
                    None
                };
                if let Some(span) = span.as_ref().filter(|_| is_last && reach != Reach::Near) {
                    return Err(span.refusal(goal));
                }
                let point = span.map_or(complete.min(goal), |span| span.before);
                if is_last || point > self.point {
                    return Ok(self.take(point.max(self.point), is_last));
                }
            }
            let (Some(committed), Some((stream, end))) =
                (self.sets.get_mut(&slowest), streams.get_mut(&slowest))
            else {
                return Err(Error::refused(format!(
                    "the saved oplog of {slowest} does not say what became of a transaction by {goal}"
                ))
                .with_hint("run `tidemark follow --once`"));
            };
            match stream.try_next().await? {
                Some(entries) => committed
                    .accept(&entries, |operation| is_wanted(operation, &self.selection, plan.base.layout))?,
                None => {
                    committed.pass(*end);
                    streams.remove(&slowest);
                }
            }
        }
    }

    /// For each replica set, the entries that have not been read, and the point at which they end.
    async fn open(
        &mut self,
        plan: &Plan,
        budget: &Budget,
    ) -> Result<BTreeMap<String, (BoxStream<'static, Result<Batch>>, Point)>> {
        self.sets.retain(|name, _| plan.base.sets.iter().any(|set| set.name == *name));
        let mut streams = BTreeMap::new();
        let mut manifest = None;
        for set in &plan.base.sets {
            let committed =
                self.sets.entry(set.name.clone()).or_insert_with(|| Committed::new(self.point, Point::MIN));
            let read = committed.read();
            let own_end = set.span.map_or(Point::MIN, |own| own.last.point);
            let mut segments = plan.segments(&set.name).to_vec();
            let end = segments.iter().map(|segment| segment.span.last.point).fold(own_end, Point::max);
            segments.retain(|segment| segment.span.last.point > read);
            if own_end > read && manifest.is_none() {
                manifest = Some(self.repository.manifest(&plan.base.id).await?);
            }
            let mut copies = manifest.iter().flat_map(|manifest| &manifest.sets);
            let budget = budget.part(1, plan.base.sets.len());
            let stream = match copies.find(|copy| copy.name == set.name && own_end > read) {
                Some(copy) => entries::read(&self.repository, copy, &segments, &budget),
                None => self.repository.read_segments(segments, budget),
            };
            streams.insert(set.name.clone(), (stream, end));
        }
        Ok(streams)
    }

    /// The cluster-wide DDL operation around `point`. The last stretch ended outside all of them, so the
    /// queued writes are enough to find it.
    fn span_around(&self, point: Point) -> Result<Option<DdlSpan>> {
        let mut spans = DdlSpans::new(&self.selection);
        for (set, committed) in &self.sets {
            for (at, write) in
                committed.queued().iter().filter_map(|one| Some((one.point, one.parse().ok()?)))
            {
                let op = match write.action {
                    Action::Insert => b'i',
                    Action::Update => b'u',
                    Action::Delete => b'd',
                    _ => continue,
                };
                if write.database == "config" && MARKER_COLLECTIONS.contains(&write.collection) {
                    let target = Some(write.target).filter(|target| !target.is_empty());
                    spans.written(set, write.collection, at, op, write.object, target)?;
                }
            }
        }
        Ok(spans.around(point))
    }

    fn take(&mut self, point: Point, is_last: bool) -> Stretch {
        let mut operations = Vec::new();
        for (number, committed) in self.sets.values_mut().enumerate() {
            operations.extend(committed.take(point).into_iter().map(|operation| (number, operation)));
        }
        operations.sort_by_key(|(_, operation)| operation.point);
        self.point = point;
        Stretch { point, is_last, operations }
    }
}

/// A rename can bring any collection of a database into the selection.
fn is_wanted(operation: &Operation<'_>, selection: &Selection, layout: Layout) -> bool {
    match (Purpose::of(operation.database, operation.collection), operation.action) {
        (Purpose::Routing, _) => !matches!(operation.collection, "chunks" | "shards" | "tags"),
        (Purpose::Internal | Purpose::Auth, _) => false,
        // Without shards, the flag marks real inserts, such as those of `convertToCapped`.
        _ if operation.is_migration && layout == Layout::Sharded => false,
        (_, Action::Command(Command::Rename(database, _))) if selection.touches_database(database) => true,
        _ => selection.touches_database(operation.database),
    }
}
