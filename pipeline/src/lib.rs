//! Tidemark's stages, and the flows built from them.
