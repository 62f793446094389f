//! The backup that an incremental one adds to.

use serde::{Deserialize, Serialize};
use tidemark_cluster::{SourceSet, Tailed, Tailer};
use tidemark_model::{Context, OpTime, Point, Result};
use tidemark_storage::{BackupId, Group, Timeline};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Parent {
    pub id: BackupId,
    /// The last point that the parent reaches with the oplog in the repository.
    pub saved_through: Point,
    /// For each set, the entry after which the server's oplog is read.
    pub starts: Vec<OpTime>,
    /// Whether its packs are used without being read back.
    pub is_trusted: bool,
}

impl Parent {
    /// `None`, with a notice of the reason, if the backup must be a full one.
    pub async fn find(
        timeline: &Timeline,
        group: &Group,
        sets: &[SourceSet],
        is_trusted: bool,
        context: &Context,
    ) -> Result<Option<Self>> {
        let none = |reason: String| {
            context.notice(format!("taking a full backup, since {reason}"));
            Ok(None)
        };
        let names: Vec<_> = sets.iter().map(|set| set.name.clone()).collect();
        let plan = match timeline.plan_layer(group, &names) {
            Ok(plan) => plan,
            Err(reason) => return none(reason),
        };
        let id = plan.base.id.clone();
        let mut starts = Vec::new();
        for set in sets {
            match plan.span(&set.name) {
                Some(span) if goes_on_from(set, span.settled).await? => starts.push(span.settled),
                _ => return none(format!("the oplog of {} no longer reaches back to backup {id}", set.name)),
            }
        }
        Ok(plan.point.map(|saved_through| Self { id, saved_through, starts, is_trusted }))
    }
}

async fn goes_on_from(set: &SourceSet, entry: OpTime) -> Result<bool> {
    let first = || async { Tailer::new(set.members.clone(), entry).next().await };
    Ok(matches!(set.members.connection().backoff().retry(first).await?, Tailed::Entries(_)))
}
