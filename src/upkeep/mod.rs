//! Keeping a repository sound.
