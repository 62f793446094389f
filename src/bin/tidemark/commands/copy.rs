use tidemark::{CopyOptions, CopyReport, Repository, Result};

use crate::format;
use crate::session::{Outcome, Session};

/// Bring a mirror up to date, creating it if need be
#[derive(Clone, clap::Args)]
#[group(skip)]
#[command(after_help = "Example:\n  tidemark copy --repo /var/backups/prod --to-repo s3://offsite/prod")]
pub struct Args {
    /// The mirror: a folder, s3://bucket/prefix, gs://… or az://…
    #[arg(long, value_name = "LOCATION")]
    to_repo: String,
}

impl Args {
    pub fn options(&self) -> Result<CopyOptions> {
        let mut options = CopyOptions::default();
        options.to = self.to_repo.clone();
        Ok(options)
    }

    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let mut options = self.options()?;
        let mut opening = session.open_options(true)?;
        options.no_create = !std::mem::take(&mut opening.create);
        let open = Repository::open(session.location(), &opening);
        let report = session.context().interruptible(open).await?.copy(&options, session.context()).await?;
        session.print(&report, || text(&report))
    }
}

fn text(report: &CopyReport) -> String {
    format!(
        "Mirror   {}\nBackups  {} copied, {} deleted\nWritten  {}, {}\n",
        report.mirror,
        report.copied.len(),
        report.deleted.len(),
        format::objects(report.objects),
        format::bytes(report.bytes),
    )
}
