//! The types that every part of Tidemark shares. Nothing here talks to a server or a store.
//!
//! A [`Point`] names a moment, a [`Namespace`] a collection, and a [`CollectionSpec`] its definition.
//! Documents travel in a [`Batch`], reserved from a [`Budget`], and are parsed only through [`raw`].

mod account;
mod backoff;
mod batch;
mod budget;
mod catalog;
mod context;
mod definition;
mod descent;
mod duration;
mod error;
pub mod json;
mod key;
mod layout;
mod namespace;
pub mod order;
mod point;
pub mod priority;
pub mod query;
pub mod raw;
mod selection;
mod sharding;
pub mod sort;
pub mod text;
mod version;

pub use account::{Account, AccountKind, AccountName};
pub use backoff::Backoff;
pub use batch::Batch;
pub use budget::{Budget, Reservation};
pub use catalog::{BUCKET_OPTIONS, CollectionId, CollectionSpec};
pub use context::{Context, Event};
pub use definition::{Definition, Expiry, Index, Translation};
pub use descent::{Descent, EntryDigest, KnownEntry};
pub use duration::parse_duration;
pub use error::{Cause, Error, ErrorKind, Result};
pub use key::{key_of, push_key};
pub use layout::{Layout, SetRole};
pub use namespace::{Namespace, Purpose, is_server_database};
pub use point::{Break, Moment, OpTime, OplogSpan, Point};
pub use selection::{Renames, Selection};
pub use sharding::{CONFIG_SET, Chunk, Sharding, Zone};
pub use version::Version;
