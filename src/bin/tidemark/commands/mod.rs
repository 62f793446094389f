//! The commands, in the order that `--help` lists them.

mod agents;
mod deployment;
mod drill;
mod dump;
mod history;
mod restore;
mod saving;
mod shell;
mod upkeep;

use tidemark::Result;

use crate::session::{Outcome, Session};

#[derive(clap::Subcommand)]
pub enum Command {
    #[command(flatten)]
    Saving(saving::Command),
    Restore(Box<restore::Args>),
    #[command(flatten)]
    History(history::Command),
    #[command(flatten)]
    Upkeep(upkeep::Command),
    Drill(drill::Args),
    #[command(subcommand)]
    Deployment(deployment::Command),
    #[command(flatten)]
    Dump(dump::Command),
    #[command(flatten)]
    Agents(Box<agents::Command>),
    #[command(flatten)]
    Shell(shell::Command),
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        match self {
            Self::Saving(command) => command.run(session).await,
            Self::Restore(command) => command.run(session).await,
            Self::History(command) => command.run(session).await,
            Self::Upkeep(command) => command.run(session).await,
            Self::Drill(command) => command.run(session).await,
            Self::Deployment(command) => command.run(session).await,
            Self::Dump(command) => command.run(session).await,
            Self::Agents(command) => command.run(session).await,
            Self::Shell(command) => command.run(session),
        }
    }
}
