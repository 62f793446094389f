//! What a backup will copy, and with which consistency.

use std::ops::Deref;

use serde::{Deserialize, Serialize};
use tidemark_cluster::{Source, SourceSet, catalog};
use tidemark_model::{Context, Error, ErrorKind, Layout, Point, Result, Selection, is_server_database};
use tidemark_storage::{
    BackupHead, BackupId, Consistency, Enrolled, Group, Repository, Timeline, checked_label,
};

use super::parent::Parent;
use super::{BackupOptions, listing};
use crate::identity::{Asked, enrol, warn_of_name};

const CHECKPOINT_NAME: &str = "plan";

/// All that the sets of one backup must have in common.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackupPlan {
    #[serde(flatten)]
    pub head: BackupHead,
    /// The config servers come first. Without the oplog there is one set, even through mongos.
    pub sets: Vec<String>,
    /// Set for an incremental backup, which copies no collection.
    #[serde(default)]
    pub(super) parent: Option<Parent>,
}

impl Deref for BackupPlan {
    type Target = BackupHead;

    fn deref(&self) -> &BackupHead {
        &self.head
    }
}

impl BackupPlan {
    /// Also returns what the repository held before.
    pub(super) async fn make(
        repository: &Repository,
        source: &Source,
        options: &BackupOptions,
        context: &Context,
    ) -> Result<(Self, Timeline)> {
        let connection = source.connection();
        let started = jiff::Timestamp::now();
        options.validate()?;
        let note = checked_label(options.label.as_deref())?;
        let backoff = connection.backoff();
        let selection = options.selection.clone();
        backoff.retry(|| require_readable(source, &selection)).await?;
        let (consistency, sets) = choose_consistency(source, options.consistency, context).await?;
        let asked = match consistency {
            Consistency::Oplog => Asked::for_oplog(&sets),
            _ => Asked::if_possible(source),
        };
        let name = options.deployment.as_deref();
        let (enrolled, identity) = backoff.retry(|| enrol(repository, source, &asked, name, context)).await?;
        warn_of_name(&enrolled, name, context);
        let (mut taken, mut order) = (None, None);
        if consistency == Consistency::None {
            let time = jiff::Timestamp::from_millisecond(identity.time.timestamp_millis()).unwrap_or(started);
            (taken, order) = (Some(time), Some(backoff.retry(|| position(source, time, &enrolled)).await?));
        }
        let group = Group { deployment: enrolled.deployment.id, selection };
        let mut parent = None;
        if options.incremental && !options.resume {
            match consistency {
                Consistency::Oplog => {
                    parent =
                        Parent::find(&enrolled.timeline, &group, &sets, options.trust_parent, context).await?
                }
                _ => context.notice("taking a full backup, since an incremental one needs the oplog"),
            }
        }
        let head = BackupHead {
            id: BackupId::generate(),
            group,
            label: connection.label().to_owned(),
            layout: connection.layout(),
            consistency,
            server_version: connection.version().to_string(),
            started,
            taken,
            order,
            note,
        };
        let plan = Self { head, sets: sets.into_iter().map(|set| set.name).collect(), parent };
        Ok((plan, enrolled.timeline))
    }

    /// What a prune must leave alone while it runs.
    pub fn backups_in_use(&self) -> Vec<BackupId> {
        self.parent.iter().map(|parent| &parent.id).chain([&self.id]).cloned().collect()
    }

    /// The newest unfinished backup that was planned as this one is, to be continued in its place.
    pub(super) async fn unfinished_like(&self, repository: &Repository) -> Result<Self> {
        let ids = repository.unfinished().await?;
        let mut reason =
            "the repository holds no unfinished backup of this deployment with a checkpoint".to_owned();
        for id in ids.iter().rev() {
            let earlier: Option<Self> = repository.checkpoint(id, CHECKPOINT_NAME).await?;
            let Some(earlier) = earlier.filter(|plan| plan.group.deployment == self.group.deployment) else {
                continue;
            };
            match earlier.difference_from(self) {
                None => return Ok(earlier),
                Some(difference) => reason = format!("the backup {id} {difference}"),
            }
        }
        Err(Error::refused(format!("cannot resume: {reason}"))
            .with_hint("leave out --resume to start a new backup"))
    }

