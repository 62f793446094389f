//! The file that gets each conflict, with all three versions of its document.

use std::fs::{File, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use serde_json::json;
use tidemark_model::json::JsonWriter;
use tidemark_model::{Error, Namespace, Result};

use super::merge::Versions;

pub(super) struct ConflictsFile {
    path: PathBuf,
    file: Mutex<File>,
}

impl ConflictsFile {
    /// An earlier file may be the only record of overwritten values, and others may be able to read it.
    pub fn check_absent(path: &Path) -> Result<()> {
        if path.symlink_metadata().is_err() {
            return Ok(());
        }
        Err(Error::refused(format!("{} exists", path.display()))
            .with_hint("give --conflicts the name of a new file"))
    }

    /// Only its owner can read it, since it holds documents.
    pub fn create(path: &Path) -> Result<Self> {
        let mut options = OpenOptions::new();
        options.write(true).create_new(true);
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let file = options.open(path).map_err(|error| {
            Error::refused(format!("cannot create {}: {error}", path.display()))
                .with_hint("give --conflicts the name of a new file in a folder that you may write to")
        })?;
        Ok(Self { path: path.into(), file: Mutex::new(file) })
    }

    /// One line of canonical Extended JSON, which keeps every type.
    pub fn record(
        &self,
        name: &Namespace,
        reason: &str,
        is_overwritten: bool,
        versions: Versions<'_>,
    ) -> Result<()> {
        let mut line = JsonWriter::default();
        let head = format!(
            r#"{{"namespace":{},"reason":{},"overwritten":{is_overwritten}"#,
            json!(name),
            json!(reason)
        );
        line.text.extend_from_slice(head.as_bytes());
        for (label, document) in
            [("before", versions.before), ("after", versions.after), ("live", versions.live)]
        {
            line.text.extend_from_slice(format!(r#","{label}":"#).as_bytes());
            let start = line.text.len();
            match document {
                None => line.text.extend_from_slice(b"null"),
                Some(document) if line.document(document).is_ok() => {}
                // JSON has no form for text that is not UTF-8, so such a document is given as its BSON.
                Some(document) => {
                    line.text.truncate(start);
                    let bytes = bson::Binary {
                        subtype: bson::spec::BinarySubtype::Generic,
                        bytes: document.to_vec(),
                    };
                    line.text.extend_from_slice(
                        bson::Bson::Binary(bytes).into_canonical_extjson().to_string().as_bytes(),
                    );
                }
            }
        }
        line.text.extend_from_slice(b"}\n");
        let written = self.file.lock().unwrap_or_else(PoisonError::into_inner).write_all(&line.text);
        written.map_err(|error| Error::failed(format!("cannot write {}: {error}", self.path.display())))
    }
}
