use serde_json::{Map, Value};
use tidemark::{Agent, Deployment, Error, ErrorKind, JobInfo, JobState, Moment, Repository, Result, Work};

use super::{rewind, undo, work};
use crate::agents::{is_same_place, repository_of, warn_if_no_agent};
use crate::commands::restore::confirm_drop;
use crate::session::{Outcome, Session, status_of};
use crate::{format, plans};

/// Queue a command for the agents
#[derive(clap::Args)]
#[group(skip)]
#[command(after_help = "Example:\n  tidemark submit backup --uri mongodb://prod.example.com --wait")]
pub struct Args {
    #[command(subcommand)]
    command: work::Command,
    /// Show the job's progress, and exit with its status
    #[arg(long, global = true)]
    wait: bool,
}

impl Args {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let mut work = self.command.work(session)?;
        let context = session.context();
        let deployment = match &self.command {
            work::Command::Restore(args) => {
                let target = session.target().await?;
                prepare_restore(&mut work, args.yes, &target, session).await?;
                target
            }
            work::Command::Undo(args) => prepare_in_place(&mut work, args.yes, session).await?,
            work::Command::Rewind(args) => prepare_in_place(&mut work, args.yes, session).await?,
            _ => session.source().await?,
        };
        let queue = deployment.queue();
        let job = context.interruptible(queue.submit(&work)).await?;
        if !self.wait {
            // The job is queued, whatever comes of this.
            context.interruptible(warn_if_no_agent(&deployment, session)).await.ok();
            return session.print(&job, || format!("Queued {}", job.job));
        }
        session.notice(format!("Queued {}", job.job));
        let ended = queue.wait(&job.job, context).await.map_err(|error| match error.kind() {
            ErrorKind::Interrupted => {
                error.with_hint(format!("the job goes on; `tidemark cancel {}` ends it", job.job))
            }
            _ => error.context(format!("lost sight of {}", job.job)),
        })?;
        conclude(ended, session)
    }
}

/// Fixes the point, limits the restore to the database of the URI, and gets a drop confirmed.
/// Only these need the repository.
async fn prepare_restore(
    work: &mut Work,
    is_confirmed: bool,
    target: &Deployment,
    session: &Session,
) -> Result<()> {
    let must_ask =
        !is_confirmed && matches!(work, Work::Restore(options) if options.drop && !options.dry_run);
    let must_plan = must_ask || target.database().is_some();
    if !must_plan && !work.restores_latest() {
        return Ok(());
    }
    let context = session.context();
    let why = "without --backup or --to, with a database in the URI, and for --drop without --yes, this reads the repository";
    let repository = agents_repository(target, why, session).await?;
    let (true, Work::Restore(options)) = (must_plan, &mut *work) else {
        return work.fix_point(&repository, context).await;
    };
    let plan = repository.plan_restore(target, options, context).await?;
    options.fix_state(&plan.report().deployment, &plan.report().backup, plan.report().point);
    if must_ask {
        // With nothing to confirm, the job must not drop collections that are created while it waits.
        options.drop = confirm_drop(session, plan.report()).await?;
    }
    Ok(())
}

/// Connects to the target of an undo or a rewind. Also plans the work here if that is needed to fix `latest`,
/// to limit it to the database of the URI, or to get it confirmed.
async fn prepare_in_place(work: &mut Work, is_confirmed: bool, session: &Session) -> Result<Deployment> {
    let (target, context) = (session.target().await?, session.context());
    let (is_dry_run, ends_at_latest) = match &*work {
        Work::Undo(options) => (options.dry_run, matches!(options.between, Some((_, Moment::Latest)))),
        Work::Rewind(options) => (options.dry_run, false),
        _ => return Ok(target),
    };
    let must_ask = !is_confirmed && !is_dry_run;
    if !must_ask && !ends_at_latest && target.database().is_none() {
        return Ok(target);
    }
    let why = "without --yes, with a database in the URI, and for latest, this reads the repository";
    let repository = agents_repository(&target, why, session).await?;
    let plan = match &mut *work {
        Work::Undo(options) => {
            let plan = repository.plan_undo(&target, options, context).await?;
            options.between = Some((Moment::At(plan.report().from), Moment::At(plan.report().to)));
            undo::text(plan.report())
        }
        Work::Rewind(options) => {
            rewind::text(repository.plan_rewind(&target, options, context).await?.report())
        }
        _ => return Ok(target),
    };
    if must_ask {
        plans::confirm(session, work.kind(), &plan).await?;
    }
    Ok(target)
}

/// `why` says in an error what the repository is needed for.
async fn agents_repository(target: &Deployment, why: &str, session: &Session) -> Result<Repository> {
    let context = session.context();
    let repository =
        context.interruptible(repository_of(target, session)).await.map_err(|error| error.context(why))?;
    let registered = context.interruptible(target.queue().repository_location()).await?;
    match registered.filter(|theirs| !is_same_place(theirs, repository.location())) {
        Some(registered) => Err(Agent::refusal(&registered, repository.location())),
        None => Ok(repository),
    }
}

fn conclude(job: JobInfo, session: &Session) -> Result<Outcome> {
    let Some(Value::Object(report)) = job.report else {
        return Err(match job.failure.filter(|_| job.state == JobState::Failed) {
            Some(failure) => failure.context(format!("{} failed", job.job)),
            None => Error::failed(format!("{} was {}", job.job, job.state)),
        });
    };
    let mut fields =
        Map::from_iter([("job".into(), job.job.into()), ("state".into(), job.state.to_string().into())]);
    fields.extend(report);
    session.print(&fields, || text(&fields))?;
    Ok(job.failure.map_or(Outcome::Done, |failure| Outcome::Status(status_of(failure.kind()))))
}

fn text(fields: &Map<String, Value>) -> String {
    let mut lines = String::new();
    for (name, value) in fields {
        for item in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
            let shown = match (item, item.as_u64(), item.as_f64()) {
                (Value::Null, ..) => continue,
                (Value::String(text), ..) => text.clone(),
                (_, Some(bytes), _) if name.ends_with("bytes") => format::bytes(bytes),
                (_, Some(number), _) => format::count(number),
                (_, _, Some(number)) => format!("{number:.1}"),
                _ => item.to_string(),
            };
            lines += &format::labelled(&format!("{:<14} ", name.replace('_', " ")), [shown]);
        }
    }
    lines
}
