//! Child processes and folders that do not outlive this process, however it ends.
//!
//! Each is watched by a shell that reads a pipe from this process, and acts when the pipe closes.

use std::{
    ffi::OsStr,
    fs::File,
    os::unix::{fs::FileExt, process::CommandExt},
    path::Path,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// `kill 0` ends the watcher's own process group, which holds nothing but it and the program.
const WATCHED: &str = r#"exec 3<&0; (read _ <&3; kill -KILL 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-"#;
const AMPLE_BYTES: u64 = 8 << 30;
const RUN_LIMIT: Duration = Duration::from_secs(600);

/// A running program. It is killed on drop.
pub struct Process {
    child: Child,
    stdout: File,
    stderr: File,
}

/// What a program left behind.
#[derive(Debug)]
pub struct Finished {
    /// `None` if a signal ended it.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// The output of a successful run with `--json`.
    pub fn json(&self) -> serde_json::Value {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error} in {:?}", self.stdout))
    }
}

impl Process {
    /// Starts `program` with no input, after `configure` has added arguments and environment.
    pub fn start(program: impl AsRef<OsStr>, configure: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let mut command = Command::new("/bin/sh");
        command.args(["-c", WATCHED, "sh"]).arg(program).process_group(0).stdin(Stdio::piped());
        command.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
        Self { child: configure(&mut command).spawn().unwrap(), stdout, stderr }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Panics with the program's last words if it has ended.
    pub fn assert_running(&mut self) {
        if let Some(status) = self.child.try_wait().unwrap() {
            let hint = if status.code() == Some(127) { "\n`tools/test` installs the servers." } else { "" };
            let stdout = self.stdout();
            let last: Vec<_> = stdout.lines().rev().take(25).collect();
            panic!("a process ended early ({status}): {}\n{}{hint}", self.stderr(), last.join("\n"));
        }
    }

    /// Does nothing if the program has ended.
    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    /// Sends SIGKILL, and waits until the program is gone.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// Waits for the program to end by itself.
    pub async fn wait(&mut self) -> Finished {
        let started = Instant::now();
        loop {
            if let Some(status) = self.child.try_wait().unwrap() {
                return Finished { status: status.code(), stdout: self.stdout(), stderr: self.stderr() };
            }
            assert!(started.elapsed() < RUN_LIMIT, "a process hangs: {}", self.stderr());
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    /// What it has printed so far.
    pub fn stdout(&self) -> String {
        text(&self.stdout)
    }

    /// What it has logged so far.
    pub fn stderr(&self) -> String {
        text(&self.stderr)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

fn text(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// A temporary folder.
pub struct Folder {
    folder: TempDir,
    sweeper: Child,
}

impl Folder {
    pub fn create() -> Self {
        Self::create_in(&std::env::temp_dir())
    }

    /// In memory if there is ample room. A server then creates collections three times as fast.
    pub(crate) fn create_for_server() -> Self {
        let memory = Path::new("/dev/shm");
        let free_bytes = rustix::fs::statvfs(memory).map_or(0, |room| room.f_bavail * room.f_frsize);
        if free_bytes > AMPLE_BYTES { Self::create_in(memory) } else { Self::create() }
    }

    fn create_in(parent: &Path) -> Self {
        let folder = TempDir::with_prefix_in("tidemark-", parent).unwrap();
        // The pause lets the servers that write there die first.
        let sweeper = Command::new("/bin/sh")
            .args(["-c", r#"read _; sleep 1; rm -rf "$1""#, "sh"])
            .arg(folder.path())
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        Self { folder, sweeper }
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = self.sweeper.kill();
        let _ = self.sweeper.wait();
    }
}
