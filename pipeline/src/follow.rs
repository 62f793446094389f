//! Saving the oplog as it grows.
