use std::fs::File;
use std::io::{IsTerminal, stdout};
use std::os::fd::AsFd;
use std::path::PathBuf;

use tidemark::{Error, ExportFormat, ExportOptions, ExportReport, ExportTarget, Renames, Result};

use crate::flags::{STANDARD_STREAM, SelectionFlags, StateFlags};
use crate::format;
use crate::masking::{self, MaskingFlags};
use crate::session::{Outcome, Session};

const EXAMPLE: &str = r#"Example:
  tidemark export --format archive --out - --to '1h ago' | mongorestore --archive
  tidemark export --format jsonl --out paid.jsonl --include shop.orders --query '{"status": "paid"}'"#;

/// Write any point for mongorestore or mongoimport, with no server
#[derive(clap::Args)]
#[group(skip)]
#[command(after_help = EXAMPLE)]
pub struct Args {
    /// The form to write
    #[arg(long, default_value = "archive")]
    format: Form,
    /// A new file, or a new or empty folder; - is stdout
    #[arg(long, short, value_name = "PATH", value_parser = crate::flags::path())]
    out: PathBuf,
    #[command(flatten)]
    state: StateFlags,
    #[command(flatten)]
    selection: SelectionFlags,
    /// Write under another name, such as 'shop.*=copy.*' (repeatable)
    #[arg(long, value_name = "FROM=TO")]
    rename: Vec<String>,
    /// Only the documents that match: equality, $in and ranges, in Extended JSON
    #[arg(long, value_name = "JSON")]
    query: Option<String>,
    #[command(flatten)]
    masking: MaskingFlags,
    /// Also write the users and roles of the selected databases
    #[arg(long)]
    users: bool,
    /// Compress as `mongodump --gzip` does
    #[arg(long)]
    gzip: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Form {
    /// One file, for `mongorestore --archive`
    Archive,
    /// A folder, for `mongorestore --dir`
    Directory,
    /// Extended JSON lines, for mongoimport: a file for each collection, or one collection to stdout or NAME.jsonl
    Jsonl,
}

impl Args {
    fn options(&self) -> Result<ExportOptions> {
        let mut options = ExportOptions::default();
        options.format = match self.format {
            Form::Archive => ExportFormat::Archive,
            Form::Directory => ExportFormat::Directory,
            Form::Jsonl => ExportFormat::Jsonl,
        };
        options.deployment = self.state.deployment.clone();
        (options.backup, options.to) = (self.state.backup.clone(), self.state.to);
        options.selection = self.selection.selection()?;
        options.renames = Renames::new(&self.rename)?;
        options.query = self.query.clone();
        options.masking = self.masking.masking()?;
        options.users = self.users;
        options.gzip = self.gzip;
        Ok(options)
    }

    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let options = self.options()?;
        let is_stdout = self.out.as_os_str() == STANDARD_STREAM;
        let target = if is_stdout { self.stdout(session)? } else { ExportTarget::Path(self.out) };
        let report = session.repository().await?.export(target, &options, session.context()).await?;
        if !is_stdout {
            return session.print(&report, || text(&report));
        }
        session.clear_progress();
        text(&report).lines().for_each(|line| session.notice(line));
        Ok(Outcome::Done)
    }

    fn stdout(&self, session: &Session) -> Result<ExportTarget> {
        if session.is_json() {
            return Err(Error::usage("--json and --out - both need stdout")
                .with_hint("leave out --json, or give --out a path"));
        }
        if stdout().is_terminal() && (self.gzip || self.format != Form::Jsonl) {
            return Err(Error::usage("stdout is a terminal, and this export is not text")
                .with_hint("give --out a path, or pipe it into mongorestore"));
        }
        // The standard handle would search every byte for the ends of lines.
        let handle = stdout().as_fd().try_clone_to_owned();
        let handle = handle.map_err(|error| Error::failed(format!("cannot write to stdout: {error}")))?;
        Ok(ExportTarget::Stream(Box::new(File::from(handle))))
    }
}

fn text(report: &ExportReport) -> String {
    let counts = report.altered.iter().map(|collection| (&collection.namespace, collection.counts));
    format!(
        "Deployment  {}\nBackup      {}\nPoint       {}\nExported    {}, {}, in {:.1} s\n{}{}",
        format::escaped(&report.deployment),
        report.backup,
        report.point.map_or("none".into(), format::point),
        format::contents(report.documents, report.collections),
        format::bytes(report.bytes),
        report.seconds,
        format::labelled("Altered     ", counts.filter_map(masking::describe)),
        format::labelled("Left out    ", &report.omissions),
    )
}
