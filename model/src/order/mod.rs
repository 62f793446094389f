//! The server's order and hash of BSON values.
