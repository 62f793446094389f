use tidemark::{BackupId, CompactOptions, Moment, Result};

use super::backup;
use crate::flags;
use crate::session::{Outcome, Session};

/// Make a new full backup from a backup and the saved oplog, with no server
#[derive(Clone, clap::Args)]
#[group(skip)]
#[command(after_help = "Example:\n  tidemark compact --repo s3://backups/prod --to '2026-03-01 00:00:00Z'")]
pub struct Args {
    /// The new backup's point [default: latest]
    #[arg(long, value_name = "POINT", value_parser = flags::moment)]
    to: Option<Moment>,
    /// Start from this backup [default: the newest that reaches the point]
    #[arg(long, value_name = "ID", value_parser = flags::parsed::<BackupId>)]
    backup: Option<BackupId>,
    #[command(flatten)]
    of: flags::DeploymentFlag,
}

impl Args {
    pub fn options(&self) -> Result<CompactOptions> {
        let mut options = CompactOptions::default();
        (options.backup, options.to) = (self.backup.clone(), self.to);
        options.deployment = self.of.deployment.clone();
        Ok(options)
    }

    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let report = session.repository().await?.compact(&self.options()?, session.context()).await?;
        session.print(&report, || backup::text(&report))
    }
}
