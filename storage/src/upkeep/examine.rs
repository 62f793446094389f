//! Finding the objects that are damaged or missing.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::{Arc, Mutex, PoisonError};

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use tidemark_model::{Budget, Context, Error, ErrorKind, Result};

use super::checked_read::Pack;
use super::survey::Survey;
use super::{Inspection, Inspector};
use crate::damaged::mark_of;
use crate::format::keys::{self, Key};
use crate::repository::{Listed, damage, each, missing};
use crate::{BackupId, FrameRef, Repository, SegmentRef};

const BACKUPS_AT_ONCE: usize = 4;

/// An object that is damaged or missing. Oplog that no segment holds is one missing segment.
pub(super) struct Flaw {
    pub key: Key,
    pub error: Error,
    /// The backups that do not restore without it.
    pub backups: BTreeSet<BackupId>,
    /// What the manifest names in it, if it is a pack.
    pub frames: Vec<FrameRef>,
    /// Whether the object is intact, but its content was already wrong when it was written.
    pub is_in_content: bool,
}

impl Flaw {
    pub fn new(key: &Key, error: Error, backup: Option<&BackupId>) -> Self {
        let backups = backup.into_iter().cloned().collect();
        Self { key: key.clone(), error, backups, frames: Vec::new(), is_in_content: false }
    }
}

/// What to read.
pub(super) struct Scope {
    pub backups: BTreeSet<BackupId>,
    /// Objects that no backup needs for itself.
    pub others: Vec<Listed>,
}

/// Which packs of other backups a backup's examination reads. Most layers of a chain name the same ones.
#[derive(Clone, Copy)]
enum Borrowed<'a> {
    /// All, and its documents are inspected.
    All,
    /// Those that are not among these keys, which other examinations read.
    Unclaimed(&'a Mutex<HashSet<String>>),
}

impl Survey {
    /// Everything but the data that only waits to be removed.
    pub fn whole_scope(&self) -> Scope {
        let backups = self.expected_backups();
        let unfinished = self.unfinished();
        let is_other = |object: &&Listed| match &object.key {
            Key::Outcome(id) => !backups.contains(id),
            Key::Segment { group, span, .. } => {
                !self.timeline.catalog.is_trimmed(group, span.last.point) && !self.is_replaced(object)
            }
            key => key.owner().is_none_or(|id| unfinished.contains_key(id)),
        };
        Scope { others: self.objects.iter().filter(is_other).cloned().collect(), backups }
    }

    /// Whether it is a damaged segment whose span has been saved again.
    pub fn is_replaced(&self, object: &Listed) -> bool {
        self.timeline.catalog.is_marked(object)
            && SegmentRef::of(object).is_some_and(|segment| self.timeline.is_saved_again(&segment))
    }

    pub fn objects_in<'a>(&'a self, scope: &'a Scope) -> impl Iterator<Item = &'a Listed> {
        let outcomes = scope.backups.iter().filter_map(|id| self.find(&Key::Outcome(id.clone())));
        self.data_of(&scope.backups).into_iter().chain(outcomes).chain(&scope.others)
    }
}

impl Repository {
    /// Reads every byte in `scope`, and what it takes to open the repository.
    pub(super) async fn examine(
        &self,
        survey: &Survey,
        scope: &Scope,
        context: &Context,
    ) -> Result<Vec<Flaw>> {
        self.examine_with(survey, scope, None, context).await
    }

    pub(super) async fn examine_with(
        &self,
        survey: &Survey,
        scope: &Scope,
        inspector: Option<&dyn Inspector>,
        context: &Context,
    ) -> Result<Vec<Flaw>> {
        context.phase("verifying", survey.objects_in(scope).map(|object| object.info.bytes).sum());
        let mut flaws = Vec::from_iter(
            flaw_in(self.read_checked(&Key::Marker).await)?.map(|error| Flaw::new(&Key::Marker, error, None)),
        );
        if let Some(name) = self.key_file.as_deref()
            && survey.under(&Key::Password(name.into()).to_string()).is_empty()
        {
            let key = Key::Password(name.into());
            flaws.push(Flaw::new(&key, missing(&key), None));
        }

        let budget = context.budget().part(3, 4);
        let of_backups = self.examine_backups(survey, &scope.backups, &budget, inspector, context).await?;
        flaws.extend(self.add_dependent_layers(survey, of_backups).await?);

        let budget = &budget;
        let others = each(scope.others.clone(), |object: Listed| async move {
            let Some(error) = self.examine_object(&object, budget, context).await? else { return Ok(None) };
            // Running work replaces its records, and a prune removes what it has merged.
            let is_gone = self
                .store
                .read(&object.info.key, Some(0..1))
                .await
                .is_err_and(|error| error.kind() == ErrorKind::NotFound);
            Ok((!is_gone).then(|| Flaw::new(&object.key, error, None)))
        });
        flaws.extend(others.await?.into_iter().flatten());
        for object in &scope.others {
            match (flaws.iter().any(|flaw| flaw.key == object.key), survey.timeline.catalog.is_marked(object))
            {
                (true, false) => self.mark_damaged(object).await,
                (false, true) => self.tidy(mark_of(object).into_iter().collect()).await,
                _ => {}
            }
        }
        Ok(flaws)
    }

