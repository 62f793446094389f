use std::time::Duration;

use tidemark::{PruneOptions, PruneReport, Result, Verdict};

use crate::session::{Outcome, Session};
use crate::{flags, format};

/// Delete what no rule keeps, merge small oplog segments, and free space
#[derive(Clone, clap::Args)]
#[group(skip)]
#[command(after_help = "\
Rules add up, and periods are in UTC. With no rule for backups, all of them stay. A backup always stays
if it is pinned, in use, the base of kept oplog, or if no good backup with all its collections and its
strength takes its place. That one is read back before anything is removed.

Example:
  tidemark prune --keep-last 3 --keep-daily 14 --keep-monthly 12 --keep-oplog 7d --dry-run")]
pub struct Args {
    /// Keep the N newest backups
    #[arg(long, value_name = "N")]
    keep_last: Option<u32>,
    /// Keep the last backup of each of the N newest hours that have one
    #[arg(long, value_name = "N")]
    keep_hourly: Option<u32>,
    /// The same for days
    #[arg(long, value_name = "N")]
    keep_daily: Option<u32>,
    /// The same for weeks, which start on Monday
    #[arg(long, value_name = "N")]
    keep_weekly: Option<u32>,
    /// The same for months
    #[arg(long, value_name = "N")]
    keep_monthly: Option<u32>,
    /// The same for years
    #[arg(long, value_name = "N")]
    keep_yearly: Option<u32>,
    /// Keep every backup that is at most this old, such as 30d
    #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
    keep_within: Option<Duration>,
    /// Keep every point restorable that is at most this old [default: all since the oldest kept backup]
    #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
    keep_oplog: Option<Duration>,
    /// Leave deleted data in the store this long, for restores with read-only credentials [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
    grace: Option<Duration>,
    /// Give up an unfinished backup that is silent this long; under 30m, only if nothing runs [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = flags::duration)]
    abandon_after: Option<Duration>,
    /// Show each verdict and its reasons, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Args {
    pub fn options(&self) -> Result<PruneOptions> {
        let mut options = PruneOptions::default();
        options.keep_last = self.keep_last;
        options.keep_hourly = self.keep_hourly;
        options.keep_daily = self.keep_daily;
        options.keep_weekly = self.keep_weekly;
        options.keep_monthly = self.keep_monthly;
        options.keep_yearly = self.keep_yearly;
        options.keep_within = self.keep_within;
        options.keep_oplog = self.keep_oplog;
        options.grace = self.grace.unwrap_or(options.grace);
        options.abandon_after = self.abandon_after.unwrap_or(options.abandon_after);
        options.dry_run = self.dry_run;
        Ok(options)
    }

    pub async fn run(self, session: &Session) -> Result<Outcome> {
        let options = self.options()?;
        let report = session.repository().await?.prune(&options, session.context()).await?;
        session.print(&report, || text(&report))
    }
}

fn text(report: &PruneReport) -> String {
    let row = |verdict: &Verdict, word: &str| {
        [
            verdict.id.to_string(),
            verdict.time.clone(),
            verdict.deployment.clone(),
            word.into(),
            verdict.reasons.join(", "),
        ]
    };
    let kept = report.kept.iter().map(|verdict| row(verdict, "keep"));
    let mut rows: Vec<_> = report.removed.iter().map(|verdict| row(verdict, "remove")).chain(kept).collect();
    rows.sort_by(|[a, a_time, ..], [b, b_time, ..]| (a_time, a).cmp(&(b_time, b)));
    let mut text = if rows.is_empty() {
        String::new()
    } else {
        format::table(["BACKUP", "TIME", "OF", "VERDICT", "WHY"], rows) + "\n\n"
    };
    text += &format!(
        "Backups  {} kept, {} removed, {} unfinished given up\nOplog    {} segments expired, {} merged\nFreed    {}, and {} unfinished uploads\n",
        report.kept.len(),
        report.removed.len(),
        report.abandoned.len(),
        format::count(report.expired_segments),
        format::count(report.merged_segments),
        format::bytes(report.freed_bytes),
        report.cleared_uploads,
    );
    if report.waiting_bytes > 0 {
        text += &format!(
            "Waiting  {} for the grace period or running work; a later prune frees it\n",
            format::bytes(report.waiting_bytes)
        );
    }
    if !report.locked.is_empty() {
        let ends: Option<Vec<_>> = report.locked.iter().map(|object| object.until.as_deref()).collect();
        text += &format!(
            "Locked   {}, {}, that the store protects until {}\n",
            format::objects(report.locked.len() as u64),
            format::bytes(report.locked.iter().map(|object| object.bytes).sum()),
            ends.and_then(|ends| ends.into_iter().max()).unwrap_or("a hold is lifted"),
        );
    }
    text + if report.dry_run { "This was a dry run: nothing was changed" } else { "" }
}
