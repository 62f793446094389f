//! Applies the `o` of an update entry to a document, byte for byte as the server does.

mod diff;
mod modifiers;

use tidemark_model::raw;
use tidemark_model::{Error, Result};

use crate::entry::{lacks, unknown};

/// A diff over a newer version of its document can pass through sizes that no server would store.
const INTERMEDIATE_BYTES_MAX: usize = 4 * raw::DOCUMENT_BYTES_MAX;

/// Appends to `out` what `update` makes of `document`. The update is a `$v: 2` diff, the `$set`
/// and `$unset` of older servers, or a replacement that leaves out the `_id`.
pub fn apply_update(document: &[u8], update: &[u8], out: &mut Vec<u8>) -> Result<()> {
    match raw::field(update, "$v")?.map(|version| version.as_integer()) {
        Some(Some(2)) => {
            let diff = raw::field(update, "diff")?.and_then(|diff| diff.as_document());
            diff::apply_to_document(document, diff.ok_or_else(|| lacks("a diff"))?, out, 0)
        }
        Some(Some(1)) => modifiers::apply(document, update, out),
        Some(version) => Err(unknown(format_args!("an update of version {}", version.unwrap_or_default()))),
        None if raw::elements(update).flatten().any(|field| field.name.starts_with(b"$")) => {
            modifiers::apply(document, update, out)
        }
        None => {
            let start = raw::open_document(out);
            for field in raw::field(document, "_id").transpose().into_iter().chain(raw::elements(update)) {
                let field = field?;
                raw::push_element(out, field.kind, field.name, field.value);
            }
            raw::close_document(out, start);
            Ok(())
        }
    }
}

/// The dotted paths that an update writes, or `None` if it replaces the document. A diff's
/// paths end at arrays.
pub fn updated_paths(update: &[u8]) -> Result<Option<Vec<String>>> {
    let is_replacement = raw::field(update, "_id")?.is_some()
        || !raw::elements(update).flatten().any(|field| field.name.starts_with(b"$"));
    if is_replacement {
        return Ok(None);
    }
    let mut paths = Vec::new();
    for part in raw::elements(update) {
        let part = part?;
        match part.name {
            b"diff" => diff::push_paths(part.value, "", &mut paths, 0)?,
            b"$set" | b"$unset" => {
                for field in raw::elements(part.value) {
                    paths.push(String::from_utf8_lossy(field?.name).into_owned());
                }
            }
            _ => {}
        }
    }
    Ok(Some(paths))
}

#[inline]
fn check_limits(out: &[u8], depth: usize) -> Result<()> {
    if depth > raw::NESTING_MAX {
        return Err(Error::damaged(format!("an update is nested over {} deep", raw::NESTING_MAX)));
    }
    if out.len() > INTERMEDIATE_BYTES_MAX {
        return Err(too_large());
    }
    Ok(())
}

#[cold]
fn too_large() -> Error {
    Error::damaged("an update makes a document larger than any server holds")
}

/// Reads an array index. Each item takes at least three bytes, so a larger one cannot be meant.
fn parse_index(digits: &[u8]) -> Option<usize> {
    let index =
        std::str::from_utf8(digits).ok().filter(|_| digits.iter().all(u8::is_ascii_digit))?.parse().ok();
    index.filter(|&index| index < raw::DOCUMENT_BYTES_MAX / 3)
}

/// Starts an array's item; its value follows.
#[inline]
fn push_item_head(out: &mut Vec<u8>, kind: u8, index: usize) {
    out.push(kind);
    let start = out.len();
    let mut rest = index;
    loop {
        out.push(b'0' + (rest % 10) as u8);
        rest /= 10;
        if rest == 0 {
            break;
        }
    }
    out[start..].reverse();
    out.push(0);
}
