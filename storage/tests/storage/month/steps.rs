//! What the operator, the servers and bad luck do.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bson::rawdoc;
use rand::RngExt;
use rand::seq::IndexedRandom;
use tidemark_model::{
    Batch, CollectionSpec, Context, Layout, Namespace, OpTime, OplogSpan, Point, Selection, SetRole,
};
use tidemark_storage::*;

use super::clock::{ClockedStore, time};
use super::server::{SimulatedServer, Write};
use super::{DATABASES, Place, Rules, Stored, World, databases, selections};
use crate::rig::{self, SET};

const HOUR: u32 = 3600;

fn batch(documents: impl IntoIterator<Item = Vec<u8>>) -> Batch {
    Batch::from_stream(documents.into_iter().flatten().collect::<Vec<u8>>()).unwrap()
}

/// An entry as capture stores it: one of another selection leaves only its digest.
fn stored_entry(write: &Write, selection: &Selection) -> Vec<u8> {
    let kept =
        if databases(selection).contains(write.database) { *write } else { Write { database: "", ..*write } };
    let mut entry = Vec::new();
    write.digest().store(kept.entry().as_bytes(), &mut entry);
    entry
}

impl World {
    pub async fn step(&mut self) -> Result<(), String> {
        self.pass_time();
        let server = self.random.random_range(0..self.servers.len());
        let selection = match self.is_calm || self.random.random_bool(0.6) {
            true => self.usual.clone(),
            false => selections().choose(&mut self.random).unwrap().clone(),
        };
        let kinds = if self.is_calm { 0..16 } else { 0..29 };
        match if self.stored.is_empty() { 0 } else { self.random.random_range(kinds) } {
            2..4 if self.rules == Rules::Current => self.add_layer(server, selection).await,
            0..4 => self.back_up(server, selection, Consistency::Oplog).await,
            4..7 => self.follow(server, selection).await,
            7 => self.follow(server, Selection::default()).await,
            8..11 => self.prune().await,
            11 => self.copy().await,
            12 => self.delete().await,
            13 => self.compact().await,
            14 => self.import().await,
            15 => self.verify().await,
            16 => self.back_up(server, selection, Consistency::Snapshot).await,
            17 => self.back_up(server, selection, Consistency::None).await,
            18..21 => self.damage().await,
            21 => self.retire().await,
            22 => self.copy().await,
            accident => {
                self.have_accident(server, accident);
                Ok(())
            }
        }
    }

    fn log(&mut self, step: String) {
        self.steps.push(format!("{}: {step}", self.main.store.now()));
    }

    /// All servers write at the same points, so that clones repeat each other's timestamps and terms.
    fn pass_time(&mut self) {
        let (start, hours) = (self.main.store.now(), self.random.random_range(2..60));
        for second in [start + HOUR, start + hours * HOUR] {
            for server in &mut self.servers {
                let time = OpTime { point: Point::new(second, 1), term: server.term };
                let database = DATABASES.choose(&mut self.random).unwrap();
                server.writes.push(Write { time, database, value: self.random.random() });
            }
        }
        self.main.store.set(start + hours * HOUR + 1);
    }

    fn have_accident(&mut self, at: usize, kind: u32) {
        let (number, now) = (self.servers.len() as u32, self.main.store.now());
        let server = &mut self.servers[at];
        let what = match kind {
            23 => {
                self.servers.push(SimulatedServer { documents: 1, ..SimulatedServer::new(number, now) });
                "is joined by another deployment"
            }
            24 => {
                let clone = SimulatedServer { host: number, ..server.clone() };
                self.servers.push(clone);
                "is cloned"
            }
            25 | 26 => {
                server.writes.truncate(self.random.random_range(server.oldest..server.writes.len()) + 1);
                server.term = server.last().time.term + 1;
                "is reverted"
            }
            27 => {
                server.oldest = server.writes.len() - 1;
                "loses its oplog's window"
            }
            _ => {
                server.documents = 1;
                "is wiped"
            }
        };
        self.log(format!("server {at} {what}"));
    }

    async fn enrol(&mut self, at: usize) -> String {
        let (server, repository) = (&self.servers[at], &self.main.repository);
        let id = match self.rules {
            Rules::OldIdentity => server.identity().uuid.unwrap(),
            _ => repository.enrol(&server.identity(), server, None).await.unwrap().deployment.id,
        };
        self.histories.entry(id.clone()).or_default().push(server.clone());
        id
    }

