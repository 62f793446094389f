use tidemark::{BackupOptions, BackupReport, Consistency, Result};

use crate::flags::{self, NewDeploymentFlag, SelectionFlags};
use crate::format;
use crate::session::{Outcome, Session};

/// Take a backup
#[derive(Clone, clap::Args)]
#[group(skip)]
#[command(
    after_help = "Example:\n  tidemark backup --uri mongodb://prod.example.com --repo s3://backups/prod --exclude 'logs.*'"
)]
pub struct Args {
    #[command(flatten)]
    selection: SelectionFlags,
    /// Store only what changed since the last backup, from the oplog; takes a full one if that is not possible
    #[arg(long)]
    incremental: bool,
    /// Do not read back what an incremental backup uses of earlier ones; schedule `verify` to find their damage
    #[arg(long)]
    trust_parent: bool,
    /// Fail unless this is possible [default: the strongest that the deployment and the user's rights allow]
    #[arg(long, value_name = "KIND")]
    consistency: Option<Kind>,
    /// Read at most this much BSON a second, such as 50MiB
    #[arg(long, value_name = "SIZE", value_parser = flags::size)]
    limit_rate: Option<u64>,
    /// Continue the newest unfinished backup from its last checkpoint
    #[arg(long)]
    resume: bool,
    #[command(flatten)]
    name: NewDeploymentFlag,
    /// A note that `list` shows
    #[arg(long, value_name = "TEXT")]
    label: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    /// Exact at one point, and saved oplog carries it to any later one
    Oplog,
    /// Exact at one point, if the copy ends within the server's snapshot history
    Snapshot,
    /// Each document as it was at some moment of the copy
    None,
}

impl Args {
    pub fn options(&self) -> Result<BackupOptions> {
        let mut options = BackupOptions::default();
        options.selection = self.selection.selection()?;
        options.consistency = self.consistency.map(|kind| match kind {
            Kind::Oplog => Consistency::Oplog,
            Kind::Snapshot => Consistency::Snapshot,
            Kind::None => Consistency::None,
        });
        options.limit_rate = self.limit_rate;
        options.incremental = self.incremental;
        options.trust_parent = self.trust_parent;
        options.resume = self.resume;
        options.deployment = self.name.deployment.clone();
        options.label = self.label.clone();
        options.validate()?;
        Ok(options)
    }

    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let options = self.options()?;
        // In this order, so that a wrong URI leaves no empty repository behind.
        let source = session.source().await?;
        let report =
            session.repository_or_create().await?.backup(&source, &options, session.context()).await?;
        session.print(&report, || text(&report))
    }
}

pub fn text(report: &BackupReport) -> String {
    let point = report.point.map_or("none: the copy is not of one moment".into(), format::point);
    let verb = if report.parent.is_some() { "Holds" } else { "Copied" };
    let mut text = format!(
        "Backup       {}\nDeployment   {}\nPoint        {point}\nConsistency  {}\n{verb:<13}{}, {}, in {:.1} s\nStored       {}\n",
        report.id,
        report.deployment,
        format::name(&report.consistency),
        format::contents(report.documents, report.collections),
        format::bytes(report.bytes),
        report.seconds,
        format::bytes(report.stored_bytes),
    );
    text += &format::labelled("Adds to      ", &report.parent);
    text += &format::labelled("Label        ", &report.label);
    text += &format::labelled("Shrunk       to under half the documents of ", &report.shrunk_from);
    text += &format::labelled("Not saved    ", &report.omissions);
    text
}
