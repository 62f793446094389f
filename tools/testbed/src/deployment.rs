//! A running MongoDB of any layout.

use bson::{Bson, Document, RawArrayBuf, RawDocumentBuf, Timestamp, doc, rawdoc};
use futures::{TryStreamExt, future::join_all};
use mongodb::Client;

use crate::{
    Builder, Certificates, Member, ReplicaSet,
    builder::Site,
    member::{admin, connect},
    security::{create_user, escape},
};

const INSERT_BYTES_MAX: usize = 4 << 20;
const INSERT_DOCUMENTS_MAX: usize = 100_000;

/// A standalone server, a replica set or a sharded cluster, on loopback.
///
/// Its clients belong to the runtime that started it, so it cannot be shared between tests.
pub struct Deployment {
    /// The standalone server, or the router.
    front: Option<Member>,
    /// In a sharded cluster, the config servers come first.
    sets: Vec<ReplicaSet>,
    hosts: String,
    option: String,
    uri: String,
    client: Client,
    version: (u32, u32),
    /// Last, so that the folder goes after the servers.
    site: Site,
}

impl Deployment {
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub async fn standalone() -> Self {
        Self::builder().standalone().await
    }

    pub async fn replica_set(members: usize) -> Self {
        Self::builder().replica_set(members).await
    }

    pub async fn sharded(shards: usize) -> Self {
        Self::builder().sharded(shards).await
    }

    pub(crate) async fn new(site: Site, front: Option<Member>, sets: Vec<ReplicaSet>) -> Self {
        let (hosts, option) = match &front {
            Some(front) => (front.host(), "directConnection=false".to_owned()),
            None => (sets[0].hosts(), format!("replicaSet={}", sets[0].name())),
        };
        let uri = site.security.uri(site.security.root(), &hosts, &option);
        let client = connect(&uri).await;
        let build = admin(&client, doc! { "buildInfo": 1 }).await;
        let part = |index: usize| build.get_array("versionArray").unwrap()[index].as_i32().unwrap() as u32;
        Self { front, sets, hosts, option, uri, client, version: (part(0), part(1)), site }
    }

    /// More options can be appended with `&`.
    pub fn uri(&self) -> &str {
        &self.uri
    }

