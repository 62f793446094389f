//! The saved oplog of all replica sets as one sequence, read a stretch at a time for a standby.
//!
//! Clients do not see migrations, so their writes are left out, and a document's writes on different shards
//! are ordered by time.

mod documents;
mod reader;

pub use documents::{Outcome, Touched, touched_documents};
pub use reader::{Feed, Reach, Stretch};
