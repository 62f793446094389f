//! Points, patterns and renames, as users type them.

use tidemark_model::{ErrorKind, Moment, Namespace, Point, Renames, Selection};

fn name(text: &str) -> Namespace {
    let (database, collection) = text.split_once('.').unwrap();
    Namespace::new(database, collection)
}

#[test]
fn every_spelling_of_a_point_reads_alike() {
    for text in
        ["1769860800,7", " 1769860800, 7 ", "Timestamp({ t: 1769860800, i: 7 })", "Timestamp(1769860800, 7)"]
    {
        assert_eq!(text.parse::<Moment>().unwrap(), Moment::At(Point::new(1_769_860_800, 7)), "{text}");
    }
    for text in ["2026-01-31T12:00:00Z", "2026-01-31 13:00:00+01:00", "2026-01-31T12:00:00.900Z"] {
        assert_eq!(text.parse::<Moment>().unwrap(), Moment::At(Point::new(1_769_860_800, 0)), "{text}");
    }
    let seconds = |text: &str| match text.parse().unwrap() {
        Moment::At(point) => point.seconds(),
        other => panic!("{other:?}"),
    };
    let (earlier, later) = (seconds("2h ago"), seconds("60m ago"));
    assert!((3600..3700).contains(&(later - earlier)));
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
