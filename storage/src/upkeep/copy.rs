//! Bringing a mirror up to date. A mirror has its origin's id, keys and bytes.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tidemark_model::{Budget, Context, Error, ErrorKind, Result};
use tokio::sync::OnceCell;

use super::PruneOptions;
use super::checked_read::Pack;
use super::deletions::Deletions;
use super::examine::flaw_in;
use super::survey::{PRUNE, Survey};
use crate::format::keys::{self, Key};
use crate::open::Marker;
use crate::repository::{Listed, REQUESTS_AT_ONCE, each, missing};
use crate::segments::Track;
use crate::timeline::chain::Chain;
use crate::{BackupId, Repository, Store};

const BACKUPS_AT_ONCE: usize = 4;

/// What a copy changed in the mirror.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct CopyReport {
    /// Where the mirror is. This holds no secret.
    pub mirror: String,
    /// The backups that it lacked.
    pub copied: Vec<BackupId>,
    /// The backups that it still had, and that are deleted now.
    pub deleted: Vec<BackupId>,
    /// The objects that were written to it.
    pub objects: u64,
    /// Their size.
    pub bytes: u64,
}

struct Copier<'a> {
    from: &'a Repository,
    to: &'a Repository,
    source: &'a Survey,
    mirror: &'a Survey,
    context: &'a Context,
    objects: AtomicU64,
    bytes: AtomicU64,
    damage: Mutex<Vec<Error>>,
    /// By key, how the sending of each pack ended. The layers of a chain name the same packs.
    packs: Mutex<HashMap<String, Arc<OnceCell<Result<()>>>>>,
}

impl Repository {
    /// Copies what the mirror on `store` lacks, and then the deletions. Damage is never copied: it
    /// fails the call, once all that is sound has been.
    pub async fn copy(&self, store: Arc<dyn Store>, create: bool, context: &Context) -> Result<CopyReport> {
        let to = self.mirror_on(store, create, context).await?;
        let reading = self.begin_activity("copy", Vec::new()).await;
        let (source, mirror) = tokio::try_join!(self.survey(), to.survey())?;
        let (objects, bytes, damage, packs) = Default::default();
        let copier = Copier {
            from: self,
            to: &to,
            source: &source,
            mirror: &mirror,
            context,
            objects,
            bytes,
            damage,
            packs,
        };
        let report = copier.run().await?;
        reading.end().await;

        let pruning = to.begin_activity(PRUNE, Vec::new()).await;
        match to.sweep(&to.survey().await?, &PruneOptions::default()).await {
            Err(error) if error.kind() == ErrorKind::Denied => {
                context.notice(format!("Deleted data stays in the mirror: {error}"))
            }
            swept => drop(swept?),
        }
        to.refresh_index().await;
        pruning.end().await;
        Ok(report)
    }

    /// This repository's keys, on another store.
    pub(super) fn twin_on(&self, store: Arc<dyn Store>) -> Self {
        Self { store, created: false, written: Arc::default(), ..self.clone() }
    }

    pub(super) async fn mirror_on(
        &self,
        store: Arc<dyn Store>,
        create: bool,
        context: &Context,
    ) -> Result<Self> {
        let mirror = self.twin_on(store);
        if mirror.location() == self.location() && self.location().contains('/') {
            return Err(Error::usage(format!(
                "{} is the location of the repository itself",
                self.location()
            ))
            .with_hint("give the mirror another folder, bucket or prefix, even on another server"));
        }
        if mirror.marker().await?.is_none() {
            if !create {
                return Err(Error::new(
                    ErrorKind::NotFound,
                    format!("there is no mirror at {}", mirror.location()),
                )
                .with_hint(
                    "check the location; `tidemark copy --to-repo` creates one, unless --no-create is given",
                ));
            }
            // The marker comes last, as in any new repository.
            for key in
                self.list(keys::PASSWORDS).await?.into_iter().map(|object| object.key).chain([Key::Marker])
            {
                mirror.create_object(&key, self.read_checked(&key).await?).await?;
            }
            context.notice(format!("Created a mirror at {}", mirror.location()));
        }
        match mirror.read::<Marker>(&Key::Marker).await? {
            Some(marker) if marker.id == self.id() => Ok(mirror),
            _ => Err(not_a_mirror(mirror.location(), self.location())),
        }
    }
}

