mod file;
mod words;

use std::path::PathBuf;

use serde_json::json;
use tidemark::{Error, Result, ScheduleInfo, Status, StatusOptions};
use tidemark_model::text::shell_word;

use self::file::File;
use self::words::{FollowFlags, parse};
use crate::agents::warn_if_no_agent;
use crate::format;
use crate::session::{Outcome, Session};

/// Have the agents run a command periodically, or save the oplog
#[derive(clap::Args)]
#[group(skip)]
#[command(after_help = "Example:
  tidemark schedule add nightly --cron '30 2 * * *' --zone Europe/Berlin -- backup
  tidemark schedule follow on")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Add a periodic job
    #[command(
        after_help = "Example:\n  tidemark schedule add tidy --cron '0 5 * * sun' -- prune --keep-daily 14"
    )]
    Add {
        /// Letters, digits, '-', '_' and '.'
        name: String,
        /// Minute, hour, day, month and weekday, with the second in front if there are six; or @daily and the like
        #[arg(long, value_name = "EXPR")]
        cron: String,
        /// The IANA time zone that --cron is read in
        #[arg(long, default_value = "UTC")]
        zone: String,
        /// backup, prune, verify, compact, copy or drill, with its flags
        #[arg(last = true, required = true)]
        command: Vec<String>,
    },
    /// Show the schedules and their next runs
    #[command(after_help = "Example:\n  tidemark schedule list --json")]
    List,
    /// Remove a schedule; jobs that it has queued stay
    #[command(after_help = "Example:\n  tidemark schedule remove nightly")]
    Remove {
        /// As `schedule list` shows it
        name: String,
    },
    /// Turn the agents' oplog capture on or off
    #[command(after_help = "Example:\n  tidemark schedule follow on --interval 5s")]
    Follow {
        switch: Switch,
        #[command(flatten)]
        flags: FollowFlags,
    },
    /// Print the schedules as TOML, for `schedule apply`
    #[command(after_help = "Example:\n  tidemark schedule export > schedules.toml")]
    Export {
        /// Print those that the agents saved in the repository, which needs no server
        #[arg(long)]
        saved: bool,
        /// Whose saved schedules, where several deployments have some
        #[arg(long, value_name = "NAME")]
        deployment: Option<String>,
    },
    /// Add or change the schedules of a TOML file
    #[command(after_help = "Example:\n  tidemark schedule apply schedules.toml")]
    Apply {
        /// As `schedule export` prints it
        #[arg(value_parser = crate::flags::path())]
        file: PathBuf,
        /// Also remove the schedules that the file lacks, and stop oplog capture if it has no [follow]
        #[arg(long)]
        remove_others: bool,
    },
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Switch {
    On,
    Off,
}

impl Args {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        if session.has_notify_flag() {
            return Err(Error::usage("a schedule does not keep --notify or --notify-success")
                .with_hint("give the flag to every `tidemark agent`, which then reports each job"));
        }
        match self.action {
            Action::Add { name, cron, zone, command } => {
                let work = parse(&command)?.work(session)?;
                let deployment = session.source().await?;
                let added = deployment.queue().add_schedule(&name, &cron, &zone, &work).await?;
                warn_if_no_agent(&deployment, session).await?;
                session.print(&added, || format!("{name} first runs at {:.0}", added.next))
            }
            Action::List => {
                let Status { schedules, follow, .. } =
                    Status::read(Some(&session.source().await?), None, &StatusOptions::default()).await?;
                session.print(&json!({ "schedules": schedules, "follow": follow }), || {
                    let listed = if schedules.is_empty() { "No schedules".into() } else { table(&schedules) };
                    format!("{listed}\n\n{}", follow_line(follow))
                })
            }
            Action::Remove { name } => {
                session.source().await?.queue().remove_schedule(&name).await?;
                session.print(&json!({ "removed": name }), || format!("Removed {name}"))
            }
            Action::Export { saved, deployment } => {
                let file = File::of(match saved {
                    true => session.repository().await?.saved_schedules(deployment.as_deref()).await?,
                    false => session.source().await?.queue().schedules().await?,
                })?;
                let text = toml::to_string(&file).map_err(Error::failed)?;
                session.print(&file, || text)
            }
            Action::Apply { file, remove_others } => {
                let schedules = file::read(&file, session)?;
                let deployment = session.source().await?;
                let removed = deployment.queue().apply(&schedules, remove_others).await?;
                warn_if_no_agent(&deployment, session).await?;
                let applied: Vec<_> = schedules.jobs.keys().collect();
                let follow = deployment.queue().schedules().await?.follow.is_some();
                session.print(&json!({ "applied": applied, "removed": removed, "follow": follow }), || {
                    format::labelled("Applied  ", &applied)
                        + &format::labelled("Removed  ", &removed)
                        + &follow_line(follow)
                })
            }
            Action::Follow { switch, flags } => {
                let options = flags.options()?;
                let is_on = switch == Switch::On;
                let deployment = session.source().await?;
                deployment.queue().set_follow(is_on.then_some(&options)).await?;
                if is_on {
                    warn_if_no_agent(&deployment, session).await?;
                }
                session.print(&json!({ "follow": is_on }), || follow_line(is_on))
            }
        }
    }
}

fn follow_line(is_on: bool) -> String {
    format!("Oplog capture is {}", if is_on { "on" } else { "off" })
}

pub fn table(schedules: &[ScheduleInfo]) -> String {
    let rows = schedules.iter().map(|schedule| {
        let ScheduleInfo { name, kind, options, cron, zone, next, .. } = schedule.clone();
        let command: Vec<_> =
            words::of_command(&kind, &options).iter().map(|word| shell_word(word)).collect();
        [name, cron, zone, format!("{next:.0}"), command.join(" ")]
    });
    format::table(["SCHEDULE", "CRON", "ZONE", "NEXT RUN", "COMMAND"], rows)
}
