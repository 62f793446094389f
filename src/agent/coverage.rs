//! How recent a repository's backups and saved oplog are, and the copy of that summary in the deployment.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tidemark_storage::{DeploymentRecord, Protection, StandbyRecord, Timeline};

use crate::{BackupId, Consistency, Point, Selection};

const BACKUPS_COPIED_MAX: usize = 1000;

/// The last good backup of one selection of one deployment, and how far saved oplog carries it.
///
/// A good backup is as consistent as its deployment allows, is no weaker than another of the
/// selection, was not imported, and has not failed its last verification or drill.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Coverage {
    /// The replica set's name, or the first host, of the deployment.
    pub source: String,
    /// That deployment's name.
    pub deployment: String,
    /// The collections that are backed up or followed.
    pub selection: Selection,
    /// The backup.
    pub backup: BackupId,
    /// When the data was as the backup has it.
    pub time: Timestamp,
    /// The last moment that can be restored; `None` if no good backup holds oplog.
    pub restorable_until: Option<Timestamp>,
}

/// A standby, as it last reported itself to the repository.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StandbyInfo {
    /// The replica set's name, or the first host, of the deployment that it keeps up.
    pub target: String,
    /// The name of the deployment that it follows.
    pub deployment: String,
    /// The state that it has, or is being loaded with.
    pub point: Point,
    /// False during its first load.
    pub loaded: bool,
    /// The time from its point to the present.
    pub lag_seconds: u64,
    /// How much of that it is meant to have.
    pub delay_seconds: u64,
    /// When it last reported.
    pub seen: Timestamp,
    /// Why it stopped, if that was a failure.
    pub failure: Option<String>,
}

/// What a repository says of the deployments in question.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Health {
    pub coverage: Vec<Coverage>,
    pub alarms: Vec<String>,
    pub doubts: Vec<String>,
    /// The standbys of all deployments.
    pub standbys: Vec<StandbyInfo>,
}

impl Health {
    pub fn of<'a>(
        timeline: &Timeline,
        deployments: impl IntoIterator<Item = &'a DeploymentRecord>,
        standbys: Vec<StandbyRecord>,
    ) -> Self {
        let standby = |record: StandbyRecord| StandbyInfo {
            target: record.target,
            deployment: timeline.name_of(&record.deployment).into(),
            point: record.point,
            loaded: record.is_loaded,
            lag_seconds: 0,
            delay_seconds: record.delay_seconds,
            seen: record.seen,
            failure: record.failure,
        };
        let mut health = Self { standbys: standbys.into_iter().map(standby).collect(), ..Self::default() };
        for deployment in deployments {
            let coverage = |Protection { selection, backup, until }| Coverage {
                source: backup.label.clone(),
                deployment: deployment.name.clone(),
                selection: selection.clone(),
                backup: backup.id.clone(),
                time: backup.time(),
                restorable_until: until
                    .and_then(|until: Point| Timestamp::from_second(until.seconds().into()).ok()),
            };
            health.coverage.extend(timeline.protection(&deployment.id).into_iter().map(coverage));
            health.alarms.extend(timeline.alarms(deployment));
            health.doubts.extend(timeline.doubts(deployment));
        }
        health
    }
}

/// A summary of the repository, for users who can reach the deployment but not the repository.
#[derive(Serialize, Deserialize)]
pub(super) struct BackupList {
    pub as_of: bson::DateTime,
    /// The id in the repository; empty if the deployment has none yet.
    pub deployment: String,
    #[serde(flatten)]
    pub health: Health,
    /// The newest ones, oldest first.
    backups: Vec<CoverageRecord>,
}

#[derive(Serialize, Deserialize)]
struct CoverageRecord {
    id: BackupId,
    point: Option<Point>,
    consistency: Consistency,
    stored_bytes: u64,
}

impl BackupList {
    pub fn of(
        timeline: &Timeline,
        deployment: Option<&DeploymentRecord>,
        standbys: Vec<StandbyRecord>,
        as_of: bson::DateTime,
    ) -> Self {
        let id = deployment.map(|known| known.id.clone()).unwrap_or_default();
        let ours: Vec<_> = timeline.backups_of(&id).collect();
        let backups =
            ours[ours.len().saturating_sub(BACKUPS_COPIED_MAX)..].iter().map(|backup| CoverageRecord {
                id: backup.id.clone(),
                point: backup.point,
                consistency: backup.consistency,
                stored_bytes: backup.stored_bytes,
            });
        Self {
            as_of,
            health: Health::of(timeline, deployment, standbys),
            backups: backups.collect(),
            deployment: id,
        }
    }
}
