//! The command line with no server: help, mistakes and the config file.

mod config;
mod usage;

fn cli() -> tidemark_testbed::Cli {
    tidemark_testbed::Cli::new(env!("CARGO_BIN_EXE_tidemark"))
}
