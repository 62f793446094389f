//! Commands for running as a service.

mod agent;
mod cancel;
mod doctor;
mod metrics;
mod schedule;
mod status;
mod submit;
mod work;

use tidemark::{Deployment, ErrorKind, Repository, Result};

use crate::session::{Outcome, Session};

#[derive(clap::Subcommand)]
pub enum Command {
    Agent(agent::Args),
    Submit(submit::Args),
    Schedule(schedule::Args),
    Status(status::Args),
    Cancel(cancel::Args),
    Doctor(doctor::Args),
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let context = session.context();
        match self {
            Self::Agent(args) => args.run(session).await,
            Self::Submit(args) => args.run(session).await,
            Self::Schedule(args) => context.interruptible(args.run(session)).await,
            Self::Status(args) => context.interruptible(args.run(session)).await,
            Self::Cancel(args) => context.interruptible(args.run(session)).await,
            Self::Doctor(args) => context.interruptible(args.run(session)).await,
        }
    }
}

/// The repository that the flags name, else the one that the agents have registered, else the default.
async fn repository_of(deployment: &Deployment, session: &Session) -> Result<Repository> {
    if session.given_repo().is_none() {
        match deployment.queue().repository_location().await {
            Ok(Some(location)) => return session.open(&location, false).await,
            Err(error) if error.kind() != ErrorKind::Denied => return Err(error),
            _ => {}
        }
    }
    session.repository().await
}

/// Whether two locations differ at most in their options.
fn is_same_place(one: &str, other: &str) -> bool {
    let [one, other] =
        [one, other].map(|location| location.split('?').next().unwrap_or(location).trim_end_matches('/'));
    one == other
}

async fn warn_if_no_agent(deployment: &Deployment, session: &Session) -> Result<()> {
    if !deployment.queue().has_agents().await? {
        session.context().warn("no agent is alive, so this waits for one; start it with `tidemark agent`");
    }
    Ok(())
}
