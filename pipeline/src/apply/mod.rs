//! Writes changes of documents to a deployment, in batches and on several connections.
//!
//! The changes go into a [`Spool`] first. So they are read from the repository once, are known to be
//! readable before the first write, and come back with the deletes ahead of the rest.

mod overwrite;
pub(crate) mod renames;
mod spool;
mod writer;

pub(crate) use overwrite::Applied;
pub(crate) use spool::{Counts, Kind, Spool, Spooled, pairs};
pub(crate) use writer::{Writer, describe_id, id_is_taken, is_taken_id, refusal_words};
