//! The `tidemark` binary, run as a user would.

use std::{
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use bson::Timestamp;
use serde_json::Value;

use crate::{Finished, Folder, Process, parse_point};

/// Settings of the person who runs the tests must not reach the binary.
const HIDDEN_VARIABLES: [&str; 4] = ["TIDEMARK_", "AWS_", "GOOGLE_", "AZURE_"];

/// Runs the binary in a folder of its own, with `TIDEMARK_REPO` set to `repo` in it. Clones share both.
#[derive(Clone)]
pub struct Cli {
    binary: PathBuf,
    folder: Arc<Folder>,
    environment: Vec<(OsString, OsString)>,
}

impl Cli {
    pub fn new(binary: impl Into<PathBuf>) -> Self {
        let cli = Self { binary: binary.into(), folder: Arc::new(Folder::create()), environment: Vec::new() };
        let (repo, home) = (cli.repo(), cli.folder().to_owned());
        cli.env("TIDEMARK_REPO", repo).env("HOME", home).env("AWS_EC2_METADATA_DISABLED", "true")
    }

    #[must_use]
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.environment.push((name.as_ref().into(), value.as_ref().into()));
        self
    }

    #[must_use]
    pub fn envs(self, variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>) -> Self {
        variables.into_iter().fold(self, |cli, (name, value)| cli.env(name, value))
    }

    /// The working directory of every run.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Where the repository is, unless a test sets another.
    pub fn repo(&self) -> PathBuf {
        self.folder().join("repo")
    }

    pub fn spawn(&self, arguments: &[&str]) -> Process {
        Process::start(&self.binary, |command| self.configure(command).args(arguments))
    }

    /// For a caller that needs pipes, or the process itself.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        self.configure(&mut command).args(arguments);
        command
    }

    fn configure<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        for (name, _) in std::env::vars_os() {
            if HIDDEN_VARIABLES.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
                command.env_remove(name);
            }
        }
        command.envs(self.environment.clone()).current_dir(self.folder())
    }

    /// Runs to the end, whatever the exit status.
    pub async fn run(&self, arguments: &[&str]) -> Finished {
        self.spawn(arguments).wait().await
    }

    /// Runs to the end, and requires this exit status.
    pub async fn exits(&self, status: i32, arguments: &[&str]) -> Finished {
        let run = self.run(arguments).await;
        assert_eq!(run.status, Some(status), "tidemark {arguments:?}:\n{}{}", run.stdout, run.stderr);
        run
    }

    /// Requires success, and returns the text output.
    pub async fn text(&self, arguments: &[&str]) -> String {
        self.exits(0, arguments).await.stdout
    }

    /// Adds `--json`, requires success, and returns the output.
    pub async fn json(&self, arguments: &[&str]) -> Value {
        let end = arguments.iter().position(|&argument| argument == "--").unwrap_or(arguments.len());
        self.exits(0, &[&arguments[..end], &["--json"], &arguments[end..]].concat()).await.json()
    }

    /// Requires this exit status, and returns stderr.
    pub async fn fails(&self, status: i32, arguments: &[&str]) -> String {
        self.exits(status, arguments).await.stderr
    }

    /// The ids that `list` shows, oldest first.
    pub async fn backups(&self) -> Vec<String> {
        let list = self.json(&["list"]).await;
        list["backups"]
            .as_array()
            .unwrap()
            .iter()
            .map(|backup| backup["id"].as_str().unwrap().into())
            .collect()
    }

    /// Whether `list` shows a range that holds `point`.
    pub async fn covers(&self, point: Timestamp) -> bool {
        let list = self.json(&["list"]).await;
        let mut ranges = list["ranges"].as_array().unwrap().iter();
        ranges.any(|range| (parse_point(&range["from"])..=parse_point(&range["to"])).contains(&point))
    }
}
