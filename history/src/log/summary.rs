//! Changes counted by time.

use std::collections::BTreeMap;

use serde::Serialize;
use tidemark_model::{Point, Result};

use super::{ChangeKind, Found, Sink, UnsafePoints};

const INTERVALS_MAX: u32 = 40;
const DAY_SECONDS: u32 = 86_400;
/// Lengths at which intervals start on round times.
const ROUND_SECONDS: [u32; 15] =
    [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 3 * 3600, 6 * 3600];

/// The changes of one stretch of time.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Interval {
    /// Its start.
    pub from: Point,
    /// Its length.
    pub seconds: u32,
    /// The point to restore to undo all its changes; `None` if it has none.
    pub before: Option<Point>,
    /// Documents added.
    pub inserts: u64,
    /// Documents changed or replaced.
    pub updates: u64,
    /// Documents removed.
    pub deletes: u64,
    /// Changes of collections, views, indexes and databases.
    pub ddl: u64,
}

/// One interval for each second that has changes.
#[derive(Default)]
pub(super) struct Seconds(BTreeMap<u32, Interval>);

impl Sink for Seconds {
    const WANTS_DETAILS: bool = false;

    fn take(&mut self, found: &Found) -> Result<()> {
        let second = self.0.entry(found.point.seconds()).or_default();
        second.before = second.before.into_iter().chain([found.before]).min();
        *match found.kind {
            ChangeKind::Insert => &mut second.inserts,
            ChangeKind::Update => &mut second.updates,
            ChangeKind::Delete => &mut second.deletes,
            ChangeKind::Ddl => &mut second.ddl,
        } += 1;
        Ok(())
    }
}

impl Seconds {
    /// From the first change to the last, with the quiet intervals between them.
    pub fn into_intervals(self, unsafe_points: &UnsafePoints) -> Vec<Interval> {
        let (Some(&first), Some(&last)) = (self.0.keys().next(), self.0.keys().next_back()) else {
            return Vec::new();
        };
        let least = (last - first) / INTERVALS_MAX + 1;
        let round = ROUND_SECONDS.into_iter().find(|&seconds| seconds >= least);
        let seconds = round.unwrap_or(least.next_multiple_of(DAY_SECONDS));
        let mut intervals: Vec<_> = (first / seconds..=last / seconds)
            .map(|number| Interval { from: Point::new(number * seconds, 0), seconds, ..Interval::default() })
            .collect();
        for (at, second) in self.0 {
            let interval = &mut intervals[(at / seconds - first / seconds) as usize];
            interval.before = interval.before.into_iter().chain(second.before).min();
            interval.inserts += second.inserts;
            interval.updates += second.updates;
            interval.deletes += second.deletes;
            interval.ddl += second.ddl;
        }
        for interval in &mut intervals {
            interval.before = interval.before.map(|before| unsafe_points.avoid(before));
        }
        intervals
    }
}
