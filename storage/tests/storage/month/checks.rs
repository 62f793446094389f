//! What must hold, judged from the model and from the bytes that a plan leads to.

use std::collections::{BTreeMap, BTreeSet};

use futures::TryStreamExt;
use rand::seq::IndexedRandom;
use tidemark_model::{ErrorKind, Moment, OpTime, Point, Result, Selection, raw};
use tidemark_storage::{Consistency, Origin, Plan, Timeline, Wanted};

use super::server::apply;
use super::{DATABASES, Place, Rules, Stored, World, databases, selections};
use crate::rig::{self, SET};

/// A deployment, one of its databases, and a strength at which a sound backup holds that.
type Protected = BTreeSet<(String, &'static str, Consistency)>;

fn old_choice(timeline: &Timeline, needed: &Selection) -> Option<Wanted> {
    let all = timeline.backups().iter();
    let mut fitting = all
        .clone()
        .filter(|backup| backup.group.selection.is_everything() || backup.group.selection == *needed);
    let base = fitting.next_back().or(all.last())?;
    Some(Wanted::new(Some(base.id.clone()), timeline.range_of(base).map(|range| Moment::At(range.to))))
}

impl World {
    /// Each database's content, as a restore of the plan would have it.
    pub async fn read(&self, plan: &Plan) -> Result<BTreeMap<&'static str, i64>> {
        let (repository, mut contents) = (&self.main.repository, BTreeMap::new());
        let number =
            |document: &[u8], name| raw::field(document, name).unwrap().unwrap().as_integer().unwrap();
        for copy in &repository.manifest(&plan.base.id).await?.sets[0].collections {
            let first = rig::read(repository, &copy.frames).await?.remove(0);
            let database =
                DATABASES.into_iter().find(|&name| name == copy.spec.namespace.database()).unwrap();
            if plan.selections.iter().all(|selection| selection.contains(&copy.spec.namespace)) {
                contents.insert(database, number(raw::split_document(&first).unwrap().0, "content"));
            }
        }
        let (mut last, mut batches) =
            (plan.base.point, repository.read_segments(plan.segments(SET).to_vec(), rig::budget()));
        while let Some(batch) = batches.try_next().await? {
            for entry in batch.documents() {
                let (at, database) =
                    (Some(OpTime::of(entry)?.point), raw::field(entry, "ns")?.unwrap().as_str().unwrap());
                if last < at && at <= plan.point {
                    last = at;
                    contents
                        .get_mut(database)
                        .into_iter()
                        .for_each(|content| *content = apply(*content, number(entry, "o")));
                }
            }
        }
        Ok(contents)
    }

    /// The plan gives what one server really held at its point, or fails on damage that was done.
    async fn check_content(&self, plan: &Plan, needed: &Selection) -> Result<(), String> {
        let contents = match self.read(plan).await {
            Err(_) if self.is_damaged(&self.main, &plan.base.id) => return Ok(()),
            read => read.map_err(|error| format!("{plan:?} cannot be read: {error}"))?,
        };
        let promised = &databases(needed) & &databases(&plan.base.group.selection);
        if !promised.iter().all(|database| contents.contains_key(database)) {
            return Err(format!("{plan:?} reads oplog of only a part of {needed}"));
        }
        let Some(histories) = self.histories.get(&plan.base.group.deployment) else { return Ok(()) };
        let point = plan.point.unwrap_or(plan.base.position());
        let was_held = histories
            .iter()
            .any(|server| contents.iter().all(|(name, &content)| server.content(name, point) == content));
        if was_held { Ok(()) } else { Err(format!("{plan:?} mixes histories")) }
    }

    /// Asks for the latest state in one of the ways that an operator could.
    pub async fn check_choices(&mut self) -> Result<(), String> {
        let timeline = self.main.repository.timeline().await.unwrap();
        let needed = if self.is_calm {
            Selection::default()
        } else {
            selections().choose(&mut self.random).unwrap().clone()
        };
        let names: Vec<_> =
            timeline.deployments().iter().map(|known| Some(known.name.clone())).chain([None]).collect();
        let wanted = Wanted::default().of(names.choose(&mut self.random).unwrap().clone());
        let asked = match self.rules {
            Rules::OldChoice => old_choice(&timeline, &needed).unwrap_or_default(),
            _ => wanted.clone(),
        };
        let plan = match timeline.plan(&asked, &needed) {
            Err(error) if self.is_calm => return Err(format!("an ordinary restore is refused: {error}")),
            Err(error) if matches!(error.kind(), ErrorKind::Refused | ErrorKind::Damaged) => {
                return self.check_advice(&timeline, &wanted, &needed, error.hint().unwrap_or_default());
            }
            planned => planned.map_err(|error| error.to_string())?,
        };
        let named = |fault: &str| format!("{wanted:?} of {needed} gives {fault}: {plan:?}");
        self.check_is_latest(&timeline, &wanted, &needed, &plan).map_err(named)?;
        self.check_content(&plan, &needed).await
    }

    fn check_is_latest(
        &self,
        timeline: &Timeline,
        wanted: &Wanted,
        needed: &Selection,
        plan: &Plan,
    ) -> Result<(), &'static str> {
        let is_needed = |stored: &&Stored| !databases(&stored.selection).is_disjoint(&databases(needed));
        let own = &plan.base.group.deployment;
        let (ours, others): (Vec<_>, Vec<_>) =
            self.stored.iter().filter(is_needed).partition(|stored| stored.deployment == *own);
        let is_meant = match &wanted.deployment {
            Some(name) => timeline.name_of(own) == name,
            None if plan.base.origin == Origin::Import => others.iter().all(|other| {
                !self.histories.contains_key(&other.deployment) && other.position < plan.base.position()
            }),
            None => {
                let is_current = |id: &str| timeline.deployment(id).is_some_and(|known| !known.retired);
                is_current(own) && !others.iter().any(|other| is_current(&other.deployment))
            }
        };
        if !is_meant {
            return Err("a guess");
        }
        let backed_up = ours
            .iter()
            .filter(|stored| stored.backup.is_some())
            .flat_map(|stored| databases(&stored.selection));
        let held = &backed_up.collect::<BTreeSet<_>>() & &databases(needed);
        if !held.is_subset(&databases(&plan.base.group.selection)) {
            return Err("only a part");
        }
        let mut states = ours.iter().filter(|stored| !databases(&stored.selection).is_disjoint(&held));
        if states.any(|stored| stored.position > plan.point.unwrap_or(plan.base.position())) {
            return Err("an older state");
        }
        let is_exact =
            |stored: &&Stored| stored.backup.as_ref().is_some_and(|(_, kind)| *kind != Consistency::None);
        if plan.point.is_none() && ours.iter().any(is_exact) && self.main.damaged.is_empty() {
            return Err("a weaker state");
        }
        Ok(())
    }

    /// The `--to` that a refusal offers is not refused in turn.
    fn check_advice(
        &self,
        timeline: &Timeline,
        wanted: &Wanted,
        needed: &Selection,
        hint: &str,
    ) -> Result<(), String> {
        let Some((_, point)) = hint.split_once(", add --to ") else { return Ok(()) };
        let offered = Wanted { to: Some(Moment::At(point.parse().unwrap())), ..wanted.clone() };
        timeline
            .plan(&offered, needed)
            .map(drop)
            .map_err(|error| format!("the advice {hint:?} is refused: {error}"))
    }

    pub async fn check_listed_points(&self) -> Result<(), String> {
        let timeline = self.main.repository.timeline().await.unwrap();
        for range in timeline.ranges() {
            let (name, needed) = (timeline.name_of(&range.group.deployment), &range.group.selection);
            let middle = Point::new(range.from.seconds().midpoint(range.to.seconds()), 1);
            for point in BTreeSet::from([range.from, middle, range.to]) {
                let plan = timeline.plan(&Wanted::at(point).of(Some(name.into())), needed);
                self.check_content(
                    &plan.map_err(|error| format!("{range:?} is listed, and {error}"))?,
                    needed,
                )
                .await?;
            }
        }
        Ok(())
    }

    pub async fn protected(&self, place: &Place) -> Protected {
        let (timeline, mut protected) = (place.repository.timeline().await.unwrap(), Protected::new());
        for backup in timeline.backups().iter().filter(|backup| !self.is_damaged(place, &backup.id)) {
            let strengths = [Consistency::None, Consistency::Snapshot, Consistency::Oplog];
            for strength in strengths.into_iter().filter(|&strength| strength <= backup.consistency) {
                protected.extend(
                    databases(&backup.group.selection)
                        .into_iter()
                        .map(|name| (backup.group.deployment.clone(), name, strength)),
                );
            }
        }
        protected
    }

    /// Imports and retired deployments may go, but never the last sound backup of all.
    pub async fn check_still_protected(&self, place: &Place, before: Protected) -> Result<(), String> {
        let (after, timeline) = (self.protected(place).await, place.repository.timeline().await.unwrap());
        let counts =
            |id: &str| after.is_empty() || timeline.deployment(id).is_some_and(|known| !known.retired);
        let lost = before.difference(&after).find(|(id, ..)| counts(id));
        lost.map_or(Ok(()), |lost| {
            Err(format!("the last sound backup of {lost:?} went from {}", place.repository.location()))
        })
    }

    /// For each current deployment and database, the latest point if it restores.
    pub async fn restorable_latest(&self) -> BTreeSet<(String, &'static str, Point)> {
        let (timeline, mut restorable) = (self.main.repository.timeline().await.unwrap(), BTreeSet::new());
        for (known, database) in
            timeline.deployments().iter().flat_map(|known| DATABASES.map(|name| (known, name)))
        {
            let plan = timeline.plan(
                &Wanted::default().of(Some(known.name.clone())),
                &Selection::new(&[database], &[]).unwrap(),
            );
            let sound =
                plan.ok().filter(|plan| !known.retired && !self.is_damaged(&self.main, &plan.base.id));
            restorable.extend(sound.and_then(|plan| Some((known.name.clone(), database, plan.point?))));
        }
        restorable
    }
}
