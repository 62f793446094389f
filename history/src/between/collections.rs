//! Pairs the collections of two states, and decides how much of each must be read.

use std::collections::HashMap;

use bson::RawDocumentBuf;
use tidemark_model::raw::{self, Element, kind};
use tidemark_model::{Namespace, Purpose, Result};

use crate::state::{State, StateCollection};

/// A collection or view at both ends. The ends are paired by UUID, and those left over by name.
#[derive(Clone, Debug)]
pub struct ChangedCollection {
    /// `None` if it was created.
    pub before: Option<End>,
    /// `None` if it was dropped.
    pub after: Option<End>,
    /// Another collection took its place, as after a drop and a create, `$out` or resharding.
    pub is_replaced: bool,
    /// False if its documents are known to be the same.
    pub may_differ: bool,
    pub(super) method: Method,
    is_redefined: bool,
    namespace: Namespace,
}

/// A collection or view at one end.
#[derive(Clone, Debug)]
pub struct End {
    /// Its position among the collections of that end's state.
    pub index: usize,
    pub collection: StateCollection,
}

/// Which documents are compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    Nothing,
    /// Those that the oplog between the ends names.
    Written,
    Whole,
}

impl ChangedCollection {
    /// Its stored name after the changes, or before them if it was dropped.
    pub fn namespace(&self) -> &Namespace {
        self.after.as_ref().map_or(&self.namespace, |end| &end.collection.spec.namespace)
    }

    pub fn is_created(&self) -> bool {
        self.before.is_none()
    }

    pub fn is_dropped(&self) -> bool {
        self.after.is_none()
    }

    pub fn is_renamed(&self) -> bool {
        self.before.as_ref().is_some_and(|end| end.collection.spec.namespace != *self.namespace())
    }

    /// Whether it exists at both ends, with other options, indexes or shard key.
    pub fn is_redefined(&self) -> bool {
        self.is_redefined
    }
}

impl End {
    /// `{options, indexes: {NAME: …}, shardKey, unique}`, in an order that does not depend on where it was read.
    pub fn definition(&self) -> Result<RawDocumentBuf> {
        let StateCollection { spec, sharding, .. } = &self.collection;
        let options = sorted(raw::elements(spec.options.as_bytes()).collect::<Result<_>>()?)?;
        let mut indexes = Vec::new();
        for index in &spec.indexes {
            let fields = raw::without(index.as_bytes(), &["name", "ns"])?;
            let fields = sorted(raw::elements(fields.as_bytes()).collect::<Result<_>>()?)?;
            indexes.push((index.get_str("name").unwrap_or_default(), fields));
        }
        let indexes = sorted(indexes.iter().map(|(name, fields)| named(name, fields)).collect())?;
        let mut parts = vec![named("options", &options), named("indexes", &indexes)];
        if let Some(sharding) = sharding {
            parts.push(named("shardKey", &sharding.key));
            parts.extend(sharding.unique.then_some(Element {
                kind: kind::BOOLEAN,
                name: b"unique",
                value: &[1],
            }));
        }
        raw::document_of(parts.into_iter().map(Ok))
    }
}

fn named<'a>(name: &'a str, document: &'a RawDocumentBuf) -> Element<'a> {
    Element { kind: kind::DOCUMENT, name: name.as_bytes(), value: document.as_bytes() }
}

fn sorted(mut fields: Vec<Element<'_>>) -> Result<RawDocumentBuf> {
    fields.sort_by_key(|field| field.name);
    raw::document_of(fields.into_iter().map(Ok))
}

