//! Which files of a folder make which collections.

use std::fs::File;
use std::path::Path;

use tidemark_model::text::shell_word;
use tidemark_model::{Error, Namespace, Result};

use super::listing::{ARCHIVE, DumpFile, Listing, is_of_collection, plain_name};
use super::{DOCUMENTS_SUFFIX, METADATA_SUFFIX, PRELUDE};
use crate::input::{Codec, DAMAGE_HINT, cannot_read};
use crate::metadata::Metadata;
use crate::names::{collection_of, is_database, stem_of};
use crate::{Receiver, Slot, archive};

const OPLOG: &str = "oplog.bson";

/// Reads a whole dump, or one database's folder of it, and returns the version of its server.
pub fn read(path: &Path, receiver: &mut dyn Receiver) -> Result<Option<String>> {
    let mut top = Listing::of(path)?;
    let mut databases = Vec::new();
    for folder in std::mem::take(&mut top.folders) {
        match Listing::of(&folder)? {
            database if database.holds_collections() => databases.push(database),
            _ => top.folders.push(folder),
        }
    }
    let prelude = std::iter::once(&top).chain(&databases).find_map(|listing| listing.files.get(PRELUDE));
    let version = prelude.map(|file| file.server_version(receiver)).transpose()?.flatten();

    // In a database's folder, `oplog.bson` is a collection, and has its metadata.
    let is_collection = top.files.contains_key(&format!("oplog{METADATA_SUFFIX}"));
    let oplog = if is_collection { None } else { top.files.remove(OPLOG) };
    match (top.holds_collections(), databases.first()) {
        (false, Some(_)) => top.skip_rest(receiver),
        (true, None) if oplog.is_none() => databases.push(top),
        (false, None) => {
            let Some(file) = top.files.remove(ARCHIVE) else {
                return Err(Error::refused(format!("{} holds no dump", path.display())).with_hint(
                    "give the folder that `mongodump --out` wrote, or one database's folder in it",
                ));
            };
            top.skip_rest(receiver);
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
    read_documents(files, receiver)?;
    Ok(version)
}

/// Whether `path` is one of a collection's two files. An archive can have such a name too.
pub fn is_collection_file(path: &Path) -> bool {
    path.is_file()
        && is_of_collection(&plain_name(path).0)
        && File::open(path).is_ok_and(|file| !archive::is_archive(Box::new(file)))
}

/// Reads the collection that `path` is a file of. Its folder names the database, as in mongorestore.
pub fn read_collection(path: &Path, receiver: &mut dyn Receiver) -> Result<()> {
    let collection = |name: &str| {
        let stem = name.strip_suffix(DOCUMENTS_SUFFIX).or_else(|| name.strip_suffix(METADATA_SUFFIX))?;
        Some(Namespace::new("", stem).logical())
    };
    let name = plain_name(path).0;
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let database = Listing::of_some(folder, |other| collection(other) == collection(&name))?;
    if let (1, Some(file)) = (database.files.len(), database.files.get(&name)) {
        if name == OPLOG {
            return Err(Error::refused(format!("{} is a dump's oplog, and no collection", path.display()))
                .with_hint("give the folder that holds it"));
        }
        // An empty file could also be an archive that was never written.
        if path.metadata().is_ok_and(|file| file.len() == 0) {
            return Err(file.damaged("it is empty, and has no metadata beside it"));
        }
    }
    let mut files = Vec::new();
    database.declare(receiver, &mut files)?;
    read_documents(files, receiver)
}

fn read_documents(files: Vec<(Slot, DumpFile)>, receiver: &mut dyn Receiver) -> Result<()> {
    let mut wanted = files.into_iter().filter(|(slot, _)| *slot != Slot::Skipped);
    wanted.try_for_each(|(slot, file)| file.read_documents(slot, receiver))
}

impl Listing {
    /// Declares each collection of this database, and adds its documents to `found`.
    fn declare(mut self, receiver: &mut dyn Receiver, found: &mut Vec<(Slot, DumpFile)>) -> Result<()> {
        let folder = match self.path.file_name() {
            Some(_) => self.path.clone(),
            None => self.path.canonicalize().map_err(|error| cannot_read(self.path.display(), &error))?,
        };
        let database = folder.file_name().unwrap_or_default().to_string_lossy();
        if !is_database(&database) {
            let path = shell_word(&folder.to_string_lossy());
            return Err(Error::refused(format!(
                "a folder's name gives its database's, and {database:?} cannot be one"
            ))
            .with_hint(format!(
                "rename the folder to the database's name, as in `mv {path} DATABASE`, and import that"
            )));
        }
        let definitions: Vec<_> =
            self.files.extract_if(.., |name, _| name.ends_with(METADATA_SUFFIX)).collect();
        for (file_name, file) in definitions {
            let stem = file_name.strip_suffix(METADATA_SUFFIX).unwrap_or_default();
            let metadata =
                Metadata::parse(&file.read_text(receiver)?).map_err(|error| file.damaged(error))?;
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
        for (file_name, file) in self.files.extract_if(.., |name, _| name.ends_with(DOCUMENTS_SUFFIX)) {
            let stem = file_name.strip_suffix(DOCUMENTS_SUFFIX).unwrap_or_default();
            let collection = collection_of(stem).ok_or_else(|| file.damaged("its metadata is missing"))?;
            found.push((receiver.collection(&Namespace::new(&*database, collection), None)?, file));
        }
        self.skip_rest(receiver);
        Ok(())
    }
}
