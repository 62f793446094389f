use tidemark::{BackupDetails, BackupId, Result, StateOptions};

use crate::flags::{SelectionFlags, StateFlags};
use crate::session::{Outcome, Session};
use crate::{flags, format};

/// Show a backup's collections, counts, sizes, indexes and layout
#[derive(clap::Args)]
#[group(skip)]
#[command(after_help = "Example:\n  tidemark show 20260131-120000-0a1b2c3d4e")]
pub struct Args {
    /// The backup [default: the one that a restore with the same flags starts from]
    #[arg(value_name = "ID", value_parser = flags::parsed::<BackupId>)]
    backup_id: Option<BackupId>,
    #[command(flatten)]
    state: StateFlags,
    #[command(flatten)]
    selection: SelectionFlags,
}

impl Args {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let mut options = StateOptions::default();
        options.deployment = self.state.deployment;
        options.backup = self.backup_id.or(self.state.backup);
        options.to = self.state.to;
        options.selection = self.selection.selection()?;
        let details = session.repository().await?.show_base(&options, session.context()).await?;
        session.print(&details, || text(&details))
    }
}

fn text(details: &BackupDetails) -> String {
    let rows = details.contents.iter().map(|collection| {
        [
            collection.namespace.to_string(),
            collection.kind.into(),
            format::count(collection.documents),
            format::bytes(collection.bytes),
            format::bytes(collection.stored_bytes),
            collection.indexes.join(", "),
            collection.shards.join(", "),
        ]
    });
    let shards = if details.shards.is_empty() { "" } else { "SHARDS" };
    format!(
        "{}Source       {}, {}, MongoDB {}\n\n{}",
        super::backup::text(&details.backup),
        format::escaped(&details.source),
        format::name(&details.layout).replace('_', " "),
        format::escaped(&details.server_version),
        format::table(["COLLECTION", "KIND", "DOCUMENTS", "SIZE", "STORED", "INDEXES", shards], rows)
    )
}
