//! Oplog entries, and the fold that applies them to a copy.
