//! A replica set, and the choice of which member to read from.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use bson::{RawDocumentBuf, Timestamp, rawdoc};
use futures::future::join_all;
use mongodb::options::{ReadPreference, SelectionCriteria};
use tidemark_model::{Error, ErrorKind, Layout, OpTime, Point, Result, raw};

use crate::{Connection, Member};

/// A member that takes longer than this to answer `hello` is skipped, so that it does not delay the rest.
const PROBE_LIMIT: Duration = Duration::from_secs(3);

/// Which members may be read from. Among them, secondaries come first.
#[derive(Clone, Debug)]
pub struct MemberPolicy {
    /// Only this member.
    pub node: Option<String>,
    /// How far a member may be behind the newest write.
    pub max_lag: Duration,
    /// Whether hidden members count too, ahead of all others. Finding them needs `clusterMonitor`.
    pub hidden: bool,
    /// Tags that the member must have.
    pub tags: BTreeMap<String, String>,
}

impl Default for MemberPolicy {
    fn default() -> Self {
        Self { node: None, max_lag: Duration::from_secs(30), hidden: false, tags: BTreeMap::new() }
    }
}

/// A replica set. A standalone server or a mongos is treated as a set with itself as the only member.
#[derive(Clone)]
pub struct ReplicaSet {
    connection: Connection,
    policy: MemberPolicy,
    /// The URI's `readPreference`, which narrows the policy further.
    preference: Option<ReadPreference>,
    connections: Arc<Mutex<HashMap<String, Connection>>>,
}

struct Candidate {
    member: Member,
    hello: RawDocumentBuf,
}

impl Candidate {
    fn is(&self, flag: &str) -> bool {
        self.hello.get_bool(flag).unwrap_or(false)
    }

    fn last_write(&self) -> Point {
        raw::path(self.hello.as_bytes(), "lastWrite.opTime.ts")
            .ok()
            .flatten()
            .and_then(|ts| ts.as_point())
            .unwrap_or_default()
    }

    fn has_tags<'a>(&self, mut tags: impl Iterator<Item = (&'a String, &'a String)>) -> bool {
        tags.all(|(name, value)| {
            self.hello
                .get_document("tags")
                .and_then(|tags| tags.get_str(name))
                .is_ok_and(|found| found == value)
        })
    }
}

impl ReplicaSet {
    /// `deployment` is the connection that the user's URI opened; `connection` reaches this set.
    pub(crate) fn new(connection: Connection, deployment: &Connection, policy: &MemberPolicy) -> Self {
        let preference = match &deployment.options().selection_criteria {
            Some(SelectionCriteria::ReadPreference(preference)) => Some(preference.clone()),
            _ => None,
        };
        Self {
            connection: connection.preferring_primary(),
            policy: policy.clone(),
            preference,
            connections: Arc::default(),
        }
    }

    /// Reaches the primary, or a secondary while there is none.
    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// The best member to read from.
    pub async fn pick_member(&self) -> Result<Member> {
        Ok(self.fit_members().await?.swap_remove(0))
    }

    /// Every member that may be read from, best first. It is an error if there is none.
    pub async fn fit_members(&self) -> Result<Vec<Member>> {
        if self.connection.layout() != Layout::ReplicaSet {
            return Ok(vec![self.as_member()]);
        }
        let hello = self.connection.command("admin", rawdoc! { "hello": 1 }).await?;
        let hosts = self.hosts(&hello).await?;
        let probes = join_all(hosts.iter().map(|host| self.probe(host))).await;
        let newest = probes.iter().flatten().map(Candidate::last_write).max().unwrap_or_default();
        let newest = newest.max(Candidate { member: self.as_member(), hello }.last_write());

        let (mut fit, mut reasons) = (Vec::new(), Vec::new());
        for (host, probe) in hosts.iter().zip(probes) {
            match probe.and_then(|candidate| self.require_suitable(candidate, newest)) {
                Ok(candidate) => fit.push(candidate),
                Err(error) if error.kind() == ErrorKind::Denied => return Err(error),
                Err(reason) => reasons.push(format!("{host}: {reason}")),
            }
        }
        if fit.is_empty() {
            return Err(Error::unavailable(format!(
                "{} has no member fit to read from ({})",
                self.connection.label(),
                reasons.join("; ")
            ))
            .with_hint(
                "check the members' health, or relax --node, --tag, --max-lag or the URI's readPreference",
            ));
        }
        let primary_first = matches!(self.preference, Some(ReadPreference::PrimaryPreferred { .. }));
        fit.sort_by_key(|candidate| {
            (candidate.member.is_secondary == primary_first, !candidate.is("hidden"))
        });
        Ok(fit.into_iter().map(|candidate| candidate.member).collect())
    }

    async fn hosts(&self, hello: &RawDocumentBuf) -> Result<Vec<String>> {
        if let Some(host) = self.policy.node.as_deref().or(self.connection.named_member()) {
            // Another set's member would give that set's data under this one's name.
            let its_set = self.probe(host).await?.hello.get_str("setName").map(str::to_owned).ok();
            if its_set.as_deref() != hello.get_str("setName").ok() {
                return Err(Error::refused(format!("{host} is not a member of {}", self.connection.label()))
                    .with_hint("check --node"));
            }
            return Ok(vec![host.to_owned()]);
        }
        if self.policy.hidden {
            let reply = self.connection.command("admin", rawdoc! { "replSetGetConfig": 1 }).await;
            let reply = reply.map_err(|error| {
                error.with_hint(
                    "finding hidden members needs the role clusterMonitor; --node names one without it",
                )
            })?;
            let members = raw::elements(reply.get_document("config")?.get_array("members")?.as_bytes());
            return members
                .map(|member| Ok(bson::RawDocument::from_bytes(member?.value)?.get_str("host")?.to_owned()))
                .collect();
        }
        let lists = ["hosts", "passives"].into_iter().filter_map(|list| hello.get_array(list).ok());
        Ok(lists
            .flat_map(|list| raw::elements(list.as_bytes()))
            .filter_map(|host| host.ok()?.as_str().map(str::to_owned))
            .collect())
    }