    /// The client's clock is sometimes years off.
    async fn manifest(
        &mut self,
        group: Group,
        contents: BTreeMap<&str, i64>,
        documents: usize,
        last: Write,
    ) -> Manifest {
        let id = BackupId::generate();
        let copies = contents
            .values()
            .map(|&content| batch(vec![rawdoc! { "content": content }.into_bytes(); documents]));
        let batches = copies.chain([batch([stored_entry(&last, &group.selection)])]).collect();
        let mut frames = rig::write(&self.main.repository, &id, batches).await;
        let span = OplogSpan { after: last.time, last: last.time, settled: last.time };
        let oplog =
            Some(SetOplog { copy_start: last.time.point, span, frames: Vec::from_iter(frames.pop()) });
        let copy = |(database, frame)| {
            let namespace = Namespace::new(database, "c");
            CollectionCopy::new(
                CollectionSpec { namespace, id: None, options: rawdoc! {}, indexes: vec![] },
                vec![frame],
            )
        };
        let collections = contents.into_keys().zip(frames).map(copy).collect();
        let now = self.main.store.now();
        let started = time(
            *[now, now, now, now - 20_000 * HOUR, now + 20_000 * HOUR].choose(&mut self.random).unwrap(),
        );
        Manifest {
            head: BackupHead {
                id,
                group,
                label: SET.into(),
                layout: Layout::ReplicaSet,
                consistency: Consistency::Oplog,
                server_version: "8.0.0".into(),
                started,
                taken: None,
                order: None,
                note: None,
            },
            origin: Origin::Server,
            point: Some(last.time.point),
            finished: started,
            sets: vec![SetCopy { name: SET.into(), role: SetRole::Whole, collections, oplog }],
            omissions: vec![],
            layer: None,
        }
    }

    async fn manifest_of(&mut self, at: usize, group: Group) -> Manifest {
        let server = &self.servers[at];
        let contents =
            databases(&group.selection).into_iter().map(|name| (name, server.content(name, Point::MAX)));
        self.manifest(group.clone(), contents.collect(), server.documents, server.last()).await
    }

    async fn publish(&mut self, manifest: Manifest) {
        self.main.repository.publish(&manifest).await.unwrap();
        self.log(format!(
            "  {} of {} at {}",
            manifest.id,
            manifest.group.deployment,
            manifest.summary().position()
        ));
        self.needs.insert(manifest.id.clone(), manifest.summary().needs);
        self.stored.push(Stored {
            position: manifest.summary().position(),
            deployment: manifest.head.group.deployment,
            selection: manifest.head.group.selection,
            backup: Some((manifest.head.id, manifest.head.consistency)),
        });
    }

    async fn back_up(
        &mut self,
        at: usize,
        selection: Selection,
        consistency: Consistency,
    ) -> Result<(), String> {
        self.log(format!("backup of {selection} on server {at}, {consistency:?}"));
        let group = Group::of(&self.enrol(at).await, &selection);
        let mut manifest = self.manifest_of(at, group.clone()).await;
        manifest.head.consistency = consistency;
        manifest.sets[0].oplog.take_if(|_| consistency != Consistency::Oplog);
        if consistency == Consistency::None {
            (manifest.head.order, manifest.head.taken) =
                (manifest.point.take(), Some(time(self.main.store.now())));
        }
        self.publish(manifest).await;
        if consistency == Consistency::None || self.rules != Rules::Current {
            return Ok(());
        }
        let timeline = self.main.repository.timeline().await.unwrap();
        let wanted = Wanted::default().of(Some(timeline.name_of(&group.deployment).into()));
        timeline
            .plan(&wanted, &selection)
            .map(drop)
            .map_err(|error| format!("a fresh backup is refused: {error}"))
    }