/// The collections that changed from `earlier` to `later`. If `is_continued`, `later` is of the same backup
/// and knows what was written since.
pub(super) fn changed(earlier: &State, later: &State, is_continued: bool) -> Result<Vec<ChangedCollection>> {
    let mut all = Vec::new();
    for (old, new) in pairs(earlier, later) {
        let end = |state: &State, index: usize| End { index, collection: state.collections()[index].clone() };
        let before = old.map(|index| end(earlier, index));
        let after = new.map(|index| end(later, index));
        let Some(StateCollection { spec, .. }) =
            before.as_ref().or(after.as_ref()).map(|end| &end.collection)
        else {
            continue;
        };
        let mut changed = ChangedCollection {
            namespace: spec.namespace.clone(),
            before: None,
            after: None,
            is_replaced: false,
            may_differ: true,
            method: Method::Whole,
            is_redefined: false,
        };
        if let (Some(old), Some(new)) = (&before, &after) {
            changed.is_redefined = old.definition()? != new.definition()?;
            if is_continued && goes_on(earlier, old.index, later, new.index) {
                let is_written = !later.written_after_mark(new.index).places.is_empty();
                changed.method = if is_written { Method::Written } else { Method::Nothing };
            } else {
                changed.is_replaced = is_continued || old.collection.spec.id != new.collection.spec.id;
            }
        }
        if before.iter().chain(&after).all(|end| end.collection.spec.is_view()) {
            changed.method = Method::Nothing;
            changed.is_replaced = false;
        }
        changed.may_differ = changed.method != Method::Nothing;
        changed.before = before;
        changed.after = after;
        let is_same = changed.before.is_some() && changed.after.is_some() && !changed.is_renamed();
        if !is_same || changed.may_differ || changed.is_redefined {
            all.push(changed);
        }
    }
    Ok(all)
}

/// Positions among the collections of each state.
fn pairs(earlier: &State, later: &State) -> Vec<(Option<usize>, Option<usize>)> {
    // A collection that one backup left out must not be reported as created or dropped.
    let compared = |state: &State| -> Vec<usize> {
        let is_compared = |&index: &usize| {
            let spec = &state.collections()[index].spec;
            spec.purpose() == Purpose::Data
                && [earlier, later].iter().all(|end| end.sets().holds(&spec.namespace))
        };
        (0..state.collections().len()).filter(is_compared).collect()
    };
    let old_spec = |index: usize| &earlier.collections()[index].spec;
    let new_spec = |index: usize| &later.collections()[index].spec;
    let mut by_id = HashMap::new();
    let mut by_name = HashMap::new();
    for old in compared(earlier) {
        by_id.extend(old_spec(old).id.map(|id| (id, old)));
        by_name.insert(&old_spec(old).namespace, old);
    }
    let mut pairs = Vec::new();
    let mut unpaired = Vec::new();
    for new in compared(later) {
        match new_spec(new).id.and_then(|id| by_id.remove(&id)) {
            Some(old) => pairs.push((by_name.remove(&old_spec(old).namespace), Some(new))),
            None => unpaired.push(new),
        }
    }
    pairs.extend(unpaired.into_iter().map(|new| (by_name.remove(&new_spec(new).namespace), Some(new))));
    pairs.extend(by_name.into_values().map(|old| (Some(old), None)));
    pairs
}

/// Whether each replica set's part of the collection survives, so that a document with no write
/// since is unchanged.
fn goes_on(earlier: &State, old: usize, later: &State, new: usize) -> bool {
    let old_sets = earlier.sets();
    let new_sets = later.sets();
    let id = earlier.collections()[old].spec.id;
    let is_one = id == later.collections()[new].spec.id;
    earlier.places(old).all(|place| {
        let part = old_sets.collection(place);
        let continues = |other: &tidemark_oplog::FoldedCollection| {
            !other.began_after_mark
                && other.copy == part.copy
                && (part.copy.is_some() || other.spec.id == part.spec.id)
        };
        match later.places(new).find(|other| other.set == place.set) {
            Some(other) => continues(new_sets.collection(other)),
            // The shard has given all its chunks away.
            None => is_one && new_sets.folded[place.set].collections.iter().any(continues),
        }
    }) && (is_one || id.is_none())
}
