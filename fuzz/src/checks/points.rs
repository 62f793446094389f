//! What users type: points, patterns, renames and queries.

use tidemark_model::query::Query;
use tidemark_model::{Moment, Namespace, Point, Renames, Selection};

use super::{every_type, stream};

pub fn check(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    if let Ok(Moment::At(point)) = text.parse() {
        assert_eq!(point.to_string().parse::<Point>().unwrap(), point);
        assert!(!point.utc().is_empty());
    }
    let (rule, name) = text.split_once('\n').unwrap_or((text, "shop.orders"));
    let namespace = Namespace::parse(name);
    if let Ok(both) = Selection::new(&[rule], &[rule]) {
        assert!(!both.contains(&namespace), "an exclude did not win over the same include");
    }
    if let Ok(renames) = Renames::new(&[rule]) {
        let _ = renames.apply(&namespace);
    }
    if let Ok(query) = Query::parse(text) {
        let _ = query.matches(&stream([every_type()]));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seeds = [
        "latest",
        "1767225600,12",
        "Timestamp({ t: 1767225600, i: 12 })",
        "2026-01-31T12:00:00+01:00",
        "2026-01-31 12:00:00",
        "1h 15m ago",
        "shop.*=copy.*\nshop.orders",
        "*.a\\*b*\nd.a*bc",
        r#"{"double": {"$gte": 1, "$lt": {"$numberDecimal": "2"}}, "list.in": {"$in": [null, {"$date": "2026-01-31T12:00:00Z"}]}}"#,
    ];
    seeds.map(Vec::from).into()
}