    /// As `backup --incremental` does. The first document of a collection says what it holds.
    async fn add_layer(&mut self, at: usize, selection: Selection) -> Result<(), String> {
        self.log(format!("incremental backup of {selection} on server {at}"));
        let group = Group::of(&self.enrol(at).await, &selection);
        let timeline = self.main.repository.timeline().await.unwrap();
        let is_on_server = |plan: &Plan| {
            self.servers[at].oplog().iter().any(|write| write.time == plan.span(SET).unwrap().settled)
        };
        let Some(plan) = timeline.plan_layer(&group, &[SET.into()]).ok().filter(is_on_server) else {
            return self.back_up(at, selection, Consistency::Oplog).await;
        };
        let own_point = timeline.plan(&Wanted::new(Some(plan.base.id.clone()), None), &selection).unwrap();
        let (Ok(before), Ok(saved)) = (self.read(&own_point).await, self.read(&plan).await) else {
            return self.back_up(at, selection, Consistency::Oplog).await;
        };
        if saved.iter().any(|(name, &content)| self.servers[at].content(name, plan.point.unwrap()) != content)
        {
            return Err(format!("a layer on {plan:?} mixes histories"));
        }
        let parent = self.main.repository.manifest(&plan.base.id).await.unwrap();
        let mut manifest = Manifest { layer: parent.next_layer().ok(), ..self.manifest_of(at, group).await };
        for (new, old) in manifest.sets[0].collections.iter_mut().zip(&parent.sets[0].collections) {
            let (name, first) = (new.spec.namespace.database(), new.frames[0].clone());
            let bytes = first.bytes / first.documents;
            if old.frames.iter().map(|frame| frame.documents).sum::<u64>() != first.documents {
                continue;
            } else if before[name] == self.servers[at].content(name, Point::MAX) {
                new.frames = old.frames.clone();
            } else {
                let others: Vec<_> = (1..first.documents).map(|position| (position, bytes)).collect();
                let changed = [first.without(&others), old.frames[0].without(&[(0, bytes)])];
                new.frames = changed.into_iter().flatten().chain(old.frames[1..].iter().cloned()).collect();
            }
        }
        self.publish(manifest).await;
        Ok(())
    }

    async fn import(&mut self) -> Result<(), String> {
        self.log("import".into());
        let group = Group::of(&format!("dump{}", self.steps.len()), &Selection::default());
        let manifest = self.manifest_of(0, group).await;
        let taken = Some(time(self.main.store.now() - self.random.random_range(0..1000) * HOUR));
        let mut manifest = Manifest {
            head: BackupHead { consistency: Consistency::None, taken, ..manifest.head },
            origin: Origin::Import,
            point: None,
            ..manifest
        };
        manifest.sets[0].oplog = None;
        self.publish(manifest).await;
        Ok(())
    }

    /// As `follow --once` does: into each hole that the server can fill, and then up to the present.
    async fn follow(&mut self, at: usize, selection: Selection) -> Result<(), String> {
        self.log(format!("follow {selection} on server {at}"));
        let group = Group::of(&self.enrol(at).await, &selection);
        let (repository, oplog) = (&self.main.repository, self.servers[at].oplog());
        let timeline = repository.timeline().await.unwrap();
        repository.record_group(&group, &timeline).await.unwrap();
        let place = |after: OpTime| oplog.iter().position(|write| write.time == after);
        let unsaved = timeline.unsaved(&group, SET).into_iter();
        let (mut saved_to, present) = (0, oplog.len() - 1);
        for (from, until) in
            unsaved.filter_map(|next| Some((place(next.after)?, next.until))).chain([(0, None)])
        {
            let to = until
                .and_then(|until| oplog.iter().position(|write| write.time.point >= until))
                .unwrap_or(present);
            if from < to && to > saved_to {
                for run in (from..to).step_by(3).map(|start| &oplog[start..=to.min(start + 3)]) {
                    let (after, last) = (run[0].time, run[run.len() - 1].time);
                    let entries = batch(run[1..].iter().map(|write| stored_entry(write, &selection)));
                    let span = OplogSpan { after, last, settled: last };
                    repository.append_segment(&group, SET, span, vec![entries]).await.unwrap();
                }
                repository.note_oplog(&group, SET, oplog[to].time, None).await;
                let (deployment, position) = (group.deployment.clone(), oplog[to].time.point);
                self.stored.push(Stored { deployment, selection: selection.clone(), position, backup: None });
            }
            saved_to = saved_to.max(to);
        }
        let reached = repository.timeline().await.unwrap().check_reaches(&group, oplog[present].time.point);
        reached.or_else(
            |error| if self.is_calm { Err(format!("an ordinary follow fails: {error}")) } else { Ok(()) },
        )
    }

