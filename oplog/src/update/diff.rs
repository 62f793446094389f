//! `$v: 2` diffs.
//!
//! A diff may be applied to a newer version of its document than the one it was made from. What does not fit
//! then becomes null or stays as it is, and the later diffs correct it.

use tidemark_model::raw::{self, Element, kind};
use tidemark_model::{Error, Result};

use super::{check_limits, parse_index, push_item_head, too_large};
use crate::entry::unknown;

/// Up to this many changes at one level are looked up by a scan, with no allocation.
const FEW_CHANGES: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Section {
    Delete,
    Update,
    Insert,
    Binary,
    Nested,
}

#[derive(Clone, Copy)]
struct Change<'a> {
    section: Section,
    field: Element<'a>,
    /// Its position in the diff, which is the order in which fields are appended.
    position: usize,
    is_applied: bool,
}

pub(super) fn apply_to_document(document: &[u8], diff: &[u8], out: &mut Vec<u8>, depth: usize) -> Result<()> {
    check_limits(out, depth)?;
    let mut few = [Change { section: Section::Delete, field: Element::NULL, position: 0, is_applied: false };
        FEW_CHANGES];
    let mut many = Vec::new();
    let mut count = 0;
    for_each_change(diff, |section, field| {
        let change = Change { section, field, position: count, is_applied: false };
        match few.get_mut(count) {
            Some(place) => *place = change,
            None => many.push(change),
        }
        count += 1;
    })?;
    let is_sorted = count > FEW_CHANGES;
    let changes = if is_sorted {
        many.extend(few);
        many.sort_unstable_by_key(|change| change.field.name);
        &mut many[..]
    } else {
        &mut few[..count]
    };

    let start = raw::open_document(out);
    for field in raw::elements(document) {
        let field = field?;
        let found = if is_sorted {
            changes.binary_search_by_key(&field.name, |change| change.field.name).ok()
        } else {
            changes.iter().position(|change| change.field.name == field.name)
        };
        // Of fields with one name, the server changes the first alone.
        match found.map(|at| &mut changes[at]).filter(|change| !change.is_applied) {
            Some(change) => {
                change.is_applied = true;
                change_field(field, change, out, depth)?;
            }
            None => raw::push_element(out, field.kind, field.name, field.value),
        }
    }
    if is_sorted {
        changes.sort_unstable_by_key(|change| change.position);
    }
    for Change { section, field, is_applied, .. } in changes.iter() {
        if *section == Section::Insert || (*section == Section::Update && !is_applied) {
            raw::push_element(out, field.kind, field.name, field.value);
        }
    }
    raw::close_document(out, start);
    Ok(())
}

pub(super) fn push_paths(diff: &[u8], prefix: &str, paths: &mut Vec<String>, depth: usize) -> Result<()> {
    check_limits(&[], depth)?;
    let mut changes = Vec::new();
    for_each_change(diff, |section, field| changes.push((section, field)))?;
    for (section, field) in changes {
        let path = format!("{prefix}{}", String::from_utf8_lossy(field.name));
        if section == Section::Nested && !is_for_array(field.value)? {
            push_paths(field.value, &format!("{path}."), paths, depth + 1)?;
        } else {
            paths.push(path);
        }
    }
    Ok(())
}

fn is_for_array(diff: &[u8]) -> Result<bool> {
    Ok(raw::elements(diff).next().transpose()?.is_some_and(|first| first.name == b"a"))
}

#[inline]
fn for_each_change<'a>(diff: &'a [u8], mut visit: impl FnMut(Section, Element<'a>)) -> Result<()> {
    for part in raw::elements(diff) {
        let part = part?;
        let section = match part.name {
            b"d" => Section::Delete,
            b"u" => Section::Update,
            b"i" => Section::Insert,
            b"b" => Section::Binary,
            [b's', name @ ..] => {
                visit(Section::Nested, Element { name, ..part });
                continue;
            }
            name => return Err(unknown_section(name)),
        };
        for field in raw::elements(part.value) {
            visit(section, field?);
        }
    }
    Ok(())
}

fn change_field(field: Element<'_>, change: &Change<'_>, out: &mut Vec<u8>, depth: usize) -> Result<()> {
    match change.section {
        Section::Delete | Section::Insert => {}
        Section::Update => raw::push_element(out, change.field.kind, field.name, change.field.value),
        Section::Binary => {
            raw::push_element(out, field.kind, field.name, &[]);
            splice(field, change.field.value, out)?;
        }
        Section::Nested => {
            let at = out.len();
            raw::push_element(out, field.kind, field.name, &[]);
            out[at] = descend(Some(field), change.field.value, out, depth)?;
        }
    }
    Ok(())
}

