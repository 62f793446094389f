//! Repairing damage, from a mirror or by rebuilding an object from others.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Instant;

use serde::Serialize;
use tidemark_model::{Break, Context, Error, ErrorKind, Result};

use super::checked_read::Pack;
use super::copy::not_a_mirror;
use super::examine::{Flaw, flaw_in};
use super::survey::Survey;
use super::verify::Problem;
use crate::format::keys::{self, Key};
use crate::format::object;
use crate::open::Marker;
use crate::outcome::{Outcome, Published};
use crate::passwords::KeyFile;
use crate::repository::{Stamp, if_found};
use crate::timeline::chain::{Chain, covers};
use crate::{Inspector, Manifest, OpenOptions, Repository, SegmentRef, Store};

/// Repairing an outcome can reveal a damaged manifest, and repairing that a damaged pack.
const ROUNDS_MAX: usize = 4;

/// What a repair did, and what it could not do.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct RepairReport {
    /// Whether the repository is sound now.
    pub ok: bool,
    /// The objects that were copied from the mirror, or made again from what others say.
    pub healed: Vec<String>,
    /// The damaged objects that nothing needs, and that were removed.
    pub discarded: Vec<String>,
    /// What is still damaged or missing.
    pub problems: Vec<Problem>,
}

impl Repository {
    /// Opens a repository whose marker or key file is damaged with those of its mirror.
    pub async fn on_damaged_store(
        store: Arc<dyn Store>,
        mirror: Arc<dyn Store>,
        options: &OpenOptions,
    ) -> Result<Self> {
        let mirror = Self::on_store(mirror, &OpenOptions { create: false, ..options.clone() }).await?;
        let repository = mirror.twin_on(store);
        if let Ok(Some(marker)) = repository.read::<Marker>(&Key::Marker).await {
            return if marker.id == mirror.id() {
                Ok(repository)
            } else {
                Err(not_a_mirror(mirror.location(), repository.location()))
            };
        }
        for object in repository.list(keys::PASSWORDS).await? {
            if matches!(repository.read::<KeyFile>(&object.key).await, Ok(Some(file)) if file.repository == mirror.id())
            {
                return Ok(repository);
            }
        }
        // Backup ids are random, so two repositories that share one are copies of each other.
        let ids = async |repository: &Self| -> Result<BTreeSet<_>> {
            let listed = repository.list(keys::CATALOG).await?.into_iter();
            Ok(listed
                .filter_map(|object| {
                    if let Key::Outcome(id) | Key::Tombstone(id) = object.key { Some(id) } else { None }
                })
                .collect())
        };
        match ids(&repository).await?.is_disjoint(&ids(&mirror).await?) {
            true => Err(not_a_mirror(mirror.location(), repository.location())),
            false => Ok(repository),
        }
    }

    /// Verifies everything, heals what it can, and reads that again.
    pub async fn repair(&self, mirror: Option<Arc<dyn Store>>, context: &Context) -> Result<RepairReport> {
        self.repair_with(mirror, None, context).await
    }

    /// As [`repair`](Self::repair), with the checks of [`verify_with`](Self::verify_with),
    /// whose result it replaces.
    pub async fn repair_with(
        &self,
        mirror: Option<Arc<dyn Store>>,
        inspector: Option<&dyn Inspector>,
        context: &Context,
    ) -> Result<RepairReport> {
        let started = Instant::now();
        let mut report = RepairReport::default();
        let mirror = match mirror {
            Some(store) => Some(self.mirror_on(store, false, context).await?),
            None => None,
        };
        let activity = self.begin_activity("repair", Vec::new()).await;
        let mut survey = self.survey().await?;
        let mut scope = survey.whole_scope();
        let backups = scope.backups.clone();
        for round in 1.. {
            let mut flaws = self.examine_with(&survey, &scope, inspector, context).await?;
            survey.add_holes(&mut flaws);
            let flawed: HashSet<_> = flaws.iter().map(|flaw| flaw.key.to_string()).collect();
            let done = report.healed.len() + report.discarded.len();
            if round <= ROUNDS_MAX && !flaws.is_empty() {
                context.phase("healing", 0);
                // The mirror has the same documents, so it cannot repair a flaw in the content.
                for flaw in flaws.iter().filter(|flaw| !flaw.is_in_content) {
                    self.heal(flaw, mirror.as_ref(), &survey, &flawed, &mut report, context).await?;
                }
            }
            if done == report.healed.len() + report.discarded.len() {
                report.problems = self.problems(&survey, flaws);
                break;
            }
            survey = self.survey().await?;
            scope = survey.whole_scope();
            scope.backups.retain(|id| flaws.iter().any(|flaw| flaw.backups.contains(id)));
            scope.others.retain(|object| {
                flawed.contains(&object.info.key) || report.healed.contains(&object.info.key)
            });
        }
        self.record_verified(&backups, &report.problems, started, context).await;
        activity.end().await;
        Ok(RepairReport { ok: report.problems.is_empty(), ..report })
    }

