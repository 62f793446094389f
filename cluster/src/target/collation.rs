//! A server built with another ICU library refuses every collation that names the source's version.

use bson::RawDocumentBuf;
use tidemark_model::Result;
use tidemark_model::raw::{self, Element, kind};

pub const INCOMPATIBLE_VERSION: i32 = 161;

/// A `create` or `createIndexes` command that leaves the version of each collation to the server.
pub fn without_versions(command: &[u8]) -> Result<RawDocumentBuf> {
    replace_values(command, |field| match (field.kind, field.name) {
        (kind::ARRAY, b"indexes") => {
            replace_values(field.value, |index| without_own(index.value).map(Some)).map(Some)
        }
        _ => without_version(field),
    })
}

fn without_own(index: &[u8]) -> Result<RawDocumentBuf> {
    replace_values(index, without_version)
}

fn without_version(field: Element<'_>) -> Result<Option<RawDocumentBuf>> {
    let is_collation = field.kind == kind::DOCUMENT && field.name == b"collation";
    is_collation.then(|| raw::without(field.value, &["version"])).transpose()
}

fn replace_values(
    document: &[u8],
    new: impl Fn(Element<'_>) -> Result<Option<RawDocumentBuf>>,
) -> Result<RawDocumentBuf> {
    let fields: Vec<_> = raw::elements(document)
        .map(|field| field.and_then(|field| Ok((field, new(field)?))))
        .collect::<Result<_>>()?;
    raw::document_of(fields.iter().map(|(field, new)| {
        Ok(Element { value: new.as_ref().map_or(field.value, |new| new.as_bytes()), ..*field })
    }))
}
