//! Loads the state at a point into a deployment, with only `create`, `insert` and `createIndexes`.
//!
//! [`Restore::plan`] looks at the backup, and tries its definitions on the target. It refuses, or says
//! in a [`RestoreReport`] what would happen. [`Restore::run`] then does that.

mod accounts;
mod choose;
mod documents;
mod eviction;
mod journal;
mod load;
mod merge;
mod options;
mod parts;
mod plan;
mod prove;
mod report;
mod resume;
mod role;
mod run;
mod step;
mod stretch;
mod survey;
mod tuning;
mod undelete;

pub use eviction::evicted;
pub use options::{RestoreOptions, Transform, Transformed};
pub use parts::restore_part;
pub use plan::{Request, Restore};
pub use report::{DroppedCollection, PartReport, RestoreReport, RestoredAccounts, RestoredCollection};
pub(crate) use role::Role;

/// The first few of `names`, and how many more there are.
pub(crate) fn some_of(names: &[impl std::fmt::Display]) -> String {
    const SHOWN: usize = 5;
    let shown = names.iter().take(SHOWN).map(ToString::to_string).collect::<Vec<_>>().join(", ");
    match names.len().saturating_sub(SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
