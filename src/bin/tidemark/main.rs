//! The command line: it reads flags, calls the library and prints the result.

mod agents;
mod allocator;
mod chart;
mod commands;
mod config;
mod flags;
mod format;
mod help;
mod masking;
mod notify;
mod outcome;
mod output;
mod plans;
mod process_list;
mod progress;
mod session;
mod signals;
mod usage;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches};
use tidemark::{Error, Repository, Result};

use crate::session::{Outcome, Session};

/// Fast, exact backup and restore for MongoDB
#[derive(clap::Parser)]
#[command(name = "tidemark", version, max_term_width = 110, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
    #[command(flatten)]
    globals: flags::Globals,
}

const AFTER_HELP: &str = "\
Example:
  tidemark backup --uri mongodb://prod.example.com --repo s3://backups/prod
  tidemark restore --uri mongodb://staging.example.com --repo s3://backups/prod --to '15m ago'

Exit status: 0 done, 1 failed, 2 wrong usage, 3 damage or a difference found,
4 refused before any change, 130 interrupted.";

fn main() -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().collect();
    process_list::hide_secrets(&arguments);
    ExitCode::from(match run(&arguments) {
        Ok(outcome) => outcome.status(),
        Err(error) => {
            report(&error, arguments.iter().any(|argument| argument == "--json"));
            session::status_of(error.kind())
        }
    })
}

fn run(arguments: &[OsString]) -> Result<Outcome> {
    let command = help::hide_unused_flags(config::with_defaults_from_file(Cli::command(), arguments)?);
    let parsed = command
        .try_get_matches_from(arguments)
        .and_then(|matches| Ok((Cli::from_arg_matches(&matches)?, matches)));
    let (cli, matches) = match parsed {
        Ok(parsed) => parsed,
        Err(error) => return usage::explain(&error, arguments),
    };
    let session = Session::new(cli.globals, matches);
    let cannot_start = |error| Error::failed(format!("cannot start: {error}"));
    let runtime = tokio::runtime::Runtime::new().map_err(cannot_start)?;
    signals::watch(session.context().clone()).map_err(cannot_start)?;
    allocator::watch(session.context().budget().bytes()).map_err(cannot_start)?;
    let outcome = runtime.block_on(async {
        let outcome = cli.command.run(&session).await;
        tokio::join!(Repository::wait_for_background(), session.notify(&outcome));
        outcome
    });
    session.clear_progress();
    // What still runs is only a read that nobody waits for, such as of the terminal. A shutdown would
    // drop the driver's tasks one by one, and one of them panics if it outlives another.
    std::mem::forget(runtime);
    outcome
}

fn report(error: &Error, as_json: bool) {
    let message = format::without_passwords(&error.to_string());
    let hint = error.hint().map(|hint| format!("\nhint: {}", hint.replace('\n', "\n  "))).unwrap_or_default();
    // If stderr fails, there is nowhere left to report that.
    let _ = writeln!(std::io::stderr(), "error: {}", format::printable(&format!("{message}{hint}")));
    if as_json {
        let error = serde_json::json!({ "message": message, "hint": error.hint(), "status": session::status_of(error.kind()) });
        let _ = writeln!(std::io::stdout(), "{}", serde_json::json!({ "error": error }));
    }
}
