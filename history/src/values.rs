//! Documents and their differences in relaxed Extended JSON, for people to read.

use bson::{Bson, RawDocument, RawDocumentBuf};
use serde::Serialize;
use serde::ser::{Error as _, Serializer};
use serde_json::Value;
use tidemark_model::json::{JsonWriter, describe};
use tidemark_model::raw::{self, Element, kind};
use tidemark_model::{Error, Result};

use crate::paths::{PathChange, changed_paths};

/// Stands for the empty path.
pub(crate) const WHOLE_DOCUMENT: &str = "(whole document)";

/// One value that differs between two documents. An array is one value.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct FieldChange {
    /// Its dotted path.
    pub path: String,
    /// The old value as relaxed Extended JSON, or as canonical where only that shows the
    /// difference. `None` if there was none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before: Option<Value>,
    /// The new value, likewise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<Value>,
}

impl FieldChange {
    /// All that differs between two documents. A missing document counts as one with no fields.
    pub fn between(before: Option<&RawDocument>, after: Option<&RawDocument>) -> Result<Vec<Self>> {
        let empty = RawDocumentBuf::new();
        let [before, after] = [before, after].map(|document| document.unwrap_or(&empty).as_bytes());
        changed_paths(before, after)?.iter().map(Self::of).collect()
    }

    pub(crate) fn of(change: &PathChange<'_>) -> Result<Self> {
        let mut before = change.before.map(relaxed).transpose()?;
        let mut after = change.after.map(relaxed).transpose()?;
        if before == after {
            before = change.before.and_then(canonical).or(before);
            after = change.after.and_then(canonical).or(after);
        }
        let path = if change.path.is_empty() { WHOLE_DOCUMENT.into() } else { change.dotted() };
        Ok(Self { path, before, after })
    }
}

pub(crate) fn relaxed(element: Element<'_>) -> Result<Value> {
    serde_json::to_value(Relaxed { element, depth: 0 }).map_err(Error::failed)
}

fn canonical(element: Element<'_>) -> Option<Value> {
    let mut writer = JsonWriter::default();
    writer.document(alone(element)?.as_bytes()).ok()?;
    serde_json::from_slice::<Value>(&writer.text).ok()?.get_mut("v").map(Value::take)
}

fn alone(element: Element<'_>) -> Option<RawDocumentBuf> {
    raw::document_of([Ok(Element { name: b"v", ..element })]).ok()
}

/// For `#[serde(serialize_with)]`.
pub(crate) fn serialize<S: Serializer>(
    document: &Option<RawDocumentBuf>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let element = document.as_ref().map(|document| Element {
        kind: kind::DOCUMENT,
        name: b"",
        value: document.as_bytes(),
    });
    element.map(|element| Relaxed { element, depth: 0 }).serialize(serializer)
}

/// Unlike a parsed document, it keeps a repeated name, and shows text that is not UTF-8 as far as it can.
struct Relaxed<'a> {
    element: Element<'a>,
    depth: usize,
}

impl Serialize for Relaxed<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { element, depth } = *self;
        if depth > raw::NESTING_MAX {
            return Err(S::Error::custom(format!("a document is nested over {} deep", raw::NESTING_MAX)));
        }
        match element.kind {
            kind::DOCUMENT | kind::ARRAY => {
                let fields =
                    raw::elements(element.value).collect::<Result<Vec<_>>>().map_err(S::Error::custom)?;
                let fields = fields.into_iter().map(|element| Relaxed { element, depth: depth + 1 });
                match element.kind {
                    kind::ARRAY => serializer.collect_seq(fields),
                    _ => serializer.collect_map(
                        fields.map(|field| (String::from_utf8_lossy(field.element.name), field)),
                    ),
                }
            }
            kind::STRING => {
                let text = element.value.get(4..element.value.len().saturating_sub(1)).unwrap_or_default();
                serializer.serialize_str(&String::from_utf8_lossy(text))
            }
            _ => {
                let parsed = alone(element)
                    .and_then(|holder| bson::Document::try_from(holder.as_ref()).ok()?.remove("v"));
                parsed
                    .map_or_else(|| describe(element).into(), Bson::into_relaxed_extjson)
                    .serialize(serializer)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use bson::rawdoc;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_change_of_type_alone_is_visible() {
        let (before, after) = (rawdoc! { "n": 1, "m": 1 }, rawdoc! { "n": 1_i64, "m": [2.5, null] });
        let changes = FieldChange::between(Some(&before), Some(&after)).unwrap();
        let expected = json!([
            { "path": "n", "before": { "$numberInt": "1" }, "after": { "$numberLong": "1" } },
            { "path": "m", "before": 1, "after": [2.5, null] },
        ]);
        assert_eq!(json!(changes), expected);
    }
}
