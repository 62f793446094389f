//! mongodump's folder: a folder for each database, and in it two files for each collection.

mod listing;
mod read;
mod write;

pub use read::{is_collection_file, read, read_collection};
pub use write::DirectoryWriter;

const DOCUMENTS_SUFFIX: &str = ".bson";
const METADATA_SUFFIX: &str = ".metadata.json";
const PRELUDE: &str = "prelude.json";