    fn difference_from(&self, new: &Self) -> Option<String> {
        if self.group != new.group {
            Some(format!("is of {}, not of {}", self.group.selection, new.group.selection))
        } else if self.consistency != new.consistency {
            Some("has another consistency".into())
        } else if self.sets != new.sets {
            Some("was begun with other shards".into())
        } else if self.server_version != new.server_version {
            Some(format!("was begun on MongoDB {}", self.server_version))
        } else {
            None
        }
    }

    /// Lets [`unfinished_like`](Self::unfinished_like) find this backup.
    pub(super) async fn save(&self, repository: &Repository) -> Result<()> {
        repository.save_checkpoint(&self.id, CHECKPOINT_NAME, self).await
    }

    pub async fn can_resume(&self, repository: &Repository) -> Result<bool> {
        Ok(repository.checkpoint::<Self>(&self.id, CHECKPOINT_NAME).await?.is_some())
    }

    /// The position and the servers of the set called `name`, unless the cluster has changed.
    pub(super) async fn find_set(&self, source: &Source, name: &str) -> Result<(usize, SourceSet)> {
        let mut sets = match self.consistency {
            Consistency::Oplog => source.connection().backoff().retry(|| source.sets()).await?,
            _ => vec![source.whole()],
        };
        let is_unchanged = sets.iter().map(|set| &set.name).eq(&self.sets);
        match sets.iter().position(|set| set.name == name) {
            Some(position) if is_unchanged => Ok((position, sets.swap_remove(position))),
            _ => Err(Error::failed("a shard was added or removed during the backup")
                .with_hint("take a new backup")),
        }
    }
}

/// Refuses a backup that would hold less than `selection`.
async fn require_readable(source: &Source, selection: &Selection) -> Result<()> {
    source.require_whole().await?;
    let mut databases = listing::databases_for(source.connection(), selection).await?;
    if selection.has_includes() {
        databases.retain(|name| selection.touches_database(name) && !is_server_database(name));
        let specs = catalog::collections(source.connection(), &databases).await?;
        selection.require_matches(specs.iter().map(|spec| &spec.namespace))?;
    }
    Ok(())
}

/// The position of a backup with no point in the deployment's history. A standalone has only
/// its clock, which can be set back.
async fn position(source: &Source, time: jiff::Timestamp, enrolled: &Enrolled) -> Result<Point> {
    if source.connection().layout() != Layout::Standalone {
        return source.whole().members.now().await;
    }
    Ok(enrolled.timeline.position_after(&enrolled.deployment.id, time))
}

async fn choose_consistency(
    source: &Source,
    asked: Option<Consistency>,
    context: &Context,
) -> Result<(Consistency, Vec<SourceSet>)> {
    let layout = source.connection().layout();
    let without_oplog = |consistency| Ok((consistency, vec![source.whole()]));
    match asked {
        None if layout == Layout::Standalone => {
            context.warn("a standalone server has no oplog, so the copy is not of one moment unless writes are stopped");
            without_oplog(Consistency::None)
        }
        Some(Consistency::Snapshot) if layout == Layout::Standalone => Err(Error::refused(
            "a standalone server has no snapshot reads",
        )
        .with_hint("use --consistency none, or restart it as a replica set of one member, with --replSet")),
        Some(Consistency::Oplog) => {
            Ok((Consistency::Oplog, source.connection().backoff().retry(|| source.readable_sets()).await?))
        }
        Some(weaker) => without_oplog(weaker),
        None => {
            // Retry, so that an election does not lower the consistency. Shards get a short limit, since a
            // firewall may block them for good.
            let retries = match layout {
                Layout::Sharded => tidemark_model::Backoff::for_up_to(std::time::Duration::from_secs(5)),
                _ => source.connection().backoff(),
            };
            match retries.retry(|| source.readable_sets()).await {
                Ok(sets) => Ok((Consistency::Oplog, sets)),
                Err(error) if error.kind() == ErrorKind::Denied || layout == Layout::Sharded => {
                    context.warn_with_hint(
                        format!("{error}. Using a snapshot read, which no saved oplog can continue"),
                        error.hint().map(|hint| format!("to save the oplog too, {hint}")),
                    );
                    without_oplog(Consistency::Snapshot)
                }
                Err(error) => Err(error),
            }
        }
    }
}
