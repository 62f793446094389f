//! Raw commands on a deployment or on one of its members, none of which can hang.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use bson::{RawDocumentBuf, rawdoc};
use mongodb::Client;
use mongodb::options::{ClientOptions, ReadPreference, SelectionCriteria, ServerAddress};
use tidemark_model::{Backoff, Error, Layout, Point, Result, Version, raw};

use crate::uri::{Uri, tls};
use crate::{Cursor, Rights, driver_error, server_error};

const REPLY_LIMIT_DEFAULT: Duration = Duration::from_secs(60);
const SELECTION_LIMIT_DEFAULT: Duration = Duration::from_secs(10);
/// Above any number of workers, so that the memory budget is what limits them.
const POOL_CONNECTIONS_MAX: u32 = 128;
const OLDEST_SUPPORTED: Version = Version::new(5, 0, 0);
/// The newest supported release series. A later one can store data or log writes in ways that
/// this release would misread.
const NEWEST_SERIES: (u32, u32) = (9, 0);

/// Commands whose time grows with the data. They have no time limit while the server answers other commands.
const LONG_COMMANDS: &[&str] = &[
    "createIndexes",
    "collMod",
    "drop",
    "dropDatabase",
    "shardCollection",
    "moveChunk",
    "moveRange",
    "_mergeAuthzCollections",
];

/// A pool of connections, and what the server said of itself when it was opened.
#[derive(Clone)]
pub struct Connection {
    /// Replaced when the server has logged its connections out.
    client: Arc<Mutex<Client>>,
    options: Arc<ClientOptions>,
    read_preference: ReadPreference,
    reply_limit: Duration,
    backoff: Backoff,
    topology: Layout,
    version: Version,
    reads_by_name: bool,
    label: Arc<str>,
    /// The host, if the URI named a single member. As with mongodump, reads then go to that member.
    named_member: Option<Arc<str>>,
    newest_seen: Arc<Mutex<Point>>,
}

impl Connection {
    pub async fn open(uri: &str) -> Result<Self> {
        let uri = Uri::parse(uri)?;
        let mut options = uri.options().await?;
        options.app_name.get_or_insert_with(|| "tidemark".into());
        options.server_selection_timeout.get_or_insert(SELECTION_LIMIT_DEFAULT);
        options.max_pool_size = Some(POOL_CONNECTIONS_MAX);
        options.max_connecting = Some(8);

        // A single host may be a tunnel or a container's port, from where the set's host names
        // are unreachable.
        let is_lone_host = options.hosts.len() == 1
            && options.repl_set_name.is_none()
            && options.load_balanced != Some(true)
            && uri.text.starts_with("mongodb://");
        let may_discover = is_lone_host && options.direct_connection.is_none();
        if may_discover {
            options.direct_connection = Some(true);
        }
        let host = options.hosts.first().map(ToString::to_string).unwrap_or_default();
        let mut connection = Self {
            client: Arc::new(Mutex::new(new_client(&options)?)),
            read_preference: ReadPreference::PrimaryPreferred { options: None },
            reply_limit: uri.reply_limit.unwrap_or(REPLY_LIMIT_DEFAULT),
            backoff: uri.retry_limit.map_or_else(Backoff::default, Backoff::for_up_to),
            topology: Layout::Standalone,
            version: Version::default(),
            reads_by_name: false,
            label: host.as_str().into(),
            named_member: (options.direct_connection == Some(true)).then(|| host.as_str().into()),
            newest_seen: Arc::default(),
            options: Arc::new(options),
        };
        let hello = connection.identify().await;
        let hello = hello.map_err(|error| {
            tls::explain(error, &connection.options).context(format!("cannot use {host}"))
        })?;
        if may_discover && hello.get_str("me").is_ok_and(|me| me == host) && hello.get_bool("hidden").is_err()
        {
            // The set's host names are reachable from here, so writes can follow the primary.
            connection = connection.with_own_pool(|options| options.direct_connection = Some(false))?;
        }
        connection.read_preference = ReadPreference::Primary;
        Ok(connection)
    }

