//! Saving the oplog as it grows.

mod follower;
mod options;
mod stretch;

use std::collections::HashMap;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use tidemark_cluster::{Source, SourceSet};
use tidemark_model::{Context, Error, ErrorKind, Point, Result, SetRole};
use tidemark_storage::{Group, Repository};

use self::follower::Follower;
pub use self::options::{FollowOptions, FollowReport};
use crate::identity::{Asked, enrol, warn_of_name};

pub(crate) const OPLOG_FRAME_BYTES: usize = 2 << 20;
const SEGMENT_BYTES_MAX: usize = 32 << 20;
const LIST_SHARDS_AGAIN: Duration = Duration::from_secs(5);

/// What was saved of one or several sets.
#[derive(Clone, Debug, Default)]
pub struct Followed {
    pub entries: u64,
    pub bytes: u64,
    /// Every set is saved through this point.
    pub through: Option<Point>,
    /// The group that the oplog was last saved under.
    pub group: Option<Group>,
}

/// Follows every set until `context` is cancelled or, with `once`, up to the present.
///
/// With `once`, it fails if what it saved continues no backup.
pub async fn follow(
    repository: &Repository,
    source: &Source,
    options: &FollowOptions,
    context: &Context,
) -> Result<FollowReport> {
    let backoff = source.connection().backoff();
    let sets = context.interruptible(backoff.retry(|| source.readable_sets())).await?;
    // Check all sets first, so that every follower sees a fork that only one set shows.
    let asked = Asked::for_oplog(&sets);
    let name = options.deployment.as_deref();
    let (enrolled, _) =
        context.interruptible(backoff.retry(|| enrol(repository, source, &asked, name, context))).await?;
    warn_of_name(&enrolled, name, context);
    let group = Group::of(&enrolled.deployment.id, &options.selection);
    if !options.once && enrolled.timeline.continued_selections(&group).is_empty() {
        context.warn(
            "no backup of these collections holds its oplog yet; restores reach back to the first that does",
        );
    }
    let whole = source.whole().members;
    let until = if options.once { Some(backoff.retry(|| whole.now()).await?) } else { None };
    context.phase("saving the oplog", 0);
    let followed = follow_all(repository, source, sets, options, until, context).await?;

    let report = |deployment| FollowReport {
        deployment,
        entries: followed.entries,
        bytes: followed.bytes,
        point: followed.through,
    };
    let group = followed.group.as_ref().unwrap_or(&group);
    if until.is_none() && group.deployment == enrolled.deployment.id {
        return Ok(report(enrolled.deployment.name));
    }
    let timeline = repository.timeline().await?;
    if let Some(until) = until {
        timeline.check_reaches(group, until).map_err(|error| error.with_kind(ErrorKind::Failed))?;
    }
    Ok(report(timeline.name_of(&group.deployment).into()))
}

/// Follows `sets`, with `until` only that far.
pub(crate) async fn follow_all(
    repository: &Repository,
    source: &Source,
    mut sets: Vec<SourceSet>,
    options: &FollowOptions,
    until: Option<Point>,
    context: &Context,
) -> Result<Followed> {
    let mut running = FuturesUnordered::new();
    let mut stops = HashMap::new();
    let mut total = Followed::default();
    let segment_bytes = segment_bytes(context, sets.len());
    let is_sharded = sets[0].role != SetRole::Whole;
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
            let run = follower(repository, source, set, options, until, segment_bytes, stop).run();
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
                total.group = followed.group.or(total.group);
            }
            listed = list_again, if is_sharded && until.is_none() && !context.is_cancelled() => sets = listed.unwrap_or(sets),
        }
    }
}

/// Follows one set until `context` is cancelled.
pub async fn follow_set(
    repository: &Repository,
    source: &Source,
    name: &str,
    options: &FollowOptions,
    context: &Context,
) -> Result<Followed> {
    let sets = context.interruptible(source.connection().backoff().retry(|| source.sets())).await?;
    let set = sets.iter().find(|set| set.name == name).cloned();
    let set =
        set.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("the cluster has no shard {name}")))?;
    follower(repository, source, set, options, None, segment_bytes(context, sets.len()), context).run().await
}

fn follower(
    repository: &Repository,
    source: &Source,
    set: SourceSet,
    options: &FollowOptions,
    until: Option<Point>,
    segment_bytes: usize,
    context: &Context,
) -> Follower {
    Follower {
        repository: repository.clone(),
        source: source.clone(),
        set,
        options: options.clone(),
        until,
        segment_bytes,
        context: context.clone(),
        followed: Followed::default(),
    }
}

/// A segment is held twice, plain and compressed, beside the reply that comes next.
fn segment_bytes(context: &Context, sets: usize) -> usize {
    context.budget().part(1, 4 * sets).bytes().min(SEGMENT_BYTES_MAX)
}
