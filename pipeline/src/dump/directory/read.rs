use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use tidemark_model::{Error, Namespace, Result, raw};

use super::{DOCUMENTS_SUFFIX, METADATA_SUFFIX, PRELUDE};
use crate::dump::input::{Codec, DAMAGE_HINT, Input, Item, Stream, cannot_read, is_well_formed};
use crate::dump::metadata::{Metadata, parse_json};
use crate::dump::names::{collection_of, stem_of};
use crate::dump::{Receiver, Slot, archive};

/// A definition fits one BSON document, and grows when it is written as JSON.
const METADATA_BYTES_MAX: usize = 2 * raw::DOCUMENT_BYTES_MAX;
const OPLOG: &str = "oplog.bson";
/// The start of the `._NAME` files that macOS puts beside each file on foreign disks and in tar files.
const APPLE_DOUBLE_MAGIC: [u8; 4] = [0x00, 0x05, 0x16, 0x07];

struct DumpFile {
    path: PathBuf,
    codec: Codec,
}

/// One folder's files, by their names without the suffix of compression, and its folders.
struct Listing {
    path: PathBuf,
    files: BTreeMap<String, DumpFile>,
    folders: Vec<PathBuf>,
}

/// Reads a whole dump, or one database's folder of it, and returns the version of its server.
pub fn read(path: &Path, receiver: &mut dyn Receiver) -> Result<Option<String>> {
    let mut top = Listing::of(path)?;
    let mut databases = top.folders.iter().map(|folder| Listing::of(folder)).collect::<Result<Vec<_>>>()?;
    databases.retain(Listing::holds_collections);
    let prelude = std::iter::once(&top).chain(&databases).find_map(|listing| listing.files.get(PRELUDE));
    let version = prelude.map(DumpFile::server_version).transpose()?.flatten();

    // In a database's folder, `oplog.bson` is a collection, and has its metadata.
    let is_collection = top.files.contains_key(&format!("oplog{METADATA_SUFFIX}"));
    let oplog = if is_collection { None } else { top.files.remove(OPLOG) };
    match (top.holds_collections(), databases.first()) {
        (false, Some(_)) => {}
        (true, None) if oplog.is_none() => databases.push(top),
        (false, None) => {
            let Some(file) = top.files.get("archive") else {
                return Err(Error::refused(format!("{} holds no dump", path.display())).with_hint(
                    "give the folder that `mongodump --out` wrote, or one database's folder in it",
                ));
            };
            return archive::read(file.open()?, &file.path.display().to_string(), receiver);
        }
        (true, _) => {
            return Err(Error::refused(format!(
                "{} holds collections as a database's folder does, and also databases or an oplog",
                path.display()
            ))
            .with_hint("move each collection's files into a folder named after its database"));
        }
    }

    let is_gzipped =
        databases.iter().flat_map(|listing| listing.files.values()).any(|file| file.codec == Codec::Gzip);
    let mut files = Vec::new();
    for database in databases {
        database.declare(receiver, &mut files)?;
    }
    if let Some(mut oplog) = oplog {
        // `--gzip` compresses the oplog and does not rename it. A plain one can begin with the same bytes.
        if oplog.codec == Codec::Plain && is_gzipped {
            oplog.codec = Codec::sniff(oplog.open()?).map_err(|error| oplog.unreadable(&error))?.0;
        }
        files.push((Slot::Oplog, oplog));
    }
    for (slot, file) in files.into_iter().filter(|(slot, _)| *slot != Slot::Skipped) {
        file.read_documents(slot, receiver)?;
    }
    Ok(version)
}

impl Listing {
    fn of(folder: &Path) -> Result<Self> {
        let entries = fs::read_dir(folder).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
        let mut listing = Self { path: folder.into(), files: BTreeMap::new(), folders: Vec::new() };
        for entry in entries.map_err(|error| cannot_read(folder.display(), &error))? {
            let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
            if path.is_dir() {
                // At the top of a disk of its own, which only root may look into.
                listing.folders.extend((name != "lost+found").then_some(path));
                continue;
            }
            if name.starts_with("._") && is_apple_double(&path) {
                continue;
            }
            let (name, codec) = match name.rsplit_once('.') {
                Some((rest, "gz")) => (rest.to_owned(), Codec::Gzip),
                Some((rest, "zst" | "zstd")) => (rest.to_owned(), Codec::Zstd),
                _ => (name, Codec::Plain),
            };
            let matters = is_of_collection(&name) || name == "archive";
            if let Some(other) = listing.files.insert(name, DumpFile { path: path.clone(), codec })
                && matters
            {
                return Err(Error::refused(format!(
                    "both {} and {} exist",
                    other.path.display(),
                    path.display()
                ))
                .with_hint("they may come from two dumps into one folder; remove the files of one"));
            }
        }
        listing.folders.sort();
        Ok(listing)
    }

