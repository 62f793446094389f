use std::time::Duration;

use tidemark::{Moment, Renames, Result, StandbyOptions, StandbyReport};

use crate::flags::{self, DeploymentFlag, SelectionFlags};
use crate::format;
use crate::masking::{self, MaskingFlags};
use crate::session::{Outcome, Session};

const EXAMPLE: &str = "Example:
  tidemark standby --uri mongodb://spare.example.com
  tidemark standby --uri mongodb://spare.example.com --promote";

/// Keep a second deployment at the latest point, from the repository alone
///
/// The target comes only from --uri, --uri-file or TIDEMARK_TARGET_URI, and must be empty at first.
/// `tidemark follow` or the agents must be saving the oplog.
#[derive(clap::Args)]
#[group(skip)]
#[command(after_help = EXAMPLE)]
pub struct Args {
    /// Catch up with the saved oplog and exit
    #[arg(long)]
    once: bool,
    /// Go no further than this moment, and exit there
    #[arg(long, value_name = "POINT", value_parser = flags::moment)]
    to: Option<Moment>,
    /// Stay this far behind the present
    #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
    delay: Option<Duration>,
    /// Catch up, turn expiry on, and end the standby for good
    #[arg(long)]
    promote: bool,
    /// With --promote, also restore the users and roles of the selected databases
    #[arg(long)]
    users: bool,
    #[command(flatten)]
    selection: SelectionFlags,
    /// Keep them under other names, such as 'shop.*=copy.*' (repeatable)
    #[arg(long, value_name = "FROM=TO")]
    rename: Vec<String>,
    #[command(flatten)]
    masking: MaskingFlags,
    /// Writes under way at once [default: two a core, from 4 to 16]
    #[arg(long, value_name = "N")]
    writers: Option<usize>,
    #[command(flatten)]
    of: DeploymentFlag,
}

impl Args {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let mut options = StandbyOptions::default();
        options.deployment = self.of.deployment;
        options.selection = self.selection.selection()?;
        options.renames = Renames::new(&self.rename)?;
        options.masking = self.masking.masking()?;
        options.once = self.once;
        options.to = self.to;
        options.delay = self.delay;
        options.promote = self.promote;
        options.users = self.users;
        options.writers = self.writers;
        options.validate()?;
        let target = session.target().await?;
        let report = session.repository().await?.standby(&target, &options, session.context()).await?;
        session.print(&report, || text(&report))?;
        Ok(if report.is_complete() { Outcome::Done } else { Outcome::Problems })
    }
}

fn text(report: &StandbyReport) -> String {
    let mut text = format!(
        "Target       {}{}\nDeployment   {}\nPoint        {}\nWritten      {} loaded, {} inserted, {} updated, {} deleted\n",
        format::escaped(&report.target),
        if report.promoted { ", promoted" } else { "" },
        format::escaped(&report.deployment),
        format::point(report.point),
        format::documents(report.loaded),
        format::count(report.inserted),
        format::count(report.updated),
        format::count(report.deleted),
    );
    text += &format::labelled("Loaded again ", &report.reloaded);
    let counts = report.altered.iter().map(|collection| (&collection.namespace, collection.counts));
    text += &format::labelled("Altered      ", counts.filter_map(masking::describe));
    text += &format::labelled("Left out     ", &report.omissions);
    text + &format::labelled("Problem      ", &report.problems)
}
