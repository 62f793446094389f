//! Proof that a backup restores.
