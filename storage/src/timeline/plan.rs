//! What to read for a wanted state, or for a stretch of time.

use std::collections::{BTreeMap, BTreeSet};

use tidemark_model::{Error, Moment, OplogSpan, Point, Result, Selection};

use super::chain::{Chain, extend};
use super::refusals::FILL_OR_BACK_UP;
use super::{Range, Request, Timeline, refusals};
use crate::segments::joins;
use crate::{BackupId, BackupSummary, FrameRef, SegmentRef, SetCopy, SetOplog};

/// Which state of the data is asked for. The default is the latest, of the only deployment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wanted {
    /// The name of a deployment.
    pub deployment: Option<String>,
    /// The base; without `to`, at its own point.
    pub backup: Option<BackupId>,
    pub to: Option<Moment>,
}

impl Wanted {
    /// What `--backup` and `--to` ask for.
    pub fn new(backup: Option<BackupId>, to: Option<Moment>) -> Self {
        Self { deployment: None, backup, to }
    }

    /// What `--deployment` adds.
    #[must_use]
    pub fn of(self, deployment: Option<String>) -> Self {
        Self { deployment, ..self }
    }

    /// Exactly this point, from the best base for it.
    pub fn at(point: Point) -> Self {
        Self::new(None, Some(Moment::At(point)))
    }

    /// Whether it leaves the point to the repository.
    pub fn is_latest(&self) -> bool {
        self.to.map_or(self.backup.is_none(), |to| to == Moment::Latest)
    }
}

/// What to read for one state.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The name of the base's deployment.
    pub deployment: String,
    pub base: BackupSummary,
    /// `None` if the base has no point.
    pub point: Option<Point>,
    /// Every point that this base can give.
    pub range: Option<Range>,
    /// The selections of the oplog that is read. A collection outside one of them is not
    /// brought to the point.
    pub selections: Vec<Selection>,
    segments: BTreeMap<String, Vec<SegmentRef>>,
    /// By set, the oplog that a running backup has read beyond the segments.
    tails: BTreeMap<String, SetOplog>,
}

impl Plan {
    /// What to read after the base's own oplog of `set`, in order, until the point is settled.
    pub fn segments(&self, set: &str) -> &[SegmentRef] {
        self.segments.get(set).map_or(&[], Vec::as_slice)
    }

    /// What to read after the segments of `set`.
    pub fn tail(&self, set: &str) -> &[FrameRef] {
        self.tails.get(set).map_or(&[], |tail| &tail.frames)
    }

    /// All oplog of `set` that the plan reads, the base's own too. `None` if the base has none.
    pub fn span(&self, set: &str) -> Option<OplogSpan> {
        let mut span = self.base.sets.iter().find(|own| own.name == set)?.span?;
        let later = self.segments(set).iter().map(|segment| &segment.span);
        later.chain(self.tails.get(set).map(|tail| &tail.span)).for_each(|next| extend(&mut span, next));
        Some(span)
    }

    /// Goes on to `point` through the oplog of `sets`, which must join the plan's and reach that far.
    pub fn continued_by(mut self, sets: &[SetCopy], point: Point) -> Result<Self> {
        for name in self.base.sets.iter().map(|set| &set.name) {
            let tail = sets.iter().find(|set| set.name == *name).and_then(|set| set.oplog.clone());
            let reaches = |tail: &SetOplog| {
                self.span(name).is_some_and(|span| joins(span.last, tail.span.after))
                    && tail.span.settled.point >= point
            };
            let Some(tail) = tail.filter(reaches) else {
                let id = &self.base.id;
                return Err(Error::failed(format!("the oplog of {name} does not lead from {id} to {point}")));
            };
            self.tails.insert(name.clone(), tail);
        }
        Ok(Self { point: Some(point), ..self })
    }

    /// Another point from the same base.
    pub fn wanted_at(&self, point: Point) -> Wanted {
        Wanted::new(Some(self.base.id.clone()), Some(Moment::At(point)))
    }
}

impl Timeline {
    /// Plans the wanted state of the collections in `needed`, or refuses.
    pub fn plan(&self, wanted: &Wanted, needed: &Selection) -> Result<Plan> {
        let (base, point) = self.choose(wanted, needed)?;
        self.plan_from(base, point, &[needed])
    }

    fn plan_from(&self, base: &BackupSummary, point: Option<Point>, need: &[&Selection]) -> Result<Plan> {
        let mut plan = Plan {
            deployment: self.name_of(&base.group.deployment).into(),
            base: base.clone(),
            point,
            range: self.range_for(base, need),
            selections: Vec::new(),
            segments: BTreeMap::new(),
            tails: BTreeMap::new(),
        };
        let Some(point) = point else { return Ok(plan) };
        let reaches =
            |groups: &Vec<_>| self.range_with(base, groups).is_some_and(|range| range.contains(point));
        let groups = self.carriers(base, need).into_iter().find(reaches).unwrap_or_default();
        plan.selections = groups.iter().map(|group| group.selection.clone()).collect();
        for (set, own) in base.sets.iter().filter_map(|set| Some((&set.name, set.span?))) {
            let chains: Vec<_> = groups.iter().filter_map(|group| self.chain(group, set)).collect();
            let path = match chains[..] {
                [only] => only.path(own, point),
                _ => Chain::new(chains.iter().flat_map(|chain| chain.segments.clone()).collect())
                    .path(own, point),
            };
            let mixed = || {
                Error::refused(format!("the saved oplog of {set} mixes two histories before {point}"))
                    .with_hint("restore an earlier point, and take a new backup")
            };
            plan.segments.insert(set.clone(), path.ok_or_else(mixed)?);
        }
        Ok(plan)
    }

