//! Sharded clusters, on real servers. A cluster is costly to start, so each carries many cases.

mod access;
mod busy;
mod ddl;
mod failover;
mod rules;
mod shards;
mod support;
mod users;
