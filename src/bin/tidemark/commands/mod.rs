//! The commands, in the order that `--help` lists them.

mod agent;
mod audit;
mod backup;
mod cancel;
mod compact;
mod copy;
mod deployment;
mod diff;
mod doctor;
mod drill;
mod export;
mod follow;
mod history;
mod import;
mod list;
mod log;
mod marks;
mod password;
mod prune;
mod repair;
mod restore;
mod rewind;
mod schedule;
mod shell;
mod show;
mod standby;
mod status;
mod submit;
mod undo;
mod verify;
mod work;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tidemark::Result;

use crate::session::{Outcome, Session};

#[derive(clap::Subcommand)]
pub enum Command {
    Backup(backup::Args),
    Follow(follow::Args),
    List(list::Args),
    Show(show::Args),
    Restore(restore::Args),
    Standby(standby::Args),
    Log(log::Args),
    Diff(diff::Args),
    History(history::Args),
    Undo(undo::Args),
    Rewind(rewind::Args),
    Compact(compact::Args),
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
    Drill(drill::Args),
    Audit(audit::Args),
    #[command(subcommand)]
    Deployment(deployment::Command),
    Export(export::Args),
    Import(import::Args),
    Agent(agent::Args),
    Submit(submit::Args),
    Schedule(schedule::Args),
    Status(status::Args),
    Cancel(cancel::Args),
    Doctor(doctor::Args),
    #[command(flatten)]
    Shell(shell::Command),
}

impl Command {
    /// Each future is boxed, so that no type holds them all.
    pub fn run(self, session: &Session) -> LocalBoxFuture<'_, Result<Outcome>> {
        let context = session.context();
        match self {
            Self::Backup(args) => args.run(session).boxed_local(),
            Self::Follow(args) => args.run(session).boxed_local(),
            Self::List(args) => args.run(session).boxed_local(),
            Self::Show(args) => args.run(session).boxed_local(),
            Self::Restore(args) => args.run(session).boxed_local(),
            Self::Standby(args) => args.run(session).boxed_local(),
            Self::Log(args) => args.run(session).boxed_local(),
            Self::Diff(args) => args.run(session).boxed_local(),
            Self::History(args) => args.run(session).boxed_local(),
            Self::Undo(args) => args.run(session).boxed_local(),
            Self::Rewind(args) => args.run(session).boxed_local(),
            Self::Compact(args) => args.run(session).boxed_local(),
            Self::Verify(args) => args.run(session).boxed_local(),
            Self::Prune(args) => args.run(session).boxed_local(),
            Self::Delete(args) => args.run(session).boxed_local(),
            Self::Copy(args) => args.run(session).boxed_local(),
            Self::Repair(args) => args.run(session).boxed_local(),
            Self::Password(args) => args.run(session).boxed_local(),
            Self::Audit(args) => args.run(session).boxed_local(),
            Self::Drill(args) => args.run(session).boxed_local(),
            Self::Deployment(args) => args.run(session).boxed_local(),
            Self::Export(args) => args.run(session).boxed_local(),
            Self::Import(args) => args.run(session).boxed_local(),
            Self::Agent(args) => args.run(session).boxed_local(),
            Self::Submit(args) => args.run(session).boxed_local(),
            Self::Pin(args) => args.pin(session).boxed_local(),
            Self::Unpin(args) => args.unpin(session).boxed_local(),
            Self::Schedule(args) => context.interruptible(args.run(session)).boxed_local(),
            Self::Status(args) => context.interruptible(args.run(session)).boxed_local(),
            Self::Cancel(args) => context.interruptible(args.run(session)).boxed_local(),
            Self::Doctor(args) => context.interruptible(args.run(session)).boxed_local(),
            Self::Shell(command) => async move { command.run(session) }.boxed_local(),
        }
    }
}
