//! mongodump's formats and Extended JSON: [`import`] makes a backup of a dump, and [`export`] a
//! dump of a state.
//!
//! The readers and writers block, and run on a thread of their own. A reader hands what it finds
//! to a [`Receiver`].

pub mod archive;
mod collector;
pub mod directory;
mod export;
mod import;
mod input;
mod lines;
mod metadata;
mod names;
mod oplog;
mod options;
mod output;
mod series;

use std::path::Path;

use tidemark_model::{Batch, Namespace, Result};

pub use export::export;
pub use import::{Source, import};
pub use metadata::Metadata;
pub use options::{ExportOptions, ExportReport, Format, ImportOptions};
pub use output::Destination;

/// What a dump says of the program that wrote it.
const TOOL_VERSION: &str = concat!("tidemark-", env!("CARGO_PKG_VERSION"));

/// The handle by which a [`Receiver`] identifies where documents belong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Slot {
    Collection(usize),
    Oplog,
    /// Not wanted. A reader need not pass them on.
    Skipped,
}

/// Takes the content of a dump as it is read. Documents of several slots may be interleaved.
pub trait Receiver {
    /// Declares a collection or a view. `metadata` is `None` if the dump has only its documents.
    fn collection(&mut self, namespace: &Namespace, metadata: Option<Metadata>) -> Result<Slot>;

    fn document(&mut self, slot: Slot, document: &[u8]) -> Result<()>;

    fn end(&mut self, slot: Slot) -> Result<()>;

    /// Called for a file or folder in a dump's folder that is not read.
    fn skipped(&mut self, _path: &Path) {}

    /// The memory that reading may take.
    fn memory_bytes(&self) -> usize {
        0
    }
}

/// A collection or view as an export names and defines it. A time series has its buckets' name.
struct ExportedCollection {
    namespace: Namespace,
    metadata: Metadata,
}

/// Takes the entries that it was made for, one after another.
trait Writer: Send {
    fn begin(&mut self, entry: &ExportedCollection) -> Result<()>;

    fn documents(&mut self, batch: &Batch) -> Result<()>;

    fn end(&mut self, entry: &ExportedCollection) -> Result<()>;

    /// Dropped without this, a writer leaves nothing that looks whole.
    fn finish(self: Box<Self>) -> Result<()>;
}

/// A batch's documents, in as few contiguous slices as possible.
fn runs(batch: &Batch) -> impl Iterator<Item = &[u8]> {
    let whole = batch.as_stream().map(|stream| &stream[..]);
    whole.into_iter().chain(whole.is_none().then(|| batch.documents()).into_iter().flatten())
}
