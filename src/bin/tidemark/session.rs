//! Builds a repository, a deployment, a context and the output mode from the shared flags.

use std::io::{IsTerminal, Write};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use clap::ArgMatches;
use clap::parser::ValueSource;
use serde::Serialize;
use tidemark::{
    ConnectOptions, Context, Deployment, Error, Event, OpenOptions, Password, Repository, Result,
};

use crate::flags::Globals;
use crate::notify::{self, Notice, Notifier};
pub use crate::outcome::{Outcome, status_of};
use crate::progress::Progress;
use crate::{config, format};

const URI_DEFAULT: &str = "mongodb://localhost:27017";
const REPO_DEFAULT: &str = "./tidemark-repo";

pub struct Session {
    globals: Globals,
    matches: ArgMatches,
    progress: Arc<Progress>,
    context: Context,
    /// The figures of the printed report, for the notification.
    figures: OnceLock<serde_json::Map<String, serde_json::Value>>,
}

impl Session {
    pub fn new(globals: Globals, matches: ArgMatches) -> Self {
        let progress = Arc::new(Progress::start(&globals));
        let listener = Arc::clone(&progress);
        let mut context = Context::default().with_listener(move |event| listener.show(event));
        if let Some(bytes) = globals.memory {
            context = context.with_memory(bytes);
        }
        if let Some(folder) = &globals.temp_dir {
            context = context.with_temp_dir(folder);
        }
        if let Some(nice) = globals.nice {
            tidemark::set_bulk_nice(nice);
        }
        Self { globals, matches, progress, context, figures: OnceLock::new() }
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    pub fn is_json(&self) -> bool {
        self.globals.json
    }

    /// The location from a flag, the environment or the config file.
    pub fn given_repo(&self) -> Option<&str> {
        self.globals.repo.as_deref()
    }

    pub fn location(&self) -> &str {
        self.given_repo().unwrap_or(REPO_DEFAULT)
    }

    pub async fn repository(&self) -> Result<Repository> {
        self.open(self.location(), false).await
    }

    pub async fn repository_or_create(&self) -> Result<Repository> {
        self.open(self.location(), true).await
    }

    pub async fn open(&self, location: &str, may_create: bool) -> Result<Repository> {
        let options = self.open_options(may_create)?;
        let repository = self.context.interruptible(Repository::open(location, &options)).await?;
        if repository.was_created() {
            let kind = if repository.is_encrypted() { "an encrypted" } else { "a" };
            self.notice(format!("Created {kind} repository at {}", repository.location()));
        }
        Ok(repository)
    }

    pub fn open_options(&self, may_create: bool) -> Result<OpenOptions> {
        let mut options = OpenOptions::default();
        options.create = may_create && !self.globals.no_create;
        options.require_encryption = self.globals.require_encryption;
        options.password = self
            .secret("password_file", &self.globals.password_file, "TIDEMARK_PASSWORD")?
            .map(Password::new);
        Ok(options)
    }

    /// A secret from its file or its variable. The order of precedence is flag, variable, config file.
    fn secret(&self, flag: &str, file: &Option<impl AsRef<Path>>, variable: &str) -> Result<Option<Vec<u8>>> {
        let from_variable = std::env::var_os(variable).map(std::ffi::OsString::into_encoded_bytes);
        match file {
            Some(file)
                if from_variable.is_none()
                    || self.matches.value_source(flag) > Some(ValueSource::DefaultValue) =>
            {
                read_secret(file.as_ref()).map(Some)
            }
            _ => Ok(from_variable),
        }
    }

    /// The connection string from a flag, the environment or the config file.
    pub fn given_uri(&self) -> Result<Option<String>> {
        self.uri_from(ValueSource::DefaultValue)
    }

    /// The connection string of a deployment that will be written to: never the source's default.
    pub fn given_target_uri(&self) -> Result<Option<String>> {
        Ok(self.uri_from(ValueSource::CommandLine)?.or_else(|| std::env::var("TIDEMARK_TARGET_URI").ok()))
    }

    fn uri_from(&self, weakest: ValueSource) -> Result<Option<String>> {
        let source = |flag| self.matches.value_source(flag).filter(|&source| source >= weakest);
        match (source("uri"), source("uri_file")) {
            (None, None) => Ok(None),
            (uri, file) if uri == file => {
                Err(Error::usage("both uri and uri-file are given").with_hint("remove one"))
            }
            (uri, file) if uri > file => Ok(self.globals.uri.clone()),
            _ => self.globals.uri_file.as_deref().map(config::read_text).transpose(),
        }
    }

    pub async fn source(&self) -> Result<Deployment> {
        self.connect(self.given_uri()?.as_deref().unwrap_or(URI_DEFAULT)).await
    }

    pub async fn target(&self) -> Result<Deployment> {
        let uri = self.given_target_uri()?.ok_or_else(|| {
            Error::usage("no target is given, and a command that writes to a deployment never assumes one")
                .with_hint("pass --uri or --uri-file, or set TIDEMARK_TARGET_URI")
        })?;
        self.connect(&uri).await
    }

    pub async fn connect(&self, uri: &str) -> Result<Deployment> {
        let globals = &self.globals;
        let mut options = ConnectOptions::default();
        options.node = globals.node.clone();
        options.hidden = globals.hidden;
        options.tags = globals.tag.iter().cloned().collect();
        options.max_lag = globals.max_lag.unwrap_or(options.max_lag);
        options.control_database = globals.control_db.clone().unwrap_or(options.control_database);
        if let Some(user) = &globals.shard_user {
            let password =
                self.secret("shard_password_file", &globals.shard_password_file, "TIDEMARK_SHARD_PASSWORD")?;
            let password = password.and_then(|bytes| String::from_utf8(bytes).ok()).ok_or_else(|| {
                Error::usage("--shard-user has no password in UTF-8")
                    .with_hint("set TIDEMARK_SHARD_PASSWORD, or pass --shard-password-file")
            })?;
            options.shard_login = Some((user.clone(), password));
        }
        self.context.interruptible(Deployment::connect_with(uri, &options)).await
    }

    /// Says something on stderr.
    pub fn notice(&self, text: impl Into<String>) {
        self.progress.show(Event::Notice(text.into()));
    }

    pub fn clear_progress(&self) {
        self.progress.clear();
    }

    /// Prints the command's result: `report` with `--json`, else `text`.
    pub fn print(&self, report: &impl Serialize, text: impl FnOnce() -> String) -> Result<Outcome> {
        self.clear_progress();
        if self.notifier().is_on() {
            self.figures.get_or_init(|| notify::figures(report));
        }
        let text = match self.globals.json {
            true => serde_json::to_string_pretty(report).map_err(Error::failed)?,
            false => format::printable(&text()),
        };
        match writeln!(std::io::stdout(), "{}", text.trim_end()) {
            Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
                Err(Error::failed(format!("cannot write the output: {error}")))
            }
            _ => Ok(Outcome::Done),
        }
    }

