//! Commands that prove that a backup restores.

pub mod drill;

use tidemark::Result;

use crate::session::{Outcome, Session};

#[derive(clap::Subcommand)]
pub enum Command {
    Drill(drill::Args),
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        match self {
            Self::Drill(args) => args.run(session).await,
        }
    }
}
