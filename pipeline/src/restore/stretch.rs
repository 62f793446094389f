//! Records when a restore writes to a deployment that the repository backs up, so that no later restore takes
//! a half-loaded collection for the latest state.

use tidemark_cluster::Source;
use tidemark_model::{Context, Error, Layout, Point, Result};
use tidemark_storage::{Recognition, Repository, WriteStretch};

use super::RestoreReport;
use super::role::Task;
use crate::identity::recognise;

/// A failure only warns: a restore must work with read-only credentials.
pub(super) struct Stretch<'a> {
    repository: &'a Repository,
    target: &'a Source,
    record: WriteStretch,
    context: &'a Context,
}

impl<'a> Stretch<'a> {
    /// Returns the stretch that `task` must end. In a restore in parts, the first task begins one stretch,
    /// and the last ends it by recording another.
    pub async fn begin(
        repository: &'a Repository,
        target: &'a Source,
        task: Task,
        plan: &RestoreReport,
        context: &'a Context,
    ) -> Option<Self> {
        if matches!(task, Task::Load(_))
            || plan.collections.is_empty()
            || target.connection().layout() == Layout::Standalone
        {
            return None;
        }
        let recognised = async {
            let timeline = repository.timeline().await?;
            let Recognition::Known(known) = recognise(repository, &timeline, target).await? else {
                return Ok(None);
            };
            Ok::<_, Error>(Some(known.id.clone()))
        };
        // Most restores go to another deployment, where the user often lacks the right to read its identity.
        let deployment = recognised
            .await
            .inspect_err(|error| tracing::debug!(%error, "the target is not recognised"))
            .ok()??;
        let begin = async {
            let collections =
                plan.collections.iter().map(|collection| collection.namespace.clone()).collect();
            let record =
                WriteStretch::new(&deployment, "restore", plan.point, collections, now(target).await?);
            repository.record_writes(&record).await.map(|()| record)
        };
        let warn = |error: &Error| {
            context.warn(format!("the restore goes on, but the repository cannot record it, so points inside it will not be refused: {error}"));
        };
        let record = begin.await.inspect_err(warn).ok()?;
        (task != Task::Prepare).then_some(Self { repository, target, record, context })
    }

    pub async fn end(mut self) {
        let end = async {
            self.record.after = Some(now(self.target).await?);
            self.repository.record_writes(&self.record).await
        };
        if let Err(error) = end.await {
            self.context.warn(format!("the repository cannot record the end of the restore, so later points are refused until the next backup: {error}"));
        }
    }
}

async fn now(target: &Source) -> Result<Point> {
    let members = target.whole().members;
    target.connection().backoff().retry(|| members.now()).await
}
