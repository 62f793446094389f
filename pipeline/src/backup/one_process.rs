//! A backup by one process: its sets are copied side by side, and agree on their point in memory.

use async_trait::async_trait;
use futures::future::try_join_all;
use tidemark_cluster::Source;
use tidemark_coord::{Agreement, Proposal};
use tidemark_model::{Context, Error, ErrorKind, Point, Result};
use tidemark_storage::{Manifest, Repository, Timeline};
use tokio::sync::watch;

use super::driver::Proposer;
use super::{BackupJob, BackupOptions, BackupPlan, Resources, publish};

/// Each set's newest proposal and receipt.
type Proposals = Vec<(Option<Proposal>, Option<String>)>;

struct SetProposer<'a> {
    all: &'a watch::Sender<Proposals>,
    position: usize,
}

fn agreement(all: &Proposals) -> Agreement {
    Agreement::of(all.iter().map(|(proposal, _)| *proposal))
}

#[async_trait]
impl Proposer for SetProposer<'_> {
    async fn propose(&mut self, proposal: Proposal, receipt: Option<String>) -> Option<Point> {
        self.all.send_modify(|all| all[self.position] = (Some(proposal), receipt));
        let mut changes = self.all.subscribe();
        loop {
            match agreement(&changes.borrow_and_update()) {
                Agreement::Agreed(_) => return None,
                Agreement::Candidate(point) if proposal.must_answer(point) => return Some(point),
                _ => {}
            }
            changes.changed().await.ok()?;
        }
    }
}

/// Returns the published backup, and what the repository held before.
pub async fn back_up(
    storage: &Repository,
    source: &Source,
    options: &BackupOptions,
    context: &Context,
) -> Result<(Manifest, Timeline)> {
    let (job, before) = context.interruptible(BackupJob::plan(storage, source, options, context)).await?;
    let error = match run(storage, source, &job, context).await {
        Ok(manifest) => return Ok((manifest, before)),
        Err(error) => error,
    };
    // A full backup needs neither the parent nor the old oplog, but an outage or a missing
    // right would fail it too.
    let may_be_avoided = matches!(
        error.kind(),
        ErrorKind::Failed | ErrorKind::Refused | ErrorKind::Damaged | ErrorKind::NotFound
    );
    if job.plan.parent.is_none() || !may_be_avoided {
        return Err(error);
    }
    context.warn(format!("taking a full backup, since the incremental one failed: {error}"));
    let full = BackupOptions { incremental: false, ..options.clone() };
    let (job, before) = context.interruptible(BackupJob::plan(storage, source, &full, context)).await?;
    Ok((run(storage, source, &job, context).await?, before))
}

async fn run(storage: &Repository, source: &Source, job: &BackupJob, context: &Context) -> Result<Manifest> {
    context.phase("copying", 0);
    let copy = async {
        let resources = Resources::new(storage, &job.plan.id, job.limit_rate, context);
        let activity = async { Ok(storage.begin_activity("backup", job.plan.backups_in_use()).await) };
        tokio::try_join!(activity, copy_sets(&resources, source, job))
    };
    let (_activity, (point, receipts)) = match context.interruptible(copy).await {
        Ok(copied) => copied,
        Err(error) => return Err(give_up(storage, &job.plan, error, context).await),
    };
    match publish(storage, &job.plan, point, &receipts, context).await {
        Err(error) if job.plan.parent.is_some() => Err(give_up(storage, &job.plan, error, context).await),
        published => published,
    }
}

async fn copy_sets(resources: &Resources, source: &Source, job: &BackupJob) -> Result<(Point, Vec<String>)> {
    let all = &watch::Sender::new(vec![(None, None); job.plan.sets.len()]);
    let copy = |position: usize| async move {
        job.copy_set(resources, source, &job.plan.sets[position], 0, &mut SetProposer { all, position }).await
    };
    try_join_all((0..job.plan.sets.len()).map(copy).collect::<Vec<_>>()).await?;
    let all = all.borrow();
    match agreement(&all) {
        Agreement::Agreed(point) => {
            Ok((point, all.iter().filter_map(|(_, receipt)| receipt.clone()).collect()))
        }
        _ => Err(Error::failed("the deployment has no replica set to copy")),
    }
}

/// Keeps a failed backup that can be resumed, and abandons any other so that the next prune removes it.
async fn give_up(storage: &Repository, plan: &BackupPlan, error: Error, context: &Context) -> Error {
    let tidy = async {
        if error.kind() != ErrorKind::Refused && plan.can_resume(storage).await? {
            context.notice("`tidemark backup --resume` continues this backup from its last checkpoint");
            return Ok(());
        }
        storage.abandon(&plan.id).await.map(drop)
    };
    // The store may be what failed, so do not wait long. A prune abandons an inactive backup anyway.
    if let Ok(Err(error)) = tokio::time::timeout(std::time::Duration::from_secs(5), tidy).await {
        tracing::debug!(%error, "cannot abandon the backup");
    }
    error
}
