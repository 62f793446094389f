//! Schedules across clock changes and downtime.

use bson::DateTime;
use tidemark_coord::{Schedule, Spec, Style, timestamp};
use tidemark_model::{ErrorKind, Result};

fn at(time: &str) -> DateTime {
    DateTime::parse_rfc3339_str(time).unwrap()
}

fn schedule(name: &str, cron: &str, zone: &str, now: &str) -> Result<Schedule> {
    let (kind, lock, detail) = Default::default();
    Schedule::new(
        name,
        cron,
        zone,
        Spec { kind, style: Style::PerSet, lock, reads_members: true, detail },
        at(now),
    )
}

fn slots(cron: &str, now: &str, count: usize) -> Vec<String> {
    let first = schedule("s", cron, "Europe/Berlin", now).unwrap();
    let schedules = std::iter::successors(Some(first), |last| last.advance(last.next).ok());
    schedules.take(count).map(|schedule| timestamp(schedule.next).to_string()).collect()
}

#[test]
fn a_daily_time_that_the_clocks_skip_runs_when_they_land() {
    let expected = ["2027-03-27T01:30:00Z", "2027-03-28T01:00:00Z", "2027-03-29T00:30:00Z"];
    assert_eq!(slots("30 2 * * *", "2027-03-27T00:00:00Z", 3), expected);
}

#[test]
fn a_daily_time_that_comes_twice_runs_once() {
    let expected = ["2027-10-30T00:30:00Z", "2027-10-31T00:30:00Z", "2027-11-01T01:30:00Z"];
    assert_eq!(slots("30 2 * * *", "2027-10-30T00:00:00Z", 3), expected);
}

#[test]
fn an_hourly_job_runs_every_real_hour_through_both_changes() {
    for day in ["2027-03-28", "2027-10-31"] {
        let expected: Vec<_> = (0..4).map(|hour| format!("{day}T0{hour}:15:00Z")).collect();
        assert_eq!(slots("15 * * * *", &format!("{day}T00:00:00Z"), 4), expected);
    }
}

#[test]
fn a_day_field_that_starts_with_a_star_narrows_the_other() {
    let days = |cron| -> Vec<String> {
        slots(cron, "2027-03-01T12:00:00Z", 3).iter().map(|slot| slot[5..10].into()).collect()
    };
    // The first of March is a Monday.
    assert_eq!(days("0 2 */2 * 1"), ["03-15", "03-29", "04-05"]);
    assert_eq!(days("0 0 2 */2 * mon"), ["03-15", "03-29", "04-05"]);
    assert_eq!(days("0 2 1-7 * */7"), ["03-07", "04-04", "05-02"]);
    assert_eq!(days("0 2 3,20 * 1"), ["03-03", "03-08", "03-15"]);
    assert_eq!(days("0 2 * * 1"), ["03-08", "03-15", "03-22"]);
}

#[test]
fn slots_that_passed_unseen_become_one_and_are_counted() {
    let hourly = schedule("s", "0 * * * *", "UTC", "2027-01-01T00:10:00Z").unwrap();
    let late = hourly.advance(at("2027-01-01T05:30:00Z")).unwrap();
    let due = late.due.unwrap();
    assert_eq!((due.at, due.missed, late.next), (at("2027-01-01T01:00:00Z"), 4, at("2027-01-01T06:00:00Z")));
}

#[test]
fn bad_schedules_are_refused_by_name() {
    let long = "1,".repeat(200);
    let cases = [
        ("a b", "* * * * *", "UTC", "name"),
        ("s", "every day", "UTC", "not a cron expression"),
        ("s", "61 * * * *", "UTC", "not a cron expression"),
        ("s", long.as_str(), "UTC", "at most"),
        ("s", "0 0 30 2 *", "UTC", "no time to come"),
        ("s", "* * * * *", "Mars/Olympus", "time zone"),
    ];
    for (name, cron, zone, cause) in cases {
        let error = schedule(name, cron, zone, "2027-01-01T00:00:00Z").unwrap_err();
        assert!(error.kind() == ErrorKind::Usage && error.to_string().contains(cause), "{cron}: {error}");
    }
}
