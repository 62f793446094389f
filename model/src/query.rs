//! Choosing documents by their fields, as `find` would, with no server.

use std::cmp::Ordering;

use crate::raw::{self, Element, kind};
use crate::{Batch, CollectionSpec, Error, Result, order};
use bson::{Bson, RawDocumentBuf};

const TEXT_BYTES_MAX: usize = 16 << 20;
const PATH_PARTS_MAX: usize = 100;
const EXAMPLE: &str = r#"write Extended JSON with quoted names, such as '{"status": "paid", "at": {"$gte": {"$date": "2026-01-31T00:00:00Z"}}}'"#;

/// A filter of equality, `$in` and ranges on plain or dotted fields. Strings compare by their bytes.
#[derive(Clone, Debug)]
pub struct Query(Condition);

#[derive(Clone, Debug)]
enum Condition {
    All(Vec<Condition>),
    Any(Vec<Condition>),
    Not(Box<Condition>),
    /// Some value at the path passes the test.
    At(Vec<String>, Test),
}

#[derive(Clone, Debug)]
enum Test {
    Exists,
    OneOf(ValueSet),
    Range { bound: Value, side: Ordering, inclusive: bool },
}

/// A BSON value that owns its bytes.
#[derive(Clone, Debug)]
pub struct Value {
    kind: u8,
    bytes: Box<[u8]>,
}

impl Value {
    pub fn new(element: Element<'_>) -> Self {
        Self { kind: element.kind, bytes: element.value.into() }
    }

    fn element(&self) -> Element<'_> {
        Element { kind: self.kind, name: b"", value: &self.bytes }
    }
}

/// A set of values under the server's equality: `1` and `1.0` are the same.
#[derive(Clone, Debug)]
pub struct ValueSet(Vec<Value>);

impl ValueSet {
    /// The values must be well formed.
    pub fn new(mut values: Vec<Value>) -> Self {
        values.sort_by(|a, b| Self::order(a, b.element()));
        values.dedup_by(|a, b| Self::order(a, b.element()).is_eq());
        Self(values)
    }

    pub fn position(&self, wanted: Element<'_>) -> Option<usize> {
        self.0.binary_search_by(|value| Self::order(value, wanted)).ok()
    }

    fn order(value: &Value, other: Element<'_>) -> Ordering {
        order::compare(value.element(), other).unwrap_or(Ordering::Less)
    }
}

impl Query {
    /// Reads Extended JSON.
    pub fn parse(text: &str) -> Result<Self> {
        if text.len() > TEXT_BYTES_MAX {
            return Err(Error::usage("the query is larger than the limit of 16 MiB"));
        }
        let unreadable = |cause: &dyn std::fmt::Display| {
            Error::usage(format!("the query is not valid: {cause}")).with_hint(EXAMPLE)
        };
        let json: serde_json::Value =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| unreadable(&error))?;
        let Bson::Document(filter) = Bson::try_from(json).map_err(|error| unreadable(&error))? else {
            return Err(unreadable(&"it is not a JSON object"));
        };
        let filter = RawDocumentBuf::try_from(&filter).map_err(|error| unreadable(&error))?;
        Self::from_bson(filter.as_bytes())
    }

    /// The filter must be bounded in depth, as what a server has accepted is.
    pub fn from_bson(filter: &[u8]) -> Result<Self> {
        parse_filter(filter).map(Self)
    }

    /// Refuses a collection where `find` would give other documents than this does.
    pub fn check_applies(&self, spec: &CollectionSpec) -> Result<()> {
        let name = spec.namespace.logical();
        let locale =
            raw::path(spec.options.as_bytes(), "collation.locale")?.and_then(|locale| locale.as_str());
        let is_collated = !spec.is_view() && locale.is_some_and(|locale| locale != "simple");
        let encrypted =
            raw::path(spec.options.as_bytes(), "encryptedFields.fields")?.map_or(&[][..], |list| list.value);
        let mut encrypted = raw::elements(encrypted)
            .flatten()
            .filter_map(|field| raw::field(field.value, "path").ok()??.as_str());
        let fault = if spec.is_time_series() {
            format!("cannot look into the time series {name}")
        } else if is_collated && self.0.has_test(&|_, test| test.compares_text()) {
            format!("compares strings by their bytes, and {name} does by its collation")
        } else if let Some(path) = encrypted
            .find(|path| self.0.has_test(&|own, _| own.iter().zip(path.split('.')).all(|(a, b)| a == b)))
        {
            format!("cannot look into the encrypted field {path} of {name}")
        } else {
            return Ok(());
        };
        Err(Error::refused(format!("--query {fault}")).with_hint(format!(
            "choose by other fields, leave it out with --exclude {}, or restore it whole with --rename and query it there",
            name.as_argument()
        )))
    }

    pub fn matches(&self, document: &[u8]) -> Result<bool> {
        self.0.holds(document)
    }

    /// The documents of `batch` that match, which may be none.
    pub fn filter(&self, batch: &Batch) -> Result<Batch> {
        let mut kept = Vec::new();
        for document in batch.documents() {
            if self.matches(document)? {
                kept.extend_from_slice(document);
            }
        }
        Batch::from_stream(kept)
    }
}

