//! Searching the saved oplog.
