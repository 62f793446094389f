//! Opening a repository, and creating one.

use std::sync::Arc;

use derive_setters::Setters;
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};
use tidemark_model::{Error, ErrorKind, Result};

use crate::format::cipher::{Secrets, random_key};
use crate::format::keys::{self, Key};
use crate::id::random_name;
use crate::repository::{missing, missing_key};
use crate::{Password, Repository, Store, background, open_store};

const VERSIONS_LIMIT: std::time::Duration = std::time::Duration::from_secs(5);

/// How to open a repository.
#[derive(Clone, Debug, Default, Setters)]
#[setters(prefix = "with_", strip_option)]
#[non_exhaustive]
pub struct OpenOptions {
    /// Create it if the place is empty.
    pub create: bool,
    /// Encrypts a new repository, and opens an encrypted one.
    pub password: Option<Password>,
    /// Refuse a repository that is not encrypted, and do not create one.
    pub require_encryption: bool,
    /// First bring back a marker or key file that was deleted in a store that keeps old versions.
    pub undelete_keys: bool,
}

/// The object that makes a place a repository.
#[derive(Serialize, Deserialize)]
pub(crate) struct Marker {
    pub id: String,
    encrypted: bool,
    created: jiff::Timestamp,
}

impl Repository {
    /// Opens the repository in a folder, or at a location such as `s3://bucket/prefix`.
    pub async fn open(location: &str, options: &OpenOptions) -> Result<Self> {
        Self::on_store(open_store(location).await?, options).await
    }

