//! Tidemark's stages, and the flows built from them.
//!
//! [`backup`] and [`follow`] fill a repository. [`state`] turns it into the documents of one point,
//! and every other flow consumes that.

pub mod backup;
pub mod compact;
pub mod compare;
pub mod dump;
pub mod encrypted;
pub mod follow;
pub mod identity;
pub mod log;
mod naming;
pub mod query;
pub mod restore;
pub mod routing;
pub mod spread;
pub mod state;
mod views;
