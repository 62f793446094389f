//! Carries out an agent's tasks, with the same steps as the one-shot commands.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use async_trait::async_trait;
use tidemark_coord::{Assignment, Done, Fitness, Plan, Spec, Task};
use tidemark_pipeline::backup::{BackupJob, Resources, publish};
use tidemark_pipeline::follow::follow_set;
use tokio::sync::Notify;

use super::sets::Sets;
use super::work::{Work, decode, encode, finding};
use crate::{BackupId, Context, Deployment, Error, ErrorKind, FollowOptions, Point, Repository, Result};

/// One failure may be an outage. After more, the cause may lie in the parent, which a scan does not need.
const INCREMENTAL_ATTEMPTS_MAX: u32 = 2;

pub(super) struct Worker {
    /// It takes no locks, since its tasks hold them.
    deployment: Deployment,
    repository: Repository,
    sets: Sets,
    /// The resources of the running backup, so that all its sets on this agent share one memory budget.
    shared: Mutex<Option<(BackupId, Weak<Resources>)>>,
    /// Signalled when a task may have changed the list of backups.
    pub changed: Notify,
}

#[async_trait]
impl tidemark_coord::Worker for Worker {
    async fn probe(&self, set: &str) -> Fitness {
        self.sets.fitness(set).await
    }

    async fn sets(&self) -> Result<Vec<String>> {
        self.sets.names().await
    }

    async fn perform(&self, task: Task, mut assignment: Assignment) -> Result<Done> {
        let context = assignment.context.clone();
        let done = match task {
            Task::Run(spec) => Box::pin(Work::of(&spec)?.run(&self.repository, &self.deployment, &context))
                .await
                .map(Done::Found),
            Task::Plan { spec, attempt } => {
                context.interruptible(self.plan(&spec, attempt, &context)).await.map(Done::Planned)
            }
            Task::Copy { plan, shard } => {
                let job = decode(&plan.detail)?;
                let copy = Box::pin(self.copy(&job, shard.as_deref(), &mut assignment));
                context.interruptible(copy).await.map_err(worth_a_new_backup)
            }
            Task::Publish { plan, point, receipts } => self
                .publish(&decode(&plan.detail)?, point, &receipts, &context)
                .await
                .map_err(worth_a_new_backup),
            Task::Abandon(plan) => self.abandon(&backup_of(&plan)?).await,
            Task::Follow { set, options } => self.follow(&set, decode(&options)?, &context).await,
        };
        if matches!(done, Ok(Done::Found(_))) {
            self.changed.notify_one();
        }
        done
    }
}

impl Worker {
    pub fn new(deployment: &Deployment, repository: &Repository) -> Self {
        Self {
            deployment: Deployment { control_database: None, ..deployment.clone() },
            repository: repository.clone(),
            sets: Sets::new(deployment.source.clone()),
            shared: Mutex::default(),
            changed: Notify::new(),
        }
    }

    async fn plan(&self, spec: &Spec, attempt: u32, context: &Context) -> Result<Plan> {
        let Work::Backup(mut options) = Work::of(spec)? else {
            return Err(Error::usage(format!("a {} has no replica sets to share out", spec.kind)));
        };
        if options.incremental && attempt > INCREMENTAL_ATTEMPTS_MAX {
            context.warn("taking a full backup, since the incremental one keeps failing");
            options.incremental = false;
        }
        let storage = &self.repository.storage;
        let (job, _) = BackupJob::plan(storage, &self.deployment.source, &options, context).await?;
        Ok(Plan { shards: job.plan.sets.iter().skip(1).cloned().collect(), detail: encode(&job)? })
    }

    async fn copy(&self, job: &BackupJob, shard: Option<&str>, assignment: &mut Assignment) -> Result<Done> {
        let plan = &job.plan;
        let context = assignment.context.clone();
        let _activity = match shard {
            Some(_) => None,
            None => {
                let activity = self.repository.storage.begin_activity("backup", plan.backups_in_use());
                // The last leader may have been lost between publishing and saying so.
                match tokio::join!(self.published(&plan.id), activity) {
                    (Err(error), activity) if error.kind() == ErrorKind::NotFound => Some(activity),
                    (published, _) => return published,
                }
            }
        };
        let name = shard.or(plan.sets.first().map(String::as_str)).unwrap_or_default();
        let shared = self.resources(job, &context);
        let resources = shared.reporting_to(&context);
        context.phase("copying", 0);
        job.copy_set(&resources, &self.deployment.source, name, assignment.epoch, assignment).await?;
        Ok(Done::Nothing)
    }

    fn resources(&self, job: &BackupJob, context: &Context) -> Arc<Resources> {
        let (storage, plan) = (&self.repository.storage, &job.plan);
        if let Some(rate) = job.limit_rate {
            // Equal shares keep the sum within the limit, wherever the sets run.
            let sets = plan.sets.len().max(1);
            let context = context.clone().with_memory(context.budget().bytes() / sets);
            return Arc::new(Resources::new(storage, &plan.id, Some(rate / sets as u64), &context));
        }
        let mut shared = self.shared.lock().unwrap_or_else(PoisonError::into_inner);
        let in_use =
            shared.as_ref().filter(|(id, _)| *id == plan.id).and_then(|(_, resources)| resources.upgrade());
        let resources = in_use.unwrap_or_else(|| Arc::new(Resources::new(storage, &plan.id, None, context)));
        *shared = Some((plan.id.clone(), Arc::downgrade(&resources)));
        resources
    }

    async fn publish(
        &self,
        job: &BackupJob,
        point: Point,
        receipts: &[String],
        context: &Context,
    ) -> Result<Done> {
        match publish(&self.repository.storage, &job.plan, point, receipts, context).await {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => self.published(&job.plan.id).await,
            manifest => finding(&self.repository.report_of(&manifest?).await?).map(Done::Found),
        }
    }

    async fn abandon(&self, id: &BackupId) -> Result<Done> {
        if self.repository.storage.abandon(id).await? {
            return Ok(Done::Nothing);
        }
        match self.published(id).await {
            Err(deleted) if deleted.kind() == ErrorKind::NotFound => Ok(Done::Nothing),
            published => published,
        }
    }

    async fn published(&self, id: &BackupId) -> Result<Done> {
        let manifest = self.repository.storage.manifest(id).await?;
        finding(&self.repository.report_of(&manifest).await?).map(Done::Found)
    }

    async fn follow(&self, set: &str, options: FollowOptions, context: &Context) -> Result<Done> {
        context.phase("saving the oplog", 0);
        follow_set(&self.repository.storage, &self.deployment.source, set, &options, context).await?;
        Ok(Done::Nothing)
    }
}

pub(super) fn backup_of(plan: &Plan) -> Result<BackupId> {
    Ok(decode::<BackupJob>(&plan.detail)?.plan.head.id)
}

/// Reports it as `Failed`: what ends one backup, such as an oplog that has rolled over, does
/// not stop a new one.
fn worth_a_new_backup(error: Error) -> Error {
    error.with_kind(ErrorKind::Failed)
}
