//! Saving the oplog as it grows.

mod follower;

use std::collections::HashMap;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use tidemark_cluster::{SetKind, Source};
use tidemark_model::{Context, Error, ErrorKind, Point, Result, Selection};
use tidemark_storage::{Consistency, Group, Repository};

use self::follower::Follower;

pub(crate) const OPLOG_FRAME_BYTES: usize = 2 << 20;
const SEGMENT_BYTES_MAX: usize = 32 << 20;
const LIST_SHARDS_AGAIN: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct FollowSettings {
    pub selection: Selection,
    /// The longest that an entry is held before it is saved.
    pub interval: Duration,
}

/// What was saved of one or several sets.
#[derive(Clone, Copy, Debug, Default)]
pub struct Followed {
    pub entries: u64,
    pub bytes: u64,
    /// Every set is saved through this point.
    pub through: Option<Point>,
}

/// Follows every set until `context` is cancelled or, with `once`, up to the present.
pub async fn follow(
    repository: &Repository,
    source: &Source,
    settings: &FollowSettings,
    once: bool,
    context: &Context,
) -> Result<Followed> {
    let backoff = source.connection().backoff();
    let mut sets = context.interruptible(backoff.retry(|| source.readable_sets())).await?;
    let group = context.interruptible(group_of(source, settings)).await?;
    context.interruptible(warn_without_base(repository, &group, context)).await?;
    let whole = source.whole().members;
    let until = if once { Some(backoff.retry(|| whole.now()).await?) } else { None };
    context.phase("saving the oplog", 0);

    let (mut running, mut stops, mut total) = (FuturesUnordered::new(), HashMap::new(), Followed::default());
    let (segment_bytes, is_sharded) = (segment_bytes(context, sets.len()), sets[0].kind != SetKind::Whole);
    loop {
        stops.retain(|name, stop: &mut Context| {
            let is_listed = sets.iter().any(|set| &set.name == name);
            if !is_listed {
                stop.cancel();
            }
            is_listed
        });
        for set in sets.iter().filter(|set| !stops.contains_key(&set.name)).cloned().collect::<Vec<_>>() {
            let stop = stops.entry(set.name.clone()).or_insert_with(|| context.child());
            let follower = Follower::new(repository, source, set, &group, until, stop);
            let run = follower.run(settings.interval, segment_bytes);
            running.push(tokio_util::task::AbortOnDropHandle::new(tokio::spawn(run)));
        }
        let list_again = async {
            tokio::time::sleep(LIST_SHARDS_AGAIN).await;
            source.sets().await
        };
        tokio::select! {
            ended = running.next() => {
                let Some(followed) = ended.transpose()?.transpose()? else { return Ok(total) };
                total.entries += followed.entries;
                total.bytes += followed.bytes;
                total.through = total.through.into_iter().chain(followed.through).min();
            }
            listed = list_again, if is_sharded && !once && !context.is_cancelled() => sets = listed.unwrap_or(sets),
        }
    }
}

/// Follows one set until `context` is cancelled.
pub async fn follow_set(
    repository: &Repository,
    source: &Source,
    name: &str,
    settings: &FollowSettings,
    context: &Context,
) -> Result<Followed> {
    let sets = context.interruptible(source.connection().backoff().retry(|| source.sets())).await?;
    let set = sets.iter().find(|set| set.name == name).cloned();
    let set =
        set.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("the cluster has no shard {name}")))?;
    let group = context.interruptible(group_of(source, settings)).await?;
    Follower::new(repository, source, set, &group, None, context)
        .run(settings.interval, segment_bytes(context, sets.len()))
        .await
}

async fn group_of(source: &Source, settings: &FollowSettings) -> Result<Group> {
    let deployment = source.connection().backoff().retry(|| source.deployment_id()).await?;
    Ok(Group { deployment, selection: settings.selection.clone() })
}

/// A segment is held twice, plain and compressed, beside the reply that comes next.
fn segment_bytes(context: &Context, sets: usize) -> usize {
    context.budget().part(1, 4 * sets).bytes().min(SEGMENT_BYTES_MAX)
}

async fn warn_without_base(repository: &Repository, group: &Group, context: &Context) -> Result<()> {
    let timeline = repository.timeline().await?;
    let bases: Vec<&Group> = (timeline.backups().iter())
        .filter(|backup| {
            backup.consistency == Consistency::Oplog && backup.group.deployment == group.deployment
        })
        .map(|backup| &backup.group)
        .collect();
    match bases.last() {
        _ if bases.iter().any(|base| base.selection.covers(&group.selection) && group.selection.covers(&base.selection)) => {}
        Some(other) => context.warn(format!(
            "this oplog of {} does not continue the backups of {}: give follow the same --include and --exclude",
            group.selection, other.selection
        )),
        None => context.warn("no backup of this deployment holds its oplog yet; restores reach back to the first that does"),
    }
    Ok(())
}
