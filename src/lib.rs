//! Fast, exact backup and restore for MongoDB.
//!
//! Open a [`Repository`], connect to a [`Deployment`], and call the method named after the command you want.
//! Each takes its options and a [`Context`], which sets the memory budget, receives progress events and can
//! cancel the work. The library never prints or exits, and needs a tokio runtime.
//!
//! ```no_run
//! use tidemark::{BackupOptions, Context, Deployment, OpenOptions, Repository};
//!
//! # async fn run() -> tidemark::Result<()> {
//! let open = OpenOptions::default().with_create(true);
//! let repository = Repository::open("s3://backups/prod", &open).await?;
//! let source = Deployment::connect("mongodb://localhost:27017").await?;
//! let backup = repository.backup(&source, &BackupOptions::default(), &Context::default()).await?;
//! println!("{} holds {} documents", backup.id, backup.documents);
//! # Ok(())
//! # }
//! ```
//!
//! Each option is a public field, and has a `with_` method that sets it.
//!
//! The cargo features `s3`, `gcs` and `azure` add those stores, and `cli` builds the binary. All are
//! on by default. For any other place, implement [`Store`].

#![warn(missing_docs)]

mod agent;
mod backup;
mod deployment;
mod deployments;
mod dump;
mod follow;
mod history;
mod listing;
mod proof;
mod repository;
mod restore;
mod standby;
mod take_back;
mod upkeep;

/// The version of `bson` whose raw documents the API takes and gives.
pub use bson;

pub use agent::{
    Agent, AgentInfo, AgentOptions, Checkup, Coverage, Diagnosis, Grade, JobInfo, JobState, LockInfo, Queue,
    ScheduleInfo, ScheduledWork, Schedules, StandbyInfo, Status, StatusOptions, Work,
};
pub use backup::BackupReport;
pub use deployment::{ConnectOptions, Deployment};
pub use deployments::DeploymentInfo;
pub use history::{
    Between, Change, ChangeKind, ChangedDocument, CollectionDiff, CompactOptions, Definition, DiffEnd,
    DiffOptions, DiffReport, FieldChange, FieldCount, HistoryOptions, Interval, LogOptions, State,
    StateOptions, Version,
};
pub use listing::{
    BackupDetails, CheckInfo, CollectionInfo, ListedBackup, Listing, RestorableRange, WriteStretch,
};
pub use proof::{Comparison, Difference, DifferenceKind, DrillOptions, DrillReport};
pub use repository::Repository;
pub use restore::RestorePlan;
pub use take_back::{RewindPlan, UndoPlan};
pub use tidemark_dump::{
    Destination as ExportTarget, ExportOptions, ExportReport, Format as ExportFormat, ImportOptions,
    Source as ImportSource,
};
pub use tidemark_history::masking::{AlteredCollection, Counts as MaskingCounts, Masking};
pub use tidemark_history::state::Part;
pub use tidemark_model::priority::set_bulk_nice;
pub use tidemark_model::{
    Context, Error, ErrorKind, Event, Layout, Moment, Namespace, Point, Renames, Result, Selection,
};
pub use tidemark_pipeline::backup::BackupOptions;
pub use tidemark_pipeline::follow::{FollowOptions, FollowReport};
pub use tidemark_pipeline::restore::{
    DroppedCollection, PartReport, RestoreOptions, RestoreReport, RestoredAccounts, RestoredCollection,
    Transform, Transformed,
};
pub use tidemark_pipeline::rewind::{RewindOptions, RewindReport, RewoundCollection};
pub use tidemark_pipeline::standby::{StandbyOptions, StandbyReport};
pub use tidemark_pipeline::undo::{OnConflict, UndoOptions, UndoReport, UndoneCollection};
pub use tidemark_storage::{
    AuditRecord, BackupId, Consistency, ObjectInfo, OpenOptions, Origin, Password, Pieces, Store,
};
pub use upkeep::{
    CopyOptions, CopyReport, DeleteReport, LockedObject, PasswordInfo, Period, Problem, PruneOptions,
    PruneReport, RepairOptions, RepairReport, Verdict, VerifyOptions, VerifyReport,
};
