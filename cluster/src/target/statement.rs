//! The statements of `update` and `delete` commands, each for one document.
//!
//! A conditional update finds its document by `_id` alone and tests the condition in a pipeline. That
//! costs the server half of what a condition in the filter does, since it plans no query.

use bson::{RawArrayBuf, RawBson, RawDocumentBuf, rawdoc};
use tidemark_model::raw::{self, Element, kind};
use tidemark_model::{CollectionSpec, Namespace, Result, order};

use super::has_empty_timestamp;

/// Each name of a path nests the pipeline two levels deeper, and a server accepts at most 200 levels.
const EDITED_NAMES_MAX: usize = 32;
const ROOT: &str = "$$ROOT";

/// A collection that documents are replaced in and deleted from.
#[derive(Clone, Debug)]
pub struct Destination {
    /// For a time series, its buckets.
    pub namespace: Namespace,
    pub shard_key: Option<RawDocumentBuf>,
    pub bypass_validation: bool,
    is_collated: bool,
}

/// The change of one field. `None` stands for a field that is absent.
#[derive(Clone, Debug)]
pub struct Edit<'a> {
    /// The field's name, after those of the documents that it lies in.
    pub path: Vec<&'a [u8]>,
    pub old: Option<Element<'a>>,
    pub new: Option<Element<'a>>,
}

impl Destination {
    pub fn new(spec: &CollectionSpec, shard_key: Option<RawDocumentBuf>, bypass_validation: bool) -> Self {
        let is_collated = spec.option("collation").is_some();
        Self { namespace: spec.namespace.clone(), shard_key, bypass_validation, is_collated }
    }

    /// Whether an update can turn `old` into `new`: it changes neither an `_id` nor a shard key.
    pub fn can_update(&self, old: &[u8], new: &[u8]) -> Result<bool> {
        Ok(raw::field(old, "_id")? == raw::field(new, "_id")? && self.has_same_shard_key(old, new)?)
    }

