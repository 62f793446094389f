//! Who owned what in a sharded cluster.
