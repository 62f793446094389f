//! The benchmark's command line, and what its cases share.

mod cases;
mod chart;
mod floor;
mod meter;
mod report;
mod servers;

use std::{path::PathBuf, process::Command, time::Instant};

use clap::ValueEnum;
use tidemark_testbed::Cli;

use self::report::{Finding, Results};
use crate::{Common, datasets::Dataset};

#[derive(clap::Args)]
#[command(after_help = "Example: tools/bench orders tenants --only backup --runs 5 -- --memory 1GiB")]
pub struct Args {
    /// What to measure
    #[arg(value_enum, default_values = ["orders", "tenants", "blobs"])]
    cases: Vec<cases::Case>,
    /// Measure one half of each case that has both
    #[arg(long, value_enum)]
    only: Option<Half>,
    /// How often each contender runs; the table shows medians
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// How often the peers and the floors run, if less often
    #[arg(long, value_name = "RUNS", value_parser = clap::value_parser!(u16).range(1..))]
    peer_runs: Option<u16>,
    /// Leave out mongodump and mongorestore; the table keeps their earlier rows, marked as such
    #[arg(long)]
    no_peer: bool,
    /// Leave out the clients that only drain cursors or send ready-made inserts
    #[arg(long)]
    no_floor: bool,
    /// Measure nothing: load these data sets for later runs
    #[arg(long, value_enum, value_name = "DATASET", num_args = 1.., conflicts_with = "serve")]
    load: Vec<Dataset>,
    /// Measure nothing: serve this data set and an empty target until interrupted, for a profiler
    #[arg(long, value_enum, value_name = "DATASET", hide_possible_values = true)]
    serve: Option<Dataset>,
    /// Where data sets, the table and the chart are kept, in a folder for each scale
    #[arg(long, env = "HARNESS_FOLDER")]
    folder: PathBuf,
    #[command(flatten)]
    common: Common,
    /// Sets a variable for tidemark, which sees none of your own TIDEMARK_* and AWS_*; repeatable
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    /// More arguments for each tidemark command that is measured
    #[arg(last = true)]
    extra: Vec<String>,
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("it has no `=`")
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Half {
    Backup,
    Restore,
}

pub async fn run(args: Args) {
    let folder = std::path::absolute(args.folder.join(format!("scale-{}", args.common.scale))).unwrap();
    std::fs::create_dir_all(&folder).unwrap();
    let bench = Bench { args, folder };
    if let Some(dataset) = bench.args.serve {
        return servers::serve(&bench, dataset).await;
    }
    if !bench.args.load.is_empty() {
        for &dataset in &bench.args.load {
            servers::loaded(&bench, dataset).await.stop().await;
        }
        return;
    }
    for &case in &bench.args.cases {
        let started = Instant::now();
        case.run(&bench).await;
        eprintln!("{} took {:.0} s in all", name(&case), started.elapsed().as_secs_f64());
    }
    eprintln!("All results so far are in results.md and chart.svg in {}", bench.folder.display());
}

/// A value as the command line spells it.
fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().unwrap().get_name().into()
}

struct Bench {
    args: Args,
    folder: PathBuf,
}

impl Bench {
    fn scale(&self) -> f64 {
        self.args.common.scale
    }

    fn runs(&self) -> std::ops::Range<u16> {
        0..self.args.runs
    }

    fn measures(&self, half: Half) -> bool {
        self.args.only.is_none_or(|only| only == half)
    }

    /// The binary, with a new repository.
    fn cli(&self) -> Cli {
        Cli::new(&self.args.common.tidemark).envs(self.args.env.clone())
    }

    /// `arguments` and those that the user added.
    fn with_extra<'a>(&'a self, arguments: &[&'a str]) -> Vec<&'a str> {
        arguments.iter().copied().chain(self.args.extra.iter().map(String::as_str)).collect()
    }

    /// A tidemark command that is to be measured.
    fn command(&self, cli: &Cli, arguments: &[&str]) -> Command {
        cli.command(&self.with_extra(&[arguments, &["--json"]].concat()))
    }

    /// Prints a finding, and puts it into the table and the chart in place of an earlier one of its title.
    fn record(&self, mut finding: Finding) {
        let variables = self.args.env.iter().map(|(name, value)| format!("{name}={value}"));
        let settings: Vec<_> = variables.chain(self.args.extra.clone()).collect();
        if !settings.is_empty() {
            finding.title = format!("{} with `{}`", finding.title, settings.join(" "));
        }
        let mut results = Results::read(&self.folder);
        println!("{}", results.replace(finding).markdown());
        results.write(&self.folder);
    }
}
