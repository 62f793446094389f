use std::time::Duration;

use tidemark::{Deployment, Error, ErrorKind, JobInfo, LockInfo, Repository, Result, Status, StatusOptions};

use super::schedule;
use crate::agents::{is_same_place, repository_of};
use crate::flags::{self, SelectionFlags};
use crate::format;
use crate::session::{Outcome, Session};

/// A server on this machine answers at once, if there is one.
const DEFAULT_SERVER_LIMIT: Duration = Duration::from_secs(1);
const STORE_LIMIT: Duration = Duration::from_secs(20);

/// Show the agents, their jobs and the age of the last good backup
#[derive(clap::Args)]
#[group(skip)]
#[command(
    after_help = "Example:\n  tidemark status --repo s3://backups/prod --max-age 26h --max-oplog-lag 5m"
)]
pub struct Args {
    /// Exit with 3 if the last good backup is older than this, or there is none
    #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
    max_age: Option<Duration>,
    /// Exit with 3 if the last moment that can be restored is older than this
    #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
    max_oplog_lag: Option<Duration>,
    /// Exit with 3 if a standby is further behind than this and its --delay, or there is none
    #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
    max_standby_lag: Option<Duration>,
    #[command(flatten)]
    selection: SelectionFlags,
    #[command(flatten)]
    of: flags::DeploymentFlag,
}

impl Args {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let mut options = StatusOptions::default();
        options.selection = self.selection.selection()?;
        options.deployment = self.of.deployment;
        (options.max_age, options.max_oplog_lag) = (self.max_age, self.max_oplog_lag);
        options.max_standby_lag = self.max_standby_lag;
        let deployment = match (session.given_uri()?, session.given_repo()) {
            (Some(_), _) => Some(session.source().await?),
            (None, Some(_)) => None,
            (None, None) => {
                tokio::time::timeout(DEFAULT_SERVER_LIMIT, session.source()).await.ok().and_then(Result::ok)
            }
        };
        let mut warnings = Vec::new();
        let read = async {
            let repository = repository(deployment.as_ref(), &mut warnings, session).await?;
            Status::read(deployment.as_ref(), repository.as_ref(), &options).await
        };
        let mut status = session.context().interruptible(Box::pin(read)).await?;
        status.warnings.append(&mut warnings);
        session.print(&status, || text(&status, deployment.is_some()))?;
        Ok(if status.problems.is_empty() { Outcome::Done } else { Outcome::Problems })
    }
}

/// Gives up on a repository that takes too long to open: a monitor needs an answer.
async fn in_time(open: impl Future<Output = Result<Repository>>) -> Result<Repository> {
    let stalled = |_| Error::unavailable(format!("the repository gave no answer in {STORE_LIMIT:?}"));
    tokio::time::timeout(STORE_LIMIT, open).await.map_err(stalled)?
}

async fn repository(
    deployment: Option<&Deployment>,
    warnings: &mut Vec<String>,
    session: &Session,
) -> Result<Option<Repository>> {
    let Some(deployment) = deployment else { return in_time(Box::pin(session.repository())).await.map(Some) };
    match in_time(Box::pin(repository_of(deployment, session))).await {
        Ok(repository) => Ok(Some(repository)),
        Err(error) => {
            // Show the agents' copy of the list only if it is of the repository that was asked for.
            let registered = deployment.queue().repository_location().await?;
            match (session.given_repo(), registered) {
                (_, None) if error.kind() == ErrorKind::NotFound => session.notice(error.to_string()),
                (given, Some(registered)) if given.is_none_or(|given| is_same_place(given, &registered)) => {
                    let reason = format!("showing the agents' copy of the backup list, since {error}");
                    // Only an outage is a warning. This user may never have been meant to read
                    // the repository.
                    match error.kind() {
                        ErrorKind::Unavailable => warnings.push(reason),
                        _ => session.notice(reason),
                    }
                }
                _ => return Err(error),
            }
            Ok(None)
        }
    }
}

