//! The three-way merge of one document. It does no I/O.

use std::collections::HashMap;

use tidemark_cluster::target::Edit;
use tidemark_history::paths::{PathChange, changed_paths};
use tidemark_model::Result;
use tidemark_model::raw::{self, Element, kind};

/// One document before the changes, after them, and now. `None` where it does not exist.
#[derive(Clone, Copy, Debug)]
pub(super) struct Versions<'a> {
    pub before: Option<&'a [u8]>,
    pub after: Option<&'a [u8]>,
    pub live: Option<&'a [u8]>,
}

/// How much of a document goes back.
#[derive(Clone, Debug)]
pub(super) enum Scope {
    /// These dotted paths; all if there is none.
    Paths(Vec<String>),
    /// All or nothing, as the fields of a bucket only make sense together.
    Whole,
}

#[derive(Debug)]
pub(super) enum Write<'a> {
    Delete,
    Insert(Vec<u8>),
    /// The new document, and the edits that turn the live one into it, if edits can.
    Update(Vec<u8>, Option<Vec<Edit<'a>>>),
}

#[derive(Debug, Default)]
pub(super) struct Merged<'a> {
    /// What takes the change back; `None` if nothing is left to do.
    pub write: Option<Write<'a>>,
    /// In words, the later write that `write` would lose.
    pub conflict: Option<String>,
}

impl Scope {
    /// The changes of an updated document that are to go back.
    pub fn paths<'a>(&self, before: &'a [u8], after: &'a [u8]) -> Result<Vec<PathChange<'a>>> {
        let Self::Paths(fields) = self else {
            return Ok(vec![PathChange {
                path: Vec::new(),
                before: Some(whole(before)),
                after: Some(whole(after)),
            }]);
        };
        let mut paths = changed_paths(before, after)?;
        paths.retain(|change| fields.is_empty() || fields.iter().any(|field| change.is_at(field)));
        Ok(paths)
    }

    fn is_narrowed(&self) -> bool {
        matches!(self, Self::Paths(fields) if !fields.is_empty())
    }
}

pub(super) fn merge<'a>(versions: Versions<'a>, scope: &Scope) -> Result<Merged<'a>> {
    let Versions { before, after, live } = versions;
    let merged =
        |write, conflict: Option<&str>| Merged { write: Some(write), conflict: conflict.map(Into::into) };
    Ok(match (before, after, live) {
        _ if live == before => Merged::default(),
        (None, ..) => merged(Write::Delete, (live != after).then_some("it was changed later")),
        (Some(before), None, None) => merged(Write::Insert(before.to_vec()), None),
        (Some(before), None, Some(_)) => {
            merged(Write::Update(before.to_vec(), None), Some("its _id was inserted again later"))
        }
        (Some(before), Some(after), None) => {
            let reverted = match merge_paths(before, after, after, scope)?.write {
                Some(Write::Update(reverted, _)) => reverted,
                _ => after.to_vec(),
            };
            merged(Write::Insert(reverted), Some("it was deleted later"))
        }
        (Some(before), Some(after), Some(live)) => merge_paths(before, after, live, scope)?,
    })
}

fn merge_paths<'a>(before: &'a [u8], after: &'a [u8], live: &'a [u8], scope: &Scope) -> Result<Merged<'a>> {
    let (mut edits, mut conflicts) = (Vec::<Edit<'a>>::new(), Vec::new());
    for change in scope.paths(before, after)? {
        if change.path.is_empty() {
            let conflict = (live != after).then(|| "it was changed later".into());
            return Ok(Merged { write: Some(Write::Update(before.to_vec(), None)), conflict });
        }
        // A later write can have removed the document that the field was in, or put another value there.
        let (depth, found) = follow(live, &change.path)?;
        let is_reached = depth == change.path.len();
        if is_same(found.filter(|_| is_reached), change.before) {
            continue;
        }
        if !is_reached || !is_same(found, change.after) {
            conflicts.push(change.dotted());
        }
        let path = &change.path[..depth];
        if edits.last().is_none_or(|last| last.path != path) {
            let new = if is_reached { change.before } else { follow(before, path)?.1 };
            edits.push(Edit { path: path.to_vec(), old: found, new });
        }
    }
    if edits.is_empty() {
        return Ok(Merged::default());
    }
    let edited = apply(live, &edits, 0)?;
    // Edits append a restored field at the end. With no later write, it can get its old position instead.
    let write = match live == after && !scope.is_narrowed() && edited != before {
        true => Write::Update(before.to_vec(), None),
        false => Write::Update(edited, Some(edits)),
    };
    let conflict = (!conflicts.is_empty())
        .then(|| format!("a later write changed {}", crate::restore::some_of(&conflicts)));
    Ok(Merged { write: Some(write), conflict })
}

/// Follows `path` as far as there are documents. Returns how many names that took, and the value there.
fn follow<'a>(document: &'a [u8], path: &[&[u8]]) -> Result<(usize, Option<Element<'a>>)> {
    let mut found = Some(whole(document));
    for (depth, name) in path.iter().enumerate() {
        let Some(parent) = found.filter(|parent| parent.kind == kind::DOCUMENT) else {
            return Ok((depth, found));
        };
        found = raw::elements(parent.value)
            .find(|field| !matches!(field, Ok(field) if field.name != *name))
            .transpose()?;
    }
    Ok((path.len(), found))
}

