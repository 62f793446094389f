//! The manifest that the finished sets of a backup make up.

use futures::{StreamExt, TryStreamExt, stream};
use tidemark_history::compact::complete_layer;
use tidemark_model::{Context, Error, Point, Result};
use tidemark_storage::{Consistency, Manifest, Origin, Repository, SetCopy, SetOplog};

use super::BackupPlan;
use super::checkpoint::{Checkpoint, Copying, prefix};
use super::parent::Parent;

/// Publishes the backup's manifest. `checkpoints` are those that each set finished with, in the plan's order.
///
/// `point` is checked against each set here, however it was agreed.
pub async fn publish(
    repository: &Repository,
    plan: &BackupPlan,
    point: Point,
    checkpoints: &[String],
    context: &Context,
) -> Result<Manifest> {
    let mut manifest = Manifest {
        head: plan.head.clone(),
        origin: Origin::Server,
        point: Some(point).filter(|_| plan.consistency != Consistency::None),
        finished: jiff::Timestamp::now(),
        sets: Vec::new(),
        omissions: Vec::new(),
        layer: None,
    };
    let reads: Vec<_> =
        checkpoints.iter().map(|name| repository.checkpoint::<Checkpoint>(&plan.id, name)).collect();
    let mut read = stream::iter(reads).buffered(8);
    for (position, set) in plan.sets.iter().enumerate() {
        let unfinished = || Error::failed(format!("the copy of {set} is not complete at {point}"));
        let is_its_own = checkpoints.get(position).is_some_and(|name| name.starts_with(&prefix(position)));
        let checkpoint = read.try_next().await?.flatten().filter(|_| is_its_own).ok_or_else(unfinished)?;
        let covers = |oplog: &SetOplog| (checkpoint.seen..=oplog.span.settled.point).contains(&point);
        if plan.consistency == Consistency::Oplog && !checkpoint.oplog.as_ref().is_some_and(covers) {
            return Err(unfinished());
        }
        let collections: Option<_> = checkpoint.collections.into_iter().map(Copying::into_copy).collect();
        let collections = collections.ok_or_else(unfinished)?;
        manifest.sets.push(SetCopy {
            name: set.clone(),
            role: checkpoint.role,
            collections,
            oplog: checkpoint.oplog,
        });
        manifest.omissions.extend(checkpoint.omissions);
    }
    manifest.omissions.sort();
    manifest.omissions.dedup();
    let mut _activity = None;
    if let Some(Parent { id, saved_through, is_trusted, .. }) = &plan.parent {
        _activity = Some(repository.begin_activity("backup", plan.backups_in_use()).await);
        let complete =
            Box::pin(complete_layer(repository, manifest, id, *saved_through, *is_trusted, context));
        manifest = context.interruptible(complete).await?;
    }
    // Not interruptible, since an interrupted command must not leave a backup that it did not report.
    repository.publish(&manifest).await?;
    Ok(manifest)
}
