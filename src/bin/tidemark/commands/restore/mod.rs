//! The command that restores.

mod text;

use text::text;
use tidemark::{Deployment, Error, ErrorKind, Moment, Renames, Repository, RestoreOptions, Result};

use crate::flags::{self, SelectionFlags, StateFlags};
use crate::session::{Outcome, Session};

/// Restore a backup, or any moment that the saved oplog covers
///
/// The target comes only from --uri, --uri-file or TIDEMARK_TARGET_URI. By default the latest state is
/// restored, and a collection that holds documents is refused.
#[derive(Clone, clap::Args)]
#[group(skip)]
#[command(
    after_help = "Example:\n  tidemark restore --uri mongodb://staging.example.com --to '15m ago' --include shop --rename 'shop.*=copy.*'"
)]
pub struct Args {
    #[command(flatten)]
    state: StateFlags,
    #[command(flatten)]
    selection: SelectionFlags,
    /// Restore under other names, such as 'shop.*=copy.*' (repeatable)
    #[arg(long, value_name = "FROM=TO")]
    rename: Vec<String>,
    /// Replace the collections that the target has
    #[arg(long)]
    drop: bool,
    /// Do not ask before dropping
    #[arg(long, short)]
    pub yes: bool,
    /// Also restore users and roles
    #[arg(long)]
    users: bool,
    /// Leave out expiry (TTL), and print the commands that add it
    #[arg(long)]
    no_expiry: bool,
    /// Only the documents that match: equality, $in and ranges on plain fields
    #[arg(long, value_name = "JSON")]
    query: Option<String>,
    /// Insert into collections in use, and leave alone each _id that they hold
    #[arg(long)]
    only_missing: bool,
    /// Bring back, as --only-missing does, the documents that were deleted between two points
    #[arg(long, num_args = 2, value_names = ["FROM", "TO"], action = clap::ArgAction::Set, value_parser = flags::moment)]
    deleted_between: Vec<Moment>,
    /// Check everything and show the plan, but change nothing
    #[arg(long)]
    dry_run: bool,
    /// Continue an unfinished restore into this target
    #[arg(long)]
    resume: bool,
    /// Inserts under way at once for each collection [default: two a core, from 4 to 16]
    #[arg(long, value_name = "N")]
    writers: Option<usize>,
}

impl Args {
    pub fn options(&self) -> Result<RestoreOptions> {
        let mut options = RestoreOptions::default();
        (options.backup, options.to) = (self.state.backup.clone(), self.state.to);
        options.selection = self.selection.selection()?;
        options.renames = Renames::new(&self.rename)?;
        options.drop = self.drop;
        options.users = self.users;
        options.no_expiry = self.no_expiry;
        options.query = self.query.clone();
        options.only_missing = self.only_missing;
        options.deleted_between = self.deleted_between.first_chunk().map(|&[from, to]| (from, to));
        options.dry_run = self.dry_run;
        options.resume = self.resume;
        options.writers = self.writers;
        options.validate()?;
        Ok(options)
    }

    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let mut options = self.options()?;
        let target = session.target().await?;
        let repository = session.repository().await?;
        if options.drop && !options.dry_run && !self.yes {
            confirm_drop(session, &repository, &target, &mut options).await?;
        }
        let report = repository.restore(&target, &options, session.context()).await?;
        session.print(&report, || text(&report))?;
        Ok(if report.clashes > 0 { Outcome::Problems } else { Outcome::Done })
    }
}

/// Shows what a drop would remove and asks. Then narrows `options` to the plan that was shown.
pub async fn confirm_drop(
    session: &Session,
    repository: &Repository,
    target: &Deployment,
    options: &mut RestoreOptions,
) -> Result<()> {
    let mut trial = options.clone();
    trial.dry_run = true;
    let plan = repository.restore(target, &trial, session.context()).await?;
    if options.backup.is_none() && !options.resume {
        // By the time of the answer, `latest` may be a later point.
        match plan.point {
            Some(point) => options.to = Some(Moment::At(point)),
            None => (options.backup, options.to) = (Some(plan.backup.clone()), None),
        }
    }
    if plan.dropped.is_empty() && plan.accounts.replaced.is_empty() {
        options.drop = false;
        return Ok(());
    }
    let losses = text::losses(&plan);
    match session.confirm(&format!("{losses}\nGo on?")).await? {
        Some(true) => Ok(()),
        Some(false) => Err(Error::new(ErrorKind::Refused, "the drop was declined, and nothing was changed")),
        None => Err(Error::new(ErrorKind::Refused, format!("there is no terminal to confirm on. {losses}"))
            .with_hint("add --yes to go on")),
    }
}
