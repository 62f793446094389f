//! Carries out an agent's tasks, with the same steps as the one-shot commands.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tidemark_coord::{Assignment, Done, Fitness, Plan, Proposal, Spec, Task};
use tidemark_pipeline::backup::{BackupPlan, Resources, SetBackup, next_epoch, publish};
use tidemark_pipeline::follow::follow_set;
use tokio::sync::Notify;

use super::sets::Sets;
use super::work::{Work, decode, encode, finding};
use crate::{BackupId, Context, Deployment, Error, ErrorKind, FollowOptions, Point, Repository, Result};

/// What every holder of a backup's sets is told.
#[derive(Serialize, Deserialize)]
struct Briefing {
    plan: BackupPlan,
    limit_rate: Option<u64>,
    /// Added to the locks' epochs, so that they outrank the checkpoints of a run that is resumed.
    epoch_base: u64,
}

pub(super) struct Worker {
    /// It takes no locks, since its tasks hold them.
    deployment: Deployment,
    repository: Repository,
    sets: Sets,
    /// Of the backup that is being copied, so that all its sets here share one memory budget.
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
            Task::Plan(spec) => context.interruptible(self.plan(&spec, &context)).await.map(Done::Planned),
            Task::Copy { plan, shard } => {
                let briefing = decode(&plan.detail)?;
                let copy = Box::pin(self.copy(&briefing, shard.as_deref(), &mut assignment));
                context.interruptible(copy).await.map_err(worth_a_new_backup)
            }
            Task::Publish { plan, point, receipts } => {
                self.publish(&decode(&plan.detail)?, point, &receipts).await.map_err(worth_a_new_backup)
            }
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

    async fn plan(&self, spec: &Spec, context: &Context) -> Result<Plan> {
        let Work::Backup(options) = Work::of(spec)? else {
            return Err(Error::usage(format!("a {} has no replica sets to share out", spec.kind)));
        };
        let storage = &self.repository.storage;
        let (mut plan, _) =
            BackupPlan::make(storage, &self.deployment.source, &options.settings()?, context).await?;
        let mut epoch_base = 0;
        if options.resume {
            plan = plan.unfinished_like(storage).await?;
            epoch_base = next_epoch(storage, &plan.id).await?;
        }
        let shards = plan.sets.iter().skip(1).cloned().collect();
        Ok(Plan { shards, detail: encode(&Briefing { plan, limit_rate: options.limit_rate, epoch_base })? })
    }

    async fn copy(
        &self,
        briefing: &Briefing,
        shard: Option<&str>,
        assignment: &mut Assignment,
    ) -> Result<Done> {
        let (plan, context) = (&briefing.plan, assignment.context.clone());
        let _activity = match shard {
            Some(_) => None,
            None => {
                let activity = self.repository.storage.begin_activity("backup", vec![plan.id.clone()]);
                // The last leader may have been lost between publishing and saying so.
                match tokio::join!(self.published(&plan.id), activity) {
                    (Err(error), activity) if error.kind() == ErrorKind::NotFound => Some(activity),
                    (published, _) => return published,
                }
            }
        };
        let name = shard.or(plan.sets.first().map(String::as_str)).unwrap_or_default();
        let shared = self.resources(briefing, &context);
        let (resources, epoch) = (shared.reporting_to(&context), briefing.epoch_base + assignment.epoch);
        context.phase("copying", 0);
        let mut set = SetBackup::begin(&resources, &self.deployment.source, plan, name, epoch).await?;
        let (mut proposal, mut receipt) = (Proposal::copied(set.copy().await?), None);
        while let Some(candidate) = assignment.propose(proposal, receipt).await {
            let answer = set.save_through(candidate).await?;
            receipt = if answer == candidate { Some(set.finish().await?) } else { None };
            proposal = Proposal::answered(candidate, answer);
        }
        Ok(Done::Nothing)
    }

    fn resources(&self, briefing: &Briefing, context: &Context) -> Arc<Resources> {
        let (storage, plan) = (&self.repository.storage, &briefing.plan);
        if let Some(rate) = briefing.limit_rate {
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

    async fn publish(&self, briefing: &Briefing, point: Point, receipts: &[String]) -> Result<Done> {
        match publish(&self.repository.storage, &briefing.plan, point, receipts).await {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => self.published(&briefing.plan.id).await,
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
        let settings = options.settings();
        context.phase("saving the oplog", 0);
        follow_set(&self.repository.storage, &self.deployment.source, set, &settings, context).await?;
        Ok(Done::Nothing)
    }
}

pub(super) fn backup_of(plan: &Plan) -> Result<BackupId> {
    Ok(decode::<Briefing>(&plan.detail)?.plan.id)
}

/// What ends one backup, such as an oplog that has moved on, does not stand in the way of the next.
fn worth_a_new_backup(error: Error) -> Error {
    error.with_kind(ErrorKind::Failed)
}
