use std::io::{self, BufWriter, Write};

mod summary;

use futures::TryStreamExt;
use futures::stream::BoxStream;
use tidemark::{BackupId, Change, ChangeKind, Error, LogOptions, Moment, Result};

use crate::flags::{self, SelectionFlags};
use crate::format;
use crate::session::{Outcome, Session};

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
        (options.since, options.until) = (self.since, self.until);
        options.backup = self.backup.clone();
        options.deployment = self.of.deployment.clone();
        Ok(options)
    }

    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let (options, context) = (self.options()?, session.context());
        let repository = session.repository().await?;
        if self.summary {
            let intervals = repository.log_summary(&options, context).await?;
            return session.print(&intervals, || summary::chart(&intervals));
        }
        let mut changes = repository.log(&options, context).await?;
        let Some(first) = changes.try_next().await? else {
            return session.print(&[(); 0], || summary::NOTHING.into());
        };
        session.clear_progress();
        match context.interruptible(print(first, changes, session.is_json())).await? {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(Error::failed(format!("cannot write the output: {error}")))
            }
            _ => Ok(Outcome::Done),
        }
    }
}

/// One change at a time, since there can be more than fit in memory.
async fn print(
    first: Change,
    mut rest: BoxStream<'_, Result<Change>>,
    as_json: bool,
) -> Result<io::Result<()>> {
    let header = format!("{:<20}  {:<16}  {:<16}  {:<6}  WHAT\n", "TIME", "POINT", "BEFORE", "OP");
    let (mut lead, between, end) = if as_json { ("[\n", ",\n", "\n]") } else { (&*header, "\n", "") };
    let (mut out, mut next) = (BufWriter::new(io::stdout()), Some(first));
    while let Some(change) = next {
        let text =
            if as_json { serde_json::to_string(&change).map_err(Error::failed)? } else { line(&change) };
        if let Err(error) = write!(out, "{lead}{text}") {
            return Ok(Err(error));
        }
        (lead, next) = (between, rest.try_next().await?);
    }
    Ok(writeln!(out, "{end}").and_then(|()| out.flush()))
}

fn line(change: &Change) -> String {
    let Change { point, before, op, namespace, .. } = change;
    let what = match (&change.command, &change.renamed_to, &change.id) {
        (Some(command), Some(to), _) => format!("{namespace}  {command} to {to}"),
        (Some(command), ..) => format!("{namespace}  {command}"),
        (.., Some(id)) => format!("{namespace}  _id {id}"),
        _ => namespace.clone(),
    };
    let what = format::escaped(what);
    format!("{}  {:<16}  {:<16}  {op:<6}  {what}", point.utc(), point.to_string(), before.to_string())
}
