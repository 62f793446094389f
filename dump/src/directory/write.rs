use std::io::Write;

use tidemark_model::{Batch, Result};

use super::{DOCUMENTS_SUFFIX, METADATA_SUFFIX, PRELUDE};
use crate::names::stem_of;
use crate::output::{Folder, Output, cannot_write};
use crate::{ExportedCollection, TOOL_VERSION, Writer, runs};

pub struct DirectoryWriter {
    folder: Folder,
    current: Option<Output>,
}

impl DirectoryWriter {
    /// Writes all metadata files first, so that a missing documents file reveals a dump
    /// whose writer was killed.
    pub(crate) fn new(folder: Folder, server_version: &str, entries: &[ExportedCollection]) -> Result<Self> {
        let write = |database: &str, name: &str, text: String| {
            let mut file = folder.file(database, name)?;
            file.write_all(text.as_bytes()).map_err(cannot_write)?;
            file.finish()
        };
        let prelude = serde_json::json!({ "ServerVersion": server_version, "ToolVersion": TOOL_VERSION });
        write("", PRELUDE, prelude.to_string())?;
        for ExportedCollection { namespace, metadata } in entries {
            let name = stem_of(namespace.logical().collection()) + METADATA_SUFFIX;
            write(namespace.database(), &name, metadata.to_json()?)?;
        }
        Ok(Self { folder, current: None })
    }
}

impl Writer for DirectoryWriter {
    fn begin(&mut self, ExportedCollection { namespace, metadata }: &ExportedCollection) -> Result<()> {
        if metadata.kind() != "view" {
            let name = stem_of(namespace.collection()) + DOCUMENTS_SUFFIX;
            self.current = Some(self.folder.file(namespace.database(), &name)?);
        }
        Ok(())
    }

    fn documents(&mut self, batch: &Batch) -> Result<()> {
        let Some(file) = &mut self.current else { return Ok(()) };
        runs(batch).try_for_each(|run| file.write_all(run)).map_err(cannot_write)
    }

    fn end(&mut self, _: &ExportedCollection) -> Result<()> {
        self.current.take().map_or(Ok(()), Output::finish)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.folder.finish()
    }
}
