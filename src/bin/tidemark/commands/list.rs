use tidemark::{CheckInfo, ListedBackup, Listing, RestorableRange, Result, WriteStretch};

use crate::flags::DeploymentFlag;
use crate::session::{Outcome, Session};
use crate::{chart, format};

/// List the backups, and the ranges of time that can be restored
#[derive(clap::Args)]
#[group(skip)]
#[command(after_help = "Example:\n  tidemark list --repo s3://backups/prod")]
pub struct Args {
    #[command(flatten)]
    only: DeploymentFlag,
}

impl Args {
    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let (repository, context) = (session.repository().await?, session.context());
        let listing = match &self.only.deployment {
            Some(name) => repository.list_of(name, context).await?,
            None => repository.list(context).await?,
        };
        session.print(&listing, || text(&listing))
    }
}

fn text(listing: &Listing) -> String {
    if listing.backups.is_empty() {
        return "No backups yet. Take one with `tidemark backup`.".into();
    }
    let label = if listing.backups.iter().any(|backup| backup.label.is_some()) { "LABEL" } else { "" };
    let header = ["BACKUP", "TIME", "OF", "CONSISTENCY", "DOCUMENTS", "STORED", "VERIFIED", "DRILLED", label];
    let mut text = format::table(header, listing.backups.iter().map(row));
    if !listing.ranges.is_empty() {
        let ranges = listing.ranges.iter().map(|range| {
            [
                format::point(range.from),
                format::point(range.to),
                of(&range.deployment, &range.selection),
                end(range, listing),
            ]
        });
        text = format!("{text}\n\n{}", format::table(["RESTORABLE FROM", "TO", "OF", "THEN"], ranges));
    }
    if !listing.writes.is_empty() {
        let header = ["HALF WRITTEN AFTER", "UNTIL", "BY", "OF"];
        text = format!("{text}\n\n{}", format::table(header, listing.writes.iter().map(half_written)));
    }
    format!("{text}\n\n{}", chart::draw(listing))
}

fn row(backup: &ListedBackup) -> [String; 9] {
    let check = |check: &Option<CheckInfo>| match check {
        None => "never".into(),
        Some(check) if check.ok => check.time.clone(),
        Some(check) => format!("FAILED {}", check.time),
    };
    [
        format!("{}{}", backup.id, if backup.pinned { " (pinned)" } else { "" }),
        backup.time.clone(),
        of(&backup.deployment, &backup.selection),
        format::name(&backup.consistency),
        format!(
            "{}{}",
            format::count(backup.documents),
            if backup.shrunk_from.is_some() { " (shrunk)" } else { "" }
        ),
        match backup.parent {
            Some(_) => format!("+{} (incremental)", format::bytes(backup.stored_bytes)),
            None => format::bytes(backup.stored_bytes),
        },
        check(&backup.verified),
        check(&backup.drilled),
        backup.label.clone().unwrap_or_default(),
    ]
}

fn half_written(stretch: &WriteStretch) -> [String; 4] {
    let collections = match &stretch.collections[..] {
        [only] => only.to_string(),
        all => format::counted(all.len() as u64, "collection", "collections"),
    };
    [
        format::point(stretch.before),
        stretch.after.map_or("not finished".into(), format::point),
        stretch.command.clone(),
        of(&stretch.deployment, &collections),
    ]
}

fn of(deployment: &str, selection: &str) -> String {
    format!("{deployment}: {selection}")
}

fn end(range: &RestorableRange, listing: &Listing) -> String {
    let continues = |other: &RestorableRange| {
        (&other.deployment, &other.selection) == (&range.deployment, &range.selection)
            && other.from > range.to
    };
    match &range.ended_by {
        Some(reason) => reason.clone(),
        None if listing.ranges.iter().rev().any(continues) => "a gap in the saved oplog".into(),
        None => String::new(),
    }
}