/// Appends the value that `diff` makes of `value`, and returns its type.
fn descend(value: Option<Element<'_>>, diff: &[u8], out: &mut Vec<u8>, depth: usize) -> Result<u8> {
    let is_for_array = is_for_array(diff)?;
    match value {
        Some(Element { kind: kind::ARRAY, value, .. }) if is_for_array => {
            apply_to_array(value, diff, out, depth + 1).map(|()| kind::ARRAY)
        }
        Some(Element { kind: kind::DOCUMENT, value, .. }) if !is_for_array => {
            apply_to_document(value, diff, out, depth + 1).map(|()| kind::DOCUMENT)
        }
        _ => Ok(kind::NULL),
    }
}

fn apply_to_array(array: &[u8], diff: &[u8], out: &mut Vec<u8>, depth: usize) -> Result<()> {
    check_limits(out, depth)?;
    let start = raw::open_document(out);
    let mut items = raw::elements(array);
    let mut written = 0;
    let mut length = None;
    for change in raw::elements(diff).skip(1) {
        let change = change?;
        let (is_nested, index) = match change.name {
            b"l" => {
                let wanted = change.as_integer().and_then(|length| usize::try_from(length).ok());
                length = Some(
                    wanted.filter(|&length| length < raw::DOCUMENT_BYTES_MAX / 3).ok_or_else(too_large)?,
                );
                continue;
            }
            [b'u', digits @ ..] => (false, parse_index(digits)),
            [b's', digits @ ..] => (true, parse_index(digits)),
            name => return Err(unknown_section(name)),
        };
        let index = index.filter(|&index| index >= written).ok_or_else(|| unknown_section(change.name))?;
        if length.is_some_and(|length| index >= length) {
            break;
        }
        copy_items(&mut items, written..index, out)?;
        let item = items.next().transpose()?;
        let at = out.len();
        push_item_head(out, change.kind, index);
        if is_nested {
            out[at] = descend(item, change.value, out, depth)?;
        } else {
            out.extend_from_slice(change.value);
        }
        written = index + 1;
    }
    match length {
        Some(length) => copy_items(&mut items, written..length, out)?,
        None => {
            for (index, item) in (written..).zip(items) {
                let item = item?;
                push_item_head(out, item.kind, index);
                out.extend_from_slice(item.value);
            }
        }
    }
    raw::close_document(out, start);
    Ok(())
}

/// Fills the positions in `range` with the next items, and with null past the last.
fn copy_items(items: &mut raw::Elements<'_>, range: std::ops::Range<usize>, out: &mut Vec<u8>) -> Result<()> {
    for index in range {
        // Padding follows the nested changes, so the check before them does not bound it.
        check_limits(out, 0)?;
        let item = items.next().transpose()?;
        push_item_head(out, item.map_or(kind::NULL, |item| item.kind), index);
        out.extend_from_slice(item.map_or(&[], |item| item.value));
    }
    Ok(())
}

/// Appends a binary value that is cut at an offset and continued with new bytes.
fn splice(field: Element<'_>, change: &[u8], out: &mut Vec<u8>) -> Result<()> {
    /// A binary value's length and subtype.
    const HEAD_BYTES: usize = 5;
    let offset = raw::field(change, "o")?.and_then(|offset| usize::try_from(offset.as_integer()?).ok());
    let tail = raw::field(change, "d")?.filter(|tail| tail.kind == kind::BINARY);
    let (Some(offset), Some(tail)) = (offset, tail) else {
        return Err(Error::damaged("a binary diff lacks its offset or its bytes"));
    };
    let tail = &tail.value[HEAD_BYTES..];
    if field.kind != kind::BINARY || field.value.len() - HEAD_BYTES < offset {
        out.extend_from_slice(field.value);
        return Ok(());
    }
    out.extend_from_slice(&((offset + tail.len()) as u32).to_le_bytes());
    out.extend_from_slice(&field.value[HEAD_BYTES - 1..HEAD_BYTES + offset]);
    out.extend_from_slice(tail);
    Ok(())
}

fn unknown_section(name: &[u8]) -> Error {
    unknown(format_args!("a diff with the section {:?}", String::from_utf8_lossy(name)))
}
