//! The order of a backup's steps. It is the same for one process and for many agents.

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tidemark_cluster::Source;
use tidemark_coord::{Assignment, Proposal};
use tidemark_model::{Context, Point, Result};
use tidemark_storage::{Repository, Timeline};

use super::checkpoint::next_epoch;
use super::set::SetBackup;
use super::{BackupOptions, BackupPlan, Resources};

/// How one set agrees with the others on the backup's point.
#[async_trait]
pub trait Proposer: Send {
    /// Waits for the next candidate point, or returns `None` when the set is done. A `receipt` names the
    /// checkpoint that holds the set at the proposed point.
    async fn propose(&mut self, proposal: Proposal, receipt: Option<String>) -> Option<Point>;
}

#[async_trait]
impl Proposer for Assignment {
    async fn propose(&mut self, proposal: Proposal, receipt: Option<String>) -> Option<Point> {
        Assignment::propose(self, proposal, receipt).await
    }
}

/// All that the copy of any set of a backup needs to know.
#[derive(Serialize, Deserialize)]
pub struct BackupJob {
    pub plan: BackupPlan,
    pub limit_rate: Option<u64>,
    /// Added to the locks' epochs, so that they outrank the checkpoints of a run that is resumed.
    epoch_base: u64,
}

impl BackupJob {
    /// Also returns what the repository held before.
    pub async fn plan(
        repository: &Repository,
        source: &Source,
        options: &BackupOptions,
        context: &Context,
    ) -> Result<(Self, Timeline)> {
        let (mut plan, before) = BackupPlan::make(repository, source, options, context).await?;
        let mut epoch_base = 0;
        if options.resume {
            plan = plan.unfinished_like(repository).await?;
            epoch_base = next_epoch(repository, &plan.id).await?;
        }
        Ok((Self { plan, limit_rate: options.limit_rate, epoch_base }, before))
    }

    /// Copies the set `name`, and saves its oplog through the agreed point. `epoch` is that of the
    /// set's lock, or 0 without one.
    pub async fn copy_set(
        &self,
        resources: &Resources,
        source: &Source,
        name: &str,
        epoch: u64,
        proposer: &mut dyn Proposer,
    ) -> Result<()> {
        let mut set = SetBackup::begin(resources, source, &self.plan, name, self.epoch_base + epoch).await?;
        let mut proposal = Proposal::copied(set.copy().await?);
        let mut receipt = None;
        while let Some(candidate) = proposer.propose(proposal, receipt).await {
            let answer = set.save_through(candidate).await?;
            receipt = if answer == candidate { Some(set.finish().await?) } else { None };
            proposal = Proposal::answered(candidate, answer);
        }
        Ok(())
    }
}