    /// The segments that roll the newest good earlier base, other than those in `going`, forward to the point
    /// of `backup`. Once `backup` is deleted, all later points depend on them.
    pub(crate) fn oplog_up_to(&self, backup: &BackupSummary, going: &BTreeSet<BackupId>) -> Vec<SegmentRef> {
        let mut segments = Vec::new();
        let own = &backup.group.selection;
        let followed = self.groups_of(&backup.group.deployment).filter(|group| self.has_oplog(group));
        for need in followed.map(|group| [own, &group.selection]).filter(|[own, part]| own.overlaps(&[part]))
        {
            let leads_there = |base: &&BackupSummary| {
                !going.contains(&base.id)
                    && self.is_good(base)
                    && base.group.selection.covers_shared(&need)
                    && self
                        .range_for(base, &need)
                        .zip(backup.point)
                        .is_some_and(|(range, point)| range.contains(point))
            };
            let base = self.backups_of(&backup.group.deployment).rfind(leads_there);
            let plan = base.and_then(|base| self.plan_from(base, backup.point, &need).ok());
            segments.extend(plan.into_iter().flat_map(|plan| plan.segments.into_values().flatten()));
        }
        segments
    }

    /// Plans that cover each restorable point from `since` through `wanted.to` once, each with the
    /// point after which it counts. A backup in `wanted` chooses its deployment and its selection.
    /// Also returns the last point that can be restored.
    pub fn stretches(
        &self,
        wanted: &Wanted,
        needed: &Selection,
        since: Moment,
    ) -> Result<(Vec<(Point, Plan)>, Point)> {
        let until = wanted.to.and_then(Moment::point);
        let mut request = self.request(wanted, needed, until)?;
        request.bases =
            request.known_backups().filter(|base| base.is_base() && self.backup(&base.id).is_ok()).collect();
        let Some(end) = request.bases.iter().map(|base| request.end_of(base)).max() else {
            return Err(Error::refused(format!(
                "the repository holds no oplog of {} to search",
                request.name()
            ))
            .with_hint("back up a replica set or a sharded cluster, then run `tidemark follow`"));
        };
        if until.is_none() {
            self.check_continued(request.deployment, &request.need).map_err(|error| {
                error.with_hint(format!("--until {end} searches the time before that; {FILL_OR_BACK_UP}"))
            })?;
        }
        let since = since.point().unwrap_or(end);
        Ok((request.stretches(since.previous(), until.unwrap_or(Point::MAX))?, end))
    }
}

impl Request<'_> {
    fn stretches(&self, mut covered: Point, until: Point) -> Result<Vec<(Point, Plan)>> {
        let timeline = self.timeline;
        let (mut whole, mut stretches) = (Vec::new(), Vec::new());
        for &base in &self.bases {
            let Some(range) = timeline.range_for(base, &self.need) else { continue };
            let (from, to) = (range.from.max(covered), range.to.min(until));
            if to > from && self.complete_at(range.from).iter().any(|other| other.id == base.id) {
                whole.push((base, range.from, to));
            }
        }
        self.check_no_part(&whole, covered, until)?;
        loop {
            let ahead = whole.iter().filter(|&&(_, from, to)| to > from.max(covered));
            // The newest base that is old enough needs the least oplog; past a gap, the next one begins anew.
            let next = ahead.min_by_key(|&&(base, from, _)| {
                (from.max(covered), !timeline.is_good(base), std::cmp::Reverse(from))
            });
            let Some(&(base, from, to)) = next else { return Ok(stretches) };
            stretches.push((from.max(covered), timeline.plan_from(base, Some(to), &self.need)?));
            covered = to;
        }
    }

    /// Refuses a period for which oplog was saved for only some of the collections.
    fn check_no_part(
        &self,
        whole: &[(&BackupSummary, Point, Point)],
        after: Point,
        until: Point,
    ) -> Result<()> {
        for group in self.timeline.groups_of(self.deployment) {
            let need = [&self.need[..], &[&group.selection]].concat();
            for base in self.bases.iter().filter(|base| base.group.selection.overlaps(&need)) {
                let end = self.timeline.followed_to(base, &need).map(|end| end.min(until));
                let is_left_out = |end: &Point| {
                    *end > after.max(base.position())
                        && !whole.iter().any(|(_, from, to)| (from..=to).contains(&end))
                };
                if let Some(refusal) =
                    end.filter(is_left_out).and_then(|end| refusals::only_a_part(self, end, false))
                {
                    return Err(refusal.with_hint("name the collections with --include and --exclude"));
                }
            }
        }
        Ok(())
    }
}
