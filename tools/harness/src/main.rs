//! Runs the `tidemark` binary against throw-away servers: to measure it, or to show it.
//!
//! `tools/bench` and `tools/demo` build and start this. Like the test bed, it panics on failure.

mod bench;
mod datasets;
mod demo;

use std::path::PathBuf;

use clap::Parser;

#[derive(Parser)]
enum Command {
    /// Races Tidemark against mongodump and mongorestore
    #[command(bin_name = "tools/bench")]
    Bench(bench::Args),
    /// Backs up a busy replica set, restores it elsewhere, and takes back a delete and a bad update
    #[command(bin_name = "tools/demo")]
    Demo(demo::Args),
}

#[derive(clap::Args)]
struct Common {
    /// Run this binary in place of the one that the script builds
    #[arg(long, value_name = "PATH", env = "HARNESS_TIDEMARK", hide_env = true, value_parser = |path: &str| std::fs::canonicalize(path))]
    tidemark: PathBuf,
    /// Multiplies the size of every data set
    #[arg(long, default_value_t = 1.0, value_parser = positive)]
    scale: f64,
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && *number > 0.0)
        .ok_or("not a positive number")
}

#[tokio::main]
async fn main() {
    match Command::parse() {
        Command::Bench(args) => bench::run(args).await,
        Command::Demo(args) => demo::run(args).await,
    }
}
