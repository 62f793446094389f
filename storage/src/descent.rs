//! Which of a repository's deployments a server is.
//!
//! A clone and a reverted disk give the id of their original. So a server must also run on the hosts
//! that the repository knows, and its oplog must not lack the newest entry that the repository has.

use async_trait::async_trait;
use futures::TryStreamExt;
use tidemark_model::{Budget, Descent, EntryDigest, ErrorKind, KnownEntry, Result};

use crate::deployments::{TRIES_MAX, contended};
use crate::{DeploymentRecord, Repository, Timeline, check_deployment_name};

/// Enough to read one frame at a time.
const READ_BYTES: usize = 8 << 20;

/// What a server says of itself.
#[derive(Clone, Debug)]
pub struct Server {
    /// `None` if the user may not see it.
    pub uuid: Option<String>,
    /// Used in place of the UUID when the user may not see that.
    pub id_from_label: String,
    /// The default for its name.
    pub label: String,
    /// Empty if they are not known.
    pub hosts: Vec<String>,
    pub is_standalone: bool,
}

/// The replica sets of a server whose oplog can be asked.
#[async_trait]
pub trait Oplogs: Sync {
    fn sets(&self) -> Vec<String>;
    async fn descent(&self, set: &str, known: &KnownEntry) -> Result<Descent>;
}

