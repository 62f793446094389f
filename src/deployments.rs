//! The deployments that a repository holds, by name.

use serde::Serialize;
use tidemark_storage::{DeploymentRecord, Timeline};

use crate::{Context, Point, Repository, Result};

/// One line of history in a repository. A clone or a reverted disk is another one than its original.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeploymentInfo {
    /// What the option `deployment` chooses it by.
    pub name: String,
    /// A retired deployment is used only when it is named, raises no alarm, and its backups age out.
    pub retired: bool,
    /// Its members, or its config servers, as they were last seen.
    pub hosts: Vec<String>,
    /// How many backups it has.
    pub backups: u64,
    /// The first moment of which anything is stored.
    pub first_point: Option<Point>,
    /// The last such moment.
    pub last_point: Option<Point>,
    /// The name of the deployment that it began as a copy of.
    pub forked_from: Option<String>,
}

impl DeploymentInfo {
    /// Fails unless `name` has at most 64 letters, digits, `.`, `_`, `:` and `-`.
    pub fn check_name(name: &str) -> Result<()> {
        tidemark_storage::check_deployment_name(name)
    }

    fn of(record: &DeploymentRecord, timeline: &Timeline) -> Self {
        let (first_point, last_point) = timeline.extent(&record.id).unzip();
        Self {
            name: record.name.clone(),
            retired: record.retired,
            hosts: record.hosts.clone(),
            backups: timeline.backups_of(&record.id).count() as u64,
            first_point,
            last_point,
            forked_from: record.forked_from.as_ref().map(|id| timeline.name_of(id).into()),
        }
    }
}

impl Repository {
    /// Lists the deployments, oldest first.
    pub async fn deployments(&self, context: &Context) -> Result<Vec<DeploymentInfo>> {
        let timeline = context.interruptible(self.storage.timeline()).await?;
        Ok(timeline.deployments().iter().map(|record| DeploymentInfo::of(record, &timeline)).collect())
    }

    /// Gives a deployment another name.
    pub async fn rename_deployment(&self, name: &str, new_name: &str, context: &Context) -> Result<()> {
        context.interruptible(self.storage.rename_deployment(name, new_name)).await
    }

    /// Marks a deployment as gone, or with `false` as in use again.
    pub async fn retire_deployment(&self, name: &str, retired: bool, context: &Context) -> Result<()> {
        context.interruptible(self.storage.set_retired(name, retired)).await
    }
}
