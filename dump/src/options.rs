//! What imports and exports are asked for, and what they report.

use derive_setters::Setters;
use serde::{Deserialize, Serialize};
use tidemark_history::masking::{AlteredCollection, Masking};
use tidemark_model::{Moment, Point, Renames, Selection};
use tidemark_storage::BackupId;

/// What an import takes from a dump.
#[derive(Clone, Debug, Default, Serialize, Deserialize, Setters)]
#[setters(prefix = "with_", strip_option)]
#[serde(default)]
#[non_exhaustive]
pub struct ImportOptions {
    /// The collections to take.
    pub selection: Selection,
    /// Leave out the oplog of a dump that was made with `--oplog`. The backup then has no point.
    pub ignore_oplog: bool,
    /// When the dump was made. The default is the end of its oplog, or else the time of the import.
    pub taken: Option<jiff::Timestamp>,
    /// A note that listings show. A prune counts the imports of each label apart.
    pub label: Option<String>,
}

/// The form of an export.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Format {
    /// One file, for `mongorestore --archive`.
    #[default]
    Archive,
    /// A folder, for `mongorestore --dir`.
    Directory,
    /// Canonical Extended JSON, one document a line, for `mongoimport`.
    Jsonl,
}

/// What an export writes. The default is the latest state, whole, as an archive.
#[derive(Clone, Debug, Default, Serialize, Deserialize, Setters)]
#[setters(prefix = "with_", strip_option)]
#[serde(default)]
#[non_exhaustive]
pub struct ExportOptions {
    /// The name of the deployment, where the repository holds several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deployment: Option<String>,
    /// The form to write.
    pub format: Format,
    /// The backup to start from.
    pub backup: Option<BackupId>,
    /// The moment to write. With `backup`, the default is that backup's own point.
    pub to: Option<Moment>,
    /// The collections to write.
    pub selection: Selection,
    /// The names to write them under.
    pub renames: Renames,
    /// Only the documents that match this Extended JSON: equality, `$in` and ranges.
    pub query: Option<String>,
    /// Queries for some collections only, and the values to hide.
    #[serde(skip_serializing_if = "Masking::is_empty")]
    pub masking: Masking,
    /// Also write the users and roles of the selected databases.
    pub users: bool,
    /// Compress as `mongodump --gzip` does.
    pub gzip: bool,
}

/// An export that was written.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ExportReport {
    /// The name of the deployment that the backup is of.
    pub deployment: String,
    /// The backup that it started from.
    pub backup: BackupId,
    /// The moment that it shows; `None` if that backup has no point.
    pub point: Option<Point>,
    /// Its collections and views.
    pub collections: u64,
    /// Its documents; for a time series, the buckets.
    pub documents: u64,
    /// Their size as BSON.
    pub bytes: u64,
    /// The collections that a query or a mask applied to.
    pub altered: Vec<AlteredCollection>,
    /// What the source had and the export does not hold, or holds in another form.
    pub omissions: Vec<String>,
    /// How long it took.
    pub seconds: f64,
}