pub enum Recognition<'a> {
    Known(&'a DeploymentRecord),
    /// It began as a copy of this one, and has another history or other hosts.
    Forked(&'a DeploymentRecord),
    New,
}

/// The deployment that a writer stores under.
pub struct Enrolled {
    pub deployment: DeploymentRecord,
    pub is_new: bool,
    /// Good for naming the deployment, but not for planning a restore: its prefixes were listed concurrently.
    pub timeline: Timeline,
}

impl Repository {
    /// Finds the deployment that `server` is, or records it as a new one, by default under `name`.
    pub async fn enrol(&self, server: &Server, oplogs: &dyn Oplogs, name: Option<&str>) -> Result<Enrolled> {
        name.map(check_deployment_name).transpose()?;
        for _ in 0..TRIES_MAX {
            let mut timeline = self.quick_timeline().await?;
            let (mut deployment, is_new) = match self.recognise(&timeline, server, oplogs, name).await? {
                Recognition::Known(known) => (known.clone(), false),
                Recognition::Forked(parent) => (self.new_record(&timeline, server, name, Some(parent)), true),
                Recognition::New => (self.new_record(&timeline, server, name, None), true),
            };
            deployment.server = server.uuid.clone().unwrap_or(deployment.server);
            deployment.is_named |= name == Some(&deployment.name);
            if !server.hosts.iter().all(|host| deployment.hosts.contains(host)) {
                deployment.hosts.clone_from(&server.hosts);
            }
            if self.save_deployment(&deployment, &timeline).await? {
                self.record_implied(&timeline, Some(&deployment.id)).await?;
                timeline.add_deployment(deployment.clone());
                return Ok(Enrolled { deployment, is_new, timeline });
            }
        }
        Err(contended())
    }

    /// Writers that detect the same fork at the same time compute the same id.
    fn new_record(
        &self,
        timeline: &Timeline,
        server: &Server,
        name: Option<&str>,
        parent: Option<&DeploymentRecord>,
    ) -> DeploymentRecord {
        let others = timeline.deployments();
        let server_id = server.uuid.as_ref().unwrap_or(&server.id_from_label);
        let mut id = server_id.clone();
        while others.iter().any(|other| other.id == id) {
            id = self.secrets.token(format!("{id} {}", server.hosts.join(",")).as_bytes());
        }
        let record = DeploymentRecord::new(id, server_id.clone(), name.unwrap_or(&server.label), others);
        DeploymentRecord { forked_from: parent.map(|parent| parent.id.clone()), ..record }
    }

    /// Writes nothing. `name` is used only for a standalone server, which has no oplog to prove its descent.
    pub async fn recognise<'a>(
        &self,
        timeline: &'a Timeline,
        server: &Server,
        oplogs: &dyn Oplogs,
        name: Option<&str>,
    ) -> Result<Recognition<'a>> {
        let shares_a_host =
            |known: &DeploymentRecord| known.hosts.iter().any(|host| server.hosts.contains(host));
        let has_its_id = |known: &&DeploymentRecord| {
            known.server == server.id_from_label
                || server.uuid.as_ref().map_or_else(|| shares_a_host(known), |uuid| *uuid == known.server)
        };
        let may_be_its_hosts = |known: &&DeploymentRecord| {
            known.hosts.is_empty()
                || server.hosts.is_empty()
                || shares_a_host(known)
                || (server.is_standalone && name == Some(&known.name))
        };
        let mut newest_first = timeline.deployments().iter().rev().filter(has_its_id);
        let mut unproven = None;
        for known in newest_first.clone().filter(may_be_its_hosts) {
            let mut worst = Descent::Proven;
            for set in oplogs.sets() {
                if let Some(entry) = self.known_entry(timeline, &known.id, &set).await? {
                    worst = worst.max(oplogs.descent(&set, &entry).await?);
                }
            }
            match worst {
                Descent::Proven => return Ok(Recognition::Known(known)),
                Descent::Unknown => unproven = unproven.or(Some(known)),
                Descent::Forked => {}
            }
        }
        let parent = newest_first.clone().find(may_be_its_hosts).or(newest_first.next_back());
        Ok(unproven.map(Recognition::Known).or(parent.map(Recognition::Forked)).unwrap_or(Recognition::New))
    }

    async fn known_entry(
        &self,
        timeline: &Timeline,
        deployment: &str,
        set: &str,
    ) -> Result<Option<KnownEntry>> {
        let segments = timeline.groups_of(deployment).filter_map(|group| timeline.chain(group, set));
        let segment = segments.flat_map(|chain| &chain.segments).max_by_key(|segment| segment.span.last);
        let own_end =
            |backup: &crate::BackupSummary| Some(backup.sets.iter().find(|own| own.name == set)?.span?.last);
        let backup =
            timeline.backups_of(deployment).filter_map(|backup| Some((own_end(backup)?, &backup.id))).max();
        // Count entries whose segment or backup is lost too, or a fork's oplog could fill the hole.
        let tracks: Vec<_> = timeline.groups_of(deployment).map(|group| timeline.track(group, set)).collect();
        let seen = timeline.seen_ends().filter(|(track, _)| tracks.contains(track)).map(|(_, end)| end);
        let held = segment.map(|segment| segment.span.last).max(backup.map(|(end, _)| end));
        let Some(last) = seen.chain(timeline.lost_of(deployment).filter_map(own_end)).chain(held).max()
        else {
            return Ok(None);
        };
        let read = async {
            let budget = Budget::new(READ_BYTES);
            let mut entries = match (segment.filter(|segment| Some(segment.span.last) == held), backup) {
                (Some(segment), _) => self.read_segments(vec![segment.clone()], budget),
                (None, Some((_, id))) => {
                    let sets = self.manifest(id).await?.sets.into_iter();
                    let frames = sets.filter(|own| own.name == set).filter_map(|own| own.oplog?.frames.pop());
                    self.read_frames(frames.collect(), budget)
                }
                (None, None) => return Ok(None),
            };
            let mut digest = None;
            while let Some(batch) = entries.try_next().await? {
                digest = batch
                    .documents()
                    .filter_map(EntryDigest::stored_in)
                    .max_by_key(|digest| digest.point)
                    .or(digest);
            }
            Ok::<_, tidemark_model::Error>(digest)
        };
        // An object that is damaged, pruned or archived must not stop new backups, and its key
        // still has the term.
        let digest = match read.await {
            Err(error) if error.kind() != ErrorKind::Unavailable => None,
            digest => digest?,
        };
        Ok(Some(KnownEntry { last, digest }))
    }
}
