//! Commands that fill a repository and show what it holds.

pub mod backup;
mod follow;
mod list;
mod show;

use tidemark::Result;

use crate::session::{Outcome, Session};

#[derive(clap::Subcommand)]
pub enum Command {
    Backup(backup::Args),
    Follow(follow::Args),
    List(list::Args),
    Show(show::Args),
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        match self {
            Self::Backup(args) => args.run(session).await,
            Self::Follow(args) => args.run(session).await,
            Self::List(args) => args.run(session).await,
            Self::Show(args) => args.run(session).await,
        }
    }
}
