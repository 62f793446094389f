//! A restore for practice: into an empty server, then compared, timed and recorded.

use std::path::{Path, PathBuf};
use std::time::Instant;

use serde::{Deserialize, Serialize};
use tidemark_cluster::Version;
use tidemark_cluster::target::Target;
use tidemark_model::Purpose;
use tidemark_pipeline::compare::{Comparer, listed};
use tidemark_pipeline::state::State;
use tidemark_storage::{Check, CheckKind, Wanted};

use super::scratch_server::ScratchServer;
use crate::{
    BackupId, Context, Deployment, Error, ErrorKind, Moment, Point, Repository, RestoreOptions, Result,
    Selection,
};

/// The stored report is read with every listing, so it stays small.
const PROBLEMS_STORED_MAX: usize = 100;

/// What [`Repository::drill`] restores. The default is the latest state, whole.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DrillOptions {
    /// Restore this backup at its own point.
    pub backup: Option<BackupId>,
    /// Restore this moment, from whichever backup suits it.
    pub to: Option<Moment>,
    /// The collections to restore. A drill of a part can fail a backup, but does not pass it.
    pub selection: Selection,
    /// Leave what was restored in the target that was given.
    pub keep: bool,
    /// The program of the throw-away server; by default `mongod` on `PATH`. It is never
    /// serialized, so that a queued job cannot name a program for an agent to run.
    #[serde(skip)]
    pub mongod: Option<PathBuf>,
}

/// How a drill went.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DrillReport {
    /// Whether the restore worked, and left exactly what the backup holds.
    pub ok: bool,
    /// The backup that it started from.
    pub backup: BackupId,
    /// The moment that was restored; `None` if that backup has no point.
    pub point: Option<Point>,
    /// The collections and views that were compared.
    pub collections: u64,
    /// The documents that were compared.
    pub documents: u64,
    /// How long the restore alone took, if it worked.
    pub restore_seconds: Option<f64>,
    /// How long the whole drill took.
    pub seconds: f64,
    /// Why it failed.
    pub problems: Vec<String>,
}

struct Drill<'a> {
    repository: &'a Repository,
    options: &'a DrillOptions,
    context: &'a Context,
    report: DrillReport,
}

impl Repository {
    /// Restores a state, compares the result with it, and records the outcome for [`list`](Self::list).
    ///
    /// With no `target` it starts a `mongod` in the context's temporary folder and removes it
    /// afterwards. A `target` must be empty, and is emptied again. A backup that fails is a report
    /// that is not `ok`; an error means that the drill could not be held.
    pub async fn drill(
        &self,
        target: Option<&Deployment>,
        options: &DrillOptions,
        context: &Context,
    ) -> Result<DrillReport> {
        if options.keep && target.is_none() {
            return Err(
                Error::usage("the throw-away mongod cannot be kept").with_hint("give --uri with --keep")
            );
        }
        if options.backup.is_some() && options.to.is_some() {
            return Err(
                Error::usage("--backup and --to both choose what to drill").with_hint("give one of them")
            );
        }
        let (started, at) = (Instant::now(), jiff::Timestamp::now());
        let wanted = Wanted::new(options.backup.clone(), options.to);
        let plan = context.interruptible(self.storage.timeline()).await?.plan(&wanted, &options.selection)?;
        let report = DrillReport {
            ok: false,
            backup: plan.base.id,
            point: plan.point,
            collections: 0,
            documents: 0,
            restore_seconds: None,
            seconds: 0.0,
            problems: Vec::new(),
        };
        let mut drill = Drill { repository: self, options, context, report };
        let state = State::open(&self.storage, wanted, &options.selection, context).await;
        match (drill.judge(state)?, target) {
            (None, _) => {}
            (Some(state), Some(target)) => drill.in_deployment(&state, target).await?,
            (Some(state), None) => drill.in_scratch_server(&state).await?,
        }
        drill.report.ok = drill.report.problems.is_empty();
        drill.report.seconds = started.elapsed().as_secs_f64();
        drill.record(at).await;
        Ok(drill.report)
    }
}

