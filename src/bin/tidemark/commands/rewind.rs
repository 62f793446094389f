use tidemark::{BackupId, Moment, Result, RewindOptions, RewindReport, RewoundCollection};

use crate::flags::{self, DeploymentFlag, SelectionFlags};
use crate::format;
use crate::plans::{self, lines};
use crate::session::{Outcome, Session};

/// Put a deployment itself back to a point, and write only what differs
///
/// Nothing else may write to the selection meanwhile. The target comes only from --uri, --uri-file or
/// TIDEMARK_TARGET_URI, and must be the deployment that the repository is of.
#[derive(clap::Args)]
#[group(skip)]
#[command(
    after_help = "Example:\n  tidemark rewind --uri mongodb://prod.example.com --to '15m ago' --include shop"
)]
pub struct Args {
    /// The point: SECONDS,INCREMENT, a time with its zone, or "15m ago"
    #[arg(long, value_name = "POINT", value_parser = flags::moment)]
    to: Option<Moment>,
    /// Read the point from this backup; without --to, go to its own point
    #[arg(long, value_name = "ID", value_parser = flags::parsed::<BackupId>)]
    backup: Option<BackupId>,
    #[command(flatten)]
    selection: SelectionFlags,
    /// Keep expiry (TTL) on even where it deletes documents that come back
    #[arg(long)]
    expire: bool,
    /// Do not ask
    #[arg(long, short)]
    pub yes: bool,
    /// Save the oplog, check everything and show the plan, but change nothing
    #[arg(long)]
    dry_run: bool,
    /// Batches under way at once for each collection [default: 8]
    #[arg(long, value_name = "N")]
    writers: Option<usize>,
    #[command(flatten)]
    of: DeploymentFlag,
}

impl Args {
    pub fn options(&self) -> Result<RewindOptions> {
        let mut options = RewindOptions::default();
        options.deployment = self.of.deployment.clone();
        options.backup = self.backup.clone();
        options.to = self.to;
        options.selection = self.selection.selection()?;
        options.expire = self.expire;
        options.dry_run = self.dry_run;
        options.writers = self.writers;
        options.validate()?;
        Ok(options)
    }

    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let options = self.options()?;
        let context = session.context();
        let target = session.target().await?;
        let repository = session.repository().await?;
        let report = if options.dry_run || self.yes {
            repository.rewind(&target, &options, context).await?
        } else {
            let plan = repository.plan_rewind(&target, &options, context).await?;
            plans::confirm(session, "rewind", &text(plan.report())).await?;
            plan.run(context).await?
        };
        session.print(&report, || text(&report))?;
        Ok(if report.is_complete() { Outcome::Done } else { Outcome::Problems })
    }
}

pub fn text(report: &RewindReport) -> String {
    let label = |planned, done| if report.dry_run { planned } else { done };
    let mut text = lines("Target", [&report.target]);
    text += &lines("Deployment", [&report.deployment]);
    text += &lines("Point", [format::point(report.point)]);
    let contents = format::contents(report.documents, report.collections.len() as u64);
    text += &lines(label("Would write", "Wrote"), [contents]);
    let describe =
        |one: &RewoundCollection| plans::writes(&one.namespace, [one.inserted, one.updated, one.deleted]);
    text += &lines("", report.collections.iter().map(describe));
    text += &lines(label("Would reload", "Reloaded"), &report.reloaded);
    text += &lines(label("Would drop", "Dropped"), &report.dropped);
    text += &lines("Definitions", &report.definitions);
    text += &format::labelled("Not put back ", &report.omissions);
    text += &format::labelled("Problem      ", &report.problems);
    text += &lines("Before", [format!("{}: a rewind to this point takes this one back", report.before)]);
    text + &plans::expiry_commands(&report.expiry_commands)
}
