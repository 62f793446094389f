//! The saved oplog of all replica sets as one sequence, a stretch at a time, for a copy that keeps up.
//!
//! A migration moves no document for a client, so its writes are left out, and a document's writes
//! on different shards follow each other by time.

mod documents;
mod reader;

pub use documents::{Outcome, Touched, touched_documents};
pub use reader::{Feed, Reach, Stretch};