/// The JSON reader has bounded the depth.
fn parse_filter(filter: &[u8]) -> Result<Condition> {
    let mut conditions = Vec::new();
    for field in raw::elements(filter) {
        let field = field?;
        let branches = || {
            let parse = |item: Element| match item.kind {
                kind::DOCUMENT => parse_filter(item.value),
                _ => Err(Error::usage("$and and $or take a list of objects")),
            };
            let branches = items(field)?.into_iter().map(parse).collect::<Result<Vec<_>>>()?;
            if branches.is_empty() {
                Err(Error::usage("$and and $or take a list that is not empty"))
            } else {
                Ok(branches)
            }
        };
        conditions.push(match field.name {
            b"$and" => Condition::All(branches()?),
            b"$or" => Condition::Any(branches()?),
            [b'$', ..] => return Err(unsupported(field)),
            _ => parse_field(field)?,
        });
    }
    Ok(Condition::All(conditions))
}

fn parse_field(field: Element<'_>) -> Result<Condition> {
    let path: Vec<String> = String::from_utf8_lossy(field.name).split('.').map(Into::into).collect();
    if path.len() > PATH_PARTS_MAX {
        return Err(Error::usage(format!(
            "a field of the query has more than the limit of {PATH_PARTS_MAX} parts"
        )));
    }
    let at = |test| Condition::At(path.clone(), test);
    let not = |condition| Condition::Not(Box::new(condition));
    let one_of = |values: &[Element]| {
        Ok::<_, Error>(at(Test::OneOf(ValueSet::new(values.iter().map(operand).collect::<Result<_>>()?))))
    };
    let is_operator = |inner: Element| inner.name.starts_with(b"$") && inner.name != b"$ref";
    if field.kind != kind::DOCUMENT || !raw::elements(field.value).flatten().next().is_some_and(is_operator) {
        return one_of(&[field]);
    }
    let conditions = raw::elements(field.value).map(|operator| {
        let operator = operator?;
        let range = |side, inclusive| Ok(at(Test::Range { bound: operand(&operator)?, side, inclusive }));
        match operator.name {
            b"$eq" => one_of(&[operator]),
            b"$ne" => one_of(&[operator]).map(not),
            b"$in" => one_of(&items(operator)?),
            b"$nin" => one_of(&items(operator)?).map(not),
            b"$gt" => range(Ordering::Greater, false),
            b"$gte" => range(Ordering::Greater, true),
            b"$lt" => range(Ordering::Less, false),
            b"$lte" => range(Ordering::Less, true),
            b"$exists" if operator.is_true() => Ok(at(Test::Exists)),
            b"$exists" if operator.kind == kind::BOOLEAN || operator.as_integer().is_some() => {
                Ok(not(at(Test::Exists)))
            }
            b"$exists" => Err(Error::usage("$exists takes true or false")),
            _ => Err(unsupported(operator)),
        }
    });
    conditions.collect::<Result<_>>().map(Condition::All)
}

fn operand(value: &Element<'_>) -> Result<Value> {
    match value.kind {
        kind::REGEX => Err(unsupported(Element { name: b"a regular expression", ..*value })),
        _ => Ok(Value::new(*value)),
    }
}