fn text(status: &Status, has_deployment: bool) -> String {
    let ago = |seconds: Option<u64>| {
        seconds.map_or("none".into(), |seconds| {
            format!("{} ago", humantime::format_duration(Duration::from_secs(seconds)))
        })
    };
    let mut head = format!(
        "Repository        {}\nLast good backup  {}\nRestorable until  {}\n",
        format::escaped(status.repository.as_deref().unwrap_or("none")),
        ago(status.backup_age_seconds),
        ago(status.oplog_lag_seconds),
    );
    head += &match has_deployment {
        true => format!(
            "Oplog capture     {}\nAgents            {}",
            if status.follow { "on" } else { "off" },
            status.agents.len()
        ),
        false => "Agents            not asked; pass --uri".into(),
    };
    let backups = status.coverage.iter().map(|of| {
        let until = of.restorable_until.map(|until| format!("{until:.0}")).unwrap_or_default();
        [
            of.backup.to_string(),
            format!("{:.0}", of.time),
            until,
            of.deployment.clone(),
            of.selection.to_string(),
        ]
    });
    let agents = status.agents.iter().map(|agent| {
        [
            agent.id.clone(),
            agent.pid.to_string(),
            agent.version.clone(),
            agent.replset.clone().unwrap_or("any".into()),
        ]
    });
    let standbys = status.standbys.iter().map(|standby| {
        let lag = humantime::format_duration(Duration::from_secs(standby.lag_seconds));
        [standby.target.clone(), standby.deployment.clone(), format::point(standby.point), lag.to_string()]
    });
    let tables = [
        (
            status.coverage.len(),
            format::table(["BACKUP", "TIME", "RESTORABLE UNTIL", "DEPLOYMENT", "OF"], backups),
        ),
        (status.standbys.len(), format::table(["STANDBY", "OF", "POINT", "LAG"], standbys)),
        (status.agents.len(), format::table(["AGENT", "PID", "VERSION", "READS"], agents)),
        (
            status.locks.len(),
            format::table(["LOCK", "AGENT", "JOB", "PROGRESS"], status.locks.iter().map(lock_row)),
        ),
        (status.jobs.len(), format::table(["JOB", "STATE", "TIME", "NOTE"], status.jobs.iter().map(job_row))),
        (status.schedules.len(), schedule::table(&status.schedules)),
    ];
    let mut parts = vec![head];
    parts.extend(tables.into_iter().filter(|(rows, _)| *rows > 0).map(|(_, table)| table));
    parts.extend(status.warnings.iter().map(|warning| format!("Warning: {}", format::escaped(warning))));
    parts.extend(status.problems.iter().map(|problem| format!("Problem: {}", format::escaped(problem))));
    parts.join("\n\n")
}

fn lock_row(lock: &LockInfo) -> [String; 4] {
    let progress = match (lock.phase.as_str(), lock.total_bytes) {
        ("", _) => String::new(),
        (phase, 0) => format!("{phase}: {}", format::bytes(lock.bytes)),
        (phase, total) => format!("{phase}: {} of {}", format::bytes(lock.bytes), format::bytes(total)),
    };
    [lock.replset.clone(), lock.agent.clone(), lock.job.clone().unwrap_or(lock.kind.clone()), progress]
}

fn job_row(job: &JobInfo) -> [String; 4] {
    let notes = [
        (job.missed > 0).then(|| format!("stands in for {} missed slots", job.missed)),
        (job.attempt > 1).then(|| format!("attempt {}", job.attempt)),
        job.failure.as_ref().map(ToString::to_string),
    ];
    let time = job.ended.or(job.started.filter(|_| job.attempt == 1)).unwrap_or(job.run_at);
    [
        job.job.clone(),
        job.state.to_string(),
        format!("{time:.0}"),
        notes.into_iter().flatten().collect::<Vec<_>>().join("; "),
    ]
}
