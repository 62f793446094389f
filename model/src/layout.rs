//! The shapes that a deployment can have.

use serde::{Deserialize, Serialize};

/// The shape of a deployment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Layout {
    /// One server with no oplog.
    Standalone,
    /// One replica set.
    ReplicaSet,
    /// A sharded cluster.
    Sharded,
}

/// What a replica set is to its deployment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SetRole {
    /// The whole deployment: every document in it counts.
    Whole,
    /// A shard: only the documents that it owns count.
    Shard,
    /// The config servers. They hold the routing and `admin`, and may be the shard `config` too.
    Config,
}
