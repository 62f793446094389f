//! Repository maintenance: verify, prune, copy and repair.

mod checked_read;
mod copy;
mod deletions;
mod examine;
mod holes;
mod inspect;
mod last_good;
mod marks;
mod merge;
mod prune;
mod prune_options;
mod repair;
mod retention;
mod survey;
mod sweep;
mod verify;

pub use copy::CopyReport;
pub use inspect::{Inspection, Inspector};
pub use prune::{PruneReport, Verdict};
pub use prune_options::PruneOptions;
pub use repair::RepairReport;
pub use sweep::LockedObject;
pub use verify::{Period, Problem, Verified};
