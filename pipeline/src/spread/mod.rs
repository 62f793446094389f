//! Sharding the collections of a restore's target.
