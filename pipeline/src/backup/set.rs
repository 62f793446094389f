//! The steps that one replica set goes through in a backup.

use std::time::Duration;

use tidemark_cluster::scan::ReadAt;
use tidemark_cluster::{Connection, Member, Source, SourceSet, code};
use tidemark_history::routing::{MARKER_COLLECTIONS, marks_ddl};
use tidemark_model::{Error, ErrorKind, Layout, OplogSpan, Point, Result, SetRole};
use tidemark_storage::{Consistency, SetOplog};

use super::checkpoint::{self, Checkpoint};
use super::copy::Copier;
use super::listing::{self, Listing};
use super::replaced::Replaced;
use super::tail::Tail;
use super::{BackupPlan, Resources};

/// Each checkpoint ends a pack, so they grow rarer as a backup turns out to be long.
const CHECKPOINT_AFTER_FIRST: Duration = Duration::from_secs(5);
const CHECKPOINT_AFTER_MAX: Duration = Duration::from_secs(60);
const COPY_ROUNDS_MAX: u32 = 3;
const PUSH_AGAIN: Duration = Duration::from_millis(250);
const DDL_PAUSE: Duration = Duration::from_millis(100);

/// Call [`copy`](Self::copy), then [`save_through`](Self::save_through) until the point is agreed,
/// then [`finish`](Self::finish). Dropping it stops all its work.
pub(super) struct SetBackup {
    resources: Resources,
    source: Source,
    plan: BackupPlan,
    set: SourceSet,
    position: usize,
    epoch: u64,
    finishes: u32,
    copier: Copier,
    tail: Option<Tail>,
}

impl SetBackup {
    /// Continues from the set's newest checkpoint, if it has one. `epoch` must be above that of every
    /// earlier holder of the set.
    pub async fn begin(
        resources: &Resources,
        source: &Source,
        plan: &BackupPlan,
        name: &str,
        epoch: u64,
    ) -> Result<Self> {
        let (position, set) = plan.find_set(source, name).await?;
        let (checkpoint, tail) = match checkpoint::newest(&resources.repository, &plan.id, position).await? {
            Some(checkpoint) => {
                resources.context.notice(format!("continuing the copy of {name} from its last checkpoint"));
                let tail = checkpoint
                    .oplog
                    .clone()
                    .map(|oplog| Tail::start(resources, &set.members, &plan.group, oplog));
                (checkpoint, tail)
            }
            None => {
                set.members.connection().backoff().retry(|| start(resources, plan, position, &set)).await?
            }
        };
        Ok(Self {
            resources: resources.clone(),
            source: source.clone(),
            plan: plan.clone(),
            copier: Copier::new(resources.clone(), set.members.clone(), checkpoint),
            set,
            position,
            epoch,
            finishes: 0,
            tail,
        })
    }

    /// Copies the collections, and returns the earliest point at which the backup can end.
    pub async fn copy(&mut self) -> Result<Point> {
        let copier = self.copier.clone();
        let member = self.copy_collections().await?;
        let connection = &member.connection;
        let read_at = copier.progress().read_at;
        if connection.layout() == Layout::Sharded {
            self.add_sharding(connection).await?;
        }
        if self.set.role == SetRole::Config {
            // A shard added after this set's oplog began shows as a break in it. This check
            // finds one added earlier.
            self.plan.find_set(&self.source, &self.set.name).await?;
        }
        let end = match read_at {
            ReadAt::Local => Point::MIN,
            ReadAt::Snapshot(point) => point,
            ReadAt::MajorityAfter(_) => {
                let members = &self.set.members;
                let newest = async || members.newest_write(&members.pick_member().await?).await;
                connection.backoff().retry(newest).await?.point.max(copier.progress().seen)
            }
        };
        copier.progress().seen = end;
        Ok(end)
    }

    /// Returns the member that the copy ended on. With no oplog to say what became of a collection
    /// that was replaced meanwhile, its replacement is copied in its place.
    async fn copy_collections(&self) -> Result<Member> {
        let mut rounds = 0;
        loop {
            let member = tokio::select! {
                member = self.copier.run() => member?,
                Err(error) = self.save_checkpoints() => return Err(error),
            };
            let connection = &member.connection;
            let read_at = self.copier.progress().read_at;
            if matches!(read_at, ReadAt::MajorityAfter(_)) {
                return Ok(member);
            }
            let suspects = Replaced::suspects(connection, &self.copier.progress());
            let find = || Replaced::find(connection, &suspects, &self.plan.group.selection);
            let replaced = connection.backoff().retry(find).await?;
            if read_at != ReadAt::Local {
                return replaced.require_none().map(|()| member);
            }
            let names = replaced.apply(&mut self.copier.progress());
            let Some(first) = names.first() else { return Ok(member) };
            rounds += 1;
            if rounds == COPY_ROUNDS_MAX {
                return Err(Error::failed(format!("{first} is replaced faster than it can be copied"))
                    .with_hint(format!(
                        "pause what replaces it, or pass --exclude {}",
                        first.as_argument()
                    )));
            }
            for name in names {
                self.resources
                    .context
                    .notice(format!("copying {name} again, since it was replaced or renamed"));
            }
        }
    }

