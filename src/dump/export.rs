use std::time::Instant;

use serde::{Deserialize, Serialize};
use tidemark_dump::{ExportSettings, Exported, export};
use tidemark_history::state::State;
use tidemark_model::query::Query;
use tidemark_storage::Wanted;

use crate::{
    BackupId, Context, ExportFormat, ExportTarget, Moment, Point, Renames, Repository, Result, Selection,
};

/// What [`Repository::export`] writes. The default is the latest state, whole, as an archive.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ExportOptions {
    /// The name of the deployment, where the repository holds several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deployment: Option<String>,
    /// The form to write.
    pub format: ExportFormat,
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
    /// What the source had and the export does not hold, or holds in another form.
    pub omissions: Vec<String>,
    /// How long it took.
    pub seconds: f64,
}

impl Repository {
    /// Writes a state for mongorestore or mongoimport. It needs no server.
    ///
    /// It replaces no file, and a path gets its content only once that is whole.
    pub async fn export(
        &self,
        target: ExportTarget,
        options: &ExportOptions,
        context: &Context,
    ) -> Result<ExportReport> {
        let started = Instant::now();
        let settings = ExportSettings {
            format: options.format,
            gzip: options.gzip,
            renames: options.renames.clone(),
            query: options.query.as_deref().map(Query::parse).transpose()?,
            users: options.users.then(|| options.selection.clone()),
        };
        let wanted = Wanted::new(options.backup.clone(), options.to).of(options.deployment.clone());
        let state = State::open(&self.storage, wanted, &options.selection, context).await?;
        let Exported { collections, documents, bytes, omissions } =
            export(&state, target, &settings, context).await?;
        Ok(ExportReport {
            deployment: state.deployment().into(),
            backup: state.manifest().id.clone(),
            point: state.point(),
            collections,
            documents,
            bytes,
            omissions,
            seconds: started.elapsed().as_secs_f64(),
        })
    }
}