    fn holds_collections(&self) -> bool {
        self.files.keys().any(|name| is_of_collection(name))
    }

    /// Declares each collection of this database, and adds its documents to `found`.
    fn declare(mut self, receiver: &mut dyn Receiver, found: &mut Vec<(Slot, DumpFile)>) -> Result<()> {
        let folder = match self.path.file_name() {
            Some(_) => self.path.clone(),
            None => self.path.canonicalize().map_err(|error| cannot_read(self.path.display(), &error))?,
        };
        let database = folder.file_name().unwrap_or_default().to_string_lossy();
        let definitions: Vec<_> =
            self.files.extract_if(.., |name, _| name.ends_with(METADATA_SUFFIX)).collect();
        for (file_name, file) in definitions {
            let stem = file_name.strip_suffix(METADATA_SUFFIX).unwrap_or_default();
            let metadata = Metadata::parse(&file.read_text()?).map_err(|error| file.damaged(error))?;
            // A folder that was renamed or edited by hand goes by its files' names, as in mongorestore.
            let collection = collection_of(stem).or_else(|| metadata.name.clone());
            let collection =
                collection.ok_or_else(|| file.damaged("it does not say the collection's name"))?;
            let namespace = Namespace::new(&*database, collection);
            let documents = [stem_of(namespace.buckets().collection()), stem.to_owned()]
                .iter()
                .find_map(|stem| self.files.remove(&format!("{stem}{DOCUMENTS_SUFFIX}")));
            let is_view = metadata.kind() == "view";
            let slot = receiver.collection(&namespace, Some(metadata))?;
            match documents {
                Some(documents) => found.push((slot, documents)),
                None if is_view || slot == Slot::Skipped => {}
                None => {
                    return Err(Error::damaged(format!(
                        "the documents of {namespace} are missing: {} has no {DOCUMENTS_SUFFIX} file beside it",
                        file.path.display()
                    ))
                    .with_hint(format!("{DAMAGE_HINT}; --exclude imports the rest")));
                }
            }
        }
        for (file_name, file) in self.files {
            let Some(stem) = file_name.strip_suffix(DOCUMENTS_SUFFIX) else { continue };
            let collection = collection_of(stem).ok_or_else(|| file.damaged("its metadata is missing"))?;
            found.push((receiver.collection(&Namespace::new(&*database, collection), None)?, file));
        }
        Ok(())
    }
}

fn is_of_collection(name: &str) -> bool {
    name.ends_with(DOCUMENTS_SUFFIX) || name.ends_with(METADATA_SUFFIX)
}

fn is_apple_double(path: &Path) -> bool {
    let mut start = [0; 4];
    File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == APPLE_DOUBLE_MAGIC
}

impl DumpFile {
    fn open(&self) -> Result<Stream<'static>> {
        let stream = File::open(&self.path).and_then(|file| self.codec.decode(Box::new(file)));
        stream.map_err(|error| self.unreadable(&error))
    }

    fn read_text(&self) -> Result<Vec<u8>> {
        let mut text = Vec::new();
        match self.open()?.take(METADATA_BYTES_MAX as u64 + 1).read_to_end(&mut text) {
            Ok(0..=METADATA_BYTES_MAX) => Ok(text),
            Ok(_) => Err(self.damaged(format!("it is longer than the limit of {METADATA_BYTES_MAX} bytes"))),
            Err(error) if error.raw_os_error().is_some() => Err(self.unreadable(&error)),
            Err(error) => Err(self.damaged(error)),
        }
    }

    fn server_version(&self) -> Result<Option<String>> {
        let prelude = parse_json(&self.read_text()?).map_err(|error| self.damaged(error))?;
        Ok(prelude["ServerVersion"].as_str().map(Into::into))
    }

    fn read_documents(&self, slot: Slot, receiver: &mut dyn Receiver) -> Result<()> {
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

    fn damaged(&self, what: impl std::fmt::Display) -> Error {
        Error::damaged(format!("{} is damaged: {what}", self.path.display())).with_hint(DAMAGE_HINT)
    }

    fn unreadable(&self, error: &std::io::Error) -> Error {
        cannot_read(self.path.display(), error)
    }
}
