//! Commands that keep a repository sound.

pub mod copy;
mod marks;
mod password;
pub mod prune;
mod repair;
pub mod verify;

use tidemark::Result;

use crate::session::{Outcome, Session};

#[derive(clap::Subcommand)]
pub enum Command {
    Verify(verify::Args),
    Prune(prune::Args),
    /// Delete one backup for good
    #[command(after_help = "Example:\n  tidemark delete 20260131-120000-0a1b2c3d4e")]
    Delete(marks::DeleteArgs),
    /// Keep one backup from being pruned or deleted
    #[command(after_help = "Example:\n  tidemark pin 20260131-120000-0a1b2c3d4e")]
    Pin(marks::Args),
    /// Let a pinned backup be pruned or deleted again
    #[command(after_help = "Example:\n  tidemark unpin 20260131-120000-0a1b2c3d4e")]
    Unpin(marks::Args),
    Copy(copy::Args),
    Repair(repair::Args),
    #[command(subcommand)]
    Password(password::Command),
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        match self {
            Self::Verify(args) => args.run(session).await,
            Self::Prune(args) => args.run(session).await,
            Self::Delete(args) => args.run(session).await,
            Self::Pin(args) => args.pin(session).await,
            Self::Unpin(args) => args.unpin(session).await,
            Self::Copy(args) => args.run(session).await,
            Self::Repair(args) => args.run(session).await,
            Self::Password(command) => command.run(session).await,
        }
    }
}

fn period(period: &tidemark::Period) -> String {
    match period.from == period.to {
        true => crate::format::point(period.from),
        false => format!("{} to {}", crate::format::point(period.from), crate::format::point(period.to)),
    }
}
