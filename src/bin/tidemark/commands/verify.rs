use std::path::PathBuf;

use serde_json::json;
use tidemark::{BackupId, Error, ErrorKind, Moment, Problem, Result, VerifyOptions, VerifyReport};

use crate::flags::{self, SelectionFlags};
use crate::session::{Outcome, Session};
use crate::{config, format};

/// Read and check everything that is stored
#[derive(Clone, clap::Args)]
#[group(skip)]
#[command(
    after_help = "Example:\n  tidemark verify --repo s3://backups/prod\n  tidemark verify --against mongodb://staging.example.com\n  tidemark verify --against-file /etc/tidemark/uri --at-point"
)]
pub struct Args {
    /// Only this backup, without the saved oplog
    #[arg(long, value_name = "ID", value_parser = flags::parsed::<BackupId>)]
    backup: Option<BackupId>,
    /// Then compare with this deployment, document by document
    #[arg(long, value_name = "URI", group = "compared")]
    against: Option<String>,
    /// As --against, with the URI in a file, which keeps it out of the process list
    #[arg(long, value_name = "FILE", group = "compared", value_parser = crate::flags::path())]
    against_file: Option<PathBuf>,
    /// Read the deployment as it was at the point, so that later writes are no difference
    #[arg(long, requires = "compared")]
    at_point: bool,
    /// The point to compare [default: the backup's, or else the latest]
    #[arg(long, value_name = "POINT", value_parser = flags::moment, requires = "compared")]
    to: Option<Moment>,
    #[command(flatten)]
    selection: SelectionFlags,
    /// Do not compare expiry (TTL) settings, as after `restore --no-expiry`
    #[arg(long, requires = "compared")]
    ignore_expiry: bool,
    /// Whose state --against compares, where the repository holds several deployments
    #[arg(long, value_name = "NAME")]
    deployment: Option<String>,
}

impl Args {
    pub fn compares(&self) -> bool {
        self.against.is_some() || self.against_file.is_some()
    }

    pub fn options(&self) -> Result<VerifyOptions> {
        let mut options = VerifyOptions::default();
        options.backup = self.backup.clone();
        options.to = self.to;
        options.deployment = self.deployment.clone();
        options.selection = self.selection.selection()?;
        if !self.compares() && !options.selection.is_everything() {
            return Err(Error::usage("--include and --exclude choose what --against compares")
                .with_hint("leave them out, or give --backup ID to read less"));
        }
        options.ignore_expiry = self.ignore_expiry;
        options.at_point = self.at_point;
        Ok(options)
    }

    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let options = self.options()?;
        let repository = match session.repository().await {
            Err(error) if error.kind() == ErrorKind::Damaged && session.is_json() => {
                let problem =
                    json!({ "object": null, "message": error.to_string(), "backups": [], "ranges": [] });
                session.print(&json!({ "ok": false, "problems": [problem] }), String::new)?;
                session.notice(error.to_string());
                return Ok(Outcome::Problems);
            }
            opened => opened?,
        };
        let uri = self.against_file.as_deref().map(config::read_text).transpose()?;
        let against = match uri.or(self.against) {
            Some(uri) => Some(session.connect(&uri).await?),
            None => None,
        };
        let report = repository.verify(&options, against.as_ref(), session.context()).await?;
        session.print(&report, || text(&report))?;
        Ok(if report.ok { Outcome::Done } else { Outcome::Problems })
    }
}

fn text(report: &VerifyReport) -> String {
    let mut text = format!(
        "Backups    {}\nRead       {}, {}\n",
        format::count(report.backups),
        format::objects(report.objects),
        format::bytes(report.bytes)
    );
    text.extend(
        report.gaps.iter().map(|gap| format!("Gap        no oplog was saved from {}\n", format::period(gap))),
    );
    text += &problems(&report.problems);
    if let Some(comparison) = &report.comparison {
        let point =
            comparison.point.map(|point| format!(", at {}", format::point(point))).unwrap_or_default();
        text += &format!("State      {}, from backup {}{point}\n", comparison.deployment, comparison.backup);
        text += &format!("Compared   {}\n", format::contents(comparison.documents, comparison.collections));
        text += &format::labelled("Differs    ", &comparison.differences);
        text += &format::labelled("Unchecked  ", &comparison.omissions);
    }
    text + match (report.ok, report.problems.is_empty()) {
        (true, _) => "No problem was found",
        (false, true) => "What is stored is sound, and the deployment differs from it",
        (false, false) if report.problems.iter().all(|problem| problem.is_in_content) => {
            "A backup was taken wrong; take a new one, and delete that one"
        }
        (false, false) => "Damage was found; `tidemark repair --from-repo MIRROR` heals it from a mirror",
    }
}

pub(super) fn problems(problems: &[Problem]) -> String {
    let mut text = String::new();
    for problem in problems {
        text += &format!("Problem    {}\n", format::escaped(&problem.message));
        if problem.is_in_content {
            continue;
        }
        text.extend(problem.backups.iter().map(|id| format!("           backup {id} does not restore\n")));
        text.extend(
            problem
                .ranges
                .iter()
                .map(|lost| format!("           not restorable: {}\n", format::period(lost))),
        );
    }
    text
}
