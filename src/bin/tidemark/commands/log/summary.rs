//! The bar chart of `log --summary`.

use std::time::Duration;

use tidemark::Interval;

use crate::format;

pub const NOTHING: &str = "No saved change matches.";
const BAR_COLUMNS: u64 = 30;
const EIGHTHS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];

pub fn chart(intervals: &[Interval]) -> String {
    let total = |interval: &Interval| interval.inserts + interval.updates + interval.deletes + interval.ddl;
    let Some(busiest) = intervals.iter().max_by_key(|interval| total(interval)) else {
        return NOTHING.into();
    };
    let count = |number| if number == 0 { "-".into() } else { format::count(number) };
    let rows = intervals.iter().map(|interval| {
        [
            interval.from.utc(),
            interval.before.map(|before| before.to_string()).unwrap_or_default(),
            count(interval.inserts),
            count(interval.updates),
            count(interval.deletes),
            count(interval.ddl),
            bar(total(interval), total(busiest)),
        ]
    });
    let length = humantime::format_duration(Duration::from_secs(busiest.seconds.into()));
    let title = format!("CHANGES IN {length}");
    format::table(["FROM", "BEFORE", "INSERTS", "UPDATES", "DELETES", "DDL", &title], rows)
}

/// Rounds up, so that a single change shows.
fn bar(value: u64, greatest: u64) -> String {
    let eighths = (value * BAR_COLUMNS * 8).div_ceil(greatest.max(1)) as usize;
    "█".repeat(eighths / 8) + EIGHTHS[eighths % 8]
}
