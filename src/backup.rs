//! A backup by one process: every set's steps side by side, and their agreement in memory.

use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use tidemark_cluster::Source;
use tidemark_coord::{Agreement, Proposal};
use tidemark_pipeline::backup::{BackupPlan, BackupSettings, Resources, SetBackup, next_epoch, publish};
use tidemark_storage::{Manifest, Timeline};

use crate::{
    BackupId, Consistency, Context, Deployment, Error, ErrorKind, Point, Repository, Result, Selection,
};

/// What [`Repository::backup`] copies, and how.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct BackupOptions {
    /// The name for a deployment that the repository does not know yet. The default is its replica
    /// set's name, made unique.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deployment: Option<String>,
    /// A note that listings show.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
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

impl BackupOptions {
    pub(crate) fn settings(&self) -> Result<BackupSettings> {
        Ok(BackupSettings {
            deployment: self.deployment.clone(),
            note: checked_label(self.label.as_deref())?,
            selection: self.selection.clone(),
            consistency: self.consistency,
        })
    }
}

/// Every listing reads the label, so it is kept short.
pub(crate) fn checked_label(label: Option<&str>) -> Result<Option<String>> {
    const CHARACTERS_MAX: usize = 200;
    match label.map(str::trim).filter(|label| !label.is_empty()) {
        Some(label) if label.chars().count() > CHARACTERS_MAX => {
            Err(Error::usage(format!("the label is longer than the limit of {CHARACTERS_MAX} characters")))
        }
        label => Ok(label.map(Into::into)),
    }
}

/// A backup that was made.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BackupReport {
    /// Its name in the repository.
    pub id: BackupId,
    /// The name of the deployment that it is of, or `import`.
    pub deployment: String,
    /// The note that it was given.
    pub label: Option<String>,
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
    /// The backup before it, if that has over twice its documents. A prune keeps that one for 30 days.
    pub shrunk_from: Option<BackupId>,
}

impl BackupReport {
    pub(crate) fn of(manifest: &Manifest, timeline: &Timeline) -> Self {
        let summary = manifest.summary();
        Self {
            deployment: timeline.name_of(&summary.group.deployment).into(),
            shrunk_from: timeline.shrunk_from(&summary).map(|before| before.id.clone()),
            label: summary.note,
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
    pub(crate) async fn report_of(&self, manifest: &Manifest) -> Result<BackupReport> {
        Ok(BackupReport::of(manifest, &self.storage.timeline().await?))
    }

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
        let plan = async {
            let (plan, before) = BackupPlan::make(storage, source, &options.settings()?, context).await?;
            if !options.resume {
                return Ok((plan, 0, before));
            }
            let earlier = plan.unfinished_like(storage).await?;
            let epoch = next_epoch(storage, &earlier.id).await?;
            Ok((earlier, epoch, before))
        };
        let (plan, epoch, before) = context.interruptible(plan).await?;
        let resources = Resources::new(storage, &plan.id, options.limit_rate, context);
        context.phase("copying", 0);
        let copy = async {
            let activity = async { Ok(storage.begin_activity("backup", vec![plan.id.clone()]).await) };
            tokio::try_join!(activity, copy_sets(&resources, source, &plan, epoch))
        };
        match context.interruptible(copy).await {
            // Not interruptible, since an interrupted command must not leave a backup that it did not report.
            Ok((_activity, (point, checkpoints))) => {
                let report = BackupReport::of(&publish(storage, &plan, point, &checkpoints).await?, &before);
                if let Some(earlier) = &report.shrunk_from {
                    context.warn(format!("this backup has under half the documents of {earlier}, which therefore stays for 30 days"));
                }
                Ok(report)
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