    async fn identify(&mut self) -> Result<RawDocumentBuf> {
        let hello = self.command("admin", rawdoc! { "hello": 1 }).await?;
        self.version =
            Version::parse(self.command("admin", rawdoc! { "buildInfo": 1 }).await?.get_str("version")?);
        if self.version < OLDEST_SUPPORTED {
            return Err(Error::refused(format!(
                "MongoDB {} is older than {OLDEST_SUPPORTED}, the oldest that Tidemark supports",
                self.version
            ))
            .with_hint("dump it with mongodump and load the dump with `tidemark import`"));
        }
        if (self.version.major, self.version.minor) > NEWEST_SERIES {
            let (major, minor) = NEWEST_SERIES;
            return Err(Error::refused(format!(
                "MongoDB {} is newer than {major}.{minor}, the newest that this release of Tidemark supports",
                self.version
            ))
            .with_hint("upgrade Tidemark; until then, mongodump with `tidemark import` saves it, and `tidemark export` with mongorestore loads it"));
        }
        if let Ok(name) = hello.get_str("setName") {
            (self.topology, self.label) = (Layout::ReplicaSet, name.into());
        } else if hello.get_str("msg").is_ok_and(|kind| kind == "isdbgrid") {
            self.topology = Layout::Sharded;
        }
        self.reads_by_name = self.topology == Layout::Sharded || !Rights::ask(self).await?.include("useUUID");
        Ok(hello)
    }

    /// A connection with the same settings to the replica set `name`, or with `None` to one member.
    /// Nothing is sent yet.
    pub(crate) fn redirect(
        &self,
        name: Option<&str>,
        hosts: &[&str],
        adjust: impl FnOnce(&mut ClientOptions),
    ) -> Result<Self> {
        // Built afresh, since a copy would keep polling the SRV record of the original.
        let mut options = ClientOptions::default();
        options.hosts =
            hosts.iter().map(ServerAddress::parse).collect::<Result<_, _>>().map_err(driver_error)?;
        options.repl_set_name = name.map(Into::into);
        options.direct_connection = Some(name.is_none());
        options.app_name = self.options.app_name.clone();
        options.compressors = self.options.compressors.clone();
        options.credential = self.options.credential.clone();
        options.tls = self.options.tls.clone();
        options.socks5_proxy = self.options.socks5_proxy.clone();
        options.connect_timeout = self.options.connect_timeout;
        options.server_selection_timeout = self.options.server_selection_timeout;
        options.max_pool_size = self.options.max_pool_size;
        options.max_connecting = self.options.max_connecting;
        adjust(&mut options);
        Ok(Self {
            client: Arc::new(Mutex::new(new_client(&options)?)),
            options: Arc::new(options),
            read_preference: ReadPreference::PrimaryPreferred { options: None },
            topology: Layout::ReplicaSet,
            reads_by_name: self.reads_by_name && name.is_none(),
            label: name.or(hosts.first().copied()).unwrap_or_default().into(),
            named_member: None,
            newest_seen: Arc::default(),
            ..self.clone()
        })
    }

    /// The same servers through a new pool. Nothing is sent yet.
    pub(crate) fn with_own_pool(&self, adjust: impl FnOnce(&mut ClientOptions)) -> Result<Self> {
        let mut options = (*self.options).clone();
        adjust(&mut options);
        let client = Arc::new(Mutex::new(new_client(&options)?));
        Ok(Self { client, options: Arc::new(options), ..self.clone() })
    }

    /// The same pool, with commands going to a secondary while there is no primary.
    #[must_use]
    pub fn preferring_primary(&self) -> Self {
        Self { read_preference: ReadPreference::PrimaryPreferred { options: None }, ..self.clone() }
    }

    /// The same connection, for reads that must not miss a write.
    #[must_use]
    pub fn on_primary(&self) -> Self {
        Self { read_preference: ReadPreference::Primary, ..self.clone() }
    }

