//! Where temporary files go, and how they are protected.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Error, Result};

/// Encrypts the blocks of temporary files. No `serial` is sealed twice through one [`Scratch`].
pub trait Cipher: Send + Sync {
    fn seal(&self, serial: u64, block: &mut Vec<u8>) -> Result<()>;
    fn open(&self, serial: u64, block: &mut Vec<u8>) -> Result<()>;
}

/// A folder for temporary files. They have no names, so they go with the process however it ends.
#[derive(Clone)]
pub struct Scratch(Arc<Shared>);

struct Shared {
    folder: PathBuf,
    cipher: Option<Box<dyn Cipher>>,
    serials: AtomicU64,
}

impl Scratch {
    pub fn new(folder: &Path, cipher: Option<Box<dyn Cipher>>) -> Self {
        Self(Arc::new(Shared { folder: folder.to_owned(), cipher, serials: AtomicU64::new(0) }))
    }

    pub(super) fn create_file(&self) -> Result<File> {
        tempfile::tempfile_in(&self.0.folder).map_err(|error| self.failure(&error).with_source(error))
    }

    /// Returns the serial number that [`open`](Self::open) needs.
    pub(super) fn seal(&self, block: &mut Vec<u8>) -> Result<u64> {
        let serial = self.0.serials.fetch_add(1, Ordering::Relaxed);
        self.0.cipher.as_ref().map_or(Ok(()), |cipher| cipher.seal(serial, block)).map(|()| serial)
    }

    pub(super) fn open(&self, serial: u64, block: &mut Vec<u8>) -> Result<()> {
        self.0.cipher.as_ref().map_or(Ok(()), |cipher| cipher.open(serial, block))
    }

    pub(super) fn failure(&self, cause: &dyn std::fmt::Display) -> Error {
        Error::failed(format!("cannot use a temporary file in {}: {cause}", self.0.folder.display()))
            .with_hint(
                "give --temp-dir a folder with room for twice the oplog to be folded, or raise --memory",
            )
    }
}
