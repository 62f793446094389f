//! A backup by one process: every set's steps side by side, and their agreement in memory.

use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use tidemark_cluster::Source;
use tidemark_coord::{Agreement, Proposal};
use tidemark_pipeline::backup::{BackupPlan, BackupSettings, Resources, SetBackup, next_epoch, publish};
use tidemark_storage::Manifest;

use crate::{
    BackupId, Consistency, Context, Deployment, Error, ErrorKind, Point, Repository, Result, Selection,
};

/// What [`Repository::backup`] copies, and how.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct BackupOptions {
    /// The collections to copy.
    pub selection: Selection,
    /// Fail unless exactly this is possible. The default is the strongest that the deployment and
    /// the user's rights allow.
    pub consistency: Option<Consistency>,
    /// The most bytes of BSON to read in a second.
    pub limit_rate: Option<u64>,
    /// Continue the newest unfinished backup with these options from its last checkpoint.
    pub resume: bool,
}

/// A backup that was made.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BackupReport {
    /// Its name in the repository.
    pub id: BackupId,
    /// The moment that it restores; `None` with [`Consistency::None`].
    pub point: Option<Point>,
    /// How exactly it shows one moment.
    pub consistency: Consistency,
    /// Its collections and views.
    pub collections: u64,
    /// The documents that were copied. A restore also applies the oplog, and leaves out orphans.
    pub documents: u64,
    /// The size of those documents.
    pub bytes: u64,
    /// The size of its data in the repository.
    pub stored_bytes: u64,
    /// How long it took to make.
    pub seconds: f64,
    /// What it could not save.
    pub omissions: Vec<String>,
}

impl BackupReport {
    pub(crate) fn of(manifest: &Manifest) -> Self {
        let summary = manifest.summary();
        Self {
            id: summary.id,
            point: summary.point,
            consistency: summary.consistency,
            collections: summary.collections,
            documents: summary.documents,
            bytes: summary.bytes,
            stored_bytes: summary.stored_bytes,
            seconds: summary.finished.duration_since(summary.started).as_secs_f64(),
            omissions: manifest.omissions.clone(),
        }
    }
}

impl Repository {
    /// Takes a full backup of `source`. It exists, whole, once this returns, and not before.
    pub async fn backup(
        &self,
        source: &Deployment,
        options: &BackupOptions,
        context: &Context,
    ) -> Result<BackupReport> {
        let work = |context| async move { self.take_backup(source, options, &context).await };
        crate::agent::exclusively(source, "backup", context, work).await
    }

    async fn take_backup(
        &self,
        source: &Deployment,
        options: &BackupOptions,
        context: &Context,
    ) -> Result<BackupReport> {
        let (storage, source) = (&self.storage, &source.source);
        let settings =
            BackupSettings { selection: options.selection.clone(), consistency: options.consistency };
        let plan = async {
            let plan = BackupPlan::make(source, &settings, context).await?;
            if !options.resume {
                return Ok((plan, 0));
            }
            let earlier = plan.unfinished_like(storage).await?;
            let epoch = next_epoch(storage, &earlier.id).await?;
            Ok((earlier, epoch))
        };
        let (plan, epoch) = context.interruptible(plan).await?;
        let resources = Resources::new(storage, &plan.id, options.limit_rate, context);
        context.phase("copying", 0);
        let copy = async {
            let activity = async { Ok(storage.begin_activity("backup", vec![plan.id.clone()]).await) };
            tokio::try_join!(activity, copy_sets(&resources, source, &plan, epoch))
        };
        match context.interruptible(copy).await {
            // Not interruptible, since an interrupted command must not leave a backup that it did not report.
            Ok((_activity, (point, checkpoints))) => {
                Ok(BackupReport::of(&publish(storage, &plan, point, &checkpoints).await?))
            }
            Err(error) => Err(self.give_up(&plan, error, context).await),
        }
    }

    /// Keeps what can be continued, and frees the rest for the next prune.
    async fn give_up(&self, plan: &BackupPlan, error: Error, context: &Context) -> Error {
        let tidy = async {
            if error.kind() != ErrorKind::Refused && plan.can_resume(&self.storage).await? {
                context.notice("`tidemark backup --resume` continues this backup from its last checkpoint");
                return Ok(());
            }
            self.storage.abandon(&plan.id).await.map(drop)
        };
        // The store may be what failed, and a prune abandons a silent backup by itself.
        if let Ok(Err(error)) = tokio::time::timeout(std::time::Duration::from_secs(5), tidy).await {
            tracing::debug!(%error, "cannot abandon the backup");
        }
        error
    }
}

async fn copy_sets(
    resources: &Resources,
    source: &Source,
    plan: &BackupPlan,
    epoch: u64,
) -> Result<(Point, Vec<String>)> {
    let copy = |name| async move {
        let mut set = SetBackup::begin(resources, source, plan, name, epoch).await?;
        let proposal = Proposal::copied(set.copy().await?);
        Result::<_>::Ok((set, proposal))
    };
    let mut sets = try_join_all(plan.sets.iter().map(String::as_str).map(copy).collect::<Vec<_>>()).await?;
    loop {
        match Agreement::of(sets.iter().map(|(_, proposal)| Some(*proposal))) {
            Agreement::Agreed(point) => {
                let finishes: Vec<_> = sets.iter_mut().map(|(set, _)| set.finish()).collect();
                return Ok((point, try_join_all(finishes).await?));
            }
            Agreement::Candidate(candidate) => {
                let answers: Vec<_> =
                    sets.iter_mut().map(|(set, proposal)| answer(set, proposal, candidate)).collect();
                try_join_all(answers).await?;
            }
            Agreement::Waiting => return Err(Error::failed("the deployment has no replica set to copy")),
        }
    }
}

async fn answer(set: &mut SetBackup, proposal: &mut Proposal, candidate: Point) -> Result<()> {
    if proposal.must_answer(candidate) {
        *proposal = Proposal::answered(candidate, set.save_through(candidate).await?);
    }
    Ok(())
}