pub(super) fn not_a_mirror(mirror: &str, of: &str) -> Error {
    Error::refused(format!("{mirror} is another repository, and no mirror of {of}"))
        .with_hint("a mirror is made by `tidemark copy` into a new or empty folder or prefix")
}

impl Copier<'_> {
    async fn run(&self) -> Result<CopyReport> {
        let (source, mirror) = (self.source, self.mirror);
        let lacks_data = |id: &BackupId| source.data_of([id]).into_iter().any(|object| !self.has(object));
        let mut backups: Vec<_> =
            source.expected_backups().into_iter().filter(|id| !mirror.is_deleted(id)).collect();
        backups.retain(|id| !mirror.timeline.catalog.published.contains_key(id) || lacks_data(id));
        let segments = self.missing_segments();
        let data = source.data_of(&backups).into_iter().chain(segments.iter().flatten());
        self.context
            .phase("copying", data.filter(|object| !self.has(object)).map(|object| object.info.bytes).sum());
        let needs = backups.iter().flat_map(|id| source.timeline.needs_of(id));
        let written: BTreeSet<_> = backups.iter().chain(needs).cloned().collect();
        let writing = self.to.begin_activity("copy", written.into_iter().collect()).await;

        // Before the segments, so that no range in the mirror ever runs past a break.
        self.send_missing(|key| match key {
            Key::Password(name) => !self.either_has(&Key::RemovedPassword(name.clone())),
            Key::Pin { backup, serial, pinned } => {
                !mirror.is_deleted(backup)
                    && !source.is_deleted(backup)
                    && mirror.timeline.catalog.pins.get(backup) < Some(&(*serial, *pinned))
            }
            Key::Start { group, after, .. } => !self.is_trimmed(group, after.point),
            Key::Deployment { token, serial } => {
                mirror.timeline.catalog.deployments.get(token).is_none_or(|(newest, _)| newest < serial)
            }
            Key::Writes { name, has_ended } => {
                *has_ended || !source.timeline.is_writes_record_spent(name, false)
            }
            key => {
                matches!(key, Key::Break { .. } | Key::Group(_) | Key::Audit { .. } | Key::Schedules { .. })
            }
        })
        .await?;
        let budget = self.context.budget().part(3, 4);
        let at_once = BACKUPS_AT_ONCE.min(backups.len());
        let sending: Vec<_> =
            backups.iter().map(|id| self.send_backup(id, budget.part(1, at_once))).collect();
        let copied: Vec<_> = stream::iter(sending).buffered(BACKUPS_AT_ONCE).try_collect().await?;
        each(segments, |track: Vec<Listed>| self.send_in_order(track, &budget)).await?;
        self.damage().extend(source.hole_flaws().into_iter().map(|flaw| flaw.error));

        // The `seen/` records go after the data, or the mirror would report it as lost. They are sent even
        // after damage, so that the mirror does not mistake an older state for the latest.
        self.send_missing(|key| match key {
            Key::SeenBackup(id) => !source.is_deleted(id) && !mirror.is_deleted(id),
            Key::SeenOplog { group, set, through } => {
                let track = Track { group: group.clone(), set: set.clone() };
                !self.is_trimmed(group, through.point)
                    && [source, mirror].iter().all(|survey| !survey.is_seen_later(&track, *through))
            }
            _ => false,
        })
        .await?;
        // After damage the mirror may hold the only sound backups, so stop before copying deletions.
        self.fail_on_damage()?;
        writing.end().await;
        let deleted = self.send_deletions().await?;
        Ok(CopyReport {
            mirror: self.to.location().into(),
            copied: copied.into_iter().flatten().collect(),
            deleted,
            objects: self.objects.load(Ordering::Relaxed),
            bytes: self.bytes.load(Ordering::Relaxed),
        })
    }

    /// Returns the id if the mirror did not list the backup before.
    async fn send_backup(&self, id: &BackupId, budget: Budget) -> Result<Option<BackupId>> {
        let catalog = &self.mirror.timeline.catalog;
        // A prune of the mirror gave up a copy that was cut off, and may be removing its packs.
        let was_given_up = catalog.abandoned.contains(id);
        let again = || {
            Error::unavailable(format!("a prune of {} is in the way", self.to.location()))
                .with_hint("run the copy again when it has ended")
        };
        // It may also be removing those of a parent that no layer of the mirror needed so far.
        let needed = self.mirror.timeline.needed_by_layers();
        let needs_garbage = self.source.timeline.needs_of(id).any(|need| {
            !needed.contains(need) && (catalog.abandoned.contains(need) || self.mirror.is_deleted(need))
        });
        if (was_given_up || needs_garbage) && self.to.is_being_pruned().await? {
            return Err(again());
        }
        let send = async {
            let (manifest, packs) = self.from.packs_of(id).await;
            let packs = packs?;
            for pack in &packs {
                let object = self.source.find(&pack.key).ok_or_else(|| missing(&pack.key))?;
                if (was_given_up && pack.key.owner() == Some(id)) || !self.has(object) {
                    self.send_pack(pack, object.info.bytes, &budget).await?;
                }
            }
            if was_given_up || self.mirror.find(&manifest).is_none() {
                self.send(&manifest).await?;
            }
            let present = self.to.check_present(packs.iter().flat_map(|pack| &pack.frames));
            let outcome = Key::Outcome(id.clone());
            present
                .await
                .map_err(|error| if error.kind() == ErrorKind::Damaged { again() } else { error })?;
            if was_given_up {
                self.to.replace_object(&outcome, self.from.read_checked(&outcome).await?).await
            } else if self.mirror.find(&outcome).is_some() || self.send(&outcome).await? {
                Ok(())
            } else {
                self.to.outcome(id).await?.and_then(|outcome| outcome.published).map(drop).ok_or_else(again)
            }
        };
        let damage = flaw_in(send.await)?;
        let is_new = damage.is_none() && !catalog.published.contains_key(id);
        self.damage().extend(damage);
        Ok(is_new.then(|| id.clone()))
    }

    async fn send_pack(&self, pack: &Pack, bytes: u64, budget: &Budget) -> Result<()> {
        let key = pack.key.to_string();
        let sent =
            Arc::clone(self.packs.lock().unwrap_or_else(PoisonError::into_inner).entry(key).or_default());
        let send = || async {
            self.from.send_pack(self.to, pack, bytes, budget, self.context).await.map(|()| self.count(bytes))
        };
        sent.get_or_init(send).await.clone()
    }

    /// For each replica set, oldest first, the segments that no segment of the mirror covers.
    fn missing_segments(&self) -> Vec<Vec<Listed>> {
        let of_track = |(track, chain): (_, &Chain)| {
            let held = self.mirror.timeline.chains.get(track).into_iter().flat_map(|chain| &chain.segments);
            let both = Chain::new(chain.segments.iter().chain(held).cloned().collect());
            let wanted = both
                .widest()
                .filter(|segment| !self.is_trimmed(&segment.track.group, segment.span.last.point));
            let is_lacking = |key: &Key| {
                self.mirror.find(key).is_none_or(|twin| self.mirror.timeline.catalog.is_marked(twin))
            };
            let keys = wanted.map(|segment| segment.key()).filter(is_lacking);
            keys.filter_map(|key| self.source.find(&key).cloned()).collect()
        };
        self.source.timeline.chains.iter().map(of_track).collect()
    }

    /// In order, so that a copy that is cut off leaves no hole in the mirror's oplog.
    async fn send_in_order(&self, segments: Vec<Listed>, budget: &Budget) -> Result<()> {
        let budget = budget.part(1, self.source.timeline.chains.len().min(REQUESTS_AT_ONCE));
        let reserved = stream::iter(segments).then(move |object| {
            let budget = budget.clone();
            async move { (budget.reserve(object.info.bytes as usize).await, object.key) }
        });
        let read = |(memory, key): (_, Key)| async move { (self.from.read_checked(&key).await, key, memory) };
        let mut reads = reserved.map(read).buffered(REQUESTS_AT_ONCE).boxed();
        while let Some((content, key, _memory)) = reads.next().await {
            match content {
                Ok(content) => {
                    self.count(content.len() as u64);
                    self.context.progress(0, content.len() as u64);
                    self.to.put_segment(&key, content).await?;
                }
                Err(error) if error.kind() == ErrorKind::Damaged => self.damage().push(error),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    async fn send_deletions(&self) -> Result<Vec<BackupId>> {
        let (source, mirror) = (&self.source.timeline, &self.mirror.timeline);
        let Deletions { deleted, spared, held_back } =
            self.to.deletions_from(self.source, self.context).await?;
        let is_left = |object: &Listed| matches!(&object.key, Key::Password(name) if !self.either_has(&Key::RemovedPassword(name.clone())));
        let a_password_is_left =
            self.source.under(keys::PASSWORDS).iter().chain(self.mirror.under(keys::PASSWORDS)).any(is_left);
        self.send_missing(|key| match key {
            Key::Tombstone(id) => !spared.contains(id),
            Key::Trim { group, through } => {
                source.catalog.trims.get(group) == Some(through)
                    && !held_back.contains(group)
                    && mirror.catalog.trims.get(group) < Some(through)
            }
            Key::RemovedPassword(_) => a_password_is_left,
            _ => false,
        })
        .await?;
        self.fail_on_damage().map(|()| deleted)
    }

    async fn send_missing(&self, is_wanted: impl Fn(&Key) -> bool) -> Result<()> {
        let wanted = self
            .source
            .objects
            .iter()
            .map(|object| &object.key)
            .filter(|key| is_wanted(key) && self.mirror.find(key).is_none());
        let sent =
            each(wanted.cloned().collect(), |key: Key| async move { flaw_in(self.send(&key).await) }).await?;
        self.damage().extend(sent.into_iter().flatten());
        Ok(())
    }

    async fn send(&self, key: &Key) -> Result<bool> {
        let content = self.from.read_checked(key).await?;
        self.count(content.len() as u64);
        self.context.progress(0, content.len() as u64);
        self.to.create_object(key, content).await
    }

    fn count(&self, bytes: u64) {
        self.objects.fetch_add(1, Ordering::Relaxed);
        self.bytes.fetch_add(bytes, Ordering::Relaxed);
    }

    fn has(&self, object: &Listed) -> bool {
        self.mirror.find(&object.key).is_some_and(|twin| twin.info.bytes == object.info.bytes)
    }

    fn either_has(&self, key: &Key) -> bool {
        self.source.find(key).or(self.mirror.find(key)).is_some()
    }

    fn is_trimmed(&self, group: &str, end: tidemark_model::Point) -> bool {
        [self.source, self.mirror].iter().any(|survey| survey.timeline.catalog.is_trimmed(group, end))
    }

    fn damage(&self) -> std::sync::MutexGuard<'_, Vec<Error>> {
        self.damage.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn fail_on_damage(&self) -> Result<()> {
        let damage = self.damage();
        damage.iter().skip(1).for_each(|error| self.context.warn(error));
        let left_out = |first: &Error| {
            first.clone().context(format!("only the sound objects of {} were copied", self.from.location()))
        };
        damage.first().map(left_out).map_or(Ok(()), Err)
    }
}
