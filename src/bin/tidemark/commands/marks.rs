use serde_json::json;
use tidemark::{BackupId, Result};

use crate::flags;
use crate::format;
use crate::session::{Outcome, Session};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The backup, as `tidemark list` shows it
    #[arg(value_parser = flags::parsed::<BackupId>)]
    id: BackupId,
}

#[derive(clap::Args)]
#[group(skip)]
pub struct DeleteArgs {
    #[command(flatten)]
    backup: Args,
    /// Even if it is the last good backup, the oplog's only base, or an unfinished restore needs it
    #[arg(long, short)]
    yes: bool,
}

impl DeleteArgs {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let repository = session.repository().await?;
        let id = &self.backup.id;
        let report = match self.yes {
            true => repository.delete_even_if_last(id, session.context()).await?,
            false => repository.delete(id, session.context()).await?,
        };
        session.print(&report, || {
            let lost =
                report.lost.iter().map(|lost| format!("No longer restorable: {}\n", format::period(lost)));
            format!(
                "Deleted {id}; `tidemark prune` frees its space after the grace period\n{}",
                lost.collect::<String>()
            )
        })
    }
}

impl Args {
    pub async fn pin(self, session: &Session) -> Result<Outcome> {
        session.repository().await?.pin(&self.id, session.context()).await?;
        session.print(&json!({ "id": self.id, "pinned": true }), || format!("Pinned {}", self.id))
    }

    pub async fn unpin(self, session: &Session) -> Result<Outcome> {
        session.repository().await?.unpin(&self.id, session.context()).await?;
        session.print(&json!({ "id": self.id, "pinned": false }), || format!("Unpinned {}", self.id))
    }
}
