//! Keeps a second deployment at the latest point, from the repository alone.
//!
//! The target is the copy. Each round reads a stretch of oplog, reads the documents that it touches
//! from the target, applies the writes here and stores the results. Diffs converge over a newer
//! version of a document, so a round that was cut off is simply done again, to the same point.

mod catalog;
mod documents;
mod edits;
mod foreign;
mod lifecycle;
mod masks;
mod next_point;
mod options;
mod position;
mod round;
mod run;
mod setting;

pub use options::{StandbyOptions, StandbyReport};
pub use run::standby;