/// What the server makes of `document` with `edits`, whose paths have `depth` names in common.
fn apply(document: &[u8], edits: &[Edit<'_>], depth: usize) -> Result<Vec<u8>> {
    let groups = || edits.chunk_by(|one, other| one.path[depth] == other.path[depth]);
    let mut by_name: HashMap<&[u8], &[Edit<'_>]> =
        groups().map(|group| (group[0].path[depth], group)).collect();
    let mut out = Vec::with_capacity(document.len());
    let start = raw::open_document(&mut out);
    for field in raw::elements(document) {
        let field = field?;
        match by_name.remove(field.name) {
            None => raw::push_element(&mut out, field.kind, field.name, field.value),
            Some(inside) if inside[0].path.len() > depth + 1 => {
                raw::push_element(
                    &mut out,
                    kind::DOCUMENT,
                    field.name,
                    &apply(field.value, inside, depth + 1)?,
                );
            }
            Some([Edit { new: Some(new), .. }, ..]) => {
                raw::push_element(&mut out, new.kind, field.name, new.value)
            }
            Some(_) => {}
        }
    }
    for Edit { path, new, .. } in groups().map(|group| &group[0]) {
        if let Some(new) = new.filter(|_| by_name.contains_key(path[depth])) {
            raw::push_element(&mut out, new.kind, path[depth], new.value);
        }
    }
    raw::close_document(&mut out, start);
    Ok(out)
}

fn is_same(one: Option<Element<'_>>, other: Option<Element<'_>>) -> bool {
    one.map(|value| (value.kind, value.value)) == other.map(|value| (value.kind, value.value))
}

fn whole(document: &[u8]) -> Element<'_> {
    Element { kind: kind::DOCUMENT, name: b"", value: document }
}

#[cfg(test)]
mod tests {
    use bson::{RawDocumentBuf, rawdoc};

    use super::*;

    /// The document that the write leaves, and whether it loses a later write.
    fn outcome(versions: [&RawDocumentBuf; 3], fields: &[&str]) -> (RawDocumentBuf, bool) {
        let [before, after, live] = versions.map(|document| Some(document.as_bytes()));
        let scope = Scope::Paths(fields.iter().map(|&field| field.into()).collect());
        let Merged { write, conflict } = merge(Versions { before, after, live }, &scope).unwrap();
        let document = match write {
            Some(Write::Update(new, _)) => RawDocumentBuf::from_bytes(new).unwrap(),
            None => versions[2].clone(),
            other => panic!("{other:?}"),
        };
        (document, conflict.is_some())
    }

    #[test]
    fn a_name_with_a_dot_is_no_path() {
        let before = rawdoc! { "_id": 1, "m": { "x": 1 }, "m.x": 1 };
        let after = rawdoc! { "_id": 1, "m": { "x": 2 }, "m.x": 2 };
        assert_eq!(
            outcome([&before, &after, &after], &["m.x"]).0,
            rawdoc! { "_id": 1, "m": { "x": 1 }, "m.x": 2 }
        );
    }

    #[test]
    fn a_path_goes_back_only_while_it_holds_its_later_value() {
        let before = rawdoc! { "_id": 1, "gone": 1, "price": { "net": 5, "tax": 1 }, "tags": [1, 2] };
        let after = rawdoc! { "_id": 1, "price": { "net": 0, "tax": 1 }, "tags": [1], "new": true };
        assert_eq!(outcome([&before, &after, &after], &[]), (before.clone(), false));
        assert_eq!(
            outcome([&before, &after, &after], &["price"]),
            (rawdoc! { "_id": 1, "price": { "net": 5, "tax": 1 }, "tags": [1], "new": true }, false)
        );

        let beside = rawdoc! { "_id": 1, "price": { "net": 0, "tax": 2 }, "tags": [1], "sold": 3 };
        let merged =
            rawdoc! { "_id": 1, "price": { "net": 5, "tax": 2 }, "tags": [1, 2], "sold": 3, "gone": 1 };
        assert_eq!(outcome([&before, &after, &beside], &[]), (merged.clone(), false));
        assert_eq!(outcome([&before, &after, &merged], &[]), (merged, false));

        let overwritten = rawdoc! { "_id": 1, "price": { "net": 5, "tax": 1 }, "tags": [1, 2], "gone": 1 };
        for live in [
            rawdoc! { "_id": 1, "price": { "net": 0.0, "tax": 1 }, "tags": [1] },
            rawdoc! { "_id": 1, "price": { "net": 0, "tax": 1 }, "tags": [1, 3] },
            rawdoc! { "_id": 1, "price": [{ "net": 0 }], "tags": [1] },
        ] {
            assert_eq!(outcome([&before, &after, &live], &[]), (overwritten.clone(), true), "{live:?}");
        }
    }
}
