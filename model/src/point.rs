//! Moments in a deployment's history, and the ways that users write them.

use std::fmt::{self, Display};
use std::str::FromStr;

use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use crate::{Error, Result, parse_duration};

/// A cluster time, written `SECONDS,INCREMENT`.
///
/// The state at a point holds every write up to and including it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Point(u64);

impl Point {
    /// The point before every write.
    pub const MIN: Self = Self(0);
    /// The point after every write.
    pub const MAX: Self = Self(u64::MAX);

    /// The point of the `increment`th write in a second of Unix time.
    pub const fn new(seconds: u32, increment: u32) -> Self {
        Self((seconds as u64) << 32 | increment as u64)
    }

    /// Seconds since 1970.
    pub const fn seconds(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// The position within the second.
    pub const fn increment(self) -> u32 {
        self.0 as u32
    }

    /// The point just before this one.
    #[must_use]
    pub const fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    /// The point just after this one.
    #[must_use]
    pub const fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    /// The second of this point in UTC, in RFC 3339.
    pub fn utc(self) -> String {
        (jiff::Timestamp::UNIX_EPOCH + jiff::SignedDuration::from_secs(self.seconds().into())).to_string()
    }
}

impl Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{}", self.seconds(), self.increment())
    }
}

impl FromStr for Point {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.split_once(',')
            .and_then(|(seconds, increment)| {
                Some(Self::new(seconds.trim().parse().ok()?, increment.trim().parse().ok()?))
            })
            .ok_or_else(|| Error::usage(format!("{text:?} is not of the form SECONDS,INCREMENT")))
    }
}

impl From<Point> for String {
    fn from(point: Point) -> Self {
        point.to_string()
    }
}

impl TryFrom<String> for Point {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<bson::Timestamp> for Point {
    fn from(timestamp: bson::Timestamp) -> Self {
        Self::new(timestamp.time, timestamp.increment)
    }
}

impl From<Point> for bson::Timestamp {
    fn from(point: Point) -> Self {
        Self { time: point.seconds(), increment: point.increment() }
    }
}

/// The identity of an oplog entry. After a rollback, another term can reuse a point.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct OpTime {
    pub point: Point,
    pub term: i64,
}

impl OpTime {
    /// Reads `ts` and `t` from an oplog entry, or from an op time in a server's reply.
    pub fn of(document: &[u8]) -> Result<Self> {
        let point = crate::raw::field(document, "ts")?.and_then(|ts| ts.as_point());
        // The entry that initiates a set has no term.
        let term = crate::raw::field(document, "t")?.and_then(|t| t.as_integer()).unwrap_or(-1);
        Ok(Self { point: point.ok_or_else(|| Error::damaged("an oplog entry has no timestamp"))?, term })
    }
}

/// A stretch of one replica set's oplog with no gap in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OplogSpan {
    /// The entry just before the stretch.
    pub after: OpTime,
    /// The last entry that was seen, whether or not it was worth storing.
    pub last: OpTime,
    /// The last entry before the oldest prepared transaction that `last` leaves undecided, else
    /// `last`. Points up to it can be restored, and capture resumes after it.
    pub settled: OpTime,
}

/// A moment past which no earlier backup can be rolled forward, such as a gap in the oplog.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Break {
    /// The first point that cannot be restored.
    pub at: Point,
    pub reason: String,
}

/// A point as a user asks for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Moment {
    /// The newest state that is known to have existed.
    Latest,
    /// Exactly this point.
    At(Point),
    /// The start of this second of Unix time. If that cannot be restored and a backup is of this
    /// second, that backup, since listings give times to the second.
    Second(u32),
}

impl Moment {
    /// The point that it names; `None` for the latest.
    pub fn point(self) -> Option<Point> {
        match self {
            Self::Latest => None,
            Self::At(point) => Some(point),
            Self::Second(second) => Some(Point::new(second, 0)),
        }
    }
}

impl FromStr for Moment {
    type Err = Error;

    /// Reads `latest`, `SECONDS,INCREMENT`, `Timestamp(…)`, a time with a zone, `ISODate(…)`, or `15m ago`.
    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        if text.eq_ignore_ascii_case("latest") {
            return Ok(Self::Latest);
        }
        if let Some(point) =
            text.parse().ok().or_else(|| parse_shell_timestamp(text)).or_else(|| parse_listed(text))
        {
            return Ok(Self::At(point));
        }
        refuse_oplog_limit(text)?;
        // A cluster time has no fraction, and no write has increment 0: a clock time means the
        // start of its second, so that nothing later than what the user named comes back.
        let seconds = u32::try_from(parse_clock_time(text)?.as_second()).map_err(|_| {
            Error::usage(format!("{text:?} is outside the years 1970 to 2106 that a cluster time can hold"))
        })?;
        Ok(Self::Second(seconds))
    }
}

