//! Extended JSON, one document a line, as mongoimport reads it.

use std::io::Write;
use std::sync::mpsc::Sender;

use tidemark_model::json::{JsonWriter, describe};
use tidemark_model::{Batch, Namespace, Result, raw};

use super::names::stem_of;
use super::output::{Folder, Output, cannot_write};
use super::{ExportedCollection, Writer};

pub enum Lines {
    /// The only collection.
    One(Output),
    /// A file for each collection, and the one being written.
    Many(Folder, Option<Output>),
}

pub struct LinesWriter {
    lines: Lines,
    namespace: Namespace,
    json: JsonWriter,
    /// The end of the last line, held back so that the output of a failed export is not valid JSON.
    line_end: &'static [u8],
    omissions: Sender<String>,
}

impl LinesWriter {
    pub fn new(lines: Lines, omissions: Sender<String>) -> Self {
        Self {
            lines,
            namespace: Namespace::new("", ""),
            json: JsonWriter::default(),
            line_end: b"",
            omissions,
        }
    }

    fn write(&mut self) -> Result<()> {
        if let Lines::One(output) | Lines::Many(_, Some(output)) = &mut self.lines {
            output.write_all(&self.json.text).map_err(cannot_write)?;
        }
        self.json.text.clear();
        Ok(())
    }
}

impl Writer for LinesWriter {
    fn begin(&mut self, ExportedCollection { namespace, .. }: &ExportedCollection) -> Result<()> {
        self.namespace = namespace.clone();
        if let Lines::Many(folder, current) = &mut self.lines {
            *current =
                Some(folder.file(namespace.database(), &(stem_of(namespace.collection()) + ".jsonl"))?);
        }
        Ok(())
    }

    fn documents(&mut self, batch: &Batch) -> Result<()> {
        for document in batch.documents() {
            self.json.text.extend_from_slice(std::mem::replace(&mut self.line_end, b"}\n"));
            self.json.document(document).map_err(|error| {
                let id = raw::field(document, "_id").ok().flatten().map_or_else(|| "none".into(), describe);
                error
                    .context(format!("cannot export the document of {} with the _id {id}", self.namespace))
                    .with_hint("--format archive and --format directory keep every byte")
            })?;
            self.json.text.pop();
            self.write()?;
        }
        Ok(())
    }

    fn end(&mut self, _: &ExportedCollection) -> Result<()> {
        self.json.text.extend_from_slice(std::mem::take(&mut self.line_end));
        self.write()?;
        if std::mem::take(&mut self.json.is_ambiguous) {
            // If the receiver is gone, the export has failed already.
            let _ = self.omissions.send(format!(
                "the exact form of some documents of {}: they have fields with names such as $date, which a reader of Extended JSON takes for types",
                self.namespace
            ));
        }
        match &mut self.lines {
            Lines::One(_) => Ok(()),
            Lines::Many(_, current) => current.take().map_or(Ok(()), Output::finish),
        }
    }

    fn finish(self: Box<Self>) -> Result<()> {
        match self.lines {
            Lines::One(output) => output.finish(),
            Lines::Many(folder, _) => folder.finish(),
        }
    }
}
