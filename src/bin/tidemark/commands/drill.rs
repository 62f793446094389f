use std::path::PathBuf;

use tidemark::{DrillOptions, DrillReport, Result};

use crate::flags::{SelectionFlags, StateFlags};
use crate::format;
use crate::session::{Outcome, Session};

/// Restore into a throw-away mongod, compare, and record the result
///
/// With --uri, --uri-file or TIDEMARK_TARGET_URI it uses that deployment, which must be empty, and
/// empties it again. The throw-away mongod keeps its data in --temp-dir.
#[derive(Clone, clap::Args)]
#[group(skip)]
#[command(after_help = "Example:\n  tidemark drill --repo s3://backups/prod --temp-dir /mnt/scratch")]
pub struct Args {
    #[command(flatten)]
    state: StateFlags,
    #[command(flatten)]
    selection: SelectionFlags,
    /// The program of the throw-away server [default: mongod on PATH]
    #[arg(long, value_name = "FILE", value_parser = crate::flags::path())]
    mongod: Option<PathBuf>,
    /// Leave the restored data in the deployment of --uri
    #[arg(long)]
    keep: bool,
}

impl Args {
    pub fn options(&self) -> Result<DrillOptions> {
        let mut options = DrillOptions::default();
        options.deployment = self.state.deployment.clone();
        (options.backup, options.to) = (self.state.backup.clone(), self.state.to);
        options.selection = self.selection.selection()?;
        options.mongod = self.mongod.clone();
        options.keep = self.keep;
        Ok(options)
    }

    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let options = self.options()?;
        let repository = session.repository().await?;
        let target = match session.given_target_uri()? {
            Some(uri) => Some(session.connect(&uri).await?),
            None => None,
        };
        let report = repository.drill(target.as_ref(), &options, session.context()).await?;
        session.print(&report, || text(&report))?;
        Ok(if report.ok { Outcome::Done } else { Outcome::Problems })
    }
}

fn text(report: &DrillReport) -> String {
    let restore = report.restore_seconds.map(|seconds| format!(", of which {seconds:.1} s to restore"));
    let mut text = format!(
        "Drill       {}\nDeployment  {}\nBackup      {}\nPoint       {}\nCompared    {}\nTime        {:.1} s{}\n",
        if report.ok { "passed" } else { "FAILED" },
        format::escaped(&report.deployment),
        report.backup,
        report.point.map_or("none".into(), format::point),
        format::contents(report.documents, report.collections),
        report.seconds,
        restore.unwrap_or_default(),
    );
    if report.accounts > 0 {
        text +=
            &format!("Compared    {}\n", format::counted(report.accounts, "user or role", "users and roles"));
    }
    text += &format::labelled("Left out    ", &report.omissions);
    text += &format::labelled("Problem     ", &report.problems);
    text
}
