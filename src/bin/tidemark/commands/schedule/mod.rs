use std::time::Duration;

use clap::Parser;
use serde_json::json;
use tidemark::{Error, FollowOptions, Result, ScheduleInfo, Status, StatusOptions};

use super::work;
use crate::agents::warn_if_no_agent;
use crate::flags::{self, NewDeploymentFlag, SelectionFlags};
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
        selection: SelectionFlags,
        /// The longest that an entry is held before it is saved [default: 10s]
        #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
        interval: Option<Duration>,
        #[command(flatten)]
        name: NewDeploymentFlag,
    },
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Switch {
    On,
    Off,
}

#[derive(Parser)]
#[command(
    name = "tidemark schedule add NAME --cron EXPR --",
    no_binary_name = true,
    disable_help_flag = true,
    disable_help_subcommand = true
)]
struct Scheduled {
    #[command(subcommand)]
    command: work::Command,
}

impl Args {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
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
            Action::Follow { switch, selection, interval, name } => {
                let (mut options, is_on) = (FollowOptions::default(), switch == Switch::On);
                options.selection = selection.selection()?;
                options.deployment = name.deployment;
                options.interval = interval.unwrap_or(options.interval);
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

fn parse(command: &[String]) -> Result<work::Command> {
    // As it would stand in a crontab.
    let command = command.iter().skip_while(|word| *word == "tidemark");
    Scheduled::try_parse_from(command).map(|scheduled| scheduled.command).map_err(|error| {
        Error::usage(error.render().to_string().trim_start_matches("error: ").trim_end())
            .with_hint("after -- comes a command with its own flags; --uri goes before it, and the agents have the repository")
    })
}

fn follow_line(is_on: bool) -> String {
    format!("Oplog capture is {}", if is_on { "on" } else { "off" })
}

pub fn table(schedules: &[ScheduleInfo]) -> String {
    let rows = schedules.iter().map(|schedule| {
        let ScheduleInfo { name, kind, cron, zone, next, .. } = schedule.clone();
        [name, kind, cron, zone, format!("{next:.0}")]
    });
    format::table(["SCHEDULE", "COMMAND", "CRON", "ZONE", "NEXT RUN"], rows)
}
