//! Choosing and starting a deployment.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use bson::doc;
use futures::future::{join, join_all};

use crate::{
    Deployment, Folder, Member, ReplicaSet,
    security::{Security, create_user},
};

/// The settings of a deployment. [`standalone`](Self::standalone), [`replica_set`](Self::replica_set)
/// or [`sharded`](Self::sharded) starts it.
#[must_use]
#[derive(Clone)]
pub struct Builder {
    auth: bool,
    tls: bool,
    config_shard: bool,
    config_servers: usize,
    members_per_shard: usize,
    shard_prefix: String,
    programs: PathBuf,
    kept_in: Option<PathBuf>,
    options: BTreeMap<String, String>,
    parameters: BTreeMap<String, String>,
    for_tests: bool,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            auth: false,
            tls: false,
            config_shard: false,
            config_servers: 1,
            members_per_shard: 1,
            shard_prefix: "shard".into(),
            programs: PathBuf::new(),
            kept_in: None,
            options: BTreeMap::new(),
            parameters: BTreeMap::new(),
            for_tests: true,
        }
        .option("wiredTigerCacheSizeGB", "1")
    }
}

impl Builder {
    /// Turns authentication on. The deployment, and each shard, gets the user `root`, whom its URI names.
    pub fn auth(self) -> Self {
        Self { auth: true, ..self }
    }

    /// Requires TLS, with a private authority that the URI names.
    pub fn tls(self) -> Self {
        Self { tls: true, ..self }
    }

    /// Makes the config servers a shard too, named `config`, beside the others. Needs MongoDB 8.0.
    pub fn config_shard(self) -> Self {
        Self { config_shard: true, ..self }
    }

    pub fn config_servers(self, config_servers: usize) -> Self {
        Self { config_servers, ..self }
    }

    pub fn members_per_shard(self, members_per_shard: usize) -> Self {
        Self { members_per_shard, ..self }
    }

    /// Shards are named by this and a number; by default `shard0`, `shard1` and so on.
    pub fn shard_prefix(self, prefix: &str) -> Self {
        Self { shard_prefix: prefix.into(), ..self }
    }

    /// Passes `--NAME=VALUE` to every `mongod`, such as `oplogSize`. An empty value passes a flag.
    pub fn option(mut self, name: &str, value: &str) -> Self {
        self.options.insert(name.into(), value.into());
        self
    }

    /// Sets a server parameter on every `mongod`, and a feature flag on `mongos` too.
    pub fn parameter(mut self, name: &str, value: &str) -> Self {
        self.parameters.insert(name.into(), value.into());
        self
    }

    /// Runs the oldest supported MongoDB, in place of the one on PATH. For slow tests only.
    pub fn oldest_version(self) -> Self {
        self.programs_from("TESTBED_OLDEST")
    }

    /// Runs the newest supported MongoDB, in place of the one on PATH. For slow tests only.
    pub fn newest_version(self) -> Self {
        self.programs_from("TESTBED_NEWEST")
    }

    fn programs_from(self, variable: &str) -> Self {
        let folder = std::env::var_os(variable);
        let folder = folder.unwrap_or_else(|| panic!("{variable} names no folder: run `tools/test --slow`"));
        Self { programs: folder.into(), ..self }
    }

    /// Leaves out test commands, the long snapshot history and the savings that would distort a benchmark.
    pub fn like_production(self) -> Self {
        Self { for_tests: false, ..self }
    }

    /// Keeps the data in `folder`, and starts from what an earlier run of the same layout left there.
    pub fn kept_in(self, folder: &Path) -> Self {
        Self { kept_in: Some(folder.into()), ..self }
    }

    pub async fn standalone(self) -> Deployment {
        let site = self.site();
        let server = site.mongod("standalone", Vec::new()).await;
        if let Some((name, password)) = site.security.root().filter(|_| !server.is_reused) {
            create_user(&server.anonymous, name, Some(password), &["root"]).await;
        }
        Deployment::new(site, Some(server), Vec::new()).await
    }

