//! Periodic jobs.
//!
//! A slot becomes a job in two steps, each of which any agent may take or repeat: the schedule
//! moves on and notes the slot as due; then a job named after the slot is inserted.

use bson::DateTime;
use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Year};
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};
use tidemark_model::{Error, Result};

use crate::{Job, Spec, timestamp};

const NAME_BYTES_MAX: usize = 64;
const CRON_BYTES_MAX: usize = 256;
/// The cap on counting missed slots, which would otherwise hold up the agent.
const MISSED_MAX: u32 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    pub at: DateTime,
    /// How many later slots had passed too by the time this one was seen.
    pub missed: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schedule {
    #[serde(rename = "_id")]
    pub name: String,
    /// Rises with every write. A write takes effect only on the revision before its own.
    pub revision: u64,
    pub cron: String,
    pub zone: String,
    pub spec: Spec,
    pub next: DateTime,
    /// A slot whose job may not be in the queue yet.
    pub due: Option<Slot>,
}

impl Schedule {
    pub fn new(name: &str, cron: &str, zone: &str, spec: Spec, now: DateTime) -> Result<Self> {
        let is_plain = |character: char| character.is_alphanumeric() || "-_.".contains(character);
        if name.is_empty() || name.len() > NAME_BYTES_MAX || !name.chars().all(is_plain) {
            return Err(Error::usage(format!(
                "a schedule's name is 1 to {NAME_BYTES_MAX} bytes of letters, digits, '-', '_' and '.'"
            )));
        }
        Ok(Self {
            name: name.into(),
            // Not 1, so that a late write for a removed schedule cannot match a new one of the same name.
            revision: now.timestamp_millis().unsigned_abs(),
            cron: cron.trim().into(),
            zone: zone.into(),
            spec,
            next: Calendar::new(cron, zone)?.after(now)?,
            due: None,
        })
    }

    /// Whether both run the same work at the same times.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        (&self.cron, &self.zone, &self.spec) == (&other.cron, &other.zone, &other.spec)
    }

    /// The first step, once `next` has come.
    pub fn advance(&self, now: DateTime) -> Result<Self> {
        let calendar = Calendar::new(&self.cron, &self.zone)?;
        let mut next = calendar.after(self.next)?;
        let mut missed = 0;
        while next <= now {
            missed += 1;
            next = calendar.after(if missed < MISSED_MAX { next } else { now })?;
        }
        let due = Some(Slot { at: self.next, missed });
        Ok(Self { revision: self.revision + 1, next, due, ..self.clone() })
    }

    /// The second step: the due slot's job, and what to write once it is in the queue.
    pub(crate) fn hand_over(&self) -> Option<(Job, Self)> {
        let slot = self.due?;
        let job = Job::new(format!("{}@{}", self.name, timestamp(slot.at)), self.spec.clone(), slot.at);
        Some((
            Job { schedule: Some(self.name.clone()), missed: slot.missed, ..job },
            Self { revision: self.revision + 1, due: None, ..self.clone() },
        ))
    }
}

struct Calendar {
    cron: Cron,
    zone: TimeZone,
}

impl Calendar {
    fn new(cron: &str, zone: &str) -> Result<Self> {
        if cron.len() > CRON_BYTES_MAX {
            return Err(Error::usage(format!("a cron expression has at most {CRON_BYTES_MAX} bytes")));
        }
        // As in crontab(5), either day field is enough only if neither starts with a star.
        let from_the_end: Vec<&str> = cron.split_whitespace().rev().collect();
        let needs_both_days = matches!(from_the_end[..], [weekday, _, day, ..] if weekday.starts_with('*') || day.starts_with('*'));
        // As in Vixie cron, a time with no wildcard runs once a day even when the clocks change.
        let parser = CronParser::builder()
            .year(Year::Disallowed)
            .dom_and_dow(needs_both_days)
            .sloppy_ranges(true)
            .fixed_time_rule(FixedTimeRule::NoWildcard);
        let cron = parser.build().parse(cron.trim()).map_err(|error| {
            Error::usage(format!("{cron:?} is not a cron expression: {error}"))
                .with_hint("quote five fields, minute hour day month weekday, such as '30 2 * * *'")
        })?;
        let zone = TimeZone::get(zone).map_err(|_| {
            Error::usage(format!("the time zone {zone:?} is not known here"))
                .with_hint("write an IANA name such as Europe/Berlin, and see that tzdata is installed")
        })?;
        Ok(Self { cron, zone })
    }

    fn after(&self, time: DateTime) -> Result<DateTime> {
        let whole_second = DateTime::from_millis(time.timestamp_millis() / 1000 * 1000);
        let start = timestamp(whole_second).to_zoned_datetime(self.zone.clone());
        let next = self.cron.find_next_occurrence(&start, false).map_err(|_| {
            Error::usage(format!("the cron expression {:?} matches no time to come", self.cron.as_str()))
        })?;
        Ok(DateTime::from_millis(next.timestamp().as_millisecond()))
    }
}