    pub fn has_same_shard_key(&self, one: &[u8], other: &[u8]) -> Result<bool> {
        for path in self.shard_key_paths() {
            if raw::path(one, path)? != raw::path(other, path)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn delete(&self, document: &[u8]) -> Result<RawDocumentBuf> {
        Ok(rawdoc! { "q": self.filter(document)?, "limit": 1 })
    }

    /// A plain replacement refuses a name with a `$`, and puts the time in place of an empty timestamp.
    pub fn replaces_by_pipeline(document: &[u8]) -> bool {
        raw::elements(document).flatten().any(|field| field.name.starts_with(b"$"))
            || has_empty_timestamp(document)
    }

    /// Whether a pipeline can produce `document`. It numbers each array's items anew, though an insert
    /// stores any names there.
    pub fn pipeline_can_produce(document: &[u8]) -> bool {
        let mut pending = vec![whole(document)];
        while let Some(parent) = pending.pop() {
            for (position, child) in raw::elements(parent.value).flatten().enumerate() {
                if parent.kind == kind::ARRAY && child.name != position.to_string().as_bytes() {
                    return false;
                }
                if matches!(child.kind, kind::DOCUMENT | kind::ARRAY) {
                    pending.push(child);
                }
            }
        }
        true
    }

    /// Replaces the document that has the `_id` and the shard key of `document`.
    pub fn replace(&self, document: &[u8]) -> Result<RawDocumentBuf> {
        let filter = self.filter(document)?;
        Ok(match Self::replaces_by_pipeline(document) {
            true => rawdoc! { "q": filter, "u": [{ "$replaceWith": literal(whole(document))? }] },
            false => rawdoc! { "q": filter, "u": raw::to_owned(document)? },
        })
    }

    pub fn delete_if_unchanged(&self, live: &[u8]) -> Result<RawDocumentBuf> {
        let mut filter = self.filter(live)?;
        let mut tests = RawArrayBuf::new();
        self.push_tests(ROOT, Some(whole(live)), &mut tests)?;
        // `$cond` hides the tests from the optimiser of MongoDB 5.0, which fails on `$$ROOT` in an `$eq`.
        filter.append(bson::raw::cstr!("$expr"), rawdoc! { "$cond": [{ "$and": tests }, true, false] });
        Ok(rawdoc! { "q": filter, "limit": 1 })
    }

    pub fn replace_if_unchanged(&self, live: &[u8], new: &[u8]) -> Result<RawDocumentBuf> {
        let mut tests = RawArrayBuf::new();
        self.push_tests(ROOT, Some(whole(live)), &mut tests)?;
        self.conditional(live, tests, literal(whole(new))?.into())
    }

    /// Makes `edits` if each of their fields still has its old value, whatever became of other fields.
    /// A new field comes last. Edits inside one document must follow each other.
    ///
    /// `None` if a pipeline cannot name the fields.
    pub fn edit_if_unchanged(&self, live: &[u8], edits: &[Edit<'_>]) -> Result<Option<RawDocumentBuf>> {
        let names = || edits.iter().flat_map(|edit| &edit.path);
        let is_plain = |name: &&[u8]| {
            str::from_utf8(name)
                .is_ok_and(|name| !(name.is_empty() || name.starts_with('$') || name.contains('.')))
        };
        if edits.iter().any(|edit| edit.path.is_empty())
            || names().count() > EDITED_NAMES_MAX
            || !names().all(is_plain)
        {
            return Ok(None);
        }
        let mut tests = RawArrayBuf::new();
        for edit in edits {
            for depth in 1..edit.path.len() {
                tests.push(has_type(&reference(&edit.path[..depth]), "object"));
            }
            self.push_tests(&reference(&edit.path), edit.old, &mut tests)?;
        }
        self.conditional(live, tests, edited(edits, 0)?).map(Some)
    }

    fn conditional(&self, live: &[u8], tests: RawArrayBuf, new: RawBson) -> Result<RawDocumentBuf> {
        let stage = rawdoc! { "$replaceWith": { "$cond": [{ "$and": tests }, new, ROOT] } };
        Ok(rawdoc! { "q": self.filter(live)?, "u": [stage] })
    }

    /// Adds the expressions that are true while `subject` has `value`.
    fn push_tests(&self, subject: &str, value: Option<Element<'_>>, tests: &mut RawArrayBuf) -> Result<()> {
        let Some(value) = value else {
            tests.push(has_type(subject, "missing"));
            return Ok(());
        };
        tests.push(rawdoc! { "$eq": [subject, literal(value)?] });
        // `$eq` treats numbers of different types as equal, and also strings that the collation
        // does not tell apart.
        match value.kind {
            kind::INT32 => tests.push(has_type(subject, "int")),
            kind::INT64 => tests.push(has_type(subject, "long")),
            kind::DOUBLE => tests.push(has_type(subject, "double")),
            kind::DECIMAL => tests.push(has_type(subject, "decimal")),
            kind::STRING | kind::DOCUMENT | kind::ARRAY if self.is_collated => {
                tests.push(rawdoc! { "$eq": [{ "$toHashedIndexKey": subject }, order::hash(value)?] });
            }
            _ => {}
        }
        Ok(())
    }

    /// With the shard key, mongos asks one shard, and spares a document with the same `_id` on another.
    fn filter(&self, document: &[u8]) -> Result<RawDocumentBuf> {
        let mut filter = Vec::new();
        let start = raw::open_document(&mut filter);
        for path in ["_id"].into_iter().chain(self.shard_key_paths().filter(|path| *path != "_id")) {
            let value = raw::path(document, path)?.unwrap_or(Element::NULL);
            let first = value.as_document().and_then(|fields| raw::elements(fields).flatten().next());
            // A plain value takes the server's fast path, and `$eq` keeps others from being read as a query.
            if value.kind == kind::REGEX || first.is_some_and(|first| first.name.starts_with(b"$")) {
                let test = raw::document_of([Ok(Element { name: b"$eq", ..value })])?;
                raw::push_element(&mut filter, kind::DOCUMENT, path.as_bytes(), test.as_bytes());
            } else {
                raw::push_element(&mut filter, value.kind, path.as_bytes(), value.value);
            }
        }
        raw::close_document(&mut filter, start);
        Ok(RawDocumentBuf::from_bytes(filter)?)
    }

    fn shard_key_paths(&self) -> impl Iterator<Item = &str> {
        let parts = self.shard_key.iter().flat_map(|key| raw::elements(key.as_bytes()).flatten());
        parts.filter_map(|part| str::from_utf8(part.name).ok())
    }
}

/// The expression for the document at `depth` of the paths of `edits`, with those edits made.
fn edited(edits: &[Edit<'_>], depth: usize) -> Result<RawBson> {
    let mut document = RawBson::from(reference(edits.first().map_or(&[], |edit| &edit.path[..depth])));
    for inside in edits.chunk_by(|one, other| one.path[depth] == other.path[depth]) {
        let Edit { path, new, .. } = &inside[0];
        let value = match new {
            _ if path.len() > depth + 1 => edited(inside, depth + 1)?,
            Some(value) => literal(*value)?.into(),
            None => "$$REMOVE".into(),
        };
        let name = String::from_utf8_lossy(path[depth]).into_owned();
        document = rawdoc! { "$setField": { "field": name, "input": document, "value": value } }.into();
    }
    Ok(document)
}

fn reference(path: &[&[u8]]) -> String {
    if path.is_empty() { ROOT.into() } else { format!("${}", String::from_utf8_lossy(&path.join(&b'.'))) }
}

fn has_type(subject: &str, name: &str) -> RawDocumentBuf {
    rawdoc! { "$eq": [{ "$type": subject }, name] }
}

fn whole(document: &[u8]) -> Element<'_> {
    Element { kind: kind::DOCUMENT, name: b"", value: document }
}

fn literal(value: Element<'_>) -> Result<RawDocumentBuf> {
    raw::document_of([Ok(Element { name: b"$literal", ..value })])
}