    /// Reads the first backup of each chain whole, and then only the unread packs of the others.
    async fn examine_backups(
        &self,
        survey: &Survey,
        ids: &BTreeSet<BackupId>,
        budget: &Budget,
        inspector: Option<&dyn Inspector>,
        context: &Context,
    ) -> Result<Vec<Flaw>> {
        let timeline = &survey.timeline;
        let mut firsts = Vec::new();
        let mut layers = Vec::new();
        let mut met = BTreeSet::new();
        let mut shallowest_first: Vec<_> = ids.iter().collect();
        shallowest_first.sort_by_key(|id| timeline.needs_of(id).count());
        for id in shallowest_first {
            let is_first = timeline.needs_of(id).all(|need| !met.contains(need) && !ids.contains(need));
            if is_first { &mut firsts } else { &mut layers }.push(id);
            met.extend(timeline.needs_of(id));
        }
        let examine = |ids: &[&BackupId], borrowed| {
            let at_once = BACKUPS_AT_ONCE.min(ids.len());
            let backups: Vec<_> = (ids.iter())
                .map(|&id| {
                    self.examine_backup(
                        survey,
                        id.clone(),
                        borrowed,
                        budget.part(1, at_once),
                        inspector,
                        context,
                    )
                })
                .collect();
            stream::iter(backups).buffered(BACKUPS_AT_ONCE).try_concat().boxed()
        };
        let mut flaws: Vec<Flaw> = examine(&firsts, Borrowed::All).await?;

        let mut claimed = HashSet::new();
        firsts.retain(|id| timeline.needs_of(id).next().is_some());
        for id in firsts {
            let packs = self.packs_of(id).await.1.unwrap_or_default();
            claimed.extend(packs.iter().map(|pack| pack.key.to_string()));
        }
        let own = ids.iter().flat_map(|id| survey.under(&keys::data_of(id)));
        claimed.extend(own.map(|object| object.info.key.clone()));
        let claimed = Mutex::new(claimed);
        // A layer inherits faults in its parent's content, unless later writes replaced those documents.
        let inherits = flaws.iter().any(|flaw| flaw.is_in_content);
        let borrowed = if inherits { Borrowed::All } else { Borrowed::Unclaimed(&claimed) };
        flaws.extend(examine(&layers, borrowed).await?);
        Ok(flaws)
    }

    /// Merges the flaws of each pack into one, which lists every backup that uses the pack, examined or not.
    async fn add_dependent_layers(&self, survey: &Survey, found: Vec<Flaw>) -> Result<Vec<Flaw>> {
        let (mut flaws, mut places) = (Vec::<Flaw>::new(), BTreeMap::<String, usize>::new());
        for flaw in found {
            match places.get(&flaw.key.to_string()) {
                Some(&place) => flaws[place].backups.extend(flaw.backups),
                None => {
                    if matches!(flaw.key, Key::Pack { .. }) {
                        places.insert(flaw.key.to_string(), flaws.len());
                    }
                    flaws.push(flaw);
                }
            }
        }
        let owners: BTreeSet<_> =
            places.values().filter_map(|&place| flaws[place].key.owner().cloned()).collect();
        for id in survey.expected_backups() {
            if !owners.contains(&id) && !survey.timeline.needs_of(&id).any(|need| owners.contains(need)) {
                continue;
            }
            let packs = self.packs_of(&id).await.1;
            flaw_in(packs.as_ref().map_err(Error::clone))?;
            for pack in packs.unwrap_or_default() {
                if let Some(&place) = places.get(&pack.key.to_string()) {
                    flaws[place].backups.insert(id.clone());
                }
            }
        }
        Ok(flaws)
    }