    async fn probe(&self, host: &str) -> Result<Candidate> {
        let connection = self.connection_to(host)?;
        let hello =
            tokio::time::timeout(PROBE_LIMIT, connection.command("admin", rawdoc! { "hello": 1 })).await;
        let hello = hello.map_err(|_| Error::unavailable(format!("{host} does not answer")))??;
        let is_secondary = hello.get_bool("secondary").unwrap_or(false);
        Ok(Candidate { member: Member::new(host, connection, is_secondary), hello })
    }

    fn connection_to(&self, host: &str) -> Result<Connection> {
        let mut connections = self.connections.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(connection) = connections.get(host) {
            return Ok(connection.clone());
        }
        let connection = self
            .connection
            .redirect(None, &[host], |options| options.server_selection_timeout = Some(PROBE_LIMIT))?;
        connections.insert(host.to_owned(), connection.clone());
        Ok(connection)
    }

    fn require_suitable(&self, candidate: Candidate, newest: Point) -> Result<Candidate> {
        let lag =
            Duration::from_secs(newest.seconds().saturating_sub(candidate.last_write().seconds()).into());
        let is_secondary = candidate.member.is_secondary;
        let tag_sets = match &self.preference {
            Some(
                ReadPreference::Secondary { options }
                | ReadPreference::SecondaryPreferred { options }
                | ReadPreference::PrimaryPreferred { options }
                | ReadPreference::Nearest { options },
            ) => options.as_ref().and_then(|options| options.tag_sets.as_ref()),
            _ => None,
        };
        let preferred = match self.preference {
            Some(ReadPreference::Primary) => !is_secondary,
            Some(ReadPreference::Secondary { .. }) => is_secondary,
            _ => true,
        } && (!is_secondary
            || tag_sets.is_none_or(|sets| sets.iter().any(|tags| candidate.has_tags(tags.iter()))));
        let reason: String = if !is_secondary && !candidate.is("isWritablePrimary") {
            "neither a primary nor a secondary".into()
        } else if lag > self.policy.max_lag {
            format!("{} s behind", lag.as_secs())
        } else if !candidate.has_tags(self.policy.tags.iter()) {
            "lacks the tags".into()
        } else if !preferred {
            "ruled out by readPreference".into()
        } else {
            return Ok(candidate);
        };
        Err(Error::unavailable(reason))
    }

    pub(crate) fn as_member(&self) -> Member {
        Member::new(self.connection.label(), self.connection.clone(), false)
    }

    /// A write at or after everything that `member` or the primary has shown to a reader so far.
    /// A secondary shows a catalog change before it counts it as applied, so the primary is asked too.
    pub async fn newest_write(&self, member: &Member) -> Result<OpTime> {
        let primary = self.as_member();
        let (own, primarys) = tokio::try_join!(member.newest_entry(), primary.newest_entry())?;
        Ok(own.max(primarys))
    }

    /// The deployment's current cluster time. It needs no right to read the oplog.
    pub async fn now(&self) -> Result<Point> {
        if self.connection.layout() == Layout::ReplicaSet {
            return Ok(self.as_member().last_applied().await?.point);
        }
        // Asking every shard brings this mongos up to date with writes that went through others.
        let reply =
            self.connection.command("admin", rawdoc! { "listDatabases": 1, "nameOnly": true }).await?;
        let time = raw::path(reply.as_bytes(), "$clusterTime.clusterTime")?.and_then(|time| time.as_point());
        time.ok_or_else(|| Error::refused("a standalone server has no cluster time"))
    }

    /// Makes an idle set log a no-op after `point`, which proves that its oplog is complete up to there. If
    /// the user lacks the right, the primary's own no-op every ten seconds has the same effect.
    pub async fn push_past(&self, point: Point) -> Result<()> {
        if self.as_member().last_applied().await?.point >= point {
            return Ok(());
        }
        // This set's clock may lag the one that gave the point, so one no-op may not be enough.
        let note = rawdoc! { "appendOplogNote": 1, "data": { "tidemark": Timestamp::from(point) }, "writeConcern": { "w": 1 } };
        match self.connection.command("admin", note).await {
            Err(error) if error.kind() != ErrorKind::Unavailable => {
                tracing::debug!(%error, "waiting for the set's own no-op")
            }
            outcome => drop(outcome?),
        }
        Ok(())
    }

    /// Tells this set the cluster time that `other` knows, signed as the server wants it.
    pub async fn learn_time_from(&self, other: &Connection) -> Result<()> {
        let from = other.client();
        let to = self.connection.client();
        let gossip = async move {
            let mut knowing = from.start_session().await?;
            let mut learning = to.start_session().await?;
            from.database("admin").run_command(bson::doc! { "ping": 1 }).session(&mut knowing).await?;
            if let Some(time) = knowing.cluster_time() {
                learning.advance_cluster_time(time);
            }
            to.database("admin").run_command(bson::doc! { "ping": 1 }).session(&mut learning).await.map(drop)
        };
        self.connection.in_time(gossip).await
    }
}
