use std::io::{IsTerminal, stdin};
use std::path::PathBuf;

use tidemark::{Error, ImportOptions, ImportSource, Result};

use super::backup;
use crate::flags::{self, STANDARD_STREAM, SelectionFlags};
use crate::session::{Outcome, Session};

/// Turn a mongodump archive or directory into a backup
#[derive(clap::Args)]
#[group(skip)]
#[command(
    after_help = "Example:\n  tidemark import nightly.archive.gz\n  mongodump --oplog --archive | tidemark import -"
)]
pub struct Args {
    /// An archive, a dump's folder, one database's folder or one .bson file; - reads an archive from stdin
    #[arg(value_parser = crate::flags::path())]
    path: PathBuf,
    #[command(flatten)]
    selection: SelectionFlags,
    /// Leave out the dump's oplog, and take each document as mongodump read it
    #[arg(long)]
    ignore_oplog: bool,
    /// When the dump was made, such as 2026-01-31T02:00:00Z [default: the end of its oplog, or else now]
    #[arg(long, value_name = "TIME", value_parser = flags::time)]
    taken: Option<jiff::Timestamp>,
    /// A note that `list` shows; `prune` counts the imports of each label apart
    #[arg(long, value_name = "TEXT")]
    label: Option<String>,
    /// Has no effect: gzip and zstd are recognised
    #[arg(long = "gzip", hide = true)]
    _gzip: bool,
}

impl Args {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let mut options = ImportOptions::default();
        options.selection = self.selection.selection()?;
        options.ignore_oplog = self.ignore_oplog;
        options.taken = self.taken;
        options.label = self.label;
        // In this order, so that a wrong path leaves no empty repository behind.
        let source = source(self.path)?;
        let report =
            session.repository_or_create().await?.import(source, &options, session.context()).await?;
        session.print(&report, || backup::text(&report))
    }
}

fn source(path: PathBuf) -> Result<ImportSource> {
    if path.as_os_str() != STANDARD_STREAM {
        path.metadata().map_err(|error| Error::failed(format!("cannot read {}: {error}", path.display())))?;
        return Ok(ImportSource::Path(path));
    }
    if stdin().is_terminal() {
        return Err(Error::usage("stdin is a terminal, not an archive")
            .with_hint("pipe one in, as in `mongodump --archive | tidemark import -`"));
    }
    Ok(ImportSource::Stream(Box::new(stdin())))
}