    async fn examine_backup(
        &self,
        survey: &Survey,
        id: BackupId,
        borrowed: Borrowed<'_>,
        budget: Budget,
        inspector: Option<&dyn Inspector>,
        context: &Context,
    ) -> Result<Vec<Flaw>> {
        let id = &id;
        let mut flaws = Vec::new();
        let mut unread = survey.under(&keys::data_of(id)).to_vec();
        let mut take =
            |key: &Key| Some(unread.remove(unread.iter().position(|object| object.key == *key)?).info.bytes);
        let (manifest, packs) = self.packs_of(id).await;
        context.progress(0, take(&manifest).unwrap_or(0));
        // Without the manifest, any of the backup's objects may be needed.
        let needed_by = packs.is_err().then_some(id);
        flaws.extend(
            flaw_in(packs.as_ref().map_err(Error::clone))?.map(|error| Flaw::new(&manifest, error, Some(id))),
        );
        let inspecting = budget.part(1, 2);
        let inspection = match inspector.filter(|_| packs.is_ok() && matches!(borrowed, Borrowed::All)) {
            Some(inspector) => inspector.begin(id, inspecting.bytes()).await,
            None => Ok(None),
        };
        // The backup was deleted since its manifest was read.
        let inspection = inspection
            .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(None) } else { Err(error) })?;
        let _inspecting = inspection.is_some().then_some(inspecting);
        for pack in packs.unwrap_or_default() {
            let own_length = take(&pack.key);
            if let (None, Borrowed::Unclaimed(claimed)) = (own_length, borrowed)
                && !claimed.lock().unwrap_or_else(PoisonError::into_inner).insert(pack.key.to_string())
            {
                continue;
            }
            let checked = match survey.find(&pack.key).map(|object| object.info.bytes) {
                Some(length) => {
                    self.inspect_pack(&pack, length, budget.clone(), inspection.clone(), context).await
                }
                None => Err(missing(&pack.key)),
            };
            flaws.extend(
                flaw_in(checked)?
                    .map(|error| Flaw { frames: pack.frames, ..Flaw::new(&pack.key, error, Some(id)) }),
            );
        }
        if let Some(inspection) = inspection.filter(|_| flaws.is_empty()) {
            let findings = inspection.finish().await;
            let damage = flaw_in(findings.as_ref().map_err(Error::clone))?;
            let errors = findings.into_iter().flatten().map(Error::damaged).chain(damage);
            flaws.extend(
                errors.map(|error| Flaw { is_in_content: true, ..Flaw::new(&manifest, error, Some(id)) }),
            );
        }
        for object in unread {
            let error = self.examine_object(&object, &budget, context).await?;
            flaws.extend(error.map(|error| Flaw::new(&object.key, error, needed_by)));
        }
        Ok(flaws)
    }

    /// A backup's packs, and the last object that was read to find them: its outcome or its manifest.
    pub(super) async fn packs_of(&self, id: &BackupId) -> (Key, Result<Vec<Pack>>) {
        let outcome = Key::Outcome(id.clone());
        let key = match self.outcome(id).await.map(|outcome| outcome?.published) {
            Ok(Some(published)) => published.manifest_key(),
            Ok(None) => return (outcome.clone(), Err(missing(outcome))),
            Err(error) => return (outcome, Err(error)),
        };
        let packs = self.read(&key).await.and_then(|manifest| {
            Pack::all_of(&manifest.ok_or_else(|| missing(&key))?).map_err(|error| damage(&key, error))
        });
        (key, packs)
    }

    async fn examine_object(
        &self,
        object: &Listed,
        budget: &Budget,
        context: &Context,
    ) -> Result<Option<Error>> {
        if let Key::Pack { .. } = object.key {
            let pack = Pack { key: object.key.clone(), frames: Vec::new() };
            return flaw_in(self.examine_pack(&pack, object.info.bytes, budget.clone(), context).await);
        }
        let _memory = budget.reserve(object.info.bytes as usize).await;
        context.progress(0, object.info.bytes);
        flaw_in(self.read_checked(&object.key).await)
    }

    pub(super) async fn examine_pack(
        &self,
        pack: &Pack,
        length: u64,
        budget: Budget,
        context: &Context,
    ) -> Result<()> {
        self.inspect_pack(pack, length, budget, None, context).await
    }

    async fn inspect_pack(
        &self,
        pack: &Pack,
        length: u64,
        budget: Budget,
        inspection: Option<Arc<dyn Inspection>>,
        context: &Context,
    ) -> Result<()> {
        let mut parts = self.read_checked_pack(pack, length, budget, inspection).await?;
        while let Some(part) = parts.try_next().await? {
            context.progress(0, part.len() as u64);
        }
        Ok(())
    }
}

/// Separates damage to an object (`Some`) from a failure of the request (`Err`).
pub(super) fn flaw_in<T>(read: Result<T>) -> Result<Option<Error>> {
    match read {
        Ok(_) => Ok(None),
        Err(error) if error.kind() == ErrorKind::Damaged => Ok(Some(error)),
        Err(error) => Err(error),
    }
}
