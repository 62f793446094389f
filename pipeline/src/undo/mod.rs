//! Takes back the changes between two points on a deployment in use, and keeps all other writes.
//!
//! Each changed document is merged from three versions: before the changes, after them, and live. Each
//! write is conditional on the live values that the merge saw, so no later write is lost.

mod batch;
mod buckets;
mod catalog;
mod conflicts;
mod documents;
mod merge;
mod options;
mod plan;
mod run;

pub use options::{OnConflict, UndoOptions, UndoReport, UndoneCollection};
pub use plan::Undo;