    /// The set is named `rs0`.
    pub async fn replica_set(self, members: usize) -> Deployment {
        let site = self.site();
        let set = site.replica_set("rs0", members, &[]).await;
        Deployment::new(site, None, vec![set]).await
    }

    pub async fn sharded(self, shards: usize) -> Deployment {
        let site = self.site();
        let routing = async {
            let role = ["--configsvr", "--setParameter=reshardingMinimumOperationDurationMillis=0"];
            let config = site.replica_set("config", site.settings.config_servers, &role).await;
            let flags = site.settings.parameters.iter().filter(|(name, _)| name.starts_with("featureFlag"));
            let mut arguments = vec![format!("--configdb={}", config.address())];
            arguments.extend(flags.map(|(name, value)| format!("--setParameter={name}={value}")));
            (site.server("mongos", "router", arguments).await, config)
        };
        let ((router, config), mut sets) = join(routing, join_all((0..shards).map(|n| site.shard(n)))).await;
        if !router.is_reused {
            for shard in &sets {
                router.admin(doc! { "addShard": shard.address() }).await;
            }
            if site.settings.config_shard {
                router.admin(doc! { "transitionFromDedicatedConfigServer": 1 }).await;
            }
        }
        sets.insert(0, config);
        Deployment::new(site, Some(router), sets).await
    }

    fn site(self) -> Site {
        let temporary = if self.for_tests { Folder::create_for_server() } else { Folder::create() };
        let folder = self.kept_in.clone().unwrap_or_else(|| temporary.path().into());
        Site {
            security: Security::create(temporary.path(), self.auth, self.tls),
            settings: self,
            folder,
            _temporary: temporary,
        }
    }
}

/// What the servers of one deployment share.
pub(crate) struct Site {
    settings: Builder,
    pub security: Security,
    folder: PathBuf,
    _temporary: Folder,
}

impl Site {
    pub async fn shard(&self, number: usize) -> ReplicaSet {
        let name = format!("{}{number}", self.settings.shard_prefix);
        self.replica_set(&name, self.settings.members_per_shard, &["--shardsvr"]).await
    }

    async fn replica_set(&self, name: &str, members: usize, role: &[&str]) -> ReplicaSet {
        let mut arguments: Vec<_> = role.iter().map(|&argument| argument.to_owned()).collect();
        arguments.push(format!("--replSet={name}"));
        if !self.settings.options.contains_key("oplogSize") {
            arguments.push("--oplogSize=2000".into());
        }
        let arguments = &arguments;
        let members =
            (0..members).map(|n| async move { self.mongod(&format!("{name}-{n}"), arguments.clone()).await });
        ReplicaSet::form(name, join_all(members).await, &self.security).await
    }

    async fn mongod(&self, name: &str, mut arguments: Vec<String>) -> Member {
        let mut parameters = self.settings.parameters.clone();
        if self.settings.for_tests {
            parameters.entry("minSnapshotHistoryWindowInSeconds".into()).or_insert("3600".into());
            // Else each start writes hundreds of megabytes of empty journal.
            arguments.push("--wiredTigerEngineConfigString=log=(prealloc=false,file_max=20MB)".into());
        }
        arguments.push(format!("--dbpath={}", self.folder.join(name).display()));
        arguments.push("--setParameter=shutdownTimeoutMillisForSignaledShutdown=0".into());
        arguments.extend(parameters.iter().map(|(name, value)| format!("--setParameter={name}={value}")));
        arguments.extend(self.settings.options.iter().map(|(name, value)| match value.as_str() {
            "" => format!("--{name}"),
            value => format!("--{name}={value}"),
        }));
        self.server("mongod", name, arguments).await
    }

    async fn server(&self, program: &str, name: &str, mut arguments: Vec<String>) -> Member {
        arguments.push("--setParameter=diagnosticDataCollectionEnabled=false".into());
        if self.settings.for_tests {
            arguments.push("--setParameter=enableTestCommands=1".into());
        }
        Member::start(
            self.settings.programs.join(program),
            &self.folder.join(name),
            arguments,
            &self.security,
        )
        .await
    }
}