    pub fn client(&self) -> Client {
        self.client.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn layout(&self) -> Layout {
        self.topology
    }

    pub fn version(&self) -> Version {
        self.version
    }

    /// Whether collections cannot be named by UUID, which a rename keeps: mongos does not take
    /// one, and a server only from a user with the action `useUUID`.
    pub fn reads_by_name(&self) -> bool {
        self.reads_by_name
    }

    /// The replica set's name, or else the first host. It holds no secret.
    pub fn label(&self) -> &str {
        &self.label
    }

    /// A new retry schedule, limited by the URI's `timeoutMS` or by the default.
    pub fn backoff(&self) -> Backoff {
        self.backoff
    }

    /// A point at or after every write that a cursor of this connection has shown.
    pub fn newest_seen(&self) -> Point {
        *self.newest_seen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn note_seen(&self, point: Point) {
        let mut newest = self.newest_seen.lock().unwrap_or_else(PoisonError::into_inner);
        *newest = point.max(*newest);
    }

    pub(crate) fn options(&self) -> &ClientOptions {
        &self.options
    }

    pub(crate) fn named_member(&self) -> Option<&str> {
        self.named_member.as_deref()
    }

    pub(crate) fn reply_limit(&self) -> Duration {
        self.reply_limit
    }

    pub(crate) fn criteria(&self) -> SelectionCriteria {
        self.read_preference.clone().into()
    }

    /// Runs a command once. A failed write concern is an error; `writeErrors` are the caller's to read.
    pub async fn command(&self, database: &str, command: RawDocumentBuf) -> Result<RawDocumentBuf> {
        let is_long = command
            .iter_elements()
            .next()
            .is_some_and(|first| first.is_ok_and(|first| LONG_COMMANDS.contains(&first.key().as_str())));
        let call = self.send(database, command);
        let reply = if is_long { self.while_alive(call).await? } else { self.in_time(call).await? };
        if let Ok(failure) = reply.get_document("writeConcernError") {
            let code = raw::field(failure.as_bytes(), "code")?
                .and_then(|code| code.as_integer())
                .unwrap_or_default();
            return Err(server_error(
                code as i32,
                failure.get_str("errmsg").unwrap_or("the write concern was not met"),
            ));
        }
        Ok(reply)
    }

    /// Opens a cursor. `batch_size` counts documents and applies after the first batch; 0 means no limit.
    pub async fn cursor(&self, database: &str, command: RawDocumentBuf, batch_size: u32) -> Result<Cursor> {
        Cursor::open(self, database, command, batch_size, None).await
    }

    /// Every document of a command's cursor, for results that are known to be small.
    pub async fn query(&self, database: &str, command: RawDocumentBuf) -> Result<Vec<RawDocumentBuf>> {
        let mut cursor = self.cursor(database, command, 0).await?;
        let mut documents = Vec::new();
        while let Some(batch) = cursor.next().await? {
            for document in batch.documents() {
                documents.push(raw::to_owned(document)?);
            }
        }
        Ok(documents)
    }

    fn send(
        &self,
        database: &str,
        command: RawDocumentBuf,
    ) -> impl Future<Output = mongodb::error::Result<RawDocumentBuf>> + use<> {
        let database = self.client().database(database);
        let criteria = self.criteria();
        async move { database.run_raw_command(command).selection_criteria(criteria).as_raw().await }
    }

    /// Runs a call of the driver on a task of its own, since its futures must not be dropped half way.
    pub async fn in_time<T: Send + 'static>(
        &self,
        call: impl Future<Output = mongodb::error::Result<T>> + Send + 'static,
    ) -> Result<T> {
        let stalled = |_| {
            Error::unavailable(format!("{} sent no reply in {:?}", self.label, self.reply_limit))
                .with_hint("if the server is only slow, raise socketTimeoutMS in the URI")
        };
        tokio::time::timeout(self.reply_limit, tokio::spawn(call))
            .await
            .map_err(stalled)??
            .map_err(|error| self.failure(error))
    }

    /// A server logs out the connections of a user that was dropped, even if it is created again, and
    /// the driver keeps them. A new pool logs in again, so the command is worth another try.
    fn failure(&self, error: mongodb::error::Error) -> Error {
        let error = driver_error(error);
        let is_logged_out = self.options.credential.is_some()
            && error.server_code() == Some(crate::code::UNAUTHORIZED)
            && error.to_string().ends_with("requires authentication");
        if !is_logged_out {
            return error;
        }
        match new_client(&self.options) {
            Ok(client) => {
                *self.client.lock().unwrap_or_else(PoisonError::into_inner) = client;
                Error::unavailable(format!("{} ended the login: {error}", self.label))
            }
            Err(error) => error,
        }
    }

    async fn while_alive<T: Send + 'static>(
        &self,
        call: impl Future<Output = mongodb::error::Result<T>> + Send + 'static,
    ) -> Result<T> {
        let watch = async {
            loop {
                tokio::time::sleep(self.reply_limit).await;
                if let Err(error) = self.in_time(self.send("admin", rawdoc! { "ping": 1 })).await {
                    return error;
                }
            }
        };
        tokio::select! {
            outcome = tokio::spawn(call) => outcome?.map_err(|error| self.failure(error)),
            error = watch => Err(error),
        }
    }
}

fn new_client(options: &ClientOptions) -> Result<Client> {
    Client::with_options(options.clone()).map_err(|error| match &*error.kind {
        mongodb::error::ErrorKind::Io(cause) => {
            Error::usage(format!("cannot read the URI's tlsCertificateKeyFile: {cause}"))
                .with_hint("give the path of a PEM file with the certificate and its key")
        }
        _ => tls::explain(driver_error(error), options),
    })
}