/// `SECONDS,INCREMENT (TIME)`, as reports print a point.
fn parse_listed(text: &str) -> Option<Point> {
    let (point, time) = text.strip_suffix(')')?.split_once('(')?;
    point.parse().ok().filter(|point: &Point| point.utc() == time)
}

/// mongorestore's `--oplogLimit SECONDS:INCREMENT` excludes that entry, while a point includes it.
fn refuse_oplog_limit(text: &str) -> Result<()> {
    let Some((seconds, increment)) = text.split_once(':') else { return Ok(()) };
    // `12:30` is a time of day.
    let (Ok(seconds @ 10_000..), Ok(increment)) = (seconds.parse(), increment.parse::<u32>()) else {
        return Ok(());
    };
    let (entry, same) = (Point::new(seconds, increment), Point::new(seconds, increment.saturating_sub(1)));
    Err(Error::usage(format!(
        "{text:?} is mongorestore's form, which leaves out the entry at {entry}; a point takes its entry in"
    ))
    .with_hint(format!("write {same} for the same state as --oplogLimit {text}")))
}

/// `Timestamp({ t: 1, i: 2 })` as mongosh prints it, or `Timestamp(1, 2)` as the old shell does.
fn parse_shell_timestamp(text: &str) -> Option<Point> {
    let inner = text.strip_prefix("Timestamp(")?.strip_suffix(')')?.trim();
    let Some(fields) = inner.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) else {
        return inner.parse().ok();
    };
    let number = |name: &str| -> Option<u32> {
        let mut pairs = fields.split(',').filter_map(|pair| pair.split_once(':'));
        pairs.find(|(key, _)| key.trim().trim_matches(['"', '\'']) == name)?.1.trim().parse().ok()
    };
    Some(Point::new(number("t")?, number("i")?))
}

fn parse_clock_time(text: &str) -> Result<jiff::Timestamp> {
    let unreadable = || {
        Error::usage(format!("{text:?} is not a point in time"))
            .with_hint("write latest, SECONDS,INCREMENT, 2026-01-31T12:00:00Z, \"15m ago\" or Timestamp({ t: 1769860800, i: 1 })")
    };
    if let Some(age) = text.strip_suffix("ago") {
        let age = parse_duration(age.trim())?;
        return jiff::Timestamp::now().checked_sub(age).map_err(|_| unreadable());
    }
    let shell_date = text.strip_prefix("ISODate(").and_then(|rest| rest.strip_suffix(')'));
    let time = shell_date.map_or(text, |quoted| quoted.trim().trim_matches(['"', '\'']));
    let upper = time.to_ascii_uppercase();
    let named_utc = ["UTC", "GMT"].iter().find_map(|name| upper.strip_suffix(name)).map(str::trim_end);
    let time = named_utc.unwrap_or(time).replace(" +", "+").replace(" -", "-").replace(" Z", "Z");
    if let Ok(instant) = time.parse::<jiff::Timestamp>() {
        // Go prints `+0000 UTC`. Any other offset contradicts the name.
        let agrees = named_utc.is_none() || time.ends_with("+0000") || time.ends_with("+00:00");
        return if agrees { Ok(instant) } else { Err(unreadable()) };
    }
    let civil: jiff::civil::DateTime = time.parse().map_err(|_| unreadable())?;
    // The shell reads an `ISODate` with no zone as UTC.
    if named_utc.is_some() || shell_date.is_some() {
        return civil.to_zoned_datetime(TimeZone::UTC).map(|time| time.timestamp()).map_err(|_| unreadable());
    }
    let reading = |zone: TimeZone| {
        civil
            .to_zoned_datetime(zone)
            .map(|time| time.strftime("%FT%T%:z").to_string())
            .map_err(|_| unreadable())
    };
    Err(Error::usage(format!("{text:?} has no time zone")).with_hint(format!(
        "write {} for UTC, or {} for this machine's local time",
        reading(TimeZone::UTC)?,
        reading(TimeZone::system())?
    )))
}
