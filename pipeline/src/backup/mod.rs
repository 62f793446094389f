//! Taking a backup.
//!
//! A [`BackupPlan`] fixes what is copied, and how. Each replica set then goes through the steps of
//! a [`SetBackup`], in one process or in many, and [`publish`] joins their results. Who agrees the
//! end point in between is the caller's business.

mod checkpoint;
mod copy;
mod left_out;
mod listing;
mod plan;
mod replaced;
mod resources;
mod set;
mod tail;

pub use checkpoint::{next_epoch, publish};
pub(crate) use listing::databases_for;
pub use plan::{BackupPlan, BackupSettings};
pub use resources::Resources;
pub use set::SetBackup;
