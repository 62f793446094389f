//! The commands that `submit` and `schedule add` take, with the flags that they have by themselves.

use tidemark::{Error, Result, Work};

use super::{backup, compact, copy, drill, prune, restore, rewind, undo, verify};
use crate::session::Session;

#[derive(clap::Subcommand)]
pub enum Command {
    Backup(backup::Args),
    Restore(Box<restore::Args>),
    Undo(Box<undo::Args>),
    Rewind(Box<rewind::Args>),
    Prune(prune::Args),
    Verify(verify::Args),
    Compact(compact::Args),
    Copy(copy::Args),
    Drill(drill::Args),
}

impl Command {
    pub fn work(&self, session: &Session) -> Result<Work> {
        Ok(match self {
            Self::Backup(args) => Work::Backup(args.options()?),
            Self::Restore(args) => Work::Restore(args.options()?),
            Self::Undo(args) => Work::Undo(args.options()?),
            Self::Rewind(args) => Work::Rewind(args.options()?),
            Self::Prune(args) => Work::Prune(args.options()?),
            Self::Verify(args) if args.compares() => {
                return Err(Error::usage("a job holds no connection string, so it cannot have --against")
                    .with_hint("run `tidemark verify --against` itself, or queue a drill"));
            }
            Self::Verify(args) => Work::Verify(args.options()?),
            Self::Compact(args) => Work::Compact(args.options()?),
            Self::Drill(args) => Work::Drill(args.options()?),
            Self::Copy(args) => {
                let mut options = args.options()?;
                options.no_create = !session.open_options(true)?.create;
                if !options.to.contains("://") {
                    // The agents have working directories of their own.
                    let folder = std::path::absolute(&options.to)
                        .map_err(|error| Error::usage(format!("--to-repo: {error}")))?;
                    options.to = folder.to_string_lossy().into();
                }
                Work::Copy(options)
            }
        })
    }
}
