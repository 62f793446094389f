//! Queryable Encryption: a collection is of use only with its state collections and its keys.
//!
//! Selections and renames already take the state collections along with their owner.

use bson::RawDocumentBuf;
use tidemark_model::raw::{self, Element};
use tidemark_model::{CollectionSpec, Namespace, Result};

use crate::state::State;

const OPTION: &str = "encryptedFields";

pub fn is_encrypted(spec: &CollectionSpec) -> bool {
    spec.option(OPTION).is_some()
}

/// The options of the encrypted collection `renamed`, with its state collections named after it.
pub(crate) fn follow_rename(renamed: &CollectionSpec) -> Result<RawDocumentBuf> {
    let mut fields = RawDocumentBuf::new();
    for field in renamed.options.get_document(OPTION)? {
        let (name, value) = field?;
        match name.as_str().strip_suffix("Collection") {
            Some(part) => fields.append(name, format!("enxcol_.{}.{part}", renamed.namespace.collection())),
            None => fields.append(name, value),
        }
    }
    let replace = |option| match option {
        Element { name: b"encryptedFields", .. } => Element { value: fields.as_bytes(), ..option },
        other => other,
    };
    raw::document_of(raw::elements(renamed.options.as_bytes()).map(|option| option.map(replace)))
}

/// A message for each encrypted collection whose state collection is missing from `state`.
pub fn missing_state(state: &State) -> Vec<String> {
    let specs = || state.collections().iter().map(|collection| &collection.spec);
    let missing = specs().filter(|spec| is_encrypted(spec)).filter_map(|CollectionSpec { namespace, .. }| {
        let name = Namespace::new(namespace.database(), format!("enxcol_.{}.esc", namespace.collection()));
        let words = format!("the state collection {name}: the backup lacks it, so queries on the encrypted fields of {namespace} find nothing");
        specs().all(|spec| spec.namespace != name).then_some(words)
    });
    missing.collect()
}

/// Where the keys of the encrypted collections are. Only clients know the key vault's name, so it is
/// recognised by its usual name or index. The flag says whether the keys are included.
pub fn key_vault(state: &State) -> Option<(String, bool)> {
    let specs = || state.collections().iter().map(|collection| &collection.spec);
    let owners: Vec<_> =
        specs().filter(|spec| is_encrypted(spec)).map(|spec| spec.namespace.to_string()).collect();
    if owners.is_empty() {
        return None;
    }
    let is_vault = |spec: &&CollectionSpec| {
        let name = spec.namespace.collection().to_ascii_lowercase();
        let has_key_names =
            |index: &RawDocumentBuf| matches!(raw::path(index.as_bytes(), "key.keyAltNames"), Ok(Some(_)));
        name.contains("keyvault") || name == "datakeys" || spec.indexes.iter().any(has_key_names)
    };
    let saved = state.manifest().sets.iter().flat_map(|set| &set.collections).map(|copy| &copy.spec);
    let vault = specs().find(is_vault).or_else(|| saved.into_iter().find(is_vault));
    let owners = owners.join(", ");
    Some(match vault.map(|vault| &vault.namespace) {
        Some(vault) if specs().any(|spec| spec.namespace == *vault) => (
            format!("{owners} can be read only with the keys in the key vault {vault}, and their master key"),
            true,
        ),
        Some(vault) => (format!("the keys of {owners}: the key vault {vault} is not selected"), false),
        None => (format!("the keys of {owners}: no key vault was recognized in the backup"), false),
    })
}
