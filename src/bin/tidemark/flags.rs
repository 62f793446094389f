//! The flags that several commands share, and the readers of their values.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PathBufValueParser, TypedValueParser};
use tidemark::{BackupId, Moment, Result, Selection};

const MEMORY_BYTES_MIN: u64 = 1 << 20;

#[derive(clap::Args)]
#[command(next_help_heading = "Shared options")]
pub struct Globals {
    /// A MongoDB connection string [default, except for commands that write to it: mongodb://localhost:27017]
    #[arg(long, global = true, env = "TIDEMARK_URI", hide_env_values = true)]
    pub uri: Option<String>,
    /// Read the connection string from a file, which keeps it out of the process list
    #[arg(long, global = true, value_name = "FILE", value_parser = path())]
    pub uri_file: Option<PathBuf>,
    /// A folder, s3://bucket/prefix, gs://… or az://… [default: ./tidemark-repo]
    #[arg(long, global = true, value_name = "LOCATION", env = "TIDEMARK_REPO", hide_env_values = true)]
    pub repo: Option<String>,
    /// Read the repository's password or key from a file, in place of TIDEMARK_PASSWORD
    #[arg(long, global = true, value_name = "FILE", env = "TIDEMARK_PASSWORD_FILE", hide_env_values = true, value_parser = path())]
    pub password_file: Option<PathBuf>,
    /// A TOML file with defaults, under the names of the flags
    #[arg(long, global = true, value_name = "FILE", env = "TIDEMARK_CONFIG", hide_env_values = true, value_parser = path())]
    pub config: Option<PathBuf>,
    /// Print one JSON value on stdout
    #[arg(long, global = true)]
    pub json: bool,
    #[command(flatten)]
    pub notifier: crate::notify::Notifier,
    /// Fail if the repository does not exist
    #[arg(long, global = true, hide_short_help = true)]
    pub no_create: bool,
    /// Fail unless the repository is encrypted
    #[arg(long, global = true, hide_short_help = true)]
    pub require_encryption: bool,
    /// The budget for all buffers [default: 256MiB]
    #[arg(long, global = true, value_name = "SIZE", value_parser = memory, hide_short_help = true)]
    pub memory: Option<usize>,
    /// Where the fold spills what exceeds --memory [default: the system's]
    #[arg(long, global = true, value_name = "DIR", hide_short_help = true, value_parser = path())]
    pub temp_dir: Option<PathBuf>,
    /// The nice value of compression and other bulk work, from 0 to 19 [default: 19]
    #[arg(long, global = true, value_name = "N", env = "TIDEMARK_NICE", hide_short_help = true)]
    #[arg(value_parser = clap::value_parser!(u8).range(0..=19))]
    pub nice: Option<u8>,
    /// Read only from this member
    #[arg(long, global = true, value_name = "HOST:PORT", hide_short_help = true)]
    pub node: Option<String>,
    /// Read only from members with this tag (repeatable)
    #[arg(long, global = true, value_name = "NAME=VALUE", value_parser = tag, hide_short_help = true)]
    pub tag: Vec<(String, String)>,
    /// Read from no member that is further behind than this [default: 30s]
    #[arg(long, global = true, value_name = "DURATION", value_parser = duration, hide_short_help = true)]
    pub max_lag: Option<Duration>,
    /// Prefer hidden members; needs the role clusterMonitor
    #[arg(long, global = true, hide_short_help = true)]
    pub hidden: bool,
    /// A user that exists on each shard; its password is in TIDEMARK_SHARD_PASSWORD
    #[arg(long, global = true, value_name = "NAME", env = "TIDEMARK_SHARD_USER", hide_short_help = true)]
    pub shard_user: Option<String>,
    /// Read the shard user's password from a file
    #[arg(long, global = true, value_name = "FILE", hide_short_help = true, value_parser = path())]
    pub shard_password_file: Option<PathBuf>,
    /// The database of the agents' control collections [default: admin]
    #[arg(long, global = true, value_name = "NAME", env = "TIDEMARK_CONTROL_DB", hide_short_help = true)]
    pub control_db: Option<String>,
    /// Print only warnings and errors on stderr
    #[arg(long, short, global = true, hide_short_help = true)]
    pub quiet: bool,
    /// Also log retries and other details
    #[arg(long, short, global = true, hide_short_help = true)]
    pub verbose: bool,
    /// The form of the lines on stderr
    #[arg(long, global = true, value_name = "FORMAT", default_value = "text", hide_short_help = true)]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, clap::Args)]
pub struct DeploymentFlag {
    /// Which deployment, where the repository holds several; `tidemark deployment list` shows them
    #[arg(long, value_name = "NAME")]
    pub deployment: Option<String>,
}

#[derive(Clone, clap::Args)]
pub struct NewDeploymentFlag {
    /// The name for a deployment that the repository does not know yet [default: its replica set's]
    #[arg(long, value_name = "NAME", value_parser = deployment_name)]
    pub deployment: Option<String>,
}

#[derive(Clone, clap::Args)]
pub struct StateFlags {
    /// Which deployment, where the repository holds several; `tidemark deployment list` shows them
    #[arg(long, value_name = "NAME")]
    pub deployment: Option<String>,
    /// Start from this backup; without --to, at its own point [default: the latest state, saved oplog included]
    #[arg(long, value_name = "ID", value_parser = parsed::<BackupId>)]
    pub backup: Option<BackupId>,
    /// This moment: SECONDS,INCREMENT, a time with its zone, "15m ago" or latest
    #[arg(long, value_name = "POINT", value_parser = moment)]
    pub to: Option<Moment>,
}

#[derive(Clone, clap::Args)]
pub struct SelectionFlags {
    /// Only these collections: DB, DB.COLLECTION, or a pattern with * (repeatable)
    #[arg(long, value_name = "PATTERN")]
    include: Vec<String>,
    /// Not these collections (repeatable)
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
}

impl SelectionFlags {
    pub fn selection(&self) -> Result<Selection> {
        Selection::new(&self.include, &self.exclude)
    }
}

/// Parses a value of one of the library's types. Unlike clap's own parser, it keeps the error's hint.
pub fn parsed<T: std::str::FromStr<Err = tidemark::Error>>(text: &str) -> Result<T, String> {
    text.parse().map_err(with_hint)
}

fn with_hint(error: tidemark::Error) -> String {
    match error.hint() {
        Some(hint) => format!("{error}\nhint: {hint}"),
        None => error.to_string(),
    }
}

fn deployment_name(text: &str) -> Result<String, String> {
    tidemark::DeploymentInfo::check_name(text).map(|()| text.into()).map_err(with_hint)
}

/// A time, to the second.
pub fn time(text: &str) -> Result<jiff::Timestamp, String> {
    let point = moment(text)?.point().ok_or("write a time with its zone, such as 2026-01-31T02:00:00Z")?;
    jiff::Timestamp::from_second(point.seconds().into()).map_err(|error| error.to_string())
}

pub fn moment(text: &str) -> Result<Moment, String> {
    parsed(text)
}

/// A number of bytes above zero, such as `2MiB`.
pub fn size(text: &str) -> Result<u64, String> {
    let bytes = text.trim().parse::<bytesize::ByteSize>().map(|size| size.as_u64());
    bytes
        .ok()
        .filter(|&bytes| bytes > 0)
        .ok_or_else(|| "write a size above zero, such as 512KiB, 64MiB or 2GB".into())
}

pub fn duration(text: &str) -> Result<Duration, String> {
    const CENTURY: Duration = Duration::from_secs(100 * 366 * 86_400);
    match tidemark_model::parse_duration(text).map_err(with_hint)? {
        duration if duration <= CENTURY => Ok(duration),
        _ => Err("write a duration of at most 100 years".into()),
    }
}

fn memory(text: &str) -> Result<usize, String> {
    let bytes = Some(size(text)?).filter(|&bytes| bytes >= MEMORY_BYTES_MIN);
    bytes.and_then(|bytes| bytes.try_into().ok()).ok_or_else(|| "give at least 1MiB, with the unit".into())
}

fn tag(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE, such as use=backup")?;
    Ok((name.to_owned(), value.to_owned()))
}

/// The path that stands for stdin or stdout.
pub const STANDARD_STREAM: &str = "-";

/// A path, with `~` for the home folder even where no shell has expanded it, as in `--out=~/dump`.
pub fn path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(|path| match (path.strip_prefix("~"), std::env::home_dir()) {
        (Err(_), _) => Ok(path),
        (Ok(rest), Some(home)) if home.is_absolute() => Ok(home.join(rest)),
        (Ok(_), _) => Err("~ has no home folder to stand for; give the full path"),
    })
}
