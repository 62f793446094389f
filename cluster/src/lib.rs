//! Tidemark's side of the conversation with MongoDB.
