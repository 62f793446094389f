//! The command that restores.

mod text;

use text::text;
use tidemark::{Error, Moment, Part, Renames, RestoreOptions, RestoreReport, Result};

use crate::flags::{self, SelectionFlags, StateFlags};
use crate::masking::MaskingFlags;
use crate::plans;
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
    /// Also restore the users and roles of the selected databases
    #[arg(long)]
    users: bool,
    /// Leave out expiry (TTL), and print the commands that add it
    #[arg(long)]
    no_expiry: bool,
    /// Turn expiry on even where it deletes restored documents
    #[arg(long)]
    expire: bool,
    /// Load the documents without the options and indexes that the target refuses, and list those
    #[arg(long)]
    skip_refused: bool,
    /// Only the documents that match: equality, $in and ranges on plain fields
    #[arg(long, value_name = "JSON")]
    query: Option<String>,
    #[command(flatten)]
    masking: MaskingFlags,
    /// Be one of N processes that share the restore; the last to finish builds the indexes
    #[arg(long, value_name = "K/N", value_parser = flags::parsed::<Part>)]
    part: Option<Part>,
    /// With --part, a name that tells this restore from others with the same flags
    #[arg(long, value_name = "NAME")]
    run: Option<String>,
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
        options.deployment = self.state.deployment.clone();
        (options.backup, options.to) = (self.state.backup.clone(), self.state.to);
        options.selection = self.selection.selection()?;
        options.renames = Renames::new(&self.rename)?;
        options.drop = self.drop;
        options.users = self.users;
        options.no_expiry = self.no_expiry;
        options.expire = self.expire;
        options.skip_refused = self.skip_refused;
        options.query = self.query.clone();
        options.masking = self.masking.masking()?;
        options.part = self.part;
        options.run = self.run.clone();
        options.only_missing = self.only_missing;
        options.deleted_between = self.deleted_between.first_chunk().map(|&[from, to]| (from, to));
        options.dry_run = self.dry_run;
        options.resume = self.resume;
        options.writers = self.writers;
        options.validate()?;
        Ok(options)
    }

    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let options = self.options()?;
        let context = session.context();
        if options.part.is_some() && options.drop && !options.dry_run && !self.yes {
            return Err(Error::refused("the parts of a restore cannot ask before they drop")
                .with_hint("see what would go with --dry-run, then add --yes"));
        }
        let target = session.target().await?;
        let repository = session.repository().await?;
        let report = if options.drop && !options.dry_run && !self.yes {
            let plan = repository.plan_restore(&target, &options, context).await?;
            confirm_drop(session, plan.report()).await?;
            plan.run(context).await?
        } else {
            repository.restore(&target, &options, context).await?
        };
        session.print(&report, || text(&report))?;
        Ok(if report.is_complete() { Outcome::Done } else { Outcome::Problems })
    }
}

/// Shows what `plan` would replace, and with what, and asks. Returns whether there is anything.
pub async fn confirm_drop(session: &Session, plan: &RestoreReport) -> Result<bool> {
    if plan.dropped.is_empty() && plan.accounts.replaced.is_empty() {
        return Ok(false);
    }
    plans::confirm(session, "drop", &text(plan)).await.map(|()| true)
}
