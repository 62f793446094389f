//! Proof that a backup holds what a deployment does, and that it restores.

mod drill;
mod scratch_server;

pub use drill::{DrillOptions, DrillReport};
pub use tidemark_pipeline::compare::{Comparison, Difference, DifferenceKind};
