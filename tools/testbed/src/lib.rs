//! Throw-away servers and data for Tidemark's tests and benchmarks.
//!
//! A [`Deployment`] is a real MongoDB on loopback, a [`Cli`] runs the binary as a user would, and
//! [`assert_same`] lets the servers judge the result. Nothing here uses the product's code, and
//! everything panics on failure. Processes and folders go on drop, and when the test process dies.

mod builder;
mod cli;
mod compare;
mod deployment;
mod member;
pub mod orders;
mod port;
mod process;
mod proxy;
mod replica_set;
mod s3;
mod security;
pub mod traffic;
mod wait;
mod webhook;
pub mod zoo;

pub use builder::Builder;
pub use cli::Cli;
pub use compare::{assert_same, assert_same_at, definition, differences, documents, namespaces};
pub use deployment::{Deployment, chunks};
pub use member::Member;
pub use port::Port;
pub use process::{Finished, Folder, Process};
pub use proxy::{Direction, Fault, Link, Proxy};
pub use replica_set::ReplicaSet;
pub use rustix::process::Signal;
pub use s3::S3Server;
pub use security::Certificates;
pub use wait::{wait_for, wait_until};
pub use webhook::Webhook;

/// `SECONDS,INCREMENT`, as the command line takes a point.
pub fn format_point(at: bson::Timestamp) -> String {
    format!("{},{}", at.time, at.increment)
}

/// The cluster time that a point in the JSON output names.
pub fn parse_point(point: &serde_json::Value) -> bson::Timestamp {
    let parts = point.as_str().and_then(|text| text.split_once(','));
    let (time, increment) = parts.unwrap_or_else(|| panic!("{point} is not a point"));
    bson::Timestamp { time: time.parse().unwrap(), increment: increment.parse().unwrap() }
}
