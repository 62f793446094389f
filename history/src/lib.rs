//! Reads past states and changes from a repository. Nothing here talks to a server.
//!
//! A [`state`] is the documents of one point, and [`between`] gives what differs between two. The
//! [`log`] searches the saved oplog, and [`compact`] stores a state as a new backup.

pub mod accounts;
pub mod between;
pub mod compact;
pub mod diff;
pub mod encrypted;
pub mod feed;
mod ids;
pub mod log;
pub mod masking;
pub mod naming;
pub mod paths;
pub mod routing;
pub mod state;
pub mod values;
pub mod versions;
pub mod views;
