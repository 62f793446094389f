//! The storage crate, through its public face.

#[cfg(feature = "s3")]
mod bucket;
mod choice;
#[cfg(all(feature = "gcs", feature = "azure"))]
mod cloud;
mod contract;
mod filters;
mod frames;
mod layers;
mod mirror;
mod month;
mod prune;
mod rig;
#[cfg(feature = "s3")]
mod s3;
#[cfg(feature = "s3")]
mod scripted;
mod timeline;
mod verify;
