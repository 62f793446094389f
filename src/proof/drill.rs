//! A restore for practice: into an empty server, then compared, timed and recorded.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Instant;

use derive_setters::Setters;
use serde::{Deserialize, Serialize};
use tidemark_cluster::target::Target;
use tidemark_history::accounts;
use tidemark_history::encrypted::is_encrypted;
use tidemark_history::state::State;
use tidemark_model::{Account, CollectionSpec, Definition, Namespace, Purpose};
use tidemark_pipeline::compare::{Comparer, listed};
use tidemark_pipeline::restore::{Request, Restore, evicted};
use tidemark_storage::{Check, CheckKind, Wanted};

use super::scratch_server::ScratchServer;
use crate::{
    BackupId, Context, Deployment, Difference, DifferenceKind, Error, ErrorKind, Moment, Point, Repository,
    RestoreOptions, Result, Selection,
};

/// The stored report is read with every listing, so it stays small.
const PROBLEMS_STORED_MAX: usize = 100;

/// What [`Repository::drill`] restores. The default is the latest state, whole.
#[derive(Clone, Debug, Default, Serialize, Deserialize, Setters)]
#[setters(prefix = "with_", strip_option)]
#[serde(default)]
#[non_exhaustive]
pub struct DrillOptions {
    /// The name of the deployment, where the repository holds several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deployment: Option<String>,
    /// The backup to start from. Without `to`, it is restored at its own point.
    pub backup: Option<BackupId>,
    /// Restore this moment; without `backup`, from whichever backup suits it.
    pub to: Option<Moment>,
    /// The collections to restore. A partial drill can mark a backup as failed, but never as passed.
    pub selection: Selection,
    /// Leave the restored collections in the target that was given. Users and roles are always removed.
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
    /// The name of the deployment that the backup is of.
    pub deployment: String,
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
    /// The users and roles that were restored and compared.
    pub accounts: u64,
    /// What a restore of this state leaves out or alters.
    pub omissions: Vec<String>,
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
    /// What the restore may have added to the target; `None` until it has begun.
    added: Option<Vec<Account>>,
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
        let started = Instant::now();
        let at = jiff::Timestamp::now();
        let wanted = Wanted::new(options.backup.clone(), options.to).of(options.deployment.clone());
        let plan = context.interruptible(self.storage.timeline()).await?.plan(&wanted, &options.selection)?;
        let report = DrillReport {
            ok: false,
            deployment: plan.deployment,
            backup: plan.base.head.id,
            point: plan.point,
            collections: 0,
            documents: 0,
            accounts: 0,
            omissions: Vec::new(),
            restore_seconds: None,
            seconds: 0.0,
            problems: Vec::new(),
        };
        let mut drill = Drill { repository: self, options, context, report, added: None };
        let state = State::open(&self.storage, wanted, &options.selection, context).await;
        match (drill.note_damage(state)?, target) {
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
    /// Records damage, and returns any other failure, which says nothing about the backup.
    fn note_damage<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(error) if error.kind() == ErrorKind::Damaged => {
                self.report.problems.push(error.to_string());
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    async fn in_scratch_server(&mut self, state: &State) -> Result<()> {
        let context = self.context;
        let program = self.options.mongod.as_deref().unwrap_or(Path::new("mongod"));
        context.phase("starting mongod", 0);
        let needs_replica_set = state.collections().iter().any(|collection| is_encrypted(&collection.spec));
        let mut server = ScratchServer::start(program, context.temp_dir(), needs_replica_set)?;
        // This server's TTL monitor is off, so the definitions can be restored in full.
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
        // Before the restore has begun, whatever is there is someone else's.
        if let Some(added) = &self.added
            && let Err(error) = remove_restored(state, added, self.options.keep, target).await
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
        let (repository, context, selection) = (self.repository, self.context, &self.options.selection);
        (self.report.backup, self.report.point) = (state.manifest().id.clone(), state.point());
        let Some(saved) = self.note_damage(accounts::read(state, context).await)? else { return Ok(()) };
        let mut options = RestoreOptions::default();
        (options.selection, options.no_expiry, options.expire) = (selection.clone(), no_expiry, !no_expiry);
        options.users = saved.iter().any(|account| selection.touches_database(account.database()));

        let started = Instant::now();
        let added = &mut self.added;
        let request = Request { state: Some(state.clone()), ..repository.request(target, &options) };
        let restore = |context: Context| async move {
            let plan = Restore::plan(request, &context).await.map_err(|error| match error.hint() {
                Some(hint) if hint.starts_with("--skip-refused") => error.with_hint(
                    "drill on a server of the backup's own version, with --mongod or --uri, or leave these out with --exclude",
                ),
                _ => error,
            })?;
            *added = Some(plan.accounts().to_vec());
            plan.run(&context).await
        };
        let restored = Box::pin(target.restoring(context, restore)).await;
        let Some(restored) = self.note_damage(restored)? else { return Ok(()) };
        (self.report.omissions, self.report.problems) = (restored.omissions, restored.problems);
        if !self.report.problems.is_empty() {
            return Ok(());
        }
        // The restore has read each of them back.
        self.report.accounts = restored.accounts.added.len() as u64;
        self.report.restore_seconds = Some(started.elapsed().as_secs_f64());

        let comparer =
            Comparer { state, connection: &target.connection, selection, ignore_expiry: no_expiry, context };
        if let Some(compared) = self.note_damage(context.interruptible(comparer.run()).await)? {
            (self.report.collections, self.report.documents) = (compared.collections, compared.documents);
            let was_evicted = |difference: &Difference| {
                (difference.kind, difference.documents) == (DifferenceKind::MissingDocuments, 1)
                    && self.report.omissions.contains(&evicted(&difference.namespace))
            };
            let mut differences = compared.differences;
            differences.retain(|difference| !was_translated(state, difference) && !was_evicted(difference));
            self.report.problems.extend(differences.iter().map(ToString::to_string));
        }
        Ok(())
    }

    /// Stores the result. A drill must work with read-only credentials, so a failure here only warns.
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

/// Whether the restore made this difference on purpose, and listed it among the omissions.
fn was_translated(state: &State, difference: &Difference) -> bool {
    let specs = state.collections().iter().map(|collection| &collection.spec);
    let mut specs = specs.filter(|spec| spec.namespace.logical() == difference.namespace);
    let definition =
        specs.next().filter(|_| difference.kind == DifferenceKind::Definition).map(Definition::new);
    definition.into_iter().flatten().flat_map(|definition| definition.translations).any(|translation| {
        let (message, subject) = (&difference.message, translation.subject);
        message.starts_with(&format!("{subject} is "))
            || message.contains(&format!("the index {subject} is "))
    })
}

async fn remove_restored(
    state: &State,
    accounts: &[Account],
    keeps_data: bool,
    target: &Deployment,
) -> Result<()> {
    let target = Target::new(&target.connection).await?;
    target.drop_accounts(accounts).await?;
    for collection in state.collections().iter().filter(|_| !keeps_data) {
        if collection.spec.purpose() == Purpose::Data {
            target.drop_collection(&collection.spec.namespace).await?;
        }
    }
    let has_view = |spec: &&CollectionSpec| !keeps_data && (spec.is_view() || spec.is_time_series());
    let specs = state.collections().iter().map(|collection| &collection.spec);
    for database in BTreeSet::from_iter(specs.filter(has_view).map(|spec| spec.namespace.database())) {
        // It is empty now, and not every user may drop it.
        let _ = target.drop_collection(&Namespace::new(database, "system.views")).await;
    }
    Ok(())
}
