//! The ways in from mongodump's files, and out to those and to Extended JSON.

mod export;
mod import;

pub use export::{ExportOptions, ExportReport};
pub use import::ImportOptions;
pub use tidemark_dump::{Destination as ExportTarget, Format as ExportFormat, Source as ImportSource};
