//! Commands that work on the saved oplog.

pub mod compact;
mod log;
mod summary;

use tidemark::Result;

use crate::session::{Outcome, Session};

#[derive(clap::Subcommand)]
pub enum Command {
    Log(log::Args),
    Compact(compact::Args),
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        match self {
            Self::Log(args) => args.run(session).await,
            Self::Compact(args) => args.run(session).await,
        }
    }
}
