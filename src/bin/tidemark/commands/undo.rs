use std::path::PathBuf;

use tidemark::{ChangeKind, Moment, OnConflict, Result, UndoOptions, UndoReport, UndoneCollection};

use crate::flags::{self, DeploymentFlag, SelectionFlags};
use crate::format;
use crate::plans::{self, lines};
use crate::session::{Outcome, Session};

/// Take back the changes between two points, and keep all other writes
///
/// The application may go on writing. The target comes only from --uri, --uri-file or
/// TIDEMARK_TARGET_URI, and must be the deployment that the repository is of.
#[derive(clap::Args)]
#[group(skip)]
#[command(
    after_help = "Example:\n  tidemark undo --uri mongodb://prod.example.com --between '40m ago' '35m ago' --include shop.items --field price.net"
)]
pub struct Args {
    /// The changes after the first point and up to the second
    #[arg(long, required = true, num_args = 2, value_names = ["FROM", "TO"], action = clap::ArgAction::Set, value_parser = flags::moment)]
    between: Vec<Moment>,
    #[command(flatten)]
    selection: SelectionFlags,
    /// Only the updates of this path, such as price.net (repeatable)
    #[arg(long, value_name = "PATH")]
    field: Vec<String>,
    /// Only changes of this kind: insert, update, delete or ddl (repeatable)
    #[arg(long, value_name = "KIND", value_delimiter = ',', value_parser = flags::parsed::<ChangeKind>)]
    op: Vec<ChangeKind>,
    /// Only the documents that match before or after the changes: equality, $in and ranges on plain fields
    #[arg(long, value_name = "JSON")]
    query: Option<String>,
    /// Where a later write changed the same value: skip the document, or overwrite that value
    #[arg(long, value_name = "skip|overwrite", default_value = "skip", value_parser = flags::parsed::<OnConflict>)]
    on_conflict: OnConflict,
    /// Write each conflict to this new file, with the document before, after and live
    #[arg(long, value_name = "FILE", value_parser = flags::path())]
    conflicts: Option<PathBuf>,
    /// Go on even where expiry (TTL) deletes documents that come back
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
    pub fn options(&self) -> Result<UndoOptions> {
        let mut options = UndoOptions::default();
        options.deployment = self.of.deployment.clone();
        options.between = self.between.first_chunk().map(|&[from, to]| (from, to));
        options.selection = self.selection.selection()?;
        options.fields = self.field.clone();
        options.kinds = self.op.clone();
        options.query = self.query.clone();
        options.on_conflict = self.on_conflict;
        options.conflicts_file = self.conflicts.clone();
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
            repository.undo(&target, &options, context).await?
        } else {
            let plan = repository.plan_undo(&target, &options, context).await?;
            plans::confirm(session, "undo", &text(plan.report())).await?;
            plan.run(context).await?
        };
        session.print(&report, || text(&report))?;
        Ok(if report.dry_run || report.is_complete() { Outcome::Done } else { Outcome::Problems })
    }
}

pub fn text(report: &UndoReport) -> String {
    let label = |planned, done| if report.dry_run { planned } else { done };
    let mut text = lines("Target", [&report.target]);
    text += &lines("Deployment", [&report.deployment]);
    text += &lines("Changes from", [format::point(report.from)]);
    text += &lines("to", [format::point(report.to)]);
    text += &lines(label("Would revert", "Reverted"), [format::documents(report.reverted)]);
    let written = report.collections.iter().filter(|one| one.inserted + one.updated + one.deleted > 0);
    let describe =
        |one: &UndoneCollection| plans::writes(&one.namespace, [one.inserted, one.updated, one.deleted]);
    text += &lines("", written.map(describe));
    text += &lines(label("Would load", "Loaded"), &report.reloaded);
    text += &lines("Definitions", &report.definitions);
    let counts = [
        (label("Would lose", "Lost"), report.overwritten, "later writes to"),
        ("Already back", report.already_reverted, ""),
        ("Conflicts", report.conflicts, "in"),
    ];
    for (label, count, words) in counts.into_iter().filter(|(_, count, _)| *count > 0) {
        text += &lines(label, [format!("{words} {}", format::documents(count)).trim_start()]);
    }
    text += &lines("", &report.conflict_examples);
    text += &format::labelled("Not reverted ", &report.omissions);
    text += &format::labelled("Problem      ", &report.problems);
    if report.conflicts > 0 {
        text += "\nA document with a conflict is left whole. --conflicts FILE lists each with its three versions,\nand --on-conflict overwrite takes the values back in spite of later writes.\n";
    }
    text + &plans::expiry_commands(&report.expiry_commands)
}
