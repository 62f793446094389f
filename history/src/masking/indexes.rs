//! What a collection's definition allows a mask to do.

use bson::RawDocumentBuf;
use tidemark_model::raw::{self, Element, kind};
use tidemark_model::{CollectionSpec, Error, Result};

use super::parse::{Mask, Path, Rule, split_path};

/// Refuses a mask after which the documents could break an index. Returns whether values that differ
/// must still differ.
pub(super) fn check(mask: &Mask, spec: &CollectionSpec) -> Result<bool> {
    let name = spec.namespace.logical();
    let refuse = |why: String, hint: &str| {
        Err(Error::refused(format!("{mask} cannot be applied to {name}: {why}"))
            .with_hint(format!("{hint}leave the collection out with --exclude {}", name.as_argument())))
    };
    if spec.is_time_series() {
        return refuse("a mask cannot look into the buckets of a time series".into(), "");
    }
    let encrypted = raw::path(spec.options.as_bytes(), "encryptedFields.fields")?;
    let encrypted = fields(encrypted).filter_map(|field| raw::field(field.value, "path").ok()??.as_str());
    if encrypted.into_iter().any(|path| mask.overlaps(&split_path(path))) {
        return refuse("the field is encrypted".into(), "drop the mask, or ");
    }
    let is_pseudonym = mask.rule == Rule::Pseudonym;
    let mut is_unique = mask.path[0] == "_id";
    if is_unique && !is_pseudonym {
        return refuse("every document needs an _id of its own".into(), "use the rule pseudonym, or ");
    }
    for index in &spec.indexes {
        let option = |name: &str| raw::field(index.as_bytes(), name).ok().flatten();
        let is_set = |name: &str| option(name).is_some_and(|option| option.is_true());
        let index_name = option("name").and_then(|name| name.as_str()).unwrap_or_default();
        let masked_keys: Vec<_> = fields(option("key")).filter(|key| mask.overlaps(&path_of(key))).collect();
        let is_geographic = |key: &Element<'_>| matches!(key.as_str(), Some("2d" | "2dsphere"));
        if is_pseudonym && masked_keys.iter().any(is_geographic) {
            return refuse(
                format!("its index {index_name} needs real coordinates"),
                "use the rule remove, or ",
            );
        }
        if !(is_set("unique") || is_set("prepareUnique")) || leaves_index(mask, index) {
            continue;
        }
        if !masked_keys.is_empty() && !is_pseudonym {
            let why = format!("the documents would clash in its unique index {index_name}");
            return refuse(why, "use the rule pseudonym, or ");
        }
        if changes_members(mask, option("partialFilterExpression")) {
            return refuse(format!("it changes which documents its unique index {index_name} covers"), "");
        }
        is_unique |= !masked_keys.is_empty();
    }
    Ok(is_unique)
}

/// The fields of a key pattern, such as a shard key.
pub(super) fn paths_of(key: &RawDocumentBuf) -> impl Iterator<Item = Path> {
    raw::elements(key.as_bytes()).flatten().map(|part| path_of(&part))
}

fn fields<'a>(holder: Option<Element<'a>>) -> impl Iterator<Item = Element<'a>> {
    raw::elements(holder.and_then(|holder| holder.as_document()).unwrap_or_default()).flatten()
}

fn path_of(field: &Element<'_>) -> Path {
    split_path(&String::from_utf8_lossy(field.name))
}

/// Whether no masked document is in the index at all.
fn leaves_index(mask: &Mask, index: &RawDocumentBuf) -> bool {
    let option = |name: &str| raw::field(index.as_bytes(), name).ok().flatten();
    let is_sparse = option("sparse").is_some_and(|sparse| sparse.is_true());
    (is_sparse && fields(option("key")).all(|key| mask.removes(&path_of(&key))))
        || fields(option("partialFilterExpression"))
            .any(|test| mask.removes(&path_of(&test)) && tests_only_type(test))
}

fn tests_only_type(test: Element<'_>) -> bool {
    test.kind == kind::DOCUMENT
        && fields(Some(test)).next().is_some()
        && fields(Some(test)).all(|operator| matches!(operator.name, b"$exists" | b"$type"))
}

/// Whether `mask` can change which documents a partial index's `filter` matches. The recursion is safe, since
/// a server has limited the depth of `filter`.
fn changes_members(mask: &Mask, filter: Option<Element<'_>>) -> bool {
    fields(filter).any(|test| match test.name {
        b"$and" | b"$or" => fields(Some(test)).any(|branch| changes_members(mask, Some(branch))),
        _ => mask.overlaps(&path_of(&test)) && !(mask.rule == Rule::Pseudonym && tests_only_type(test)),
    })
}
