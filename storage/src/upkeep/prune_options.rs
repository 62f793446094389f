//! The rules that a prune is given.

use std::time::Duration;

use derive_setters::Setters;
use serde::{Deserialize, Serialize};

use super::survey::SILENCE_MAX;

/// What a prune keeps. With no rule for backups, it keeps them all and only tidies up.
///
/// Rules add up, and periods are in UTC. A backup is counted along with those that can stand in for
/// it: of its deployment, with all its collections, and as strong.
#[derive(Clone, Debug, Serialize, Deserialize, Setters)]
#[setters(prefix = "with_", strip_option)]
#[serde(default)]
#[non_exhaustive]
pub struct PruneOptions {
    /// Keep this many of the newest backups.
    pub keep_last: Option<u32>,
    /// Keep the last backup of this many hours that have one.
    pub keep_hourly: Option<u32>,
    /// The same for days.
    pub keep_daily: Option<u32>,
    /// The same for ISO weeks.
    pub keep_weekly: Option<u32>,
    /// The same for months.
    pub keep_monthly: Option<u32>,
    /// The same for years.
    pub keep_yearly: Option<u32>,
    /// Keep every backup that is at most this old.
    pub keep_within: Option<Duration>,
    /// Keep every point restorable that is at most this old, and drop older oplog. The default is
    /// all oplog since the oldest backup that stays.
    pub keep_oplog: Option<Duration>,
    /// How long deleted data stays, for readers that cannot record their work. The default is an hour.
    pub grace: Duration,
    /// How long an unfinished backup may be silent before it is given up. The default is a day.
    pub abandon_after: Duration,
    /// Report, and change nothing.
    pub dry_run: bool,
}

impl Default for PruneOptions {
    fn default() -> Self {
        Self {
            keep_last: None,
            keep_hourly: None,
            keep_daily: None,
            keep_weekly: None,
            keep_monthly: None,
            keep_yearly: None,
            keep_within: None,
            keep_oplog: None,
            grace: Duration::from_secs(3600),
            abandon_after: Duration::from_secs(86_400),
            dry_run: false,
        }
    }
}

impl PruneOptions {
    /// Each with its name, and the format that is the same for all times in one period.
    pub(super) fn calendar_rules(&self) -> [(Option<u32>, &'static str, &'static str); 5] {
        [
            (self.keep_hourly, "hourly", "%Y-%m-%d %H:00"),
            (self.keep_daily, "daily", "%Y-%m-%d"),
            (self.keep_weekly, "weekly", "%G-W%V"),
            (self.keep_monthly, "monthly", "%Y-%m"),
            (self.keep_yearly, "yearly", "%Y"),
        ]
    }

    pub(super) fn has_rules(&self) -> bool {
        self.keep_last.is_some()
            || self.keep_within.is_some()
            || self.calendar_rules().iter().any(|rule| rule.0.is_some())
    }

    pub(super) fn silence(&self) -> Duration {
        SILENCE_MAX.min(self.abandon_after)
    }
}
