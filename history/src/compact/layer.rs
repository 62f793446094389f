//! The second half of an incremental backup, which needs no server.

use std::collections::HashMap;
use std::sync::Arc;

use tidemark_model::{Context, Error, Moment, Point, Purpose, Result, Selection};
use tidemark_storage::{BackupId, Manifest, Repository, SetCopy, Wanted};

use super::write::{Extent, write_sets};
use crate::state::entries::check_frames;
use crate::state::sets::Sets;

/// Stores the documents of `begun`, and gives the manifest to publish: a layer on `parent`, or a full
/// backup where the chain must end.
///
/// `begun` has the server's catalog with no documents, and the oplog from `saved_through` to its point.
/// Up to there, the repository has the oplog after `parent`.
pub async fn complete_layer(
    repository: &Repository,
    begun: Manifest,
    parent: &BackupId,
    saved_through: Point,
    trust_parent: bool,
    context: &Context,
) -> Result<Manifest> {
    let point = begun.point.ok_or_else(|| Error::failed("an incremental backup needs a point"))?;
    let wanted = Wanted::new(Some(parent.clone()), Some(Moment::At(saved_through)));
    let plan = repository.timeline().await?.plan(&wanted, &begun.group.selection)?;
    let plan = plan.continued_by(&begun.sets, point)?;
    let parent = Arc::new(repository.manifest(parent).await?);
    let layer = parent
        .next_layer()
        .inspect_err(|reason| {
            context.notice(format!("making a full backup from the repository, since {reason}"))
        })
        .ok();
    let everything = Selection::default();
    let sets = Sets::fold(repository, parent, Some(&plan), Some(Point::MIN), &everything, context).await?;
    let extent = if layer.is_some() { Extent::Changes } else { Extent::Everything };
    let mut copies = write_sets(&sets, &plan, point, &begun.id, extent, context).await?;
    for (copy, listed) in copies.iter_mut().zip(&begun.sets) {
        add_listed(copy, listed)?;
    }
    drop(sets);
    let manifest = Manifest { sets: copies, layer, ..begun };
    if manifest.layer.is_some() && !trust_parent {
        // Otherwise one damaged pack would spoil every later backup, and each would report success.
        check_frames(repository, manifest.frames().cloned().collect(), context).await?;
    }
    Ok(Manifest { finished: jiff::Timestamp::now(), ..manifest })
}

/// Takes from the server's catalog what the oplog does not show.
fn add_listed(copy: &mut SetCopy, listed: &SetCopy) -> Result<()> {
    let accounts =
        listed.collections.iter().map(|listed| &listed.spec).filter(|spec| spec.purpose() == Purpose::Auth);
    for name in accounts.map(|spec| &spec.namespace) {
        // The user who took the earlier backup may not have had the right to read them.
        if copy.collections.iter().all(|held| held.spec.namespace != *name) {
            return Err(Error::failed(format!("the earlier backup does not hold {name}")));
        }
    }
    let by_id =
        listed.collections.iter().filter_map(|listed| Some((listed.spec.id?, &listed.search_indexes)));
    let search_indexes: HashMap<_, _> = by_id.collect();
    for held in &mut copy.collections {
        if let Some(&listed) = held.spec.id.and_then(|id| search_indexes.get(&id)) {
            held.search_indexes.clone_from(listed);
        }
    }
    Ok(())
}
