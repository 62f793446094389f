//! Points, patterns and renames, as users type them.

use tidemark_model::{Error, ErrorKind, Moment, Namespace, Point, Renames, Selection};

fn name(text: &str) -> Namespace {
    let (database, collection) = text.split_once('.').unwrap();
    Namespace::new(database, collection)
}

#[test]
fn every_spelling_of_a_point_reads_alike() {
    for text in [
        "1769860800,7",
        " 1769860800, 7 ",
        "Timestamp({ t: 1769860800, i: 7 })",
        "Timestamp(1769860800, 7)",
        "1769860800,7 (2026-01-31T12:00:00Z)",
    ] {
        assert_eq!(text.parse::<Moment>().unwrap(), Moment::At(Point::new(1_769_860_800, 7)), "{text}");
    }
    for text in ["2026-01-31T12:00:00Z", "2026-01-31 13:00:00+01:00", "2026-01-31T12:00:00.900Z"] {
        assert_eq!(text.parse::<Moment>().unwrap(), Moment::Second(1_769_860_800), "{text}");
    }
    let seconds = |text: &str| match text.parse().unwrap() {
        Moment::Second(second) => second,
        other => panic!("{other:?}"),
    };
    let (earlier, later) = (seconds("2h ago"), seconds("60m ago"));
    assert!((3600..3700).contains(&(later - earlier)));
}

#[test]
fn every_spelling_of_a_time_reads_alike() {
    let noon: Moment = "2026-01-31T12:00:00Z".parse().unwrap();
    for text in [
        "2026-01-31 12:00:00 UTC",
        "2026-01-31 12:00 utc",
        "2026-01-31T12:00:00 GMT",
        "2026-01-31 12:00:00 +0000",
        "2026-01-31 12:00:00 +00:00",
        "2026-01-31 07:00:00 -0500",
        "2026-01-31 12:00:00.5 +0000 UTC",
        r#"ISODate("2026-01-31T12:00:00Z")"#,
        "ISODate('2026-01-31T13:00:00.000+01:00')",
        "ISODate('2026-01-31T12:00:00')",
    ] {
        assert_eq!(text.parse::<Moment>().expect(text), noon, "{text}");
    }
}

#[test]
fn forms_with_two_meanings_are_refused_with_the_way_to_say_each() {
    for (text, fix) in
        [("1769860800:7", "write 1769860800,6 "), ("15M ago", "months"), ("1h 15 M ago", "months")]
    {
        let error = text.parse::<Moment>().unwrap_err();
        assert!(error.hint().unwrap().contains(fix), "{error:?}");
    }
    for text in
        ["2026-01-31 12:00:00 +0100 UTC", "2026-01-31 12:00 CET", "1769860800,7 (2026-01-31T12:00:01Z)"]
    {
        assert_eq!(text.parse::<Moment>().unwrap_err().kind(), ErrorKind::Usage, "{text}");
    }
    assert!("2months ago".parse::<Moment>().is_ok());
}

#[test]
fn a_name_in_a_command_reaches_it_whole_and_selects_only_itself() {
    for odd in ["plain", "a b", "it's $(x) `y` \"z\"", "x\n1\u{1b}[2J'\\n\u{202e}é", "a*", r"a\*"] {
        let namespace = Namespace::new("shop", odd);
        let argument = namespace.as_argument();
        assert!(!argument.contains(char::is_control), "{argument}");
        let shell =
            std::process::Command::new("bash").args(["-c", &format!("printf %s {argument}")]).output();
        let selection = Selection::new(&[String::from_utf8(shell.unwrap().stdout).unwrap()], &[]).unwrap();
        assert!(selection.contains(&namespace) && !selection.contains(&name("shop.ab")), "{argument}");
    }
}

#[test]
fn a_name_starts_no_line_of_an_error() {
    let error = Error::failed("a\nb").context("c\u{1b}d").with_lines(["e\rf"]);
    assert_eq!(error.to_string(), "c\\u{1b}d: a\\nb\ne\\rf");
}

#[test]
fn an_unclear_point_is_refused() {
    let no_zone = "2026-01-31 12:00".parse::<Moment>().unwrap_err();
    assert!(no_zone.hint().unwrap().contains("2026-01-31T12:00:00+00:00 for UTC"));
    for text in ["", "yesterday", "1,2,3", "-1,0", "4294967296,0", "1960-01-01T00:00:00Z", "99999999999y ago"]
    {
        assert_eq!(text.parse::<Moment>().unwrap_err().kind(), ErrorKind::Usage, "{text}");
    }
}

#[test]
fn patterns_select_by_the_names_that_users_know() {
    let selection = Selection::new(&["shop", r"odd.a\*", "t*.x.*"], &["shop.tmp_*"]).unwrap();
    for selected in ["shop.orders", "shop.a.b", "odd.a*", "t1.x.y", "shop.system.buckets.series"] {
        assert!(selection.contains(&name(selected)), "{selected}");
    }
    for other in ["shop2.orders", "Shop.orders", "odd.ab", "t1.x", "shop.tmp_1", "shop.system.buckets.tmp_1"]
    {
        assert!(!selection.contains(&name(other)), "{other}");
    }
    for mistake in ["", ".x", "shop.", &"x".repeat(2000)] {
        assert_eq!(Selection::new(&[mistake], &[]).unwrap_err().kind(), ErrorKind::Usage);
    }
}

#[test]
fn the_first_rename_that_matches_decides() {
    let renames = Renames::new(&["shop.orders=keep.orders", "shop=copy", r"t*.a\=*=tenants.*_*"]).unwrap();
    let pairs = [
        ("shop.orders", "keep.orders"),
        ("shop.system.buckets.series", "copy.system.buckets.series"),
        ("t7.a=b", "tenants.7_b"),
        ("other.orders", "other.orders"),
    ];
    for (old, new) in pairs {
        assert_eq!(renames.apply(&name(old)), name(new));
    }
    for mistake in ["shop", "a=b=c", "shop.*=copy.one"] {
        assert_eq!(Renames::new(&[mistake]).unwrap_err().kind(), ErrorKind::Usage, "{mistake}");
    }
}
