//! Compression of BSON documents by columns, and the filter that tells which `_id`s they may have.
//!
//! Any bytes come back exactly: what is not BSON, or would gain nothing, is left to zstd alone.
//! The caller keeps the content's length and checksum. `docs/format.md` has the bytes.

mod decoder;
mod dictionary;
mod encoder;
mod filter;
mod huffman;
mod input;
mod join;
mod kinds;
mod numbers;
mod pool;
mod sample;
mod split;
mod streams;
mod values;

pub use decoder::decode;
pub use encoder::{bound, encode, encode_as_columns};
pub use filter::{Filter, KeyNumber};
pub use input::Malformed;
pub use join::SPARE_BYTES;
