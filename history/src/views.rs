//! The collections that a view reads: the one that it is on, and those that its pipeline joins.

use std::collections::{HashMap, HashSet};

use bson::RawDocumentBuf;
use tidemark_model::raw::{self, Element, kind};
use tidemark_model::{CollectionSpec, Namespace, Result};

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

/// Why a server would not hold `views` together, of which some are `new`.
pub fn conflict(
    views: &HashMap<Namespace, &CollectionSpec>,
    new: &HashSet<&Namespace>,
) -> Result<Option<String>> {
    let mut reads: HashMap<&Namespace, Vec<&Namespace>> = HashMap::new();
    for (name, view) in views {
        rename_sources(&view.options, &mut |source| {
            let source = views.get_key_value(&Namespace::new(name.database(), source));
            reads.entry(name).or_default().extend(source.map(|(source, _)| source));
            None
        })?;
    }
    let collation = |name: &Namespace| {
        views[name].option("collation").map(|option| raw::without(option.value, &["version"]).ok())
    };
    for (&name, sources) in &reads {
        let clashes = |source: &&&Namespace| {
            new.contains(name) != new.contains(**source) && collation(name) != collation(source)
        };
        if let Some(source) = sources.iter().find(clashes) {
            return Ok(Some(format!(
                "the view {name} reads the view {source}, and their collations would differ"
            )));
        }
        let mut seen = HashSet::new();
        let mut waiting = sources.clone();
        while let Some(next) = waiting.pop() {
            if next == name {
                return Ok(Some(format!(
                    "the view {name} would read itself, through the views that the target has"
                )));
            }
            waiting.extend(reads.get(next).filter(|_| seen.insert(next)).into_iter().flatten());
        }
    }
    Ok(None)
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
