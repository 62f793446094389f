//! Tidemark's MongoDB client code.
//!
//! A [`Connection`] runs raw commands under a timeout, and [`Backoff`](tidemark_model::Backoff) retries those
//! that fail temporarily. A [`Source`] is a deployment seen as its [`ReplicaSet`]s, each of which chooses the
//! member that [`scan`] copies from and that a [`Tailer`] reads the oplog of.

pub mod catalog;
mod connection;
mod cursor;
mod errors;
mod identity;
mod member;
mod replica_set;
mod rights;
pub mod scan;
mod source;
mod tail;
pub mod target;
mod uri;

pub use connection::Connection;
pub use cursor::Cursor;
pub use errors::{code, driver_error, server_error};
pub use identity::Identity;
pub use member::Member;
pub use replica_set::{MemberPolicy, ReplicaSet};
pub use rights::Rights;
pub use source::{ShardLogin, Source, SourceSet};
pub use tail::{Tailed, Tailer};
