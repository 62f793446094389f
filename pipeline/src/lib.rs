//! The flows that join a deployment and a repository.
//!
//! [`backup`] and [`follow`] fill a repository. [`restore`] writes one of its states to a deployment,
//! and [`compare`] holds one against a deployment.

pub mod backup;
pub mod compare;
pub mod follow;
pub mod identity;
pub mod restore;
pub mod spread;
