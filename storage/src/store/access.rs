//! Who may use the files of a repository in a folder.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, fchown};
use std::path::Path;

const PRIVATE_FILE: u32 = 0o600;
const PRIVATE_FOLDER: u32 = 0o700;
const SET_GROUP_ID: u32 = 0o2000;
const GROUP_RIGHTS: u32 = 0o070;
const GROUP_READ_WRITE: u32 = 0o060;

/// Taken from the repository folder's mode, so that every writer agrees and none needs a flag.
#[derive(Clone, Copy)]
pub enum Access {
    Owner,
    /// The folder has the setgid bit, and its group gets the same rights to all that is inside.
    Group {
        id: u32,
        rights: u32,
    },
}

impl Access {
    pub fn of(root: &Path) -> io::Result<Self> {
        let root = fs::metadata(root)?;
        let rights = root.mode() & GROUP_RIGHTS;
        let is_shared = root.mode() & SET_GROUP_ID != 0 && rights != 0;
        Ok(if is_shared { Self::Group { id: root.gid(), rights } } else { Self::Owner })
    }

    /// Makes `folder` and those above it that are missing.
    pub fn make_folder(self, folder: &Path) -> io::Result<()> {
        let missing: Vec<&Path> = folder.ancestors().take_while(|folder| !folder.is_dir()).collect();
        for folder in missing.into_iter().rev() {
            match (DirBuilder::new().mode(PRIVATE_FOLDER).create(folder), self) {
                (Ok(()), Self::Owner) => {}
                (Ok(()), Self::Group { id, rights }) => {
                    share(&File::open(folder)?, id, SET_GROUP_ID | PRIVATE_FOLDER | rights)?;
                }
                // Another writer made it. If it is a file, the next step says so.
                (Err(error), _) if error.kind() == io::ErrorKind::AlreadyExists => {}
                (Err(error), _) => return Err(error),
            }
        }
        Ok(())
    }

    /// Opens a new, private file to those who may use it.
    pub fn grant(self, file: &File) -> io::Result<()> {
        match self {
            Self::Owner => Ok(()),
            Self::Group { id, rights } => share(file, id, PRIVATE_FILE | rights & GROUP_READ_WRITE),
        }
    }
}

/// Sets the group before the mode, so that no other group ever has the rights.
fn share(file: &File, group: u32, mode: u32) -> io::Result<()> {
    fchown(file, None, Some(group))?;
    file.set_permissions(Permissions::from_mode(mode))
}
