//! Commands that work on the saved oplog.

use tidemark::Result;

use crate::session::{Outcome, Session};

#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub async fn run(self, _session: &Session) -> Result<Outcome> {
        match self {}
    }
}
