use serde_json::json;
use tidemark::{BackupId, Result};

use crate::flags;
use crate::session::{Outcome, Session};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The backup, as `tidemark list` shows it
    #[arg(value_parser = flags::parsed::<BackupId>)]
    id: BackupId,
}

impl Args {
    pub async fn delete(self, session: &Session) -> Result<Outcome> {
        let report = session.repository().await?.delete(&self.id, session.context()).await?;
        session.print(&report, || {
            let lost =
                report.lost.iter().map(|lost| format!("No longer restorable: {}\n", super::period(lost)));
            format!(
                "Deleted {}; `tidemark prune` frees its space after the grace period\n{}",
                self.id,
                lost.collect::<String>()
            )
        })
    }

    pub async fn pin(self, session: &Session) -> Result<Outcome> {
        session.repository().await?.pin(&self.id, session.context()).await?;
        session.print(&json!({ "id": self.id, "pinned": true }), || format!("Pinned {}", self.id))
    }

    pub async fn unpin(self, session: &Session) -> Result<Outcome> {
        session.repository().await?.unpin(&self.id, session.context()).await?;
        session.print(&json!({ "id": self.id, "pinned": false }), || format!("Unpinned {}", self.id))
    }
}
