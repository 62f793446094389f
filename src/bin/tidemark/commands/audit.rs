use tidemark::{AuditRecord, Result};

use crate::format;
use crate::session::{Outcome, Session};

/// Show who restored, exported, deleted, undid or rewound what, and when
#[derive(clap::Args)]
#[group(skip)]
#[command(after_help = "Example:\n  tidemark audit --repo s3://backups/prod")]
pub struct Args {}

impl Args {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let records = session.repository().await?.audit_records(session.context()).await?;
        session.print(&serde_json::json!({ "records": records }), || {
            let rows =
                records.iter().cloned().map(|AuditRecord { command, who, what, began, outcome, .. }| {
                    [
                        format!("{began:.0}"),
                        who,
                        command,
                        what,
                        outcome.unwrap_or("running, or killed".into()),
                    ]
                });
            match records.is_empty() {
                true => "Nothing is recorded".into(),
                false => format::table(["TIME", "WHO", "COMMAND", "WHAT", "OUTCOME"], rows),
            }
        })
    }
}