    /// The connection string with another login, or none.
    pub fn uri_as(&self, login: Option<(&str, &str)>) -> String {
        self.site.security.uri(login, &self.hosts, &self.option)
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    /// The server's major and minor version.
    pub fn version(&self) -> (u32, u32) {
        self.version
    }

    pub fn is_sharded(&self) -> bool {
        self.front.is_some() && !self.sets.is_empty()
    }

    /// Runs a command on `admin` that must succeed.
    pub async fn admin(&self, command: Document) -> Document {
        self.run("admin", command).await
    }

    /// Runs a command that must succeed, in each of its writes too.
    pub async fn run(&self, database: &str, command: Document) -> Document {
        let reply = self.client.database(database).run_command(command.clone()).await;
        let reply = reply.unwrap_or_else(|error| panic!("{command} failed: {error}"));
        assert!(!reply.contains_key("writeErrors"), "{command} failed: {reply}");
        reply
    }

    /// Inserts into `database.name`, in order, with no decoding on the way.
    pub async fn insert(&self, namespace: &str, documents: impl IntoIterator<Item = RawDocumentBuf>) {
        let (database, name) = namespace.split_once('.').unwrap();
        let mut documents = documents.into_iter().peekable();
        while let Some(first) = documents.next() {
            let mut batch = RawArrayBuf::from_iter([first]);
            let mut count = 1;
            while let Some(next) =
                documents.next_if(|next| batch.as_bytes().len() + next.as_bytes().len() < INSERT_BYTES_MAX)
            {
                batch.push(next);
                count += 1;
                if count == INSERT_DOCUMENTS_MAX {
                    break;
                }
            }
            self.write(database, rawdoc! { "insert": name, "documents": batch }).await;
        }
    }

    /// Like [`run`](Self::run), for a command that is too large to decode or print.
    pub async fn write(&self, database: &str, command: RawDocumentBuf) {
        let reply = self.client.database(database).run_raw_command(command).await.unwrap();
        assert!(!reply.contains_key("writeErrors"), "a write to {database} failed: {reply}");
    }

    /// A cluster time at or after every write that has been acknowledged through [`uri`](Self::uri).
    pub async fn now(&self) -> Timestamp {
        let reply = self.admin(doc! { "ping": 1 }).await;
        let time = reply.get_document("$clusterTime").expect("a standalone server has no cluster time");
        time.get_timestamp("clusterTime").unwrap()
    }

    /// The names of all databases but the server's own.
    pub async fn databases(&self) -> Vec<String> {
        let mut names = self.client.list_database_names().await.unwrap();
        names.retain(|name| !["admin", "config", "local"].contains(&name.as_str()));
        names
    }

    /// Drops every database but the server's own.
    pub async fn wipe(&self) {
        let drops = self.databases().await.into_iter().map(|name| async move {
            self.client.database(&name).drop().await.unwrap();
        });
        join_all(drops).await;
    }

    /// Creates a user in `admin`, and returns a connection string that logs in as it.
    /// A role of another database is written `role@database`.
    pub async fn create_user(&self, name: &str, password: &str, roles: &[&str]) -> String {
        create_user(&self.client, name, Some(password), roles).await;
        self.uri_as(Some((name, password)))
    }

    /// Creates the same local user on every shard.
    pub async fn create_shard_user(&self, name: &str, password: &str, roles: &[&str]) {
        join_all(self.shards().iter().map(|shard| shard.create_user(name, password, roles))).await;
    }

    /// Makes the client certificate a user, and returns a connection string that logs in with it.
    pub async fn create_x509_user(&self, roles: &[&str]) -> String {
        create_user(&self.client, Certificates::CLIENT_SUBJECT, None, roles).await;
        let file = escape(&self.certificates().client.to_string_lossy());
        format!("{}&authMechanism=MONGODB-X509&tlsCertificateKeyFile={file}", self.uri_as(None))
    }

    pub fn certificates(&self) -> &Certificates {
        self.site.security.certificates.as_ref().expect("the deployment has no TLS")
    }

    /// The replica set; in a sharded cluster, that of the config servers.
    pub fn set(&self) -> &ReplicaSet {
        self.sets.first().expect("a standalone server has no replica set")
    }

    /// The shards, without a config shard.
    pub fn shards(&self) -> &[ReplicaSet] {
        self.sets.get(1..).unwrap_or_default()
    }

    /// Every process, the router too.
    pub fn members(&self) -> Vec<&Member> {
        self.sets.iter().flat_map(ReplicaSet::members).chain(&self.front).collect()
    }

    /// The server that takes a client's writes: the primary, the standalone server or the router.
    pub async fn primary(&self) -> &Member {
        match &self.front {
            Some(front) => front,
            None => self.set().primary().await,
        }
    }

    /// See [`ReplicaSet::step_down`].
    pub async fn step_down(&self) -> &Member {
        self.set().step_down().await
    }

    /// Sets a fail point on the [`primary`](Self::primary). See [`Member::fail_point`].
    pub async fn fail_point(&self, name: &str, mode: impl Into<Bson>, data: Document) -> i64 {
        self.primary().await.fail_point(name, mode, data).await
    }

    pub async fn add_shard(&mut self) -> &ReplicaSet {
        let shard = self.site.shard(self.shards().len()).await;
        self.admin(doc! { "addShard": shard.address() }).await;
        self.sets.push(shard);
        self.sets.last().unwrap()
    }

    /// Shuts down cleanly, so that kept data starts again with no recovery.
    pub async fn stop(self) {
        for set in self.sets.iter().rev() {
            join_all(set.members().iter().map(Member::stop)).await;
        }
        if let Some(server) = self.front.as_ref().filter(|_| !self.is_sharded()) {
            server.stop().await;
        }
    }
}

/// The entries in `config.chunks` of a sharded collection.
pub async fn chunks(router: &Client, namespace: &str) -> mongodb::error::Result<Vec<Document>> {
    let config = |name| router.database("config").collection::<Document>(name);
    let entry = config("collections").find_one(doc! { "_id": namespace }).await?;
    let entry = entry.unwrap_or_else(|| panic!("{namespace} is not sharded"));
    config("chunks").find(doc! { "uuid": entry.get("uuid") }).await?.try_collect().await
}
