//! How far a restore has come, kept in the repository for `--resume`.
//!
//! The role `restore` cannot read the target, so the record has to be here: each collection's UUID
//! is saved before its first insert, and a position only once a majority holds all before it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};
use tidemark_model::{CollectionId, Context, Error, Namespace, Point, Result};
use tidemark_storage::{BackupId, Repository};
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128};

use super::RestoreOptions;
use super::tuning::journal_interval;

/// Part of the key, so that a run never reads a record in another format.
const VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Record {
    pub backup: BackupId,
    pub point: Option<Point>,
    /// The salt of the restore's pseudonyms.
    #[serde(default)]
    pub salt: String,
    pub collections: Vec<JournalEntry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct JournalEntry {
    pub namespace: Namespace,
    /// The UUID on the target.
    pub id: CollectionId,
    pub stage: Stage,
    pub position: Position,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Stage {
    Loading,
    /// Building an index again costs nothing, so no later stage is recorded.
    #[serde(alias = "finished")]
    Indexing,
}

/// The first documents of a collection. The checksum shows that a later run skips the same ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Position {
    pub documents: u64,
    pub bytes: u64,
    checksum: i64,
}

impl Position {
    /// Past the last document.
    pub const END: Self = Self { documents: u64::MAX, bytes: 0, checksum: 0 };

    pub fn advance(&mut self, document: &[u8]) {
        self.documents += 1;
        self.bytes += document.len() as u64;
        self.checksum = xxh3_64_with_seed(document, self.checksum as u64) as i64;
    }
}

/// A key shared by all restores of the same documents, under the same names, into one deployment.
pub(super) fn key(deployment_id: &str, options: &RestoreOptions) -> Result<String> {
    let RestoreOptions { selection, renames, query, no_expiry, .. } = options;
    let identity = serde_json::to_vec(&(VERSION, deployment_id, selection, renames, query, no_expiry));
    let mut identity = identity.map_err(Error::failed)?;
    if !options.masking.is_empty() {
        identity.extend(options.masking.fingerprint()?.bytes());
    }
    Ok(format!("{:032x}", xxh3_128(&identity)))
}

pub(super) struct Journal {
    repository: Repository,
    /// `None` for a restore that cannot be resumed, which saves nothing.
    key: Option<String>,
    backup: BackupId,
    point: Option<Point>,
    salt: String,
    entries: Mutex<BTreeMap<Namespace, JournalEntry>>,
    /// Held while saving, so that an older record never lands after a newer one.
    saving: tokio::sync::Mutex<()>,
    is_saved: AtomicBool,
    has_failed: AtomicBool,
    context: Context,
}

impl Journal {
    pub fn new(repository: &Repository, key: Option<String>, record: Record, context: &Context) -> Self {
        Self {
            repository: repository.clone(),
            key,
            backup: record.backup,
            point: record.point,
            salt: record.salt,
            entries: Mutex::new(
                record.collections.into_iter().map(|entry| (entry.namespace.clone(), entry)).collect(),
            ),
            saving: tokio::sync::Mutex::default(),
            is_saved: AtomicBool::new(false),
            has_failed: AtomicBool::new(false),
            context: context.clone(),
        }
    }

    fn entries(&self) -> MutexGuard<'_, BTreeMap<Namespace, JournalEntry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, namespace: Namespace, id: CollectionId) {
        self.entries().insert(
            namespace.clone(),
            JournalEntry { namespace, id, stage: Stage::Loading, position: Position::default() },
        );
    }

    pub fn id_of(&self, namespace: &Namespace) -> Option<CollectionId> {
        self.entries().get(namespace).map(|entry| entry.id)
    }

    pub fn update(&self, namespace: &Namespace, change: impl FnOnce(&mut JournalEntry)) {
        self.entries().get_mut(namespace).map(change);
    }

    pub fn record(&self) -> Record {
        let collections = self.entries().values().cloned().collect();
        Record { backup: self.backup.clone(), point: self.point, salt: self.salt.clone(), collections }
    }

    /// Whether `--resume` will find a record.
    pub fn is_saved(&self) -> bool {
        self.is_saved.load(Ordering::Relaxed)
    }

    /// A failure only warns: a restore must work with read-only credentials.
    pub async fn save(&self) {
        let Some(key) = &self.key else { return };
        let _turn = self.saving.lock().await;
        if self.has_failed.load(Ordering::Relaxed) && !self.is_saved() {
            return;
        }
        match self.repository.save_restore_record(key, &self.record()).await {
            Ok(()) => self.is_saved.store(true, Ordering::Relaxed),
            Err(error) if !self.has_failed.swap(true, Ordering::Relaxed) => {
                self.context.warn(format!(
                    "the restore goes on, but its progress cannot be saved for --resume: {error}"
                ));
            }
            Err(_) => {}
        }
    }

    pub async fn save_regularly(&self) -> std::convert::Infallible {
        loop {
            let collections = self.entries().len();
            tokio::time::sleep(journal_interval(collections)).await;
            self.save().await;
        }
    }

    pub async fn remove(&self) {
        if let Some(key) = self.key.as_ref().filter(|_| self.is_saved())
            && let Err(error) = self.repository.remove_restore_record(key).await
        {
            tracing::debug!(%error, "the record of the finished restore stays");
        }
    }
}
