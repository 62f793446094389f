//! A deployment, seen as the replica sets that hold its data.

use std::sync::Arc;

use bson::rawdoc;
use futures::future::try_join_all;
use mongodb::options::Credential;
use tidemark_model::{CONFIG_SET, Error, ErrorKind, Layout, Point, Result, SetRole, Version, raw};
use tokio::sync::OnceCell;

use crate::{Connection, MemberPolicy, ReplicaSet, Rights, catalog};

/// A user that exists on each shard itself. A cluster's own users live only on its config servers.
#[derive(Clone)]
pub struct ShardLogin {
    pub user: String,
    pub password: String,
}

#[derive(Clone)]
pub struct SourceSet {
    /// The shard's id, `config`, or else the deployment's label.
    pub name: String,
    pub role: SetRole,
    pub members: ReplicaSet,
    /// From 8.0, a cluster of several shards restricts direct reads, also those of its config servers.
    has_several_shards: bool,
}

#[derive(Clone)]
pub struct Source {
    connection: Connection,
    policy: MemberPolicy,
    shard_login: Option<ShardLogin>,
    /// Set once the deployment is known not to be a shard or the config servers of a cluster.
    is_whole: Arc<OnceCell<()>>,
}

impl Source {
    pub fn new(connection: Connection, policy: MemberPolicy, shard_login: Option<ShardLogin>) -> Self {
        Self { connection: connection.preferring_primary(), policy, shard_login, is_whole: Arc::default() }
    }

    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    pub fn policy(&self) -> &MemberPolicy {
        &self.policy
    }

    /// The deployment as one set; for a sharded cluster, read through mongos.
    pub fn whole(&self) -> SourceSet {
        // A host's name can change between runs, and only a replica set has an oplog to continue.
        let name =
            if self.connection.layout() == Layout::ReplicaSet { self.connection.label() } else { "all" };
        let members = ReplicaSet::new(self.connection.clone(), &self.connection, &self.policy);
        SourceSet { name: name.to_owned(), role: SetRole::Whole, members, has_several_shards: false }
    }

    /// Refuses a shard or the config servers of a cluster, which hold only a part of its data.
    pub async fn require_whole(&self) -> Result<()> {
        let check = async {
            if self.connection.layout() != Layout::ReplicaSet {
                return Ok(());
            }
            let hello = self.connection.command("admin", rawdoc! { "hello": 1 }).await?;
            let part = if hello.get("configsvr")?.is_some() {
                "the config servers"
            } else if self.is_shard().await? {
                "one shard"
            } else {
                return Ok(());
            };
            Err(Error::refused(format!(
                "the URI names {}, {part} of a sharded cluster",
                self.connection.label()
            ))
            .with_hint("give the URI of a mongos of that cluster"))
        };
        self.is_whole.get_or_try_init(|| check).await.map(drop)
    }

    /// Each of the two checks needs a right that the role `backup` has. For a user with
    /// neither, this is false.
    async fn is_shard(&self) -> Result<bool> {
        match self.connection.command("admin", rawdoc! { "serverStatus": 1, "metrics": 0 }).await {
            Err(error) if error.kind() == ErrorKind::Denied => {}
            status => {
                return Ok(raw::path(status?.as_bytes(), "sharding.configsvrConnectionString")?.is_some());
            }
        }
        let identity = rawdoc! { "find": "system.version", "filter": { "_id": "shardIdentity" } };
        match self.connection.query("admin", identity).await {
            Err(error) if error.kind() == ErrorKind::Denied => Ok(false),
            found => Ok(!found?.is_empty()),
        }
    }

    /// The sets that have an oplog of their own, as of now; the config servers come first.
    pub async fn sets(&self) -> Result<Vec<SourceSet>> {
        if self.connection.layout() != Layout::Sharded {
            self.require_whole().await?;
            return Ok(vec![self.whole()]);
        }
        let status = self.connection.command("admin", rawdoc! { "serverStatus": 1, "metrics": 0 }).await?;
        let config_address = status.get_document("sharding")?.get_str("configsvrConnectionString")?;
        let shards = self
            .connection
            .query(
                "config",
                rawdoc! { "find": "shards", "sort": { "_id": 1 }, "readConcern": { "level": "majority" } },
            )
            .await?;
        let mut sets = vec![self.set_at(CONFIG_SET, config_address, shards.len() > 1)?];
        for shard in &shards {
            if shard.get_str("_id")? != CONFIG_SET {
                sets.push(self.set_at(shard.get_str("_id")?, shard.get_str("host")?, shards.len() > 1)?);
            }
        }
        Ok(sets)
    }

