//! Keys, and AES-256-GCM under them.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::hmac;
use tidemark_model::{Error, Result};
use zeroize::Zeroizing;

pub const TAG_BYTES: usize = 16;

pub type KeyBytes = Zeroizing<[u8; 32]>;

pub fn random_key() -> Result<KeyBytes> {
    let mut key = KeyBytes::default();
    aws_lc_rs::rand::fill(&mut *key).map_err(|_| Error::failed("the system gave no random numbers"))?;
    Ok(key)
}

/// What a repository's keys and hidden names derive from.
pub struct Secrets {
    root: hmac::Key,
    master: Option<KeyBytes>,
}

impl Secrets {
    pub fn plain(repository_id: &str) -> Self {
        Self { root: hmac::Key::new(hmac::HMAC_SHA256, repository_id.as_bytes()), master: None }
    }

    pub fn encrypted(master: KeyBytes) -> Self {
        Self { root: hmac::Key::new(hmac::HMAC_SHA256, &*master), master: Some(master) }
    }

    pub fn master(&self) -> Option<&KeyBytes> {
        self.master.as_ref()
    }

    /// The cipher of one pack writer or one object; `None` if the repository is not encrypted.
    pub fn cipher(&self, scope: &[u8]) -> Result<Option<Cipher>> {
        self.master.as_ref().map(|_| Cipher::new(self.derive(b"key\0", scope).as_ref())).transpose()
    }

    /// Stands for `name` in an object's key, where users' text must never appear.
    pub fn token(&self, name: &[u8]) -> String {
        hex::encode(&self.derive(b"name\0", name).as_ref()[..12])
    }

    fn derive(&self, purpose: &[u8], input: &[u8]) -> hmac::Tag {
        hmac::sign(&self.root, &[purpose, input].concat())
    }
}

/// One key. Each message under it has its own serial number, which is its nonce.
pub struct Cipher(LessSafeKey);

impl Cipher {
    pub fn new(key: &[u8]) -> Result<Self> {
        let key = UnboundKey::new(&AES_256_GCM, key).map_err(|_| Error::failed("cannot set up a cipher"))?;
        Ok(Self(LessSafeKey::new(key)))
    }

    /// Encrypts what follows the first `clear_bytes` in place, and appends a tag over all of it.
    pub fn seal(&self, serial: u64, message: &mut Vec<u8>, clear_bytes: usize) -> Result<()> {
        let (clear, secret) = message.split_at_mut(clear_bytes);
        let tag = self.0.seal_in_place_separate_tag(nonce(serial), Aad::from(clear), secret);
        message.extend_from_slice(tag.map_err(|_| Error::failed("cannot encrypt"))?.as_ref());
        Ok(())
    }

    /// Decrypts `sealed` in place and takes its tag off.
    pub fn open(&self, serial: u64, clear: &[u8], sealed: &mut Vec<u8>) -> Result<()> {
        let opened = self.0.open_in_place(nonce(serial), Aad::from(clear), sealed);
        let length = opened.map_err(|_| Error::damaged("it was altered, or belongs somewhere else"))?.len();
        sealed.truncate(length);
        Ok(())
    }
}

fn nonce(serial: u64) -> Nonce {
    let mut bytes = [0; NONCE_LEN];
    bytes[..8].copy_from_slice(&serial.to_le_bytes());
    Nonce::assume_unique_for_key(bytes)
}

/// Encrypts temporary files under a key that lives only in this value.
pub struct SpillKey(Cipher);

impl SpillKey {
    pub(crate) fn generate() -> Result<Self> {
        Cipher::new(&*random_key()?).map(Self)
    }

    /// Encrypts `block` in place, and makes it 16 bytes longer. No `serial` may be used twice.
    pub fn seal(&self, serial: u64, block: &mut Vec<u8>) -> Result<()> {
        self.0.seal(serial, block, 0)
    }

    /// Undoes [`seal`](Self::seal).
    pub fn open(&self, serial: u64, block: &mut Vec<u8>) -> Result<()> {
        self.0.open(serial, &[], block).map_err(|error| error.context("reading a temporary file"))
    }
}
