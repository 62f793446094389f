//! How a backup ends. One key, created only if absent, says "published" or "abandoned".

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use tidemark_model::{Error, ErrorKind, Result};

use crate::format::keys::{self, Key};
use crate::id::random_name;
use crate::repository::{Listed, missing};
use crate::{BackupId, BackupSummary, Manifest, Repository, background};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Outcome {
    /// `None` if the backup was abandoned.
    pub published: Option<Published>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Published {
    /// Each publisher writes a manifest of its own, and the winner's counts.
    pub manifest: String,
    pub summary: BackupSummary,
}

impl Published {
    pub fn manifest_key(&self) -> Key {
        Key::Manifest { backup: self.summary.id.clone(), name: self.manifest.clone() }
    }
}

impl Repository {
    /// Makes the backup exist, and removes its checkpoints. Its frames must have been flushed.
    ///
    /// It is [`ErrorKind::Refused`] if the backup was abandoned or deleted, and
    /// [`ErrorKind::AlreadyExists`] if another call published it.
    pub async fn publish(&self, manifest: &Manifest) -> Result<()> {
        let id = &manifest.id;
        let (data, checkpoints) = (keys::data_of(id), keys::checkpoints_of(id));
        let borrowed = manifest.frames().find(|frame| !frame.pack.starts_with(&data));
        if let Some(frame) = borrowed.filter(|_| manifest.layer.is_none()) {
            return Err(Error::failed(format!("backup {id} names a frame of another, in {}", frame.pack)));
        }
        let (decided, checkpoints, data, ()) = tokio::join!(
            self.decide(manifest),
            self.list(&checkpoints),
            self.list(&data),
            self.refresh_index()
        );
        decided?;
        self.written().checkpoints.retain(|slot, _| slot.backup.as_ref() != Some(id));
        // A run that was cut off and resumed leaves packs that no frame of the manifest is in.
        let named: HashSet<&str> = manifest.frames().map(|frame| &*frame.pack).collect();
        let is_spare =
            |object: &Listed| matches!(object.key, Key::Pack { .. }) && !named.contains(&*object.info.key);
        let spare = data.into_iter().flatten().filter(is_spare);
        let useless = checkpoints.into_iter().flatten().chain(spare).map(|object| object.key).collect();
        let summary = manifest.summary();
        tokio::join!(self.tidy(useless), self.note_backup(&summary));
        Ok(())
    }

    async fn decide(&self, manifest: &Manifest) -> Result<()> {
        let id = &manifest.id;
        let ours = Published { manifest: random_name(), summary: manifest.summary() };
        let manifest_key = ours.manifest_key();
        let tombstone = Key::Tombstone(id.clone());
        let present = self.check_present(manifest.frames());
        let (written, present, deleted) =
            tokio::join!(self.create(&manifest_key, manifest), present, self.exists(&tombstone));
        let given_up = || {
            Error::refused(format!("backup {id} was cancelled, pruned or deleted before it was finished"))
                .with_hint("take a new backup")
        };
        if deleted? {
            return Err(given_up());
        }
        written?;
        let outcome = Outcome { published: Some(ours) };
        if present.is_ok() && self.create(&Key::Outcome(id.clone()), &outcome).await? {
            return Ok(());
        }
        match self.outcome(id).await? {
            // A write whose reply was lost finds its own object when it is sent again.
            Some(Outcome { published: Some(winner) }) if winner.manifest_key() == manifest_key => Ok(()),
            Some(Outcome { published: Some(_) }) => {
                let repository = self.clone();
                background::spawn(async move { repository.tidy(vec![manifest_key]).await });
                Err(Error::new(ErrorKind::AlreadyExists, format!("backup {id} is published already")))
            }
            Some(Outcome { published: None }) => Err(given_up()),
            None => {
                // A manifest left without an outcome would look like damage.
                self.tidy(vec![manifest_key]).await;
                present.and(Err(given_up()))
            }
        }
    }

    /// Ensures that the backup is never published, or returns `false` if it already is.
    pub async fn abandon(&self, id: &BackupId) -> Result<bool> {
        if self.create(&Key::Outcome(id.clone()), &Outcome { published: None }).await? {
            return Ok(true);
        }
        Ok(self.outcome(id).await?.is_some_and(|outcome| outcome.published.is_none()))
    }

    /// The manifest of a published backup. Any other is [`ErrorKind::NotFound`].
    pub async fn manifest(&self, id: &BackupId) -> Result<Manifest> {
        let tombstone = Key::Tombstone(id.clone());
        let (outcome, deleted) = tokio::try_join!(self.outcome(id), self.exists(&tombstone))?;
        let published = outcome.and_then(|outcome| outcome.published).filter(|_| !deleted);
        let key = published.ok_or_else(|| no_backup(id, deleted))?.manifest_key();
        self.read(&key).await?.ok_or_else(|| missing(key))
    }

    pub(crate) async fn outcome(&self, id: &BackupId) -> Result<Option<Outcome>> {
        self.read(&Key::Outcome(id.clone())).await
    }
}

pub(crate) fn no_backup(id: &BackupId, deleted: bool) -> Error {
    let message =
        if deleted { format!("backup {id} was deleted") } else { format!("there is no backup {id}") };
    Error::new(ErrorKind::NotFound, message).with_hint("`tidemark list` shows the backups")
}
