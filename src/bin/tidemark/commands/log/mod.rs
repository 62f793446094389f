mod summary;

use futures::TryStreamExt;
use tidemark::{BackupId, Change, ChangeKind, LogOptions, Moment, Result};

use crate::flags::{self, SelectionFlags};
use crate::format;
use crate::output::{self, Output};
use crate::session::{Outcome, Session};

const PATHS_SHOWN: usize = 8;

/// Search the saved oplog, and show the point just before each change
#[derive(clap::Args)]
#[group(skip)]
#[command(
    after_help = "Example:\n  tidemark log --include shop.orders --op delete --since '1h ago' --summary"
)]
pub struct Args {
    #[command(flatten)]
    selection: SelectionFlags,
    /// Only changes of this kind: insert, update, delete or ddl (repeatable)
    #[arg(long, value_name = "KIND", value_delimiter = ',', value_parser = flags::parsed::<ChangeKind>)]
    op: Vec<ChangeKind>,
    /// Only changes of the document with this _id, such as 42, '"alice"' or 'ObjectId("65f1…")'
    #[arg(long, value_name = "JSON", allow_negative_numbers = true)]
    id: Option<String>,
    /// Only updates that wrote this path, such as address.city (repeatable)
    #[arg(long, value_name = "PATH")]
    field: Vec<String>,
    /// Only changes at or after this point
    #[arg(long, value_name = "POINT", value_parser = flags::moment)]
    since: Option<Moment>,
    /// Only changes at or before this point
    #[arg(long, value_name = "POINT", value_parser = flags::moment)]
    until: Option<Moment>,
    /// Count the changes by time, as a bar chart
    #[arg(long)]
    summary: bool,
    #[command(flatten)]
    of: flags::DeploymentFlag,
    /// Search only the deployment and the collections of this backup
    #[arg(long, value_name = "ID", value_parser = flags::parsed::<BackupId>)]
    backup: Option<BackupId>,
}

impl Args {
    fn options(&self) -> Result<LogOptions> {
        let mut options = LogOptions::default();
        options.selection = self.selection.selection()?;
        options.kinds = self.op.clone();
        options.id = self.id.clone();
        options.fields = self.field.clone();
        (options.since, options.until) = (self.since, self.until);
        options.backup = self.backup.clone();
        options.deployment = self.of.deployment.clone();
        Ok(options)
    }

    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let options = self.options()?;
        let context = session.context();
        let repository = session.repository().await?;
        if self.summary {
            let intervals = repository.log_summary(&options, context).await?;
            return session.print(&intervals, || summary::chart(&intervals));
        }
        let mut changes = repository.log(&options, context).await?;
        let header = format!("{:<20}  {:<16}  {:<16}  {:<6}  WHAT\n", "TIME", "POINT", "BEFORE", "OP");
        let mut out = Output::new(session);
        let print = async {
            while let Some(change) = changes.try_next().await? {
                out.item(out.list_lead(&header), &change, || Ok(line(&change)))?;
            }
            out.end_list(summary::NOTHING)
        };
        let printed = context.interruptible(print).await;
        out.finish(printed)
    }
}

fn line(change: &Change) -> String {
    let Change { point, before, op, namespace, .. } = change;
    let what = match (&change.command, &change.renamed_to, &change.id) {
        (Some(command), Some(to), _) => format!("{namespace}  {command} to {to}"),
        (Some(command), ..) => format!("{namespace}  {command}"),
        (.., Some(id)) => format!("{namespace}  _id {id}"),
        _ => namespace.clone(),
    };
    let paths = match &change.fields {
        Some(paths) if paths.len() > PATHS_SHOWN => {
            format!("  {} and {} more", paths[..PATHS_SHOWN].join(", "), paths.len() - PATHS_SHOWN)
        }
        Some(paths) => format!("  {}", paths.join(", ")),
        None if *op == ChangeKind::Update => "  (whole document)".into(),
        None => String::new(),
    };
    let what =
        format::escaped(what + &paths + &output::session_of(change.session.as_deref(), change.transaction));
    format!("{}  {:<16}  {:<16}  {op:<6}  {what}\n", point.utc(), point.to_string(), before.to_string())
}
