//! Which state a restore loads. No other part of a restore asks the timeline.

use std::time::{Duration, Instant};

use tidemark_cluster::Source;
use tidemark_history::state::State;
use tidemark_model::{Context, Error, Moment, Point, Result, Selection};
use tidemark_storage::{BackupId, Plan, Recognition, Repository, Timeline, Wanted};

use super::RestoreOptions;
use super::journal::Record;
use crate::follow::{FollowOptions, follow};
use crate::identity::recognise;

/// A running `follow` saves every 10 seconds by default, and an idle server logs an entry as often.
const FOLLOWER_WAIT: Duration = Duration::from_secs(25);
const FOLLOWER_POLL: Duration = Duration::from_secs(1);

pub(super) async fn earlier_run(
    repository: &Repository,
    key: &str,
    options: &RestoreOptions,
) -> Result<Option<Record>> {
    let found = repository.restore_record::<Record>(key).await;
    if !options.resume {
        // Without `--resume` the record only improves a hint, so a failure to read it is ignored.
        return Ok(found.unwrap_or_default());
    }
    let record = found?.ok_or_else(|| {
        Error::refused("the repository knows of no unfinished restore into this target with these options").with_hint(
            "repeat the first run's --include, --exclude, --rename, --query, --where, --mask, --mask-key-file and --no-expiry, or start over with --drop in place of --resume",
        )
    })?;
    if names_another(options, &record.backup, record.point) {
        let point = record.point.map(|point| format!(" at {point}")).unwrap_or_default();
        return Err(Error::refused(format!(
            "the unfinished restore is of another state: the backup {}{point}",
            record.backup
        ))
        .with_hint(
            "leave out --backup and --to to continue it, or start over with --drop in place of --resume",
        ));
    }
    Ok(Some(record))
}

/// Whether `options` name a backup or a point, and that is not this one.
pub(super) fn names_another(options: &RestoreOptions, backup: &BackupId, at: Option<Point>) -> bool {
    options.backup.as_ref().is_some_and(|named| named != backup)
        || match options.to {
            Some(Moment::At(point)) => Some(point) != at,
            Some(Moment::Second(second)) => at.is_some_and(|point| point.seconds() != second),
            _ => false,
        }
}

pub(super) async fn open_state(
    repository: &Repository,
    target: &Source,
    options: &RestoreOptions,
    resumed: Option<&Record>,
    context: &Context,
) -> Result<State> {
    let (selection, deployment) = (&options.selection, options.deployment.clone());
    let Some((from, to)) = options.deleted_between else {
        // By now `latest` may mean a later point.
        let wanted = match resumed {
            Some(record) => Wanted::new(Some(record.backup.clone()), record.point.map(Moment::At)),
            None => Wanted::new(options.backup.clone(), options.to),
        };
        return State::open(repository, wanted.of(deployment), selection, context).await;
    };
    save_recent_deletes(repository, target, to, options, context).await?;
    let timeline = repository.timeline().await?;
    let to = match to.point() {
        Some(point) => Some(point),
        None => latest(&timeline, options)?.point,
    };
    let from = timeline.plan(&Wanted::new(None, Some(from)).of(deployment.clone()), selection)?.point;
    match (from, to) {
        (_, None) => Err(Error::refused("the latest backup has no oplog, so its deletes are unknown")),
        (Some(from), Some(to)) if from < to => {
            State::open_deleted(repository, deployment, from, to, selection, context).await
        }
        _ => Err(Error::usage("the first moment of --deleted-between is not before the second")
            .with_hint("`tidemark log --op delete` shows the point before each delete")),
    }
}

/// The saved oplog that leads from the backup of `state` to `point`.
pub(super) async fn oplog_of(
    repository: &Repository,
    state: &State,
    point: Point,
    selection: &Selection,
) -> Result<Plan> {
    repository
        .timeline()
        .await?
        .plan(&Wanted::new(Some(state.manifest().id.clone()), Some(Moment::At(point))), selection)
}

fn latest(timeline: &Timeline, options: &RestoreOptions) -> Result<Plan> {
    timeline.plan(&Wanted::default().of(options.deployment.clone()), &options.selection)
}

/// An undelete into the source deployment must cover all deletes up to `to`, so this saves any missing oplog.
async fn save_recent_deletes(
    repository: &Repository,
    target: &Source,
    to: Moment,
    options: &RestoreOptions,
    context: &Context,
) -> Result<()> {
    let timeline = repository.timeline().await?;
    // With no latest state, return: opening the wanted state either reports why or does not need it.
    let Ok(Plan { base, point: Some(saved), selections, .. }) = latest(&timeline, options) else {
        return Ok(());
    };
    let known = target.connection().backoff().retry(|| recognise(repository, &timeline, target)).await?;
    if !matches!(known, Recognition::Known(known) if known.id == base.group.deployment) {
        return Ok(());
    }
    let members = target.whole().members;
    let now = target.connection().backoff().retry(|| members.now()).await?;
    let needed = to.point().map_or(now, |point| point.min(now));
    if saved >= needed {
        return Ok(());
    }
    let selection = selections.into_iter().next().unwrap_or(base.head.group.selection);
    let once = FollowOptions { deployment: None, selection, interval: FOLLOWER_WAIT, once: true };
    let cause = follow(repository, target, &once, context).await.err();
    let deadline = Instant::now() + FOLLOWER_WAIT;
    while latest(&repository.timeline().await?, options)?.point < Some(needed) {
        if cause.is_none() || Instant::now() > deadline {
            let cause =
                cause.map(|error| format!(", and the rest cannot be saved: {error}")).unwrap_or_default();
            return Err(Error::refused(format!("deletes are saved only up to {saved} ({}){cause}", saved.utc()))
                .with_hint("run `tidemark follow --once` with the backup's login, and give the point that it prints as the second moment"));
        }
        tokio::time::sleep(FOLLOWER_POLL).await;
    }
    Ok(())
}
