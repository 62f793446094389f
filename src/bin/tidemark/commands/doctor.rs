use tidemark::{Checkup, Result};

use crate::agents::repository_of;
use crate::format;
use crate::session::{Outcome, Session};

/// Check rights, reachability, the oplog window and storage, and name each fix
#[derive(clap::Args)]
#[group(skip)]
#[command(
    after_help = "Example:\n  tidemark doctor --uri mongodb://prod.example.com --repo s3://backups/prod"
)]
pub struct Args {}

impl Args {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let deployment = session.source().await;
        let repository = match &deployment {
            Ok(deployment) => repository_of(deployment, session).await,
            Err(_) => session.repository().await,
        };
        let mut checkup = Checkup::run(deployment.as_ref(), repository.as_ref()).await;
        checkup.checks.iter_mut().for_each(|check| check.message = format::without_passwords(&check.message));
        session.print(&checkup, || text(&checkup))?;
        Ok(if checkup.ok { Outcome::Done } else { Outcome::Problems })
    }
}

fn text(checkup: &Checkup) -> String {
    let mut text = String::new();
    for check in &checkup.checks {
        let finding = format::escaped(format_args!("{}: {}", check.check, check.message));
        text += &format!("{:<8} {finding}\n", format::name(&check.grade));
        text.extend(
            check.fix.iter().map(|fix| format!("         fix: {}\n", fix.replace('\n', "\n         "))),
        );
    }
    text
}