    /// `address` is `SET/HOST,HOST`.
    fn set_at(&self, name: &str, address: &str, has_several_shards: bool) -> Result<SourceSet> {
        let (set, hosts) = address
            .split_once('/')
            .ok_or_else(|| Error::failed(format!("the shard {name} is not a replica set")))?;
        let role = if name == CONFIG_SET { SetRole::Config } else { SetRole::Shard };
        let connection =
            self.connection.redirect(Some(set), &hosts.split(',').collect::<Vec<_>>(), |options| {
                if let (SetRole::Shard, Some(ShardLogin { user, password })) =
                    (role, self.shard_login.clone())
                {
                    options.credential = Some(
                        Credential::builder()
                            .username(user)
                            .password(password)
                            .source("admin".to_owned())
                            .build(),
                    );
                }
            })?;
        let members = ReplicaSet::new(connection, &self.connection, &self.policy);
        Ok(SourceSet { name: name.to_owned(), role, members, has_several_shards })
    }

    /// The sets, once each has shown that it can be read directly, oplog included.
    pub async fn readable_sets(&self) -> Result<Vec<SourceSet>> {
        if self.connection.layout() == Layout::Standalone {
            return Err(Error::refused("a standalone server has no oplog")
                .with_hint("restart it as a replica set of one member, with --replSet"));
        }
        let sets = self.sets().await?;
        try_join_all(sets.iter().map(SourceSet::check_access)).await?;
        Ok(sets)
    }

    /// An id that every member and every mongos of a deployment gives alike, for its whole life.
    ///
    /// It is the UUID of `admin.system.version`, since the role `backup` may not read the replica
    /// set's own id. A user who may not list `admin` cannot read the oplog of others either, and
    /// gets an id made from the deployment's label.
    pub async fn deployment_id(&self) -> Result<String> {
        let id =
            match catalog::collections_of(&self.connection, "admin", rawdoc! { "name": "system.version" })
                .await
            {
                Err(error) if error.kind() == ErrorKind::Denied => None,
                listed => listed?.first().and_then(|spec| spec.id),
            };
        match id {
            Some(id) => Ok(id.to_string()),
            None => self.id_from_label().await,
        }
    }

    pub(crate) async fn id_from_label(&self) -> Result<String> {
        let hello = self.connection.command("admin", rawdoc! { "hello": 1 }).await?;
        let hosts = raw::field(hello.as_bytes(), "hosts")?.map(|hosts| hosts.value).unwrap_or_default();
        let hash = xxhash_rust::xxh3::xxh3_128(&[self.connection.label().as_bytes(), hosts].concat());
        Ok(format!("{hash:032x}"))
    }

    /// Gets `set` to log an entry at or after `point`, which may come from another set's clock.
    pub async fn push_past(&self, set: &SourceSet, point: Point) -> Result<()> {
        if set.role != SetRole::Whole {
            self.whole().members.now().await?;
            set.members.learn_time_from(&self.connection).await?;
        }
        set.members.push_past(point).await
    }
}

impl SourceSet {
    async fn check_access(&self) -> Result<()> {
        let connection = self.members.connection();
        let needs_direct_role = self.has_several_shards && connection.version() >= Version::new(8, 0, 0);
        let check = async {
            connection
                .query("local", rawdoc! { "find": "oplog.rs", "projection": { "ts": 1 }, "limit": 1 })
                .await?;
            connection.query("config", rawdoc! { "find": "transactions", "limit": 1 }).await?;
            let rights = Rights::ask(connection).await?;
            if !rights.include("useUUID") {
                return Err(Error::new(ErrorKind::Denied, "the user lacks the action useUUID"));
            }
            if needs_direct_role && !rights.include("issueDirectShardOperations") {
                return Err(Error::new(ErrorKind::Denied, "the user lacks the role directShardOperations"));
            }
            Ok(())
        };
        check.await.map_err(|error| {
            let error = error.context(format!("cannot read {} directly", self.name));
            if error.kind() == ErrorKind::Denied {
                error.with_hint(self.how_to_grant(connection.version()))
            } else {
                error
            }
        })
    }

    /// Lists every grant that a cluster needs, so that the user does not hit one refusal after another.
    fn how_to_grant(&self, version: Version) -> String {
        let grant = |roles: &str| format!(r#"db.getSiblingDB("admin").grantRolesToUser("USER", {roles})"#);
        if self.role == SetRole::Whole {
            return format!("grant the role: {}", grant(r#"["backup"]"#));
        }
        let roles = if version >= Version::new(8, 0, 0) {
            r#"["backup", "directShardOperations"]"#
        } else {
            r#"["backup"]"#
        };
        format!(
            "through mongos, run\n  {}\nand on the primary of each shard\n  \
             db.getSiblingDB(\"admin\").createUser({{ user: \"tidemark\", pwd: passwordPrompt(), roles: {roles} }})\n\
             then pass --shard-user tidemark, with the password in TIDEMARK_SHARD_PASSWORD or --shard-password-file",
            grant(roles)
        )
    }
}
