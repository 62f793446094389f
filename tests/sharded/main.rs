//! Sharded clusters, on real servers. A cluster is costly to start, so each carries many cases.

mod access;
mod busy;
mod changes;
mod ddl;
mod failover;
#[path = "../point_in_time/law.rs"]
mod law;
mod rules;
mod shards;
mod support;
mod users;
