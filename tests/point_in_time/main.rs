//! Any moment of a replica set comes back exactly, on real servers.

mod accident;
mod catalog;
mod gaps;
mod large;
mod layers;
mod support;
mod traffic;
