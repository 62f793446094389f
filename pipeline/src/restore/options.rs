//! What a caller can ask of a restore.

use std::fmt;
use std::sync::Arc;

use bson::{RawDocument, RawDocumentBuf};
use derive_setters::Setters;
use serde::{Deserialize, Serialize};
use tidemark_history::masking::Masking;
use tidemark_history::state::Part;
use tidemark_model::query::Query;
use tidemark_model::{Batch, Error, Moment, Namespace, Point, Renames, Result, Selection};
use tidemark_storage::BackupId;

use super::tuning::WRITERS_MAX;

/// The default restores everything, as of the latest point, into collections that hold no documents.
#[derive(Clone, Debug, Default, Serialize, Deserialize, Setters)]
#[setters(prefix = "with_", strip_option)]
#[serde(default)]
#[non_exhaustive]
pub struct RestoreOptions {
    /// The name of the deployment, where the repository holds several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deployment: Option<String>,
    /// The backup to start from. Without `to`, it is restored at its own point.
    pub backup: Option<BackupId>,
    /// Restore this moment; without `backup`, from whichever backup suits it.
    pub to: Option<Moment>,
    /// The collections to restore, by their names in the backup.
    pub selection: Selection,
    /// The names that they get on the target.
    pub renames: Renames,
    /// Replace the collections that the target has. With `users`, also update its users and roles of the same names.
    pub drop: bool,
    /// Also restore the users and roles of the selected databases, except the ones that the restore itself runs as.
    pub users: bool,
    /// Leave out every expiry (TTL). The report has the commands that add it.
    pub no_expiry: bool,
    /// Turn expiry on even where it deletes restored documents. Otherwise it is held off there.
    pub expire: bool,
    /// Load the documents without the options and indexes that the target refuses, and list those.
    pub skip_refused: bool,
    /// Only check, and report what would be done.
    pub dry_run: bool,
    /// Continue the unfinished restore that had the same target and options.
    pub resume: bool,
    /// Restore only the documents that match this filter, in Extended JSON.
    pub query: Option<String>,
    /// Queries for some collections only, and the values to hide.
    #[serde(skip_serializing_if = "Masking::is_empty")]
    pub masking: Masking,
    /// Load only this part, as one of several processes that agree through the repository.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part: Option<Part>,
    /// With `part`: a name that tells this restore from earlier and later ones with the same options.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<String>,
    /// Insert into collections in use, and leave alone each `_id` that they hold.
    pub only_missing: bool,
    /// Bring back, as with `only_missing`, the documents deleted after the first moment and up to the second.
    pub deleted_between: Option<(Moment, Moment)>,
    /// Inserts under way at once for each collection, from 1 to 64. The default follows the number of cores.
    pub writers: Option<usize>,
    /// Changes or skips documents on their way, after `query` and `masking`. It is not serialized.
    #[serde(skip)]
    pub transform: Option<Transform>,
}

impl RestoreOptions {
    /// Whether the target's documents stay beside the restored ones.
    pub(super) fn merges(&self) -> bool {
        self.only_missing || self.deleted_between.is_some()
    }

    /// Narrows the options to the state of a plan, since `latest` moves on.
    #[doc(hidden)]
    pub fn fix_state(&mut self, deployment: &str, backup: &BackupId, point: Option<Point>) {
        match (&mut self.deleted_between, point.map(Moment::At)) {
            (Some((_, to)), at) => (self.deployment, *to) = (Some(deployment.into()), at.unwrap_or(*to)),
            (None, at) => (self.backup, self.to) = (Some(backup.clone()), at),
        }
    }

    /// Fails if options contradict each other or the query cannot be read. Every restore starts with this.
    pub fn validate(&self) -> Result<()> {
        let names_a_point = self.backup.is_some() || self.to.is_some();
        let mistakes = [
            (
                self.deleted_between.is_some() && names_a_point,
                "--deleted-between chooses the moments by itself",
                "leave out --backup and --to",
            ),
            (
                self.expire && self.no_expiry,
                "--expire and --no-expiry contradict each other",
                "give one of them",
            ),
            (
                self.merges() && self.drop,
                "--drop would remove the documents that --only-missing and --deleted-between keep",
                "leave out --drop",
            ),
            (
                self.merges() && self.resume,
                "--only-missing and --deleted-between need no --resume",
                "run the same command again",
            ),
            (
                self.deleted_between.is_some() && self.users,
                "--deleted-between does not bring back users",
                "restore them with --to POINT --only-missing --users",
            ),
            (
                self.transform.is_some() && self.resume,
                "a restore with a transform cannot be resumed, since its output may differ from run to run",
                "restore again, with drop",
            ),
            (
                self.merges() && self.masking.differs_between_runs(),
                "--only-missing and --deleted-between would add other pseudonyms than the target has",
                "give the --mask-key-file that the target was loaded with",
            ),
            (
                self.part.is_some() && (self.merges() || self.transform.is_some()),
                "--only-missing, --deleted-between and a transform cannot be shared among parts",
                "leave out --part",
            ),
            (self.part.is_some() && self.resume, "--part needs no --resume", "run the same command again"),
            (self.run.is_some() && self.part.is_none(), "--run names a restore in parts", "add --part K/N"),
        ];
        if let Some((_, mistake, hint)) = mistakes.into_iter().find(|(is_made, ..)| *is_made) {
            return Err(Error::usage(mistake).with_hint(hint));
        }
        if self.writers.is_some_and(|writers| !(1..=WRITERS_MAX).contains(&writers)) {
            return Err(Error::usage(format!("--writers must be from 1 to {WRITERS_MAX}")));
        }
        self.masking.validate()?;
        self.query.as_deref().map(Query::parse).transpose().map(drop)
    }
}

/// What a [`Transform`] makes of a document.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Transformed {
    /// Restore it as it is.
    Keep,
    /// Leave it out.
    Skip,
    /// Restore this in its place. It must have an `_id`.
    Replace(RawDocumentBuf),
}

type Function = dyn Fn(&Namespace, &RawDocument) -> Result<Transformed> + Send + Sync;

/// A function that sees each document before it is restored.
#[derive(Clone)]
pub struct Transform(Arc<Function>);

impl Transform {
    /// `function` gets the collection's name in the backup and a document; of a time series, the
    /// name of its buckets and a bucket. Its error fails the restore.
    ///
    /// It runs on several threads and must not block. After a lost connection it can see a
    /// document again, and must then give it the same `_id`. Users and roles do not pass through it.
    pub fn new(
        function: impl Fn(&Namespace, &RawDocument) -> Result<Transformed> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(function))
    }

    pub(super) fn apply(&self, namespace: &Namespace, batch: &Batch) -> Result<Batch> {
        let mut out = Vec::with_capacity(batch.document_bytes());
        for document in batch.documents() {
            match (self.0)(namespace, RawDocument::from_bytes(document)?)? {
                Transformed::Keep => out.extend_from_slice(document),
                Transformed::Skip => {}
                Transformed::Replace(new) => {
                    if !matches!(tidemark_model::raw::field(new.as_bytes(), "_id"), Ok(Some(_))) {
                        return Err(Error::failed("the transform returned a document with no _id"));
                    }
                    out.extend_from_slice(new.as_bytes());
                }
            }
        }
        Batch::from_stream(out)
            .map_err(|_| Error::failed("the transform returned a document above the limit of 16 MiB"))
    }
}

impl fmt::Debug for Transform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Transform")
    }
}
