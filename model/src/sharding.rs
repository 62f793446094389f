//! How a collection was spread over shards.

use bson::RawDocumentBuf;
use serde::{Deserialize, Serialize};

use crate::raw;

/// The name of the config servers' set, and its id where it is a shard too. No other shard may have it.
pub const CONFIG_SET: &str = "config";

/// A sharded collection's layout at one point.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sharding {
    /// The key pattern as `config.collections` has it; for a time series, in the buckets' fields.
    #[serde(with = "raw::opaque")]
    pub key: RawDocumentBuf,
    pub unique: bool,
    /// In key order, from `MinKey` to `MaxKey`.
    pub chunks: Vec<Chunk>,
    pub zones: Vec<Zone>,
}

/// The keys from `min` up to, and not including, `max`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chunk {
    #[serde(with = "raw::opaque")]
    pub min: RawDocumentBuf,
    #[serde(with = "raw::opaque")]
    pub max: RawDocumentBuf,
    pub shard: String,
    /// An estimate: the shard's share of the collection, divided among its chunks.
    pub bytes: u64,
}

/// A range of keys that must live on the shards of a named zone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Zone {
    pub name: String,
    #[serde(with = "raw::opaque")]
    pub min: RawDocumentBuf,
    #[serde(with = "raw::opaque")]
    pub max: RawDocumentBuf,
}
