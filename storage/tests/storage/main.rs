//! The storage crate, through its public face.

mod contract;
mod frames;
mod rig;
#[cfg(feature = "s3")]
mod s3;
mod timeline;
