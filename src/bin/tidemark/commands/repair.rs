use tidemark::{RepairOptions, RepairReport, Repository, Result};

use crate::format;
use crate::session::{Outcome, Session};

/// Verify everything, and heal what is damaged or missing
#[derive(clap::Args)]
#[group(skip)]
#[command(after_help = "Example:\n  tidemark repair --repo /var/backups/prod --from-repo s3://offsite/prod")]
pub struct Args {
    /// A mirror that `tidemark copy` made [default: make again only the small records that others imply]
    #[arg(long, value_name = "LOCATION")]
    from_repo: Option<String>,
}

impl Args {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let mut open_options = session.open_options(false)?;
        open_options.undelete_keys = true;
        let open = async {
            match &self.from_repo {
                Some(mirror) => Repository::open_for_repair(session.location(), mirror, &open_options).await,
                None => Repository::open(session.location(), &open_options).await,
            }
        };
        let repository = session.context().interruptible(open).await?;
        let mut options = RepairOptions::default();
        options.from = self.from_repo;
        let report = repository.repair(&options, session.context()).await?;
        session.print(&report, || text(&report))?;
        Ok(if report.ok { Outcome::Done } else { Outcome::Problems })
    }
}

fn text(report: &RepairReport) -> String {
    let mut text = format::labelled("Healed     ", &report.healed);
    text.extend(report.discarded.iter().map(|object| format!("Discarded  {object}, which nothing needs\n")));
    text += &super::verify::problems(&report.problems);
    text + match report.ok {
        true => "The repository is sound",
        false => {
            "Damage remains: try another mirror, or take a new backup and `tidemark delete` the damaged ones"
        }
    }
}
