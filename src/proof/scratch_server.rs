//! A `mongod` that lives for one drill.
//!
//! It holds a backup's data in the clear and asks for no login. So it listens only on a socket in a
//! folder that no other user can enter, and neither it nor its files outlive this process.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use bson::rawdoc;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tempfile::TempDir;
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

use crate::{Deployment, Error, Result};

const START_LIMIT: Duration = Duration::from_secs(120);
const START_POLL: Duration = Duration::from_millis(50);
/// The default is half of the machine's memory, which a real server beside it may be using.
const CACHE_GB: &str = "1";
const SOCKET: &str = "mongod.sock";
/// The shorter of the limits of Linux and macOS.
const SOCKET_PATH_BYTES_MAX: usize = 103;
const SET_NAME: &str = "drill";
const LOG: &str = "mongod.log";
/// A script that kills the server and removes its files once stdin closes, which happens however this process
/// ends. The pause lets the server exit.
const SWEEP: &str = r#"read _; kill -KILL "$1"; shift; sleep 1; rm -rf -- "$@""#;

pub struct ScratchServer {
    server: Child,
    sweeper: Child,
    socket: PathBuf,
    is_replica_set: bool,
    /// The data folder, and a second one if that one's path is too long for a socket.
    folders: Vec<TempDir>,
}

impl ScratchServer {
    /// Starts `program` with its files under `parent`. Queryable Encryption needs a replica set, which
    /// writes everything twice.
    pub fn start(program: &Path, parent: &Path, is_replica_set: bool) -> Result<Self> {
        let mut folders = vec![private_folder(parent)?];
        let data = folders[0].path().to_owned();
        let mut socket = data.join(SOCKET);
        // mongod splits its addresses at commas.
        if socket.to_str().is_none_or(|path| path.len() > SOCKET_PATH_BYTES_MAX || path.contains(',')) {
            folders.push(private_folder(Path::new("/tmp"))?);
            socket = folders[1].path().join(SOCKET);
        }
        let mut server = spawn_server(program, &data, &socket, is_replica_set).map_err(|error| {
            Error::failed(format!("cannot run {}: {error}", program.display()))
                .with_hint("put mongod on PATH, name it with --mongod, or give --uri of an empty deployment")
        })?;
        let sweeper = Command::new("/bin/sh")
            .args(["-c", SWEEP, "sh"])
            .args(server.id().map(|id| id.to_string()))
            .args(folders.iter().map(TempDir::path))
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        match sweeper {
            Ok(sweeper) => Ok(Self { server, sweeper, socket, is_replica_set, folders }),
            Err(error) => {
                let _ = server.start_kill();
                Err(Error::failed(format!(
                    "cannot run /bin/sh, which watches over the drill's mongod: {error}"
                )))
            }
        }
    }

    /// Gives `work` the server once it answers, and fails at once if it dies.
    pub async fn serve<T, F: Future<Output = Result<T>>>(
        &mut self,
        work: impl FnOnce(Deployment) -> F,
    ) -> Result<T> {
        let (socket, is_replica_set) = (&self.socket, self.is_replica_set);
        let run = async { work(connect(socket, is_replica_set).await?).await };
        let status = tokio::select! {
            outcome = run => return outcome,
            status = self.server.wait() => status.map_err(Error::failed)?,
        };
        let log = std::fs::read(self.folders[0].path().join(LOG)).unwrap_or_default();
        let cause =
            last_output(&String::from_utf8_lossy(&log)).map(|words| format!(": {words}")).unwrap_or_default();
        Err(Error::failed(format!("the drill's mongod ended early ({status}){cause}"))
            .with_hint("it needs room for all the data in --temp-dir, and `ulimit -n` above the number of collections and indexes"))
    }

    /// Returns once the server and its files are gone.
    pub async fn remove(mut self) -> Result<()> {
        // Kill the sweeper first, since the server's pid can be reused once it has been waited for. Either
        // kill fails only if the process has ended already.
        let _ = self.sweeper.kill().await;
        let _ = self.server.kill().await;
        let removal =
            tokio::task::spawn_blocking(move || self.folders.into_iter().try_for_each(TempDir::close));
        removal.await?.map_err(|error| Error::failed(format!("cannot remove the drill's files: {error}")))
    }
}

fn private_folder(parent: &Path) -> Result<TempDir> {
    let mut builder = tempfile::Builder::new();
    let folder =
        builder.prefix("tidemark-drill-").permissions(Permissions::from_mode(0o700)).tempdir_in(parent);
    folder.map_err(|error| {
        Error::failed(format!("cannot make a folder in {}: {error}", parent.display()))
            .with_hint("give --temp-dir a folder with room for all the data")
    })
}

fn spawn_server(program: &Path, data: &Path, socket: &Path, is_replica_set: bool) -> io::Result<Child> {
    let log = File::create(data.join(LOG))?;
    Command::new(program)
        .arg("--dbpath")
        .arg(data)
        .arg("--bind_ip")
        .arg(socket)
        .args(["--nounixsocket", "--quiet", "--wiredTigerCacheSizeGB", CACHE_GB])
        .args([
            "--setParameter=ttlMonitorEnabled=false",
            "--setParameter=diagnosticDataCollectionEnabled=false",
        ])
        .args(if is_replica_set { &["--replSet", SET_NAME][..] } else { &[] })
        // Out of reach of the terminal's Ctrl-C, which would look like a crash.
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log)
        .spawn()
}

async fn connect(socket: &Path, is_replica_set: bool) -> Result<Deployment> {
    let path = socket.to_string_lossy();
    let host = utf8_percent_encode(path.trim_end_matches(".sock"), NON_ALPHANUMERIC);
    let uri = format!("mongodb://{host}.sock/?directConnection=true");
    let ready = async {
        while UnixStream::connect(socket).await.is_err() {
            tokio::time::sleep(START_POLL).await;
        }
        if is_replica_set {
            let connection = Deployment::connect(&uri).await?.connection;
            let config = rawdoc! { "_id": SET_NAME, "members": [{ "_id": 0, "host": &*path }] };
            connection.command("admin", rawdoc! { "replSetInitiate": config }).await?;
            while !connection.command("admin", rawdoc! { "hello": 1 }).await?.get_bool("isWritablePrimary")? {
                tokio::time::sleep(START_POLL).await;
            }
        }
        Deployment::connect(&uri).await
    };
    tokio::time::timeout(START_LIMIT, ready).await.map_err(|_| {
        Error::unavailable(format!("the drill's mongod did not start in {} s", START_LIMIT.as_secs()))
    })?
}

/// The first error that the server logged, or else what it said before its log began.
fn last_output(log: &str) -> Option<String> {
    let entries = log.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    let mut errors = entries.filter(|entry| matches!(entry["s"].as_str(), Some("E" | "F")));
    let words = match errors.next() {
        Some(entry) => format!("{} {}", entry["msg"].as_str().unwrap_or_default(), entry["attr"]),
        None => log.lines().find(|line| !line.starts_with('{'))?.to_owned(),
    };
    Some(words.chars().take(500).collect())
}