    async fn compact(&mut self) -> Result<(), String> {
        self.log("compact".into());
        let timeline = self.main.repository.timeline().await.unwrap();
        let Ok(plan) = timeline.plan(&Wanted::default(), &Selection::default()) else { return Ok(()) };
        let Ok(contents) = self.read(&plan).await else { return Ok(()) };
        let mut writes = self
            .histories
            .get(&plan.base.group.deployment)
            .into_iter()
            .flatten()
            .rev()
            .flat_map(|server| &server.writes);
        let last = writes.find(|write| Some(write.time.point) == plan.point).copied();
        if let Some(last) = last.filter(|_| plan.base.is_base() && plan.point != plan.base.point) {
            let documents = plan.base.documents as usize / contents.len();
            let manifest = self.manifest(plan.base.head.group, contents, documents, last).await;
            self.publish(Manifest { origin: Origin::Compaction, ..manifest }).await;
        }
        Ok(())
    }

    async fn prune(&mut self) -> Result<(), String> {
        let mut options = rig::at_once();
        let days = |days: u64| Duration::from_secs(days * 86_400);
        match self.random.random_range(0..4) {
            0 | 1 => options.keep_last = Some(self.random.random_range(0..3)),
            2 => options.keep_daily = Some(self.random.random_range(1..4)),
            _ => options.keep_within = Some(days(self.random.random_range(0..6))),
        }
        options.keep_oplog = self.random.random_bool(0.5).then(|| days(self.random.random_range(0..6)));
        let PruneOptions { keep_last, keep_daily, keep_within, keep_oplog, .. } = options;
        self.log(format!(
            "prune: last {keep_last:?}, daily {keep_daily:?}, within {keep_within:?}, oplog {keep_oplog:?}"
        ));
        let (before, repository) = (self.protected(&self.main).await, self.main.repository.clone());
        let latest = self.restorable_latest().await;
        let removed = match self.rules {
            Rules::OldRetention => prune_as_of_old(&repository).await,
            _ => match repository.prune(&options, &Context::default()).await {
                Err(error) if self.is_calm => return Err(format!("an ordinary prune fails: {error}")),
                pruned => {
                    pruned.into_iter().flat_map(|report| report.removed).map(|verdict| verdict.id).collect()
                }
            },
        };
        self.forget(&removed).await;
        self.check_still_protected(&self.main, before).await?;
        let now = self.restorable_latest().await;
        latest
            .difference(&now)
            .next()
            .map_or(Ok(()), |lost| Err(format!("the prune took the latest state {lost:?}")))
    }

    async fn delete(&mut self) -> Result<(), String> {
        let ids: Vec<_> = self.stored.iter().filter_map(|stored| Some(stored.backup.clone()?.0)).collect();
        let Some(id) = ids.choose(&mut self.random) else { return Ok(()) };
        let (before, by_force) =
            (self.protected(&self.main).await, !self.is_calm && self.random.random_bool(0.3));
        let deleted = self.main.repository.delete(id, by_force, &Context::default()).await;
        self.log(format!(
            "delete {id}, by force: {by_force}: {:?}",
            deleted.as_ref().map(drop).map_err(ToString::to_string)
        ));
        if deleted.is_ok() {
            self.forget(std::slice::from_ref(id)).await;
        }
        if by_force { Ok(()) } else { self.check_still_protected(&self.main, before).await }
    }

    /// What was given up on purpose no longer counts as known.
    async fn forget(&mut self, removed: &[BackupId]) {
        self.log(format!("  removed {removed:?}"));
        let trims = rig::keys(&(self.main.store.clone() as Arc<dyn Store>), "catalog/trims/").await;
        let trimmed =
            trims.iter().map(|key| u32::from_str_radix(&key[key.len() - 16..][..8], 16).unwrap()).max();
        self.stored.retain(|stored| match &stored.backup {
            Some((id, _)) => !removed.contains(id),
            None => Some(stored.position.seconds()) > trimmed,
        });
    }

