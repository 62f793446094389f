//! Key files: the repository's master key, locked once under each password.

use std::sync::Arc;

use argon2::{Algorithm, Argon2, Params, Version};
use serde::{Deserialize, Serialize};
use tidemark_model::{Error, ErrorKind, Result};
use zeroize::Zeroizing;

use crate::format::cipher::{Cipher, KeyBytes};
use crate::format::keys::{self, Key};
use crate::id::random_name;
use crate::repository::damage;
use crate::repository::missing_key;
use crate::{Repository, workers};

const MEMORY_KIB: u32 = 19 << 10;
const PASSES: u32 = 2;
/// The most memory that a key file can make a reader use for key derivation.
const MEMORY_KIB_MAX: u32 = 1 << 20;
const PASSES_MAX: u32 = 64;
/// Well within what an environment variable can hold.
const PASSWORD_BYTES_MAX: usize = 64 << 10;

/// A password, or the content of a key file. It is wiped from memory, and never printed.
#[derive(Clone)]
pub struct Password(Arc<Zeroizing<Vec<u8>>>);

impl Password {
    /// A password that is to lock a repository must be UTF-8 text. A byte order mark before it and
    /// line ends after it are no part of it, since files gain and lose them.
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        Self(Arc::new(Zeroizing::new(bytes.into())))
    }

    /// The password as normalised text, which is the same from a file as from an environment variable.
    fn as_text(&self) -> Result<Self> {
        let text = str::from_utf8(&self.0).ok().filter(|text| !text.contains('\0')).ok_or_else(|| {
            Error::usage("the password is not UTF-8 text").with_hint(
                "save the file as UTF-8 (`>` in Windows PowerShell writes UTF-16); make a random key with `openssl rand -base64 32`",
            )
        })?;
        match text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']) {
            "" => Err(Error::usage("the password is empty")
                .with_hint("check TIDEMARK_PASSWORD or the password file; leave both out for no encryption")),
            text if text.len() > PASSWORD_BYTES_MAX => Err(Error::usage(format!(
                "the password is longer than the limit of {PASSWORD_BYTES_MAX} bytes"
            ))
            .with_hint("check that the password file is the right one")),
            text => Ok(Self::new(text)),
        }
    }
}

impl std::fmt::Debug for Password {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Password(..)")
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct KeyFile {
    pub repository: String,
    created: jiff::Timestamp,
    memory_kib: u32,
    passes: u32,
    salt: String,
    sealed_key: String,
}

impl KeyFile {
    async fn cipher(&self, password: &Password) -> Result<Cipher> {
        let params = Params::new(self.memory_kib, self.passes, 1, None)
            .ok()
            .filter(|_| self.memory_kib <= MEMORY_KIB_MAX && self.passes <= PASSES_MAX)
            .ok_or_else(|| Error::damaged("it asks for an impossible amount of work"))?;
        let password = password.clone();
        let salt = [&*self.salt, &self.repository].concat();
        workers::run(move || {
            let mut key = KeyBytes::default();
            Argon2::new(Algorithm::Argon2id, Version::V0x13, params)
                .hash_password_into(&password.0, salt.as_bytes(), &mut *key)
                .map_err(|error| Error::failed(format!("cannot derive a key from the password: {error}")))?;
            Cipher::new(&*key)
        })
        .await
    }

    /// The master key, or `None` if this file is for another password.
    async fn open(&self, password: &Password) -> Result<Option<KeyBytes>> {
        let mut key = Zeroizing::new(hex::decode(&self.sealed_key).map_err(Error::damaged)?);
        let opened = self.cipher(password).await?.open(0, &[], &mut key);
        Ok(opened.ok().and_then(|()| key[..].try_into().ok()).map(Zeroizing::new))
    }
}

/// One of the passwords that open a repository.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PasswordInfo {
    /// The name of its key file.
    pub id: String,
    /// When it was added, in RFC 3339.
    pub created: String,
    /// Whether the repository was opened with it.
    pub in_use: bool,
}

/// The key files that are in force.
#[derive(Default)]
struct KeyRing {
    files: Vec<(String, KeyFile)>,
    damage: Option<Error>,
}

impl Repository {
    /// Oldest first.
    pub async fn passwords(&self) -> Result<Vec<PasswordInfo>> {
        self.secrets.master().ok_or_else(|| self.not_encrypted())?;
        let mut files = self.key_ring().await?.files;
        files.sort_by_key(|(_, file)| file.created);
        let info = |(id, file): (String, KeyFile)| PasswordInfo {
            in_use: self.key_file.as_deref() == Some(&id),
            created: format!("{:.0}", file.created),
            id,
        };
        Ok(files.into_iter().map(info).collect())
    }

