//! Puts a deployment itself back, or forward, to a point, by writing only what differs.
//!
//! [`Rewind::plan`] saves the oplog up to now, and finds what differs from the point. [`Rewind::run`]
//! writes that, and reads the oplog once more to see that nobody else wrote. It keeps no record of its
//! progress: the oplog is that record, so a rewind that was stopped is run again.

mod catalog;
mod options;
mod others;
mod plan;
mod run;

pub use options::{RewindOptions, RewindReport, RewoundCollection};
pub use plan::Rewind;
