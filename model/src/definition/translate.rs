//! Rewrites the options and index specs of old or foreign servers into what current ones take.

use std::cmp::Ordering;

use crate::raw::{self, Element, kind};
use crate::{Error, Namespace, Result, order};
use bson::RawDocumentBuf;

pub(super) const EXPIRY: &str = "expireAfterSeconds";
/// The options that `create` accepts. Old servers also stored unknown ones.
const COLLECTION_OPTIONS: &[&str] = &[
    "capped",
    "changeStreamPreAndPostImages",
    "clusteredIndex",
    "collation",
    "encryptedFields",
    "indexOptionDefaults",
    "max",
    "pipeline",
    "size",
    "storageEngine",
    "timeseries",
    "validationAction",
    "validationLevel",
    "validator",
    "viewOn",
];
/// Options that only describe how the source server stored the collection, so dropping them loses nothing.
const BOOKKEEPING: &[&str] = &["idIndex", "ns", "recordIdsReplicated", "temp", "uuid"];
const INDEX_SWITCHES: &[&str] = &["background", "hidden", "prepareUnique", "sparse", "unique"];
/// The options that `createIndexes` accepts, besides `INDEX_SWITCHES`, the key, the version and the expiry.
const INDEX_OPTIONS: &[&str] = &[
    "2dsphereIndexVersion",
    "bits",
    "bucketSize",
    "clustered",
    "coarsestIndexedLevel",
    "collation",
    "default_language",
    "finestIndexedLevel",
    "language_override",
    "max",
    "min",
    "name",
    "originalSpec",
    "partialFilterExpression",
    "storageEngine",
    "textIndexVersion",
    "weights",
    "wildcardProjection",
];
const ZERO: Element<'static> = Element { kind: kind::INT32, name: b"", value: &[0; 4] };
const ONE: &[u8] = &1_i32.to_le_bytes();
const LONGEST_EXPIRY: &[u8] = &i32::MAX.to_le_bytes();

/// One way in which a definition was rewritten.
#[derive(Clone, Debug)]
pub struct Translation {
    /// The name of the collection's option, or of the index.
    pub subject: String,
    /// What the target does not get, and why.
    pub text: String,
}

/// Collects the translations of one collection.
pub(super) struct Translator {
    name: Namespace,
    pub done: Vec<Translation>,
}

impl Translator {
    pub fn new(namespace: &Namespace) -> Self {
        Self { name: namespace.logical(), done: Vec::new() }
    }

    pub fn note(&mut self, subject: &str, what: &str, why: &str) {
        self.done
            .push(Translation { subject: subject.into(), text: format!("{what} of {}: {why}", self.name) });
    }

    pub fn options(&mut self, listed: &[u8]) -> Result<RawDocumentBuf> {
        let mut kept = Vec::new();
        for option in raw::elements(listed) {
            let option = option?;
            let name = &*String::from_utf8_lossy(option.name);
            if COLLECTION_OPTIONS.contains(&name) && !is_for_retired_engine(option) {
                kept.push(Ok(option));
            } else if !BOOKKEEPING.contains(&name) {
                self.note(name, &format!("the option {name}"), "current servers do not know it");
            }
        }
        raw::document_of(kept)
    }

    /// The spec of the index `name`, with its version left to the server.
    pub fn index(&mut self, name: &str, listed: &[u8]) -> Result<RawDocumentBuf> {
        let old_key = raw::field(listed, "key")?.ok_or_else(|| Error::damaged("an index has no key"))?;
        let key = raw::document_of(raw::elements(old_key.value).map(|part| part.map(modern_key_part)))?;
        let mut note = |what: &str, why: &str| self.note(name, &format!("{what} of the index {name}"), why);
        let mut kept = Vec::new();
        for field in raw::elements(listed) {
            let field = field?;
            let option = &*String::from_utf8_lossy(field.name);
            let is_number = is_number(field);
            match option {
                "key" => {
                    if key.as_bytes() != field.value {
                        note("the old form of the key", "it is written with 1 for ascending");
                    }
                    kept.push(Element { value: key.as_bytes(), ..field });
                }
                "v" if field.as_integer() == Some(2) => {}
                "v" => note("the version", "it is built in the target's own"),
                EXPIRY if !is_number => note("the expiry", "it is no number, and so never deleted anything"),
                EXPIRY if order::is_nan(field) || seconds(field) > Some(i32::MAX.into()) => {
                    note("the expiry", "it is out of range, and becomes the longest that servers take");
                    kept.push(Element { kind: kind::INT32, value: LONGEST_EXPIRY, ..field });
                }
                EXPIRY => kept.push(field),
                _ if INDEX_SWITCHES.contains(&option) && (is_number || field.kind == kind::BOOLEAN) => {
                    kept.push(field);
                }
                _ if INDEX_SWITCHES.contains(&option) => {
                    // Interpret the value as the old servers that stored it did.
                    let is_on = !matches!(field.kind, kind::NULL | kind::UNDEFINED);
                    note(&format!("the odd value of {option}"), &format!("it is written as {is_on}"));
                    kept.push(Element {
                        kind: kind::BOOLEAN,
                        value: if is_on { &[1] } else { &[0] },
                        ..field
                    });
                }
                _ if INDEX_OPTIONS.contains(&option) && !is_for_retired_engine(field) => kept.push(field),
                _ if BOOKKEEPING.contains(&option) => {}
                _ => note(&format!("the option {option}"), "current servers do not know it"),
            }
        }
        raw::document_of(kept.into_iter().map(Ok))
    }
}

/// An expiry, in whichever type of number it was given.
pub(super) fn seconds(value: Element<'_>) -> Option<i64> {
    if value.kind != kind::DECIMAL {
        return value.as_integer();
    }
    let decimal = bson::Decimal128::from_bytes(*value.value.first_chunk()?);
    decimal.to_string().parse::<f64>().ok().map(|seconds| seconds as i64)
}

fn is_number(value: Element<'_>) -> bool {
    order::rank(value.kind) == order::rank(kind::INT32)
}

fn is_for_retired_engine(option: Element<'_>) -> bool {
    let path = match option.name {
        b"storageEngine" => "mmapv1",
        b"indexOptionDefaults" => "storageEngine.mmapv1",
        _ => return false,
    };
    option.as_document().is_some_and(|engines| matches!(raw::path(engines, path), Ok(Some(_))))
}

/// Old servers took `0`, `""` or `true` for "ascending".
fn modern_key_part(part: Element<'_>) -> Element<'_> {
    let is_modern = match part.kind {
        kind::STRING => part.as_str() != Some(""),
        _ => {
            is_number(part) && !order::is_nan(part) && !order::compare(part, ZERO).is_ok_and(Ordering::is_eq)
        }
    };
    if is_modern { part } else { Element { kind: kind::INT32, value: ONE, ..part } }
}
