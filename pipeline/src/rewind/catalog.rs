//! Decides for each collection that differs whether it is dropped, changed in place or loaded again.

use std::collections::HashSet;

use tidemark_cluster::target::{Alteration, Destination};
use tidemark_history::between::{Between, ChangedCollection, End};
use tidemark_history::encrypted;
use tidemark_model::{Definition, Namespace, Result};

use crate::apply::renames;
use crate::in_place::InPlace;

/// Once a validator has been changed, the server always lists two more options. A collection up to this size
/// is loaded again to remove them.
const SMALL_DOCUMENTS_MAX: u64 = 10_000;
const SMALL_BYTES_MAX: u64 = 16 << 20;
pub(super) const WRITES: [&str; 3] = ["insert", "update", "remove"];

/// The names are those that users know.
#[derive(Default)]
pub(super) struct Catalog {
    pub dropped: Vec<Namespace>,
    /// In an order in which each new name is free.
    pub renames: Vec<(Namespace, Namespace)>,
    pub kept: Vec<Kept>,
    pub reloaded: Vec<Namespace>,
}

/// A collection that is changed in place.
pub(super) struct Kept {
    /// Its position among the changed collections.
    pub index: usize,
    /// Its position in the state at the point.
    pub index_at_point: usize,
    pub destination: Destination,
    pub live: Definition,
    pub wanted: Definition,
}

impl Kept {
    pub fn alteration(&self) -> Result<Alteration> {
        Alteration::between(&self.live, &self.wanted, self.destination.shard_key.as_ref())
    }

    fn rename(&self) -> Option<(Namespace, Namespace)> {
        let from = self.live.namespace.logical();
        let to = self.wanted.namespace.logical();
        (from != to).then_some((from, to))
    }
}

impl Catalog {
    /// `between` leads from now to the point.
    pub fn new(between: &Between, place: &InPlace) -> Result<Self> {
        let mut catalog = Self::default();
        let name = |end: &End| end.collection.spec.namespace.logical();
        for (index, changed) in between.collections().iter().enumerate() {
            match keep(index, changed, place)? {
                Some(kept) => catalog.kept.push(kept),
                None => {
                    catalog.dropped.extend(changed.before.as_ref().map(name));
                    catalog.reloaded.extend(changed.after.as_ref().map(name));
                }
            }
        }
        catalog.order_renames();
        // The load drops these itself.
        let reloaded: HashSet<&Namespace> = catalog.reloaded.iter().collect();
        catalog.dropped.retain(|name| !reloaded.contains(name));
        Ok(catalog)
    }

    /// Collections that swapped their names are loaded again, since an interrupted rewind must leave none
    /// under a temporary name.
    fn order_renames(&mut self) {
        let mut waiting: Vec<_> = self.kept.iter().filter_map(Kept::rename).collect();
        self.renames = renames::take_in_order(&mut waiting);
        self.kept.retain(|kept| kept.rename().is_none_or(|rename| !waiting.contains(&rename)));
        self.reloaded.extend(waiting.into_iter().map(|(_, to)| to));
    }
}

/// `None` where a difference cannot be applied.
fn keep(index: usize, changed: &ChangedCollection, place: &InPlace) -> Result<Option<Kept>> {
    let (Some(now), Some(then)) = (&changed.before, &changed.after) else { return Ok(None) };
    let (live, wanted) = (&now.collection.spec, &then.collection.spec);
    let sharding =
        |end: &End| end.collection.sharding.as_ref().map(|sharding| (sharding.key.clone(), sharding.unique));
    let shard_key = sharding(now).map(|(key, _)| key);
    let is_special = [live, wanted].iter().any(|spec| {
        spec.is_view() || encrypted::is_encrypted(spec) || spec.namespace.encrypted_owner().is_some()
    });
    let cannot_rename = changed.is_renamed()
        && (live.is_time_series() || live.namespace.database() != wanted.namespace.database());
    let cannot_write = changed.may_differ
        && (live.is_capped()
            || (live.is_time_series()
                && (shard_key.is_some() || place.require(&WRITES, &live.namespace).is_err())));
    if is_special || cannot_rename || cannot_write || sharding(now) != sharding(then) {
        return Ok(None);
    }
    let is_small = shard_key.is_none()
        && then.collection.documents <= SMALL_DOCUMENTS_MAX
        && then.collection.bytes <= SMALL_BYTES_MAX;
    let live = Definition::new(live)?;
    let kept = Kept {
        index,
        index_at_point: then.index,
        destination: Destination::new(wanted, shard_key, live.validates()),
        live,
        wanted: Definition::new(wanted)?,
    };
    let alteration = kept.alteration()?;
    Ok((alteration.fixed_option.is_none() && !(alteration.lists_defaults && is_small)).then_some(kept))
}
