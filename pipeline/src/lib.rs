//! The flows that join a deployment and a repository.
//!
//! [`backup`] and [`follow`] fill a repository. [`restore`] writes one of its states to a deployment, and
//! [`compare`] compares one with a deployment. [`undo`] and [`rewind`] take changes back in place.

mod apply;
pub mod backup;
pub mod compare;
pub mod follow;
pub mod identity;
pub mod in_place;
pub mod presplit;
pub mod restore;
pub mod rewind;
pub mod standby;
pub mod undo;
