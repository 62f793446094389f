//! Completions and man pages, made from the flags' own definitions.

use std::path::PathBuf;

use clap::CommandFactory;
use tidemark::{Error, Result};

use crate::Cli;
use crate::session::{Outcome, Session};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  tidemark completions bash > /etc/bash_completion.d/tidemark")]
    Completions {
        /// The shell to write for
        shell: clap_complete::Shell,
    },
    /// Write the man pages into a folder
    #[command(after_help = "Example:\n  tidemark man /usr/local/share/man/man1")]
    Man {
        /// Where the pages go
        #[arg(value_parser = crate::flags::path())]
        folder: PathBuf,
    },
}

impl Command {
    pub fn run(self, session: &Session) -> Result<Outcome> {
        match self {
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "tidemark", &mut script);
                let script = String::from_utf8_lossy(&script);
                session.print(&script, || script.to_string())
            }
            Self::Man { folder } => {
                std::fs::create_dir_all(&folder)
                    .and_then(|()| {
                        clap_mangen::generate_to(crate::help::hide_unused_flags(Cli::command()), &folder)
                    })
                    .map_err(|error| {
                        Error::failed(format!("cannot write to {}: {error}", folder.display()))
                    })?;
                session.print(&folder.to_string_lossy(), || {
                    format!("Wrote the man pages to {}", folder.display())
                })
            }
        }
    }
}