    async fn copy(&mut self) -> Result<(), String> {
        let store = self
            .mirror
            .as_ref()
            .map_or_else(|| Arc::new(ClockedStore::new("mirror")), |mirror| mirror.store.clone());
        store.set(self.main.store.now());
        let before = match &self.mirror {
            Some(mirror) => self.protected(mirror).await,
            None => BTreeSet::new(),
        };
        let copied = self.main.repository.copy(store.clone(), true, &Context::default()).await;
        self.log(format!(
            "copy: {:?}",
            copied.as_ref().map(|report| &report.deleted).map_err(ToString::to_string)
        ));
        if self.mirror.is_none() {
            let repository = Repository::on_store(store.clone(), &rig::options(None)).await.unwrap();
            self.mirror = Some(Place { repository, store, damaged: BTreeMap::new() });
        }
        // A copy sends again what the mirror lacks.
        let mirror = self.mirror.as_mut().unwrap();
        for (id, objects) in std::mem::take(&mut mirror.damaged) {
            let (mut seen, mut hit) = (BTreeSet::new(), Vec::new());
            for (key, sound) in objects.into_iter().filter(|(key, _)| seen.insert(key.clone())) {
                if mirror.store.read(&key, None).await.ok() != Some(sound.clone()) {
                    hit.push((key, sound));
                }
            }
            mirror.damaged.extend((!hit.is_empty()).then_some((id, hit)));
        }
        match copied {
            Err(error) if self.is_calm => Err(format!("an ordinary copy fails: {error}")),
            _ => self.check_still_protected(self.mirror.as_ref().unwrap(), before).await,
        }
    }

    async fn verify(&mut self) -> Result<(), String> {
        self.log("verify".into());
        let problems = self.main.repository.verify(None, &Context::default()).await.unwrap().problems;
        let named: BTreeSet<_> = problems.iter().flat_map(|problem| &problem.backups).collect();
        let live = self.stored.iter().filter_map(|stored| Some(&stored.backup.as_ref()?.0));
        let damaged: BTreeSet<_> = live.filter(|id| self.is_damaged(&self.main, id)).collect();
        let is_unexplained =
            !self.has_damaged_oplog && problems.iter().any(|problem| problem.object.starts_with("oplog/"));
        if named != damaged || is_unexplained {
            return Err(format!("verify finds {problems:?}, and the damaged backups are {damaged:?}"));
        }
        Ok(())
    }

    async fn retire(&mut self) -> Result<(), String> {
        let timeline = self.main.repository.timeline().await.unwrap();
        let Some(deployment) = timeline.deployments().choose(&mut self.random) else { return Ok(()) };
        self.log(format!("retire {} ({})", deployment.name, deployment.id));
        self.main.repository.set_retired(&deployment.name, true).await.map_err(|error| error.to_string())
    }

    /// Mostly hits the newest object of its kind, whose loss is the hardest to see.
    async fn damage(&mut self) -> Result<(), String> {
        let in_mirror = self.random.random_bool(0.25);
        let place = self.mirror.as_mut().filter(|_| in_mirror).unwrap_or(&mut self.main);
        let store: Arc<dyn Store> = place.store.clone();
        let kind = *["/pack-", "/pack-", "/outcomes/", "oplog/", "oplog/"].choose(&mut self.random).unwrap();
        let mut keys = rig::keys(&store, "").await;
        keys.retain(|key| key.contains(kind) && !key.contains("/start-") && !key.starts_with("seen/"));
        // Tokens are random, so only what follows them gives an order that the seed decides.
        keys.sort_by_key(|key| {
            key.strip_prefix("oplog/").map(|rest| rest.rsplit('/').next().unwrap().to_owned())
        });
        let key = if self.random.random_bool(0.6) { keys.last() } else { keys.choose(&mut self.random) };
        let Some(key) = key else { return Ok(()) };
        let id = key.split('/').find_map(|part| part.parse::<BackupId>().ok());
        self.has_damaged_oplog |= id.is_none();
        let is_sound = id.as_ref().is_some_and(|id| !place.damaged.contains_key(id));
        if let Some(id) = id {
            place.damaged.entry(id).or_default().push((key.clone(), store.read(key, None).await.unwrap()));
        }
        // A damaged outcome may never be read, since the index has a copy.
        if kind == "/pack-" && is_sound && self.random.random_bool(0.7) {
            rig::flip(&store, key, |_| 12).await;
        } else {
            store.delete(key).await.unwrap();
        }
        let step = format!("damage to {key} in {}", store.location());
        self.log(step);
        Ok(())
    }
}

async fn prune_as_of_old(repository: &Repository) -> Vec<BackupId> {
    let (timeline, mut kinds, mut removed) =
        (repository.timeline().await.unwrap(), BTreeSet::new(), Vec::new());
    for backup in timeline.backups().iter().rev() {
        if !kinds.insert((&backup.group, backup.consistency == Consistency::None)) {
            repository.delete(&backup.id, true, &Context::default()).await.unwrap();
            removed.push(backup.id.clone());
        }
    }
    removed
}
