//! One server process.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use bson::{Bson, Document, doc};
use mongodb::{Client, options::ClientOptions};
use rustix::process::Signal;

use crate::{Port, Process, security::Security, wait_until};

/// A `mongod` or a `mongos`.
pub struct Member {
    process: Mutex<Process>,
    program: PathBuf,
    arguments: Vec<String>,
    port: Port,
    uri: String,
    client: Client,
    /// Not logged in, for the commands that come before the first user.
    pub(crate) anonymous: Client,
    /// Whether its folder held the data of an earlier run.
    pub(crate) is_reused: bool,
}

impl Member {
    /// Returns once it listens. The port is kept in `folder`, since a replica set's configuration names it.
    pub(crate) async fn start(
        program: PathBuf,
        folder: &Path,
        mut arguments: Vec<String>,
        security: &Security,
    ) -> Self {
        fs::create_dir_all(folder).unwrap();
        let port_file = folder.join("port");
        let earlier = fs::read_to_string(&port_file).ok().map(|number| number.parse().unwrap());
        let port = earlier.map_or_else(Port::reserve, |number| {
            Port::reserve_number(number).unwrap_or_else(|| panic!("the port of {folder:?} is in use"))
        });
        fs::write(port_file, port.number().to_string()).unwrap();
        arguments.extend([format!("--port={}", port.number()), "--bind_ip=127.0.0.1".into()]);
        arguments.push("--nounixsocket".into());
        arguments.extend(security.server_arguments());
        let direct = |login| security.uri(login, &port.host(), "directConnection=true");
        let uri = direct(security.root());
        let member = Self {
            process: Mutex::new(Process::start(&program, |command| command.args(&arguments))),
            client: connect(&uri).await,
            anonymous: connect(&direct(None)).await,
            is_reused: earlier.is_some(),
            program,
            arguments,
            port,
            uri,
        };
        member.wait_until_listening().await;
        member
    }

    async fn wait_until_listening(&self) {
        wait_until("a server to listen", || async {
            self.process().assert_running();
            tokio::net::TcpStream::connect(self.host()).await.is_ok()
        })
        .await;
    }

    fn process(&self) -> MutexGuard<'_, Process> {
        self.process.lock().unwrap()
    }

    /// `127.0.0.1:PORT`.
    pub fn host(&self) -> String {
        self.port.host()
    }

    /// Reaches this server alone. More options can be appended with `&`.
    pub fn uri(&self) -> &str {
        &self.uri
    }

    /// Connected to this server alone.
    pub fn client(&self) -> &Client {
        &self.client
    }

    pub fn process_id(&self) -> u32 {
        self.process().id()
    }

    pub fn log(&self) -> String {
        self.process().stdout()
    }

    /// Runs a command on `admin` that must succeed.
    pub async fn admin(&self, command: Document) -> Document {
        admin(&self.client, command).await
    }

    pub async fn is_primary(&self) -> bool {
        self.says("isWritablePrimary").await
    }

    pub async fn is_secondary(&self) -> bool {
        self.says("secondary").await
    }

    /// False for a server that is dead or paused.
    async fn says(&self, flag: &str) -> bool {
        if !self.process().is_running() {
            return false;
        }
        let admin = self.anonymous.database("admin");
        let hello = tokio::spawn(async move { admin.run_command(doc! { "hello": 1 }).await });
        let reply = tokio::time::timeout(Duration::from_secs(2), hello).await;
        matches!(reply, Ok(Ok(Ok(hello))) if hello.get_bool(flag).unwrap_or(false))
    }

    /// Sets a fail point. `mode` is `"alwaysOn"`, `"off"`, `doc! { "times": n }` or `doc! { "skip": n }`.
    /// Returns how often it has been entered so far.
    pub async fn fail_point(&self, name: &str, mode: impl Into<Bson>, data: Document) -> i64 {
        let reply = self.admin(doc! { "configureFailPoint": name, "mode": mode.into(), "data": data }).await;
        reply.get_i64("count").or_else(|_| reply.get_i32("count").map(i64::from)).unwrap()
    }

    /// As a crash does.
    pub fn kill(&self) {
        self.process().kill();
    }

    /// Shuts down cleanly.
    pub async fn stop(&self) {
        self.process().signal(Signal::TERM);
        wait_until("a server to stop", || async { !self.process().is_running() }).await;
    }

    /// Kills it if it runs, and starts it again on the same data and port.
    pub async fn restart(&self) {
        self.kill();
        *self.process() = Process::start(&self.program, |command| command.args(&self.arguments));
        self.wait_until_listening().await;
    }

    /// Freezes it: connections stay open, and nothing is answered.
    pub fn pause(&self) {
        self.process().signal(Signal::STOP);
    }

    pub fn resume(&self) {
        self.process().signal(Signal::CONT);
    }
}

/// A client whose application name, `testbed`, lets fail points tell it from the product.
pub(crate) async fn connect(uri: &str) -> Client {
    let mut options = ClientOptions::parse(uri).await.unwrap();
    options.app_name = Some("testbed".into());
    options.server_selection_timeout = Some(Duration::from_secs(90));
    Client::with_options(options).unwrap()
}

pub(crate) async fn admin(client: &Client, command: Document) -> Document {
    let reply = client.database("admin").run_command(command.clone()).await;
    reply.unwrap_or_else(|error| panic!("{command} failed: {error}"))
}
