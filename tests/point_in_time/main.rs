//! Any moment of a replica set comes back exactly, on real servers.

mod accident;
mod catalog;
mod changes;
mod gaps;
mod large;
mod law;
mod layers;
mod standby;
mod support;
mod traffic;
