//! Locks, jobs, schedules and agreement among Tidemark's agents.

mod agreement;

pub use agreement::{Agreement, Proposal};
