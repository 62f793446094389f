use std::time::Duration;

use tidemark::{FollowOptions, Result};

use crate::flags::{self, NewDeploymentFlag, SelectionFlags};
use crate::format;
use crate::session::{Outcome, Session};

/// Save the oplog until stopped, so that any moment can be restored
#[derive(clap::Args)]
#[group(skip)]
#[command(
    after_help = "Example:\n  tidemark follow --uri mongodb://prod.example.com --repo s3://backups/prod"
)]
pub struct Args {
    #[command(flatten)]
    selection: SelectionFlags,
    /// The longest that an entry is held before it is saved [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
    interval: Option<Duration>,
    /// Catch up with the present and exit; fails if the oplog continues no backup
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    name: NewDeploymentFlag,
}

impl Args {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let mut options = FollowOptions::default();
        options.selection = self.selection.selection()?;
        options.interval = self.interval.unwrap_or(options.interval);
        options.once = self.once;
        options.deployment = self.name.deployment;
        let source = session.source().await?;
        let report =
            session.repository_or_create().await?.follow(&source, &options, session.context()).await?;
        session.print(&report, || {
            let through =
                report.point.map(|point| format!(", through {}", format::point(point))).unwrap_or_default();
            format!(
                "Saved {} of {}, {}{through}",
                format::counted(report.entries, "entry", "entries"),
                report.deployment,
                format::bytes(report.bytes)
            )
        })
    }
}