    async fn add_sharding(&self, mongos: &Connection) -> Result<()> {
        let routing = mongos.backoff().retry(|| listing::routing(mongos)).await;
        let mut progress = self.copier.progress();
        match routing {
            Err(error) if error.kind() == ErrorKind::Denied => {
                progress.omissions.push("the shard keys, which this user may not read".into());
            }
            routing => {
                let routing = routing?;
                for copy in &mut progress.collections {
                    copy.sharding = routing.sharding(&copy.spec.namespace, copy.size.bytes)?;
                }
            }
        }
        Ok(())
    }

    /// Runs until a checkpoint or the oplog's reader fails.
    async fn save_checkpoints(&self) -> Result<()> {
        let mut pause = CHECKPOINT_AFTER_FIRST;
        loop {
            match &self.tail {
                Some(tail) => tokio::time::timeout(pause, tail.reach(Point::MAX)).await.unwrap_or(Ok(()))?,
                None => tokio::time::sleep(pause).await,
            }
            if pause == CHECKPOINT_AFTER_FIRST {
                self.plan.save(&self.resources.repository).await?;
            }
            self.save(0).await?;
            pause = (pause * 2).min(CHECKPOINT_AFTER_MAX);
        }
    }

    /// Saves the oplog through `candidate` and returns it, or returns a later point to try instead.
    pub async fn save_through(&mut self, candidate: Point) -> Result<Point> {
        let Some(tail) = &self.tail else { return Ok(candidate) };
        let members = &self.set.members;
        let backoff = self.set.members.connection().backoff();
        let push = async {
            loop {
                backoff.retry(|| self.source.push_past(&self.set, candidate)).await?;
                tokio::time::sleep(PUSH_AGAIN).await;
            }
        };
        let reached = tokio::select! {
            biased;
            reached = tail.reach(candidate) => reached,
            failure = push => failure,
        };
        reached?;
        if self.set.role == SetRole::Whole {
            return Ok(candidate);
        }
        if !backoff.retry(|| self.is_inside_ddl(candidate)).await? {
            return Ok(candidate);
        }
        tokio::time::sleep(DDL_PAUSE).await;
        Ok(backoff.retry(|| members.now()).await?.max(candidate.next()))
    }

    async fn is_inside_ddl(&self, point: Point) -> Result<bool> {
        let member = self.set.members.pick_member().await?;
        for collection in MARKER_COLLECTIONS {
            let markers = match member.config_at(collection, point).await {
                // A point that is too old for a snapshot read is not known to be safe.
                Err(error)
                    if matches!(
                        error.server_code(),
                        Some(code::SNAPSHOT_TOO_OLD | code::SNAPSHOT_UNAVAILABLE)
                    ) =>
                {
                    return Ok(true);
                }
                markers => markers?,
            };
            for marker in markers {
                if marks_ddl(collection, marker.as_bytes(), &self.plan.group.selection)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Makes all that has been read durable, and returns the name of the checkpoint that holds it.
    pub async fn finish(&mut self) -> Result<String> {
        self.finishes += 1;
        self.save(self.finishes).await
    }

    async fn save(&self, sequence: u32) -> Result<String> {
        let mut checkpoint = self.copier.progress().clone();
        if let Some(tail) = &self.tail {
            checkpoint.oplog = Some(tail.in_frames().await?);
        }
        self.resources.writer.flush().await?;
        let name = checkpoint::name(self.position, self.epoch, sequence);
        self.resources.repository.save_checkpoint(&self.plan.id, &name, &checkpoint).await?;
        Ok(name)
    }
}

async fn start(
    resources: &Resources,
    plan: &BackupPlan,
    position: usize,
    set: &SourceSet,
) -> Result<(Checkpoint, Option<Tail>)> {
    let (members, selection) = (&set.members, &plan.group.selection);
    let member = members.pick_member().await?;
    let connection = &member.connection;
    if plan.consistency == Consistency::Snapshot {
        return Ok((listing::at_snapshot(members, &member, selection).await?, None));
    }
    if plan.consistency != Consistency::Oplog {
        let listing = Listing::of_data(connection, selection).await?;
        return Ok((
            listing.into_checkpoint(connection, selection, SetRole::Whole, ReadAt::Local, Point::MIN).await?,
            None,
        ));
    }

    let (after, copy_start) = match &plan.parent {
        Some(parent) => {
            let after = parent.starts.get(position).copied();
            (
                after.ok_or_else(|| Error::failed(format!("the plan has no start for {}", set.name)))?,
                parent.saved_through,
            )
        }
        None => {
            // Every transaction that is open at `copy_start` either was when `after` was chosen, or began later.
            let after = member.capture_start().await?;
            (after, members.newest_write(&member).await?.point)
        }
    };
    member.catch_up(copy_start).await?;
    let oplog =
        SetOplog { copy_start, span: OplogSpan { after, last: after, settled: after }, frames: Vec::new() };
    let tail = Tail::start(resources, members, &plan.group, oplog);

    let role = set.role;
    let listing = Listing::for_fold(connection, selection, role).await?;
    // The catalog has no majority reads: what it showed counts only once it cannot be rolled back.
    let shown = members.newest_write(&member).await?;
    member.confirm(shown).await?;
    let mut checkpoint = listing
        .into_checkpoint(connection, selection, role, ReadAt::MajorityAfter(copy_start), shown.point)
        .await?;
    if plan.parent.is_some() {
        // The documents come from the parent and the oplog.
        checkpoint.collections.iter_mut().for_each(|collection| collection.parts = Some(Vec::new()));
    }
    Ok((checkpoint, Some(tail)))
}
