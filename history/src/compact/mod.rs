//! New backups from an old one and oplog, with no scan: a full one, or a layer of what changed.
//!
//! Both keep each replica set's own contents, orphans and routing included: a chunk that a shard does
//! not own at the point may be its own a moment later.

mod changed;
mod layer;
mod write;

use tidemark_model::{Context, Error, Result, Selection};
use tidemark_storage::{BackupHead, BackupId, Manifest, Origin, Repository, Wanted};

pub use self::layer::complete_layer;
use self::write::{Extent, write_sets};
use crate::state::sets::Sets;

/// Returns the base itself if it is a full backup, and the wanted point is its own.
pub async fn compact(repository: &Repository, wanted: &Wanted, context: &Context) -> Result<Manifest> {
    let started = jiff::Timestamp::now();
    let everything = Selection::default();
    let open = async {
        let timeline = repository.timeline().await?;
        let (sets, plan, reading) =
            Sets::open(repository, &timeline, wanted, None, &everything, context).await?;
        timeline.check_not_half_written(
            &plan.base.group.deployment,
            plan.point,
            &plan.base.group.selection,
        )?;
        Ok((sets, plan, reading))
    };
    let (sets, plan, _reading) = context.interruptible(open).await?;
    let Some(point) = plan.point.filter(|_| plan.base.is_base()) else {
        return Err(Error::refused(format!("backup {} has no oplog to fold into it", plan.base.id))
            .with_hint("compact needs a backup made with --consistency oplog; choose one with --backup ID"));
    };
    if plan.point == plan.base.point && plan.base.layer.is_none() {
        context.notice(format!(
            "Backup {} is already at that point; `tidemark follow` saves the oplog that leads further",
            plan.base.id
        ));
        return Ok(Manifest::clone(&sets.manifest));
    }

    let id = BackupId::generate();
    let _writing = repository.begin_activity("compact", vec![id.clone()]).await;
    let written =
        context.interruptible(write_sets(&sets, &plan, point, &id, Extent::Everything, context)).await;
    if written.is_err() {
        // If this fails too, a prune clears the packs after its grace period.
        let _ = repository.abandon(&id).await;
    }
    let base = &sets.manifest;
    let manifest = Manifest {
        head: BackupHead { id, started, taken: None, order: None, note: None, ..base.head.clone() },
        origin: Origin::Compaction,
        point: Some(point),
        finished: jiff::Timestamp::now(),
        sets: written?,
        omissions: base.omissions.clone(),
        layer: None,
    };
    repository.publish(&manifest).await?;
    Ok(manifest)
}
