//! `$set` and `$unset`, as logged before feature version 5.0 and by a client's own `applyOps`.

use tidemark_model::Result;
use tidemark_model::raw::{self, Element, kind};

use super::{check_limits, parse_index, push_item_head};
use crate::entry::unknown;

pub(super) fn apply(document: &[u8], update: &[u8], out: &mut Vec<u8>) -> Result<()> {
    let mut changes = Vec::new();
    for modifier in raw::elements(update) {
        let modifier = modifier?;
        let is_set = match modifier.name {
            b"$v" => continue,
            b"$set" => true,
            b"$unset" => false,
            name => return Err(unknown(format_args!("an update with {:?}", String::from_utf8_lossy(name)))),
        };
        for field in raw::elements(modifier.value) {
            let field = field?;
            changes
                .push((field.name.split(|&byte| byte == b'.').collect::<Vec<_>>(), is_set.then_some(field)));
        }
    }
    // The server adds new fields in the order of their names.
    changes.sort_by(|a, b| a.0.cmp(&b.0));
    let mut current = document.to_vec();
    for (path, value) in changes {
        let mut next = Vec::with_capacity(current.len());
        change(Element { kind: kind::DOCUMENT, name: b"", value: &current }, &path, value, &mut next, 0)?;
        current = next;
    }
    out.extend_from_slice(&current);
    Ok(())
}

/// Appends `parent`, a document or an array, with `path` set to `value` or else unset.
fn change(
    parent: Element<'_>,
    path: &[&[u8]],
    value: Option<Element<'_>>,
    out: &mut Vec<u8>,
    depth: usize,
) -> Result<()> {
    const EMPTY: Element<'static> = Element { kind: kind::DOCUMENT, name: b"", value: &[5, 0, 0, 0, 0] };
    check_limits(out, depth)?;
    let name = path[0];
    let rest = &path[1..];
    let is_array = parent.kind == kind::ARRAY;
    let write = |old: Element<'_>, out: &mut Vec<u8>| {
        match value {
            _ if !rest.is_empty() && old.as_document().is_some() => {
                raw::push_element(out, old.kind, name, &[]);
                return change(old, rest, value, out, depth + 1);
            }
            // A path through a plain value: the document is newer than the update.
            _ if !rest.is_empty() => raw::push_element(out, old.kind, name, old.value),
            Some(value) => raw::push_element(out, value.kind, name, value.value),
            None if is_array => raw::push_element(out, kind::NULL, name, &[]),
            None => {}
        }
        Ok(())
    };
    let start = raw::open_document(out);
    let mut count = 0;
    let mut is_found = false;
    for field in raw::elements(parent.value) {
        let field = field?;
        if field.name == name && !std::mem::replace(&mut is_found, true) {
            write(field, out)?;
        } else {
            raw::push_element(out, field.kind, field.name, field.value);
        }
        count += 1;
    }
    if !is_found && value.is_some() {
        if !is_array {
            write(EMPTY, out)?;
        } else if let Some(index) = parse_index(name) {
            (count..index).for_each(|gap| push_item_head(out, kind::NULL, gap));
            write(EMPTY, out)?;
        }
    }
    raw::close_document(out, start);
    Ok(())
}
