//! The names that collections get, checked before anything is written under them.

use std::collections::HashMap;

use bson::rawdoc;
use tidemark_model::{CollectionSpec, Error, Namespace, Purpose, Renames, Result, raw};

const DATABASE_BYTES_MAX: usize = 63;
const NAMESPACE_BYTES_MAX: usize = 255;

/// `specs` under their new names, in the same order. A view follows the collection that it is on,
/// if both end up in one database.
pub fn rename<'a>(
    specs: impl IntoIterator<Item = &'a CollectionSpec>,
    renames: &Renames,
) -> Result<Vec<CollectionSpec>> {
    let specs: Vec<&CollectionSpec> = specs.into_iter().collect();
    renames.require_matches(specs.iter().map(|spec| &spec.namespace))?;
    let (mut new_names, mut old_names) = (HashMap::new(), HashMap::new());
    for CollectionSpec { namespace, .. } in &specs {
        let renamed = renames.apply(namespace);
        if renamed != *namespace {
            check_name(namespace, &renamed)?;
        }
        if let Some(other) = old_names.insert(renamed.logical(), namespace.logical()) {
            return Err(Error::refused(format!(
                "both {other} and {} would be named {}",
                namespace.logical(),
                renamed.logical()
            ))
            .with_hint("give one of them another name with --rename, or leave it out with --exclude"));
        }
        new_names.insert(namespace.logical(), renamed.logical());
    }
    let renamed = specs.into_iter().map(|spec| {
        let mut renamed = CollectionSpec { namespace: renames.apply(&spec.namespace), ..spec.clone() };
        let base = spec.option("viewOn").and_then(|name| name.as_str());
        let base = base.and_then(|name| new_names.get(&Namespace::new(spec.namespace.database(), name)));
        if let Some(base) = base.filter(|base| base.database() == renamed.namespace.database()) {
            let (head, rest) = (
                rawdoc! { "viewOn": base.collection() },
                raw::without(spec.options.as_bytes(), &["viewOn"])?,
            );
            renamed.options =
                raw::document_of(raw::elements(head.as_bytes()).chain(raw::elements(rest.as_bytes())))?;
        }
        Ok(renamed)
    });
    renamed.collect()
}

fn check_name(old: &Namespace, new: &Namespace) -> Result<()> {
    let logical = new.logical();
    let (database, collection) = (logical.database(), logical.collection());
    let fault = if database.is_empty() || collection.is_empty() {
        "a part of it is empty".into()
    } else if database.contains(['/', '\\', '.', ' ', '"', '$', '\0']) {
        r#"a database's name cannot hold / \ . " $ or a space"#.into()
    } else if collection.contains(['$', '\0']) || collection.starts_with('.') {
        "a collection's name cannot hold $ or start with a dot".into()
    } else if database.len() > DATABASE_BYTES_MAX || new.to_string().len() > NAMESPACE_BYTES_MAX {
        format!("the limits are {DATABASE_BYTES_MAX} bytes for a database and {NAMESPACE_BYTES_MAX} in all")
    } else if logical.purpose() != Purpose::Data || new.is_buckets() != old.is_buckets() {
        "that name is reserved".into()
    } else {
        return Ok(());
    };
    Err(Error::refused(format!("{} cannot be renamed to {logical}: {fault}", old.logical())))
}

/// A server refuses a database whose name differs from another's only in case.
pub fn check_case<'a>(databases: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let mut seen = HashMap::new();
    for database in databases {
        if let Some(other) =
            seen.insert(database.to_ascii_lowercase(), database).filter(|&other| other != database)
        {
            return Err(Error::refused(format!(
                "the target cannot hold both the databases {other} and {database}, which differ only in case"
            ))
            .with_hint(format!("choose another name with --rename '{database}.*=NAME.*'")));
        }
    }
    Ok(())
}