impl Drill<'_> {
    /// Notes a failure that counts against the backup, and passes on any other.
    fn judge<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(error) if matches!(error.kind(), ErrorKind::Damaged | ErrorKind::Failed) => {
                self.report.problems.push(error.to_string());
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    async fn in_scratch_server(&mut self, state: &State) -> Result<()> {
        let (context, program) =
            (self.context, self.options.mongod.as_deref().unwrap_or(Path::new("mongod")));
        context.phase("starting mongod", 0);
        let mut server = ScratchServer::start(program, context.temp_dir())?;
        // Its expiry is switched off, so the definitions can be restored in full.
        let work =
            server.serve(|target| async move { self.restore_and_compare(state, &target, false).await });
        let outcome = context.interruptible(work).await;
        server.remove().await.unwrap_or_else(|error| context.warn(error));
        outcome
    }

    async fn in_deployment(&mut self, state: &State, target: &Deployment) -> Result<()> {
        self.context.interruptible(require_empty(target)).await?;
        // Expiry would delete old documents before they are compared.
        let outcome = self.restore_and_compare(state, target, true).await;
        // After a refusal, whatever is there is someone else's.
        let was_refused = outcome
            .as_ref()
            .is_err_and(|error| matches!(error.kind(), ErrorKind::Refused | ErrorKind::Usage));
        if !self.options.keep
            && !was_refused
            && let Err(error) = drop_restored(state, target).await
        {
            self.context.warn(format!("the drill's data stays in {}: {error}", target.label()));
        }
        outcome
    }

    async fn restore_and_compare(
        &mut self,
        state: &State,
        target: &Deployment,
        no_expiry: bool,
    ) -> Result<()> {
        let (context, selection, manifest) = (self.context, &self.options.selection, state.manifest());
        let (ours, theirs) = (target.connection.version(), Version::parse(&manifest.server_version));
        if (ours.major, ours.minor) < (theirs.major, theirs.minor) {
            context.warn(format!(
                "the drill runs on MongoDB {}.{}, which may refuse what {} allowed",
                ours.major, ours.minor, manifest.server_version
            ));
        }
        // Fixed here, so that oplog saved meanwhile cannot move the point between restore and comparison.
        (self.report.backup, self.report.point) = (manifest.id.clone(), state.point());
        let mut restore = RestoreOptions::default();
        match state.point().filter(|&point| Some(point) != manifest.point) {
            Some(point) => restore.to = Some(Moment::At(point)),
            None => restore.backup = Some(manifest.id.clone()),
        }
        (restore.selection, restore.no_expiry) = (selection.clone(), no_expiry);
        // The open state holds the other quarter.
        let lesser = context.clone().with_memory(context.budget().part(3, 4).bytes());
        let (repository, started) = (self.repository, Instant::now());
        if self.judge(Box::pin(repository.restore(target, &restore, &lesser)).await)?.is_none() {
            return Ok(());
        }
        self.report.restore_seconds = Some(started.elapsed().as_secs_f64());

        let comparer =
            Comparer { state, connection: &target.connection, selection, ignore_expiry: no_expiry, context };
        if let Some(compared) = self.judge(context.interruptible(comparer.run()).await)? {
            (self.report.collections, self.report.documents) = (compared.collections, compared.documents);
            self.report.problems.extend(compared.differences.iter().map(ToString::to_string));
        }
        Ok(())
    }

    /// A drill with read-only credentials still has its answer, so a failure here only warns.
    async fn record(&self, at: jiff::Timestamp) {
        let report = &self.report;
        let backup_if = |holds: bool| holds.then(|| report.backup.clone()).into_iter().collect();
        let check = Check {
            kind: CheckKind::Drill,
            at,
            seconds: report.seconds,
            documents: report.documents,
            passed: backup_if(report.ok && self.options.selection.is_everything()),
            failed: backup_if(!report.ok),
            problems: report.problems.iter().take(PROBLEMS_STORED_MAX).cloned().collect(),
        };
        if let Err(error) = self.repository.storage.record_check(&check).await {
            self.context.warn(format!("the drill's result is not recorded: {error}"));
        }
    }
}

async fn require_empty(target: &Deployment) -> Result<()> {
    // Some users can only empty `system.js`, so an earlier drill may have left it.
    let found = listed(&target.connection, |name| name.collection() != "system.js").await?;
    found.first().map_or(Ok(()), |spec| {
        Err(Error::refused(format!("{} is not empty: it holds {}", target.label(), spec.namespace.logical()))
            .with_hint("give an empty deployment, or leave out --uri for a throw-away mongod; `tidemark verify --against URI` compares without writing"))
    })
}

async fn drop_restored(state: &State, target: &Deployment) -> Result<()> {
    let target = Target::new(&target.connection).await?;
    for collection in state.collections() {
        if collection.spec.purpose() == Purpose::Data {
            target.drop_collection(&collection.spec.namespace).await?;
        }
    }
    Ok(())
}
