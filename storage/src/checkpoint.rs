//! What unfinished backups and restores have saved of their progress, so that they can be continued.

use std::collections::BTreeSet;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use tidemark_model::{ErrorKind, Result};

use crate::format::keys::{self, Key};
use crate::format::object;
use crate::format::slot::Slot;
use crate::repository::each;
use crate::{BackupId, Repository, background};

#[derive(Serialize, Deserialize)]
struct Checkpoint<T> {
    name: String,
    value: T,
}

impl Repository {
    /// Saves `value`, as BSON, in place of any earlier checkpoint of that name.
    pub async fn save_checkpoint(&self, id: &BackupId, name: &str, value: &impl Serialize) -> Result<()> {
        self.save(self.slot(Some(id), name), object::to_bson(&Checkpoint { name: name.into(), value })?).await
    }

    /// The newest checkpoint of that name.
    pub async fn checkpoint<T: DeserializeOwned>(&self, id: &BackupId, name: &str) -> Result<Option<T>> {
        Ok(self.load(self.slot(Some(id), name)).await?.map(|checkpoint| checkpoint.value))
    }

    /// The names of a backup's checkpoints, sorted.
    pub async fn checkpoint_names(&self, id: &BackupId) -> Result<Vec<String>> {
        let listed = self.list(&keys::checkpoints_of(id)).await?;
        let slots: BTreeSet<_> =
            listed.into_iter().filter_map(|object| Some(Slot::of(object.key)?.0)).collect();
        let read = each(slots.into_iter().collect(), |slot| self.load::<IgnoredAny>(slot)).await?;
        let names: BTreeSet<_> = read.into_iter().flatten().map(|checkpoint| checkpoint.name).collect();
        Ok(names.into_iter().collect())
    }

    /// The backups that have a checkpoint and are neither published nor given up, oldest first.
    pub async fn unfinished(&self) -> Result<Vec<BackupId>> {
        let listed = self.list(keys::CHECKPOINTS).await?;
        let ids: BTreeSet<_> = listed.iter().filter_map(|object| object.key.owner().cloned()).collect();
        let open = each(ids.into_iter().collect(), |id: BackupId| async move {
            let (outcome, tombstone) = (Key::Outcome(id.clone()), Key::Tombstone(id.clone()));
            let ended = tokio::try_join!(self.exists(&outcome), self.exists(&tombstone))?;
            Ok((ended == (false, false)).then_some(id))
        });
        Ok(open.await?.into_iter().flatten().collect())
    }

    /// As [`save_checkpoint`](Self::save_checkpoint), for the restore that `name` stands for.
    pub async fn save_restore_record(&self, name: &str, value: &impl Serialize) -> Result<()> {
        self.save(self.slot(None, name), object::to_bson(&Checkpoint { name: name.into(), value })?).await
    }

    pub async fn restore_record<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        Ok(self.load(self.slot(None, name)).await?.map(|checkpoint| checkpoint.value))
    }

    /// Saves `value` as version `serial` of a record, unless that exists. Of several callers, one gets true.
    pub async fn claim_restore_record(
        &self,
        name: &str,
        serial: u64,
        value: &impl Serialize,
    ) -> Result<bool> {
        self.create(&self.slot(None, name).key(serial), &Checkpoint { name: name.into(), value }).await
    }

    /// A masking key, derived from `salt` and the repository's secret.
    pub fn pseudonym_key(&self, salt: &str) -> Vec<u8> {
        let half = |number: u8| self.secrets.token(format!("pseudonyms {number} {salt}").as_bytes());
        (half(0) + &half(1)).into_bytes()
    }

    /// The backups that unfinished restores would go on from.
    pub(crate) async fn resumable_backups(&self) -> Result<BTreeSet<BackupId>> {
        #[derive(Deserialize)]
        struct Restoring {
            backup: Option<BackupId>,
        }
        Ok(self
            .restore_records::<Restoring>()
            .await?
            .into_iter()
            .filter_map(|record| record.backup)
            .collect())
    }

    /// The newest version of each record, without the damaged ones.
    pub(crate) async fn restore_records<T: DeserializeOwned + Send>(&self) -> Result<Vec<T>> {
        let listed = self.list(keys::RESTORES).await?;
        let slots: BTreeSet<_> =
            listed.into_iter().filter_map(|object| Some(Slot::of(object.key)?.0)).collect();
        let read = each(slots.into_iter().collect(), |slot| async move {
            match self.load::<T>(slot).await {
                Err(error) if error.kind() == ErrorKind::Damaged => Ok(None),
                read => read,
            }
        });
        Ok(read.await?.into_iter().flatten().map(|record| record.value).collect())
    }

    pub async fn remove_restore_record(&self, name: &str) -> Result<()> {
        let slot = self.slot(None, name);
        self.written().checkpoints.remove(&slot);
        // The newest is deleted last, so that an older version never becomes the current one.
        for serial in self.serials(&slot).await? {
            self.store.delete(&slot.key(serial).to_string()).await?;
        }
        Ok(())
    }

    fn slot(&self, backup: Option<&BackupId>, name: &str) -> Slot {
        Slot { backup: backup.cloned(), token: self.secrets.token(name.as_bytes()) }
    }

    async fn save(&self, slot: Slot, document: Vec<u8>) -> Result<()> {
        let previous = self.written().checkpoints.get(&slot).copied();
        let now = jiff::Timestamp::now().as_microsecond().unsigned_abs();
        let mut serial = now.max(previous.map_or(0, |serial| serial.saturating_add(1)));
        while !self.create_document(&slot.key(serial), document.clone()).await? {
            serial = serial.wrapping_add(1);
        }
        if let Some(previous) = previous.map(|serial| slot.key(serial)) {
            let repository = self.clone();
            background::spawn(async move { repository.tidy(vec![previous]).await });
        }
        self.written().checkpoints.insert(slot, serial);
        Ok(())
    }

    async fn load<T: DeserializeOwned>(&self, slot: Slot) -> Result<Option<Checkpoint<T>>> {
        let mut tried = None;
        // A checkpoint that is gone was replaced after the listing, so list again.
        while let Some(serial) = self.serials(&slot).await?.pop_last().filter(|&newest| Some(newest) != tried)
        {
            if let Some(found) = self.read(&slot.key(serial)).await? {
                // So the next save gets a higher serial, even if this one's writer had a
                // clock that ran ahead.
                self.written().checkpoints.entry(slot).or_insert(serial);
                return Ok(Some(found));
            }
            tried = Some(serial);
        }
        Ok(None)
    }

    async fn serials(&self, slot: &Slot) -> Result<BTreeSet<u64>> {
        let folder = slot.backup.as_ref().map_or(keys::RESTORES.into(), keys::checkpoints_of);
        let versions = self.list(&folder).await?.into_iter().filter_map(|object| Slot::of(object.key));
        Ok(versions.filter(|(other, _)| other == slot).map(|(_, serial)| serial).collect())
    }
}