fn items(list: Element<'_>) -> Result<Vec<Element<'_>>> {
    if list.kind != kind::ARRAY {
        return Err(Error::usage(format!("{} takes a list", String::from_utf8_lossy(list.name))));
    }
    raw::elements(list.value).collect()
}

fn unsupported(operator: Element<'_>) -> Error {
    Error::usage(format!("the query cannot use {}", String::from_utf8_lossy(operator.name)))
        .with_hint("it takes equality, $eq, $ne, $in, $nin, $gt, $gte, $lt, $lte, $exists, $and and $or")
}

impl Condition {
    fn has_test(&self, is_wanted: &dyn Fn(&[String], &Test) -> bool) -> bool {
        match self {
            Self::All(conditions) | Self::Any(conditions) => {
                conditions.iter().any(|inner| inner.has_test(is_wanted))
            }
            Self::Not(condition) => condition.has_test(is_wanted),
            Self::At(path, test) => is_wanted(path, test),
        }
    }

    fn holds(&self, document: &[u8]) -> Result<bool> {
        match self {
            Self::All(conditions) => Ok(!any(conditions, |condition| Ok(!condition.holds(document)?))?),
            Self::Any(conditions) => any(conditions, |condition| condition.holds(document)),
            Self::Not(condition) => Ok(!condition.holds(document)?),
            Self::At(path, test) => {
                test.passes_at(Element { kind: kind::DOCUMENT, name: b"", value: document }, path)
            }
        }
    }
}

fn holds_text(value: Element<'_>) -> bool {
    matches!(value.kind, kind::STRING | kind::SYMBOL)
        || value.as_document().is_some_and(|inner| raw::elements(inner).flatten().any(holds_text))
}

impl Test {
    fn compares_text(&self) -> bool {
        match self {
            Self::Exists => false,
            Self::OneOf(values) => values.0.iter().any(|value| holds_text(value.element())),
            Self::Range { bound, .. } => holds_text(bound.element()),
        }
    }

    /// An array also matches through any of its items, at any level of the path.
    fn passes_at(&self, value: Element<'_>, path: &[String]) -> Result<bool> {
        let Some((name, rest)) = path.split_first() else {
            let in_items = || any(raw::elements(value.value), |item| self.passes(Some(item?)));
            return Ok(self.passes(Some(value))? || (value.kind == kind::ARRAY && in_items()?));
        };
        match (value.kind, value.as_document().map(|inner| raw::field(inner, name)).transpose()?.flatten()) {
            // An item selected by its index is not itself searched as an array.
            (kind::ARRAY, Some(numbered)) if rest.is_empty() && self.passes(Some(numbered))? => Ok(true),
            (kind::ARRAY, Some(numbered)) if !rest.is_empty() && self.passes_at(numbered, rest)? => Ok(true),
            (kind::ARRAY, _) => any(raw::elements(value.value), |item| {
                let item = item?;
                Ok(item.kind == kind::DOCUMENT && self.passes_at(item, path)?)
            }),
            (_, Some(field)) => self.passes_at(field, rest),
            (_, None) => self.passes(None),
        }
    }

    fn passes(&self, found: Option<Element<'_>>) -> Result<bool> {
        let value = found.unwrap_or(Element::NULL);
        Ok(match self {
            Self::Exists => found.is_some(),
            Self::OneOf(values) => values.position(value).is_some(),
            Self::Range { bound, side, inclusive } => {
                let bound = bound.element();
                let is_alike = order::rank(value.kind) == order::rank(bound.kind)
                    && order::is_nan(value) == order::is_nan(bound);
                let ordering = order::compare(value, bound)?;
                (is_alike || matches!(bound.kind, kind::MIN_KEY | kind::MAX_KEY))
                    && (ordering == *side || (*inclusive && ordering.is_eq()))
            }
        })
    }
}

fn any<T>(items: impl IntoIterator<Item = T>, mut test: impl FnMut(T) -> Result<bool>) -> Result<bool> {
    for item in items {
        if test(item)? {
            return Ok(true);
        }
    }
    Ok(false)
}
