//! A MongoDB to back up or to restore into.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use derive_setters::Setters;
use tidemark_cluster::{Connection, MemberPolicy, ShardLogin, Source};

use crate::Result;

/// Which members to read from, and how to log in to shards. A restore uses none of this.
#[derive(Clone, Setters)]
#[setters(prefix = "with_", strip_option)]
#[non_exhaustive]
pub struct ConnectOptions {
    /// Read only from this member, given as `HOST:PORT`.
    pub node: Option<String>,
    /// How far a member may be behind the newest write. The default is 30 seconds.
    pub max_lag: Duration,
    /// Prefer hidden members. Finding them needs the role `clusterMonitor`.
    pub hidden: bool,
    /// Read only from members that have these tags.
    pub tags: BTreeMap<String, String>,
    /// The name and password of a user that exists on each shard. The default is the URI's user.
    pub shard_login: Option<(String, String)>,
    /// The database of the agents' control collections. The default is `admin`.
    pub control_database: String,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        let MemberPolicy { node, max_lag, hidden, tags } = MemberPolicy::default();
        Self { node, max_lag, hidden, tags, shard_login: None, control_database: "admin".into() }
    }
}

/// A connection to a standalone server, a replica set or a sharded cluster. Clones share it.
#[derive(Clone)]
pub struct Deployment {
    /// Sends every command to the primary.
    pub(crate) connection: Connection,
    pub(crate) source: Source,
    /// `None` for work that already holds the agents' locks.
    pub(crate) control_database: Option<String>,
}

impl Deployment {
    /// Connects by any MongoDB connection string.
    pub async fn connect(uri: &str) -> Result<Self> {
        Self::connect_with(uri, &ConnectOptions::default()).await
    }

    /// As [`connect`](Self::connect), with a choice of members.
    pub async fn connect_with(uri: &str, options: &ConnectOptions) -> Result<Self> {
        let ConnectOptions { node, max_lag, hidden, tags, shard_login, control_database } = options.clone();
        let connection = Connection::open(uri).await?;
        let policy = MemberPolicy { node, max_lag, hidden, tags };
        let shard_login = shard_login.map(|(user, password)| ShardLogin { user, password });
        Ok(Self {
            source: Source::new(connection.clone(), policy, shard_login),
            connection,
            control_database: Some(control_database),
        })
    }

    /// The replica set's name, or else the first host. This holds no secret.
    pub fn label(&self) -> &str {
        self.connection.label()
    }
}

impl fmt::Debug for Deployment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Deployment").field(&self.label()).finish()
    }
}

impl fmt::Debug for ConnectOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectOptions")
            .field("node", &self.node)
            .field("max_lag", &self.max_lag)
            .field("hidden", &self.hidden)
            .field("tags", &self.tags)
            .field("shard_user", &self.shard_login.as_ref().map(|(user, _)| user))
            .field("control_database", &self.control_database)
            .finish()
    }
}
