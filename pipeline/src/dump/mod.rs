//! The formats of mongodump.
