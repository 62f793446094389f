//! The keys of checkpoints.

use super::keys::Key;
use crate::BackupId;

/// A place for a value that changes. Objects never do, so each version has a higher serial.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Slot {
    /// `None` for a restore.
    pub backup: Option<BackupId>,
    pub token: String,
}

impl Slot {
    pub fn of(key: Key) -> Option<(Self, u64)> {
        match key {
            Key::Checkpoint { backup, name, serial } => {
                Some((Self { backup: Some(backup), token: name }, serial))
            }
            Key::Restore { name, serial } => Some((Self { backup: None, token: name }, serial)),
            _ => None,
        }
    }

    pub fn key(&self, serial: u64) -> Key {
        match self.backup.clone() {
            Some(backup) => Key::Checkpoint { backup, name: self.token.clone(), serial },
            None => Key::Restore { name: self.token.clone(), serial },
        }
    }
}
