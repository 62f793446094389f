//! Taking a backup.
//!
//! A [`BackupJob`] fixes what is copied, and takes each replica set through its steps. [`publish()`] joins
//! their results. [`back_up`] does all of that in one process, and agents share the sets out.

mod checkpoint;
mod copy;
mod driver;
mod left_out;
mod listing;
mod one_process;
mod options;
mod parent;
mod plan;
mod publish;
mod replaced;
mod resources;
mod set;
mod tail;

pub use driver::BackupJob;
pub(crate) use listing::databases_for;
pub use one_process::back_up;
pub use options::BackupOptions;
pub use plan::BackupPlan;
pub use publish::publish;
pub use resources::Resources;
