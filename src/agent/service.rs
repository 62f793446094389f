//! One agent, from joining a deployment to leaving it.

use std::sync::Arc;
use std::time::Duration;

use derive_setters::Setters;
use tidemark_coord::{Heartbeat, Presence, Registration, serve, unique_name};
use tidemark_pipeline::identity::recognise;
use tidemark_storage::Recognition;

use super::coverage::BackupList;
use super::sets::Sets;
use super::worker::Worker;
use crate::{Context, Deployment, Error, JobInfo, Repository, Result};

const LEASE_MIN: Duration = Duration::from_secs(2);
const LEASE_MAX: Duration = Duration::from_secs(3600);
const PING_INTERVAL_MIN: Duration = Duration::from_secs(5);
const PING_INTERVAL_MAX: Duration = Duration::from_secs(30);
/// How old the deployment's copy of the backup list may grow.
const LIST_LIFETIME: Duration = Duration::from_secs(60);

/// How an [`Agent`] works.
#[derive(Clone, Debug, Setters)]
#[setters(prefix = "with_", strip_option)]
#[non_exhaustive]
pub struct AgentOptions {
    /// How long its locks last after it stops renewing them: 2 seconds to an hour, by default 30 seconds.
    pub lease: Duration,
    /// Register its repository in place of another. The agents on that one then stop.
    pub replace_repository: bool,
}

impl Default for AgentOptions {
    fn default() -> Self {
        Self { lease: Duration::from_secs(30), replace_repository: false }
    }
}

impl AgentOptions {
    /// Refuses values that no agent can work with.
    pub fn check(&self) -> Result<()> {
        if (LEASE_MIN..=LEASE_MAX).contains(&self.lease) {
            return Ok(());
        }
        Err(Error::usage("a lease is from 2s to 1h")
            .with_hint("choose one longer than an election takes, such as 30s"))
    }
}

/// Runs jobs from a deployment's [`Queue`](crate::Queue). Any number of them can, on any machines.
pub struct Agent {
    deployment: Deployment,
    repository: Repository,
    registration: Registration,
    me: Presence,
    heartbeat: Heartbeat,
}

impl Agent {
    /// Creates the control collections and registers `repository`, unless an earlier agent has.
    /// It is refused if that one registered another.
    pub async fn join(
        deployment: &Deployment,
        repository: &Repository,
        options: &AgentOptions,
    ) -> Result<Self> {
        options.check()?;
        let control_db = deployment.control_db();
        let sets = Sets::new(deployment.source.clone());
        let only = control_db.with_retry(|| sets.of_node()).await?;
        control_db.prepare().await?;
        let ours = Registration {
            location: repository.location().into(),
            id: repository.storage.id().into(),
            options: repository.store_options.clone(),
        };
        let registration = control_db.register(&ours, options.replace_repository).await?;
        if !registration.is_of(&ours) {
            return Err(Self::refusal(&registration.location, &ours.location));
        }
        Ok(Self {
            deployment: deployment.clone(),
            repository: repository.clone(),
            registration,
            me: Presence::new(unique_name(&tidemark_storage::host_name()), only, options.lease),
            heartbeat: Heartbeat::default(),
        })
    }

    #[doc(hidden)]
    pub fn refusal(registered: &str, given: &str) -> Error {
        Error::refused(format!("this deployment's agents use the repository at {registered}, and {given} does not hold that one"))
            .with_hint("leave out --repo, and see that every agent reaches the same storage; --replace-repo moves them all to another")
    }

    /// Its name in [`Status`](crate::Status).
    pub fn id(&self) -> &str {
        &self.me.id
    }

    /// Whether it has reached a majority of the control collections' servers within one lease.
    pub fn is_healthy(&self) -> bool {
        self.heartbeat.was_answered_within(self.me.lease())
    }

    /// Whether it still tries to reach them. If not, it is stuck, and only a restart helps.
    pub fn is_live(&self) -> bool {
        self.heartbeat.has_tried_within(2 * self.me.lease())
    }

    /// Has `listener` called with each job that this agent ends, however it ended. It must not block.
    #[must_use]
    pub fn on_job_end(mut self, listener: impl Fn(JobInfo) + Send + Sync + 'static) -> Self {
        self.heartbeat.on_job_end(move |job| listener(JobInfo::of(job)));
        self
    }

    /// Works until `context` is cancelled, and then hands its locks over. Call it once.
    pub async fn run(&self, context: &Context) -> Result<()> {
        let worker = Arc::new(Worker::new(&self.deployment, &self.repository));
        let work = Context::default().with_memory(context.budget().bytes()).with_temp_dir(context.temp_dir());
        let control_db = self.deployment.control_db();
        let me = self.me.clone();
        let heartbeat = self.heartbeat.clone();
        tokio::select! {
            served = serve(control_db, me, &self.registration, worker.clone(), heartbeat, context, work) => served,
            () = self.keep_list(&worker) => Ok(()),
            () = self.watch_store() => Ok(()),
        }
    }

    /// Reports when this agent cannot reach the repository, since `status` may run on a machine that can.
    async fn watch_store(&self) {
        let control_db = self.deployment.control_db();
        let interval = self.me.lease().clamp(PING_INTERVAL_MIN, PING_INTERVAL_MAX);
        let mut reported = None;
        let mut ping = Box::pin(self.repository.storage.ping());
        loop {
            // Keep waiting on an overdue ping instead of starting another, since each holds a
            // thread on a frozen mount.
            let answer = tokio::time::timeout(interval, &mut ping).await;
            let failure = match &answer {
                Ok(answer) => answer.as_ref().err().map(ToString::to_string),
                Err(_) => Some(format!("no answer in {interval:?}")),
            };
            if failure != reported
                && matches!(control_db.report_store(&self.me.id, failure.as_deref()).await, Ok(true))
            {
                reported = failure;
            }
            if answer.is_ok() {
                tokio::time::sleep(interval).await;
                ping = Box::pin(self.repository.storage.ping());
            }
        }
    }

    async fn keep_list(&self, worker: &Worker) {
        let mut has_changed = true;
        loop {
            if let Err(error) = self.copy_list(has_changed).await {
                tracing::warn!(%error, "cannot copy the list of backups, or save the schedules");
            }
            has_changed = tokio::time::timeout(LIST_LIFETIME / 2, worker.changed.notified()).await.is_ok();
        }
    }

    async fn copy_list(&self, has_changed: bool) -> Result<()> {
        let control_db = self.deployment.control_db();
        if !has_changed && let Some(list) = control_db.backups::<BackupList>().await? {
            // Another agent has refreshed the list recently.
            if control_db.rough_now().await? < list.as_of.saturating_add_duration(LIST_LIFETIME / 2) {
                return Ok(());
            }
        }
        let as_of = control_db.now().await?;
        let storage = &self.repository.storage;
        let timeline = storage.timeline().await?;
        let deployment = match recognise(storage, &timeline, &self.deployment.source).await? {
            Recognition::Known(deployment) => Some(deployment),
            Recognition::Forked(_) | Recognition::New => None,
        };
        control_db
            .copy_backups(as_of, &BackupList::of(&timeline, deployment, storage.standbys().await?, as_of))
            .await?;
        // So that the schedules outlive the cluster.
        let Some(deployment) = deployment else { return Ok(()) };
        let schedules =
            serde_json::to_string(&self.deployment.queue().schedules().await?).map_err(Error::failed)?;
        storage.save_schedules(&deployment.id, &schedules).await
    }
}
