//! What the saved oplog offers besides a restore: a search, a new backup, the documents of any point,
//! and the changes between two.

mod between;
mod compact;
mod log;
mod state;

pub use between::Between;
pub use compact::CompactOptions;
pub use state::{Definition, State, StateOptions};
pub use tidemark_history::diff::{
    ChangedDocument, CollectionDiff, DiffEnd, DiffOptions, DiffReport, FieldCount,
};
pub use tidemark_history::log::{Change, ChangeKind, Interval, LogOptions};
pub use tidemark_history::values::FieldChange;
pub use tidemark_history::versions::{HistoryOptions, Version};
