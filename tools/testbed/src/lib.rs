//! Throw-away servers and data for Tidemark's tests and benchmarks.
