//! Commands for mongodump's formats.

mod export;
mod import;

use tidemark::Result;

use crate::session::{Outcome, Session};

/// The path that stands for stdin or stdout.
const STANDARD_STREAM: &str = "-";

#[derive(clap::Subcommand)]
pub enum Command {
    Export(export::Args),
    Import(import::Args),
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        match self {
            Self::Export(args) => args.run(session).await,
            Self::Import(args) => args.run(session).await,
        }
    }
}