    /// Whether a webhook was given on the command line, and not by a variable or the config file.
    pub fn has_notify_flag(&self) -> bool {
        let is_given = |id| self.matches.value_source(id) == Some(clap::parser::ValueSource::CommandLine);
        is_given("notify") || is_given("notify_success")
    }

    pub fn notifier(&self) -> &Notifier {
        &self.globals.notifier
    }

    /// Tells `--notify` how the command ended.
    pub async fn notify(&self, outcome: &Result<Outcome>) {
        let command = self.matches.subcommand_name().unwrap_or_default();
        // An agent notifies for each job. Its own clean exit must not be posted as a success.
        if command == "agent" && outcome.is_ok() {
            return;
        }
        let status = outcome.as_ref().map_or_else(|error| status_of(error.kind()), Outcome::status);
        let figures = self.figures.get().cloned().unwrap_or_default();
        let notice = Notice::new(command, status, outcome.as_ref().err(), figures);
        self.notifier().send(&notice, &self.context).await;
    }

    /// Asks a yes-or-no question. `None` if there is no terminal to ask on.
    pub async fn confirm(&self, question: &str) -> Result<Option<bool>> {
        if !std::io::stdin().is_terminal() {
            return Ok(None);
        }
        self.clear_progress();
        let question = format::printable(question);
        let ask = tokio::task::spawn_blocking(move || {
            let mut answer = String::new();
            write!(std::io::stderr(), "{question} [y/N] ")
                .and_then(|()| std::io::stdin().read_line(&mut answer))?;
            std::io::Result::Ok(matches!(answer.trim().to_ascii_lowercase().as_str(), "y" | "yes"))
        });
        self.context.interruptible(async { ask.await?.map(Some).map_err(Error::failed) }).await
    }
}

/// A password or key from a file, without the line end that editors add.
pub fn read_secret(file: &Path) -> Result<Vec<u8>> {
    let mut secret = config::read_file(file)?;
    while secret.pop_if(|byte| matches!(byte, b'\r' | b'\n')).is_some() {}
    Ok(secret)
}
