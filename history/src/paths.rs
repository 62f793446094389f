//! The paths at which two documents differ.

use std::collections::HashMap;

use tidemark_model::Result;
use tidemark_model::raw::{self, Element, kind};

/// One value that differs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathChange<'a> {
    /// Field names from the top. It is empty if the difference can only be given as the whole document.
    pub path: Vec<&'a [u8]>,
    pub before: Option<Element<'a>>,
    pub after: Option<Element<'a>>,
}

impl PathChange<'_> {
    /// The path for display. It is ambiguous if a name holds a dot or invalid UTF-8.
    pub fn dotted(&self) -> String {
        String::from_utf8_lossy(&self.path.join(&b'.')).into_owned()
    }

    /// Whether it is at the dotted path `field`, below it or above it. A name that holds a dot never matches.
    pub fn is_at(&self, field: &str) -> bool {
        !self.path.is_empty()
            && self.path.iter().zip(field.split('.')).all(|(own, name)| *own == name.as_bytes())
    }
}

/// Whether one dotted path is the other, or lies inside it. The empty path is the whole document.
pub(crate) fn overlap(one: &str, other: &str) -> bool {
    let holds = |outer: &str, inner: &str| {
        outer.is_empty()
            || inner.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    };
    holds(one, other) || holds(other, one)
}

/// Compares types and bytes, and descends where both values are documents. An array is one value,
/// and so is a document that repeats a name or differs only in the order of its fields. The result
/// is empty exactly when the bytes are equal.
pub fn changed_paths<'a>(before: &'a [u8], after: &'a [u8]) -> Result<Vec<PathChange<'a>>> {
    let whole = |value| Some(Element { kind: kind::DOCUMENT, name: b"", value });
    let mut changes = Vec::new();
    compare(whole(before), whole(after), &mut Vec::new(), &mut changes)?;
    Ok(changes)
}

fn compare<'a>(
    before: Option<Element<'a>>,
    after: Option<Element<'a>>,
    path: &mut Vec<&'a [u8]>,
    changes: &mut Vec<PathChange<'a>>,
) -> Result<()> {
    if before == after {
        return Ok(());
    }
    let found = changes.len();
    if let (Some(old), Some(new)) = (before, after)
        && [old.kind, new.kind] == [kind::DOCUMENT; 2]
        && path.len() < raw::NESTING_MAX
    {
        for Field { name, values: [old, new] } in fields(old.value, new.value)?.unwrap_or_default() {
            path.push(name);
            compare(old, new, path, changes)?;
            path.pop();
        }
    }
    if changes.len() == found {
        changes.push(PathChange { path: path.clone(), before, after });
    }
    Ok(())
}

struct Field<'a> {
    name: &'a [u8],
    values: [Option<Element<'a>>; 2],
}

/// Each name of either document once; `None` if one of them repeats a name.
fn fields<'a>(before: &'a [u8], after: &'a [u8]) -> Result<Option<Vec<Field<'a>>>> {
    /// Up to this many fields, a scan is faster than a map.
    const FEW: usize = 32;
    let mut fields: Vec<Field<'a>> = Vec::new();
    let mut positions = HashMap::new();
    for (end, document) in [before, after].into_iter().enumerate() {
        for element in raw::elements(document) {
            let element = element?;
            let name = element.name;
            let known = fields.iter().take(FEW).position(|field| field.name == name);
            let position = known.or_else(|| positions.get(name).copied()).unwrap_or(fields.len());
            if position == fields.len() {
                fields.push(Field { name, values: [None; 2] });
                positions.extend((position >= FEW).then_some((name, position)));
            }
            if fields[position].values[end].replace(element).is_some() {
                return Ok(None);
            }
        }
    }
    Ok(Some(fields))
}

#[cfg(test)]
mod tests {
    use bson::{RawDocumentBuf, rawdoc};

    use super::*;

    fn paths(before: &RawDocumentBuf, after: &RawDocumentBuf) -> Vec<String> {
        changed_paths(before.as_bytes(), after.as_bytes()).unwrap().iter().map(PathChange::dotted).collect()
    }

    #[test]
    fn documents_are_opened_and_arrays_are_not() {
        let before = rawdoc! { "a": { "b": 1, "c": [1, 2], "d": 1 }, "gone": 1, "n": 1, "same": { "x": 1 } };
        let after = rawdoc! { "a": { "b": 2, "c": [1, 3], "d": 1 }, "n": 1_i64, "same": { "x": 1 }, "new": { "y": 1 } };
        assert_eq!(paths(&before, &after), ["a.b", "a.c", "gone", "n", "new"]);
        assert!(paths(&before, &before).is_empty());
    }

    #[test]
    fn another_order_or_a_repeated_name_makes_one_value() {
        assert_eq!(paths(&rawdoc! { "a": 1, "b": 2 }, &rawdoc! { "b": 2, "a": 1 }), [""]);
        assert_eq!(paths(&rawdoc! { "o": { "a": 1, "a": 2 } }, &rawdoc! { "o": { "a": 1, "a": 3 } }), ["o"]);
    }

    #[test]
    fn wide_documents_are_matched_by_name() {
        let wide = |changed: i32| {
            let fields = (0..100).map(|n| (format!("f{n}"), bson::Bson::Boolean(n == changed)));
            RawDocumentBuf::try_from(&fields.collect::<bson::Document>()).unwrap()
        };
        assert_eq!(paths(&wide(3), &wide(70)), ["f3", "f70"]);
    }

    #[test]
    fn a_path_touches_what_is_inside_and_around_it() {
        assert!(overlap("a.b", "a") && overlap("a", "a.b") && overlap("", "a"));
        assert!(!overlap("ab", "a") && !overlap("a.b", "a.c"));
    }
}