    /// Gives the password's id. One that opens the repository already is not added again.
    pub async fn add_password(&self, password: &Password) -> Result<String> {
        let password = &password.as_text()?;
        for (name, file) in self.key_ring().await?.files {
            if file.open(password).await?.is_some() {
                return Ok(name);
            }
        }
        self.write_key_file(password).await
    }

    /// Adds `password`, and then removes the one that the repository was opened with.
    pub async fn change_password(&self, password: &Password) -> Result<String> {
        let new = self.add_password(password).await?;
        let old = self.key_file.as_deref().unwrap_or_default();
        if new == old {
            return Err(Error::refused("the new password is the one in use").with_hint("give another"));
        }
        self.retire_key_file(old).await.map(|()| new)
    }

    pub async fn remove_password(&self, id: &str) -> Result<()> {
        let passwords = self.passwords().await?;
        if !self.list(keys::PASSWORDS).await?.iter().any(|object| object.key == Key::Password(id.into())) {
            // Never shown: it may be the password itself.
            return Err(Error::new(ErrorKind::NotFound, "no password has this id")
                .with_hint("`tidemark password list` shows the ids"));
        }
        // The one in use is the only one that somebody is known to have.
        if !passwords.iter().any(|password| password.in_use && password.id != id) {
            return Err(Error::refused("the password in use cannot be removed")
                .with_hint("open the repository with another password, or use `tidemark password change`"));
        }
        self.retire_key_file(id).await
    }

    /// The tombstone keeps a mirror from bringing the file back.
    async fn retire_key_file(&self, name: &str) -> Result<()> {
        self.stamp(&Key::RemovedPassword(name.into())).await?;
        self.store.delete(&Key::Password(name.into()).to_string()).await
    }

    /// Locks the master key under `password` too, and gives the new file's name.
    pub(crate) async fn write_key_file(&self, password: &Password) -> Result<String> {
        let master = self.secrets.master().ok_or_else(|| self.not_encrypted())?;
        let password = &password.as_text()?;
        let mut file = KeyFile {
            repository: self.id().into(),
            created: jiff::Timestamp::now(),
            memory_kib: MEMORY_KIB,
            passes: PASSES,
            salt: random_name(),
            sealed_key: String::new(),
        };
        let mut key = Zeroizing::new(master.to_vec());
        file.cipher(password).await?.seal(0, &mut key, 0)?;
        file.sealed_key = hex::encode(&*key);
        let name = file.salt[..16].to_owned();
        self.create(&Key::Password(name.clone()), &file).await?;
        Ok(name)
    }

    /// The name of the key file that `password` opens, and the key in it.
    pub(crate) async fn find_master_key(&self, password: &Password) -> Result<(String, KeyBytes)> {
        let ring = self.key_ring().await?;
        // The format lets a key file be locked under any bytes, so the exact ones are tried too.
        let text = password.as_text().ok().filter(|text| text.0 != password.0);
        for password in std::iter::once(password).chain(&text) {
            for (name, file) in &ring.files {
                let opened = file.open(password).await;
                if let Some(master) = opened.map_err(|error| damage(Key::Password(name.clone()), error))? {
                    return Ok((name.clone(), master));
                }
            }
        }
        Err(match ring.damage {
            Some(damage) => damage,
            None if ring.files.is_empty() => missing_key(format!("every key file of {}", self.location())),
            None => Error::refused(format!("wrong password for the repository {}", self.location()))
                .with_hint("check TIDEMARK_PASSWORD or --password-file, and that the file is saved as UTF-8; if its key file was deleted, run `tidemark repair`"),
        })
    }

    async fn key_ring(&self) -> Result<KeyRing> {
        let listed = self.list(keys::PASSWORDS).await?;
        let mut ring = KeyRing::default();
        for object in &listed {
            let Key::Password(name) = &object.key else { continue };
            if listed.iter().any(|other| other.key == Key::RemovedPassword(name.clone())) {
                continue;
            }
            match self.read::<KeyFile>(&object.key).await {
                Ok(Some(file)) if file.repository == self.id() => ring.files.push((name.clone(), file)),
                Ok(_) => (),
                Err(error) if error.kind() == ErrorKind::Damaged => ring.damage = Some(error),
                Err(error) => return Err(error),
            }
        }
        Ok(ring)
    }

    fn not_encrypted(&self) -> Error {
        Error::refused(format!("the repository {} is not encrypted", self.location())).with_hint(
            "encryption is chosen when a repository is created: back up to a new one with a password",
        )
    }
}
