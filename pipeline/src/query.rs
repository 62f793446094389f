//! Choosing documents by their fields.
