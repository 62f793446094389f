//! The collections that a view reads: the one that it is on, and those that its pipeline joins.

use bson::RawDocumentBuf;
use tidemark_model::Result;
use tidemark_model::raw::{self, Element, kind};

/// Gives the new name of a collection, or `None` to keep it.
type Rename<'a> = &'a mut dyn FnMut(&str) -> Option<String>;

/// Where a value stands in a view's options. Anything else is the user's data, whatever it is called.
#[derive(Clone, Copy)]
enum Place {
    Options,
    Pipeline,
    Stage,
    /// The arguments of `$lookup`, `$graphLookup` or `$unionWith`.
    Join,
    /// Pipelines by name, as in `$facet`.
    Pipelines,
    /// The arguments of `$rankFusion` or `$scoreFusion`, and their `input`.
    Fusion,
    Name,
}

/// A view's `options`, with each collection's name passed through `rename`.
pub fn rename_sources(options: &RawDocumentBuf, rename: Rename<'_>) -> Result<RawDocumentBuf> {
    let mut out = Vec::new();
    copy(options.as_bytes(), Place::Options, 0, rename, &mut out)?;
    Ok(RawDocumentBuf::from_bytes(out)?)
}

fn copy(document: &[u8], place: Place, depth: usize, rename: Rename<'_>, out: &mut Vec<u8>) -> Result<()> {
    let start = raw::open_document(out);
    for field in raw::elements(document) {
        let field = field?;
        match (place_of(field, place).filter(|_| depth < raw::NESTING_MAX), field.as_document()) {
            (Some(Place::Name), _) if let Some(name) = field.as_str().and_then(&mut *rename) => {
                let length = (name.len() as i32 + 1).to_le_bytes();
                raw::push_element(out, field.kind, field.name, &[&length, name.as_bytes(), b"\0"].concat());
            }
            (Some(inner), Some(value)) => {
                raw::push_element(out, field.kind, field.name, &[]);
                copy(value, inner, depth + 1, rename, out)?;
            }
            _ => raw::push_element(out, field.kind, field.name, field.value),
        }
    }
    raw::close_document(out, start);
    Ok(())
}

fn place_of(field: Element<'_>, within: Place) -> Option<Place> {
    Some(match (within, field.name) {
        (Place::Options, b"viewOn") | (Place::Join, b"from" | b"coll") => Place::Name,
        (Place::Options | Place::Join, b"pipeline") | (Place::Pipelines, _) => Place::Pipeline,
        (Place::Pipeline, _) => Place::Stage,
        (Place::Stage, b"$unionWith") if field.kind == kind::STRING => Place::Name,
        (Place::Stage, b"$lookup" | b"$graphLookup" | b"$unionWith") => Place::Join,
        (Place::Stage, b"$facet") | (Place::Fusion, b"pipelines") => Place::Pipelines,
        (Place::Stage, b"$rankFusion" | b"$scoreFusion") | (Place::Fusion, b"input") => Place::Fusion,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use bson::rawdoc;

    use super::*;

    #[test]
    fn every_join_is_renamed_and_no_data() {
        let view = |name: &str| {
            rawdoc! { "viewOn": name, "pipeline": [
                { "$match": { "from": "a", "$expr": { "$literal": { "$unionWith": "a" } } } },
                { "$lookup": { "from": name, "as": "a", "pipeline": [{ "$unionWith": name }, { "$unionWith": "other" }] } },
                { "$facet": { "from": [{ "$graphLookup": { "from": name } }, { "$unionWith": { "coll": name } }] } },
            ] }
        };
        let renamed = rename_sources(&view("a"), &mut |name| (name == "a").then(|| "longer".into()));
        assert_eq!(renamed.unwrap(), view("longer"));
    }
}
