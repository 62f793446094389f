//! Reading the past with no server.
