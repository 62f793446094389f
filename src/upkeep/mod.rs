//! Keeping a repository sound: checks, retention, mirrors and passwords.

mod mirror;
mod passwords;
mod retention;
mod verify;

pub use mirror::{CopyOptions, RepairOptions};
pub use retention::DeleteReport;
pub use tidemark_storage::{
    CopyReport, LockedObject, PasswordInfo, Period, Problem, PruneOptions, PruneReport, RepairReport, Verdict,
};
pub use verify::{VerifyOptions, VerifyReport};
