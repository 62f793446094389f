//! Proof that a backup holds what a deployment does, and that it restores.

mod compare;
mod drill;
mod scratch_server;

pub use compare::Comparison;
pub use drill::{DrillOptions, DrillReport};
pub use tidemark_pipeline::compare::{Difference, DifferenceKind};
