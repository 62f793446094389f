//! What a sharded cluster held at one point, from what each of its replica sets held.
//!
//! Nothing here does I/O. [`Routing`] takes the config server's documents and decides which copies
//! count, [`Ownership`] tells a shard's own documents from orphans, and [`DdlSpans`] finds the
//! points at which the config server and the shards disagree.

mod ddl;
mod ownership;
mod route;
mod table;

pub use ddl::{DdlSpan, DdlSpans, MARKER_COLLECTIONS, marks_ddl};
pub use ownership::Ownership;
pub use route::{Held, Part, Routed, Routes};
pub use table::Routing;
