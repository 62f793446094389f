//! The files in one folder of a dump.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use tidemark_model::{Error, Result};

use super::{DOCUMENTS_SUFFIX, METADATA_SUFFIX, PRELUDE};
use crate::input::{Codec, DAMAGE_HINT, Input, Item, Stream, cannot_read, is_well_formed};
use crate::metadata::{TextLimit, parse_json};
use crate::{Receiver, Slot};

/// What `mongodump --archive=FOLDER` names its file.
pub const ARCHIVE: &str = "archive";
/// The start of the `._NAME` files that macOS puts beside each file on foreign disks and in tar files.
const APPLE_DOUBLE_MAGIC: [u8; 4] = [0x00, 0x05, 0x16, 0x07];

pub struct DumpFile {
    pub path: PathBuf,
    pub codec: Codec,
}

pub struct Listing {
    pub path: PathBuf,
    /// The files that a dump can have, by their [`plain_name`].
    pub files: BTreeMap<String, DumpFile>,
    pub folders: Vec<PathBuf>,
    other_files: Vec<PathBuf>,
}

impl Listing {
    pub fn of(folder: &Path) -> Result<Self> {
        // `lost+found` is at the root of a mounted disk, and only root may read it.
        Self::of_some(folder, |name| name != "lost+found")
    }

    pub fn of_some(folder: &Path, is_wanted: impl Fn(&str) -> bool) -> Result<Self> {
        let entries = fs::read_dir(folder).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
        let entries = entries.map_err(|error| cannot_read(folder.display(), &error))?;
        let mut paths: Vec<PathBuf> = entries.iter().map(fs::DirEntry::path).collect();
        paths.sort();
        let mut listing = Self {
            path: folder.into(),
            files: BTreeMap::new(),
            folders: Vec::new(),
            other_files: Vec::new(),
        };
        for path in paths {
            let (name, codec) = plain_name(&path);
            if !is_wanted(&name) {
                continue;
            }
            let is_of_dump = is_of_collection(&name) || name == ARCHIVE || name == PRELUDE;
            if path.is_dir() {
                listing.folders.push(path);
            } else if !is_of_dump || (name.starts_with("._") && is_apple_double(&path)) {
                listing.other_files.push(path);
            } else if let Some(other) =
                listing.files.insert(name.clone(), DumpFile { path: path.clone(), codec })
                && name != PRELUDE
            {
                return Err(Error::refused(format!(
                    "both {} and {} exist",
                    other.path.display(),
                    path.display()
                ))
                .with_hint("they may come from two dumps into one folder; remove the files of one"));
            }
        }
        Ok(listing)
    }

    pub fn holds_collections(&self) -> bool {
        self.files.keys().any(|name| is_of_collection(name))
    }

    /// Reports every file that is still in the listing as skipped.
    pub fn skip_rest(self, receiver: &mut dyn Receiver) {
        let files = self.files.into_iter().filter(|(name, _)| name != PRELUDE).map(|(_, file)| file.path);
        files.chain(self.other_files).chain(self.folders).for_each(|path| receiver.skipped(&path));
    }
}

/// A file's name with its extension in lower case and without that of its compression.
pub fn plain_name(path: &Path) -> (String, Codec) {
    let mut name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let mut strip = |suffix: &str| {
        let ends_in_it = name.to_ascii_lowercase().ends_with(suffix);
        if ends_in_it {
            name.truncate(name.len() - suffix.len());
        }
        ends_in_it
    };
    let codecs = [(".gz", Codec::Gzip), (".zst", Codec::Zstd), (".zstd", Codec::Zstd)];
    let codec = codecs.into_iter().find(|(suffix, _)| strip(suffix)).map_or(Codec::Plain, |(_, codec)| codec);
    let extension = [DOCUMENTS_SUFFIX, METADATA_SUFFIX, ".json"].into_iter().find(|suffix| strip(suffix));
    (name + extension.unwrap_or_default(), codec)
}

pub fn is_of_collection(name: &str) -> bool {
    name.ends_with(DOCUMENTS_SUFFIX) || name.ends_with(METADATA_SUFFIX)
}

fn is_apple_double(path: &Path) -> bool {
    let mut start = [0; 4];
    File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == APPLE_DOUBLE_MAGIC
}

impl DumpFile {
    pub fn open(&self) -> Result<Stream<'static>> {
        let stream = File::open(&self.path).and_then(|file| self.codec.decode(Box::new(file)));
        stream.map_err(|error| self.unreadable(&error))
    }

    pub fn read_text(&self, receiver: &dyn Receiver) -> Result<Vec<u8>> {
        let limit = TextLimit::within(receiver.memory_bytes());
        let mut text = Vec::new();
        match self.open()?.take(limit.0 as u64 + 1).read_to_end(&mut text) {
            Ok(_) => limit.check(&text, self.path.display()).map(|()| text),
            Err(error) if error.raw_os_error().is_some() => Err(self.unreadable(&error)),
            Err(error) => Err(self.damaged(error)),
        }
    }

    pub fn server_version(&self, receiver: &dyn Receiver) -> Result<Option<String>> {
        let prelude = parse_json(&self.read_text(receiver)?).map_err(|error| self.damaged(error))?;
        Ok(prelude["ServerVersion"].as_str().map(Into::into))
    }

    pub fn read_documents(&self, slot: Slot, receiver: &mut dyn Receiver) -> Result<()> {
        let mut input = Input::new(self.open()?, self.path.display(), self.codec != Codec::Plain);
        loop {
            match input.item()? {
                Item::Document(document) if is_well_formed(document, 0) => {
                    receiver.document(slot, document)?
                }
                Item::End => return receiver.end(slot),
                _ => return Err(input.damaged("a document is malformed")),
            }
        }
    }

    pub fn damaged(&self, what: impl std::fmt::Display) -> Error {
        Error::damaged(format!("{} is damaged: {what}", self.path.display())).with_hint(DAMAGE_HINT)
    }

    pub fn unreadable(&self, error: &std::io::Error) -> Error {
        cannot_read(self.path.display(), error)
    }
}
