//! The documents and the catalog at one point.