    async fn heal(
        &self,
        flaw: &Flaw,
        mirror: Option<&Self>,
        survey: &Survey,
        flawed: &HashSet<String>,
        report: &mut RepairReport,
        context: &Context,
    ) -> Result<()> {
        let key = &flaw.key;
        let fetched = match mirror {
            Some(mirror) => self.fetch_from(mirror, flaw, context).await?,
            None => false,
        };
        if fetched || self.remake(flaw, survey).await? {
            report.healed.push(key.to_string());
            return Ok(());
        }
        let is_spare = match key {
            Key::Segment { .. } => self.cover(key, mirror, flawed, &mut report.healed).await?,
            Key::Password(name) => survey.find(&Key::RemovedPassword(name.clone())).is_some(),
            Key::Marker => false,
            _ => flaw.backups.is_empty(),
        };
        if is_spare && survey.find(key).is_some() {
            self.store.delete(&key.to_string()).await?;
            report.discarded.push(key.to_string());
        }
        Ok(())
    }

    /// Replaces an object with the mirror's, if that has it sound.
    async fn fetch_from(&self, mirror: &Self, flaw: &Flaw, context: &Context) -> Result<bool> {
        let fetch = async {
            match &flaw.key {
                Key::Pack { backup, .. } => {
                    let listed = mirror.list(&keys::data_of(backup)).await?;
                    let Some(twin) = listed.into_iter().find(|object| object.key == flaw.key) else {
                        return Ok(false);
                    };
                    let pack = Pack { key: twin.key, frames: flaw.frames.clone() };
                    mirror
                        .send_pack(self, &pack, twin.info.bytes, &context.budget().part(3, 4), context)
                        .await?;
                }
                // In a mirror, "abandoned" only means that a copy was interrupted.
                Key::Outcome(id)
                    if mirror.outcome(id).await?.is_none_or(|outcome| outcome.published.is_none()) =>
                {
                    return Ok(false);
                }
                key if if_found(mirror.store.read(&key.to_string(), Some(0..1)).await)?.is_none() => {
                    return Ok(false);
                }
                key => self.replace_object(key, mirror.read_checked(key).await?).await?,
            }
            Ok::<_, Error>(true)
        };
        match fetch.await {
            Err(error) if error.kind() == ErrorKind::Damaged => {
                context.warn(format!("in the mirror too, {error}"));
                Ok(false)
            }
            fetched => fetched,
        }
    }

    /// Rebuilds an object from its key, or from its backup's manifest.
    async fn remake(&self, flaw: &Flaw, survey: &Survey) -> Result<bool> {
        let document = match &flaw.key {
            Key::Tombstone(_)
            | Key::Pin { .. }
            | Key::Trim { .. }
            | Key::Start { .. }
            | Key::SeenOplog { .. }
            | Key::Damaged { .. }
            | Key::RemovedPassword(_) => object::to_bson(&Stamp::now())?,
            Key::Break { at, .. } => {
                object::to_bson(&Break { at: *at, reason: "of a break whose record was lost".into() })?
            }
            Key::Outcome(id) if !flaw.backups.is_empty() => {
                let mut published = None;
                for object in survey.under(&keys::data_of(id)) {
                    if let Key::Manifest { name, .. } = &object.key
                        && let Ok(Some(manifest)) = self.read::<Manifest>(&object.key).await
                        && flaw_in(self.check_present(manifest.frames()).await)?.is_none()
                    {
                        published = Some(Published { manifest: name.clone(), summary: manifest.summary() });
                    }
                }
                if published.is_none() {
                    return Ok(false);
                }
                object::to_bson(&Outcome { published })?
            }
            _ => return Ok(false),
        };
        let content =
            object::encode_record(&flaw.key.to_string(), &document, self.secrets_for(&flaw.key).as_deref())?;
        self.replace_object(&flaw.key, content).await.map(|()| true)
    }

    /// Fetches the mirror's segments for the same span, which may be merged differently. Returns whether
    /// sound segments now hold all that the one at `key` should.
    async fn cover(
        &self,
        key: &Key,
        mirror: Option<&Self>,
        flawed: &HashSet<String>,
        healed: &mut Vec<String>,
    ) -> Result<bool> {
        let Key::Segment { group, set, span } = key else { return Ok(false) };
        let folder = crate::segments::Track { group: group.clone(), set: set.clone() }.folder();
        if let Some(mirror) = mirror {
            let here: HashSet<_> =
                self.list(&folder).await?.into_iter().map(|object| object.info.key).collect();
            for object in mirror.list(&folder).await? {
                let is_of_the_time = match &object.key {
                    Key::Segment { span: other, .. } => {
                        other.after.point < span.last.point && other.last.point > span.after.point
                    }
                    Key::Start { after, .. } => (span.after..=span.last).contains(after),
                    _ => false,
                };
                if is_of_the_time && !here.contains(&object.info.key) {
                    let content = mirror.read_checked(&object.key).await;
                    if flaw_in(content.as_ref().map_err(Error::clone))?.is_none() {
                        self.create_object(&object.key, content?).await?;
                        healed.push(object.info.key);
                    }
                }
            }
        }
        let listed = self.list(&folder).await?;
        let sound =
            listed.iter().filter(|object| !flawed.contains(&object.info.key)).filter_map(SegmentRef::of);
        Ok(Chain::new(sound.collect()).stretches.iter().any(|stretch| covers(stretch, span)))
    }
}
