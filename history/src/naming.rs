//! The names that collections get, checked before anything is written under them.

use std::collections::HashMap;

use tidemark_model::{CollectionSpec, Error, Namespace, Purpose, Renames, Result, text};

use crate::{encrypted, views};

const DATABASE_BYTES_MAX: usize = 63;
const NAMESPACE_BYTES_MAX: usize = 255;

/// `specs` under their new names, in the same order. A view follows the collections that it reads,
/// if they end up in its database. Any that do not are added to `omissions`.
pub fn rename<'a>(
    specs: impl IntoIterator<Item = &'a CollectionSpec>,
    renames: &Renames,
    omissions: &mut Vec<String>,
) -> Result<Vec<CollectionSpec>> {
    let specs: Vec<&CollectionSpec> = specs.into_iter().collect();
    renames.require_matches(specs.iter().map(|spec| &spec.namespace))?;
    rename_each(specs, renames, omissions)
}

/// As [`rename`], where a rule may match nothing.
pub fn rename_each<'a>(
    specs: impl IntoIterator<Item = &'a CollectionSpec>,
    renames: &Renames,
    omissions: &mut Vec<String>,
) -> Result<Vec<CollectionSpec>> {
    let specs: Vec<&CollectionSpec> = specs.into_iter().collect();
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
        let old_database = spec.namespace.database();
        let view = renamed.namespace.clone();
        if spec.is_view() {
            renamed.options = views::rename_sources(&spec.options, &mut |name| {
                let old = Namespace::new(old_database, name);
                let new = new_names.get(&old);
                if new.unwrap_or(&old).database() == view.database() {
                    return new.map(|new| new.collection().to_owned());
                }
                let words = format!("what the view {view} reads from {old}: that collection does not come into the view's database");
                if !omissions.contains(&words) {
                    omissions.push(words);
                }
                None
            })?;
        } else if encrypted::is_encrypted(spec) && renamed.namespace != spec.namespace {
            renamed.options = encrypted::follow_rename(&renamed)?;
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

/// A search index, as reports name it.
pub fn search_index(index: &bson::RawDocument, collection: &Namespace) -> String {
    format!("the search index {} of {}", index.get_str("name").unwrap_or("default"), collection.logical())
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
            .with_hint(format!(
                "choose another name with --rename {}",
                text::shell_word(&format!("{}.*=NAME.*", text::literal_pattern(database)))
            )));
        }
    }
    Ok(())
}