    pub async fn on_store(store: Arc<dyn Store>, options: &OpenOptions) -> Result<Self> {
        if options.require_encryption && options.password.is_none() {
            return Err(needs_password("encryption is required, and no password was given"));
        }
        let locked = Self::locked(store);
        if options.undelete_keys
            && let Err(error) = locked.undelete_keys().await
        {
            // Not fatal: the repository may be intact, or have a mirror.
            tracing::warn!(%error, "cannot look for deleted key files");
        }
        if let Some(marker) = locked.marker().await? {
            return locked.unlock(marker, options).await;
        }
        if !options.create {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("there is no repository at {}", locked.location()),
            )
            .with_hint("check --repo or TIDEMARK_REPO; the first `tidemark backup` creates one"));
        }
        locked.initialize(options).await
    }

    /// Asks the store for one small object, to see whether it answers.
    pub async fn ping(&self) -> Result<()> {
        self.store.read(&Key::Marker.to_string(), None).await.map(drop)
    }

    async fn undelete_keys(&self) -> Result<()> {
        // A place that was emptied on purpose stays empty.
        if self.store.list("").try_next().await?.is_none() {
            return Ok(());
        }
        let mut deleted = self.store.deleted(keys::PASSWORDS).await?;
        deleted.extend(self.store.deleted(&Key::Marker.to_string()).await?);
        let deleted: Vec<_> =
            deleted.into_iter().filter_map(|(key, content)| Some((Key::parse(&key)?, content))).collect();
        for (key, content) in &deleted {
            if let Key::Password(name) = key {
                let tombstone = Key::RemovedPassword(name.clone());
                if deleted.iter().any(|(other, _)| *other == tombstone) || self.exists(&tombstone).await? {
                    continue;
                }
            }
            if self.create_object(key, content.clone()).await? {
                tracing::warn!(
                    "{}/{key} had been deleted, and is back from its last version",
                    self.location()
                );
            }
        }
        Ok(())
    }

    /// Reads and writes only the objects that need no password.
    pub(crate) fn locked(store: Arc<dyn Store>) -> Self {
        Self {
            store,
            secrets: Arc::new(Secrets::plain("")),
            id: "".into(),
            key_file: None,
            created: false,
            written: Arc::default(),
        }
    }

    /// `None` if the place is empty, and so fit for a new repository.
    pub(crate) async fn marker(&self) -> Result<Option<Marker>> {
        if let Some(marker) = self.read(&Key::Marker).await? {
            return Ok(Some(marker));
        }
        // Creation writes the key file before the marker, so a key file alone still counts as empty.
        let mut others = self.store.list("").try_filter(|object| {
            std::future::ready(!matches!(Key::parse(&object.key), Some(Key::Password(_))))
        });
        let Some(other) = others.try_next().await? else {
            return self.require_no_hidden_marker().await.map(|()| None);
        };
        // Another process may have created the repository since the first look.
        match (self.read(&Key::Marker).await?, Key::parse(&other.key)) {
            (Some(marker), _) => Ok(Some(marker)),
            (None, Some(_)) => Err(missing_key(format!("the marker {}/{}", self.location(), Key::Marker))),
            (None, None) => Err(Error::refused(format!(
                "{} is not a repository, and holds other files, such as {:?}",
                self.location(),
                other.key
            ))
            .with_hint("give --repo an existing repository, or a new or empty folder or prefix")),
        }
    }

    /// Refuses to create a repository over one whose objects are all hidden by delete markers.
    async fn require_no_hidden_marker(&self) -> Result<()> {
        let marker = Key::Marker.to_string();
        // Not every login or store can list versions.
        let hidden = tokio::time::timeout(VERSIONS_LIMIT, self.store.deleted(&marker)).await;
        if !matches!(hidden, Ok(Ok(hidden)) if hidden.iter().any(|(key, _)| *key == marker)) {
            return Ok(());
        }
        Err(Error::refused(format!("the repository at {} was deleted, and its old versions are still there", self.location()))
            .with_hint("remove the delete markers under this prefix to bring it back, or give a new repository another prefix"))
    }

    async fn initialize(self, options: &OpenOptions) -> Result<Self> {
        let id = random_name();
        let secrets = match options.password {
            Some(_) => Secrets::encrypted(random_key()?),
            None => Secrets::plain(&id),
        };
        let mut new = Self { secrets: Arc::new(secrets), id: id.as_str().into(), created: true, ..self };
        if let Some(password) = &options.password {
            new.key_file = Some(new.write_key_file(password).await?.into());
        }
        let marker = Marker { id, encrypted: new.is_encrypted(), created: jiff::Timestamp::now() };
        if new.create(&Key::Marker, &marker).await? {
            background::spawn(new.clone().probe(marker));
            return Ok(new);
        }
        let winner: Marker = new.read(&Key::Marker).await?.ok_or_else(|| missing(Key::Marker))?;
        // A write whose reply was lost finds its own object when it is sent again.
        if winner.id == marker.id {
            return Ok(new);
        }
        if let Some(name) = &new.key_file {
            // If it stays, it is ignored: it names another repository.
            let _ = new.store.delete(&Key::Password(name.to_string()).to_string()).await;
        }
        Self::locked(new.store).unlock(winner, options).await
    }

    /// Some servers ignore the condition of a conditional write. Writing the marker again detects that.
    async fn probe(self, marker: Marker) {
        if matches!(self.create(&Key::Marker, &marker).await, Ok(true)) {
            tracing::warn!(
                "{} ignores conditional writes: do not cancel or prune while a backup is being published",
                self.location()
            );
        }
    }

    async fn unlock(mut self, marker: Marker, options: &OpenOptions) -> Result<Self> {
        self.id = marker.id.into();
        let location = self.location();
        let secrets = match (marker.encrypted, &options.password) {
            (true, Some(password)) => {
                let (name, master) = self.find_master_key(password).await?;
                self.key_file = Some(name.into());
                Secrets::encrypted(master)
            }
            (false, None) => Secrets::plain(&self.id),
            (true, None) => return Err(needs_password(format!("the repository {location} is encrypted"))),
            (false, Some(_)) => {
                return Err(Error::refused(format!(
                    "a password was given, but the repository {location} is not encrypted"
                ))
                .with_hint(
                    "unset TIDEMARK_PASSWORD and --password-file, or back up to a new repository to encrypt",
                ));
            }
        };
        Ok(Self { secrets: Arc::new(secrets), ..self })
    }
}

fn needs_password(message: impl std::fmt::Display) -> Error {
    Error::refused(message).with_hint("set TIDEMARK_PASSWORD, or give --password-file")
}
