//! What the saved oplog offers besides a restore: a search, a new backup, and the documents of any point.

mod compact;
mod log;
mod state;

pub use compact::CompactOptions;
pub use state::{State, StateOptions};
pub use tidemark_history::log::{Change, ChangeKind, Interval, LogOptions};
