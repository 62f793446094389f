//! Object stores, and Tidemark's repository on them. Nothing here knows a MongoDB server.
//!
//! A [`Repository`] lives on a [`Store`]. A [`FrameWriter`] turns batches of documents into frames
//! in packs, a [`Manifest`] names them, and publishing it makes the backup exist. The [`Timeline`]
//! says what can be restored, and gives the [`Plan`] for a moment. `docs/format.md` has the bytes.

mod activity;
mod audit;
mod background;
mod buffers;
mod catalog;
mod checkpoint;
mod checks;
mod damaged;
mod deployment_record;
mod deployments;
mod descent;
pub mod format;
mod frames;
mod id;
mod manifest;
mod open;
mod outcome;
mod passwords;
mod repository;
mod schedules;
mod seen;
mod segments;
mod standbys;
mod store;
mod summary;
mod timeline;
mod upkeep;
mod workers;
mod writes;

pub use activity::Activity;
pub use audit::{AuditRecord, host_name};
pub use background::wait_for_background;
pub use checks::{Check, CheckKind, LastCheck};
pub use deployment_record::{DeploymentRecord, check_deployment_name};
pub use descent::{Enrolled, Oplogs, Recognition, Server};
pub use format::cipher::SpillKey;
pub use frames::{FrameRef, FrameWriter, PendingFrame};
pub use id::BackupId;
pub use manifest::{
    BackupHead, CollectionCopy, Consistency, Group, Layer, Manifest, Origin, SetCopy, SetOplog, checked_label,
};
pub use open::OpenOptions;
pub use passwords::{Password, PasswordInfo};
pub use repository::Repository;
pub use segments::SegmentRef;
pub use standbys::StandbyRecord;
#[cfg(any(feature = "gcs", feature = "azure"))]
pub use store::CloudStore;
#[cfg(feature = "s3")]
pub use store::S3Store;
pub use store::{FolderStore, MemoryStore, ObjectInfo, Pieces, Store, check_location, open_store};
pub use summary::{BackupSummary, SetSummary, point_at};
pub use timeline::{Plan, Protection, Range, Timeline, TimelineWatch, Unsaved, Wanted};
pub use upkeep::{
    CopyReport, Inspection, Inspector, LockedObject, Period, Problem, PruneOptions, PruneReport,
    RepairReport, Verdict, Verified,
};
pub use writes::WriteStretch;
