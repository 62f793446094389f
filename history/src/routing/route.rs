//! Which replica sets' copies make up each collection, and under what name.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use bson::RawDocumentBuf;
use tidemark_model::{
    CONFIG_SET, CollectionId, CollectionSpec, Error, Namespace, Purpose, Result, Selection, Sharding,
};

use super::table::Tracked;
use super::{Ownership, Routing};

/// A collection or view as one replica set held it, orphans included.
#[derive(Clone, Copy, Debug)]
pub struct Held<'a> {
    pub set: &'a str,
    pub spec: &'a CollectionSpec,
    pub documents: u64,
    pub bytes: u64,
}

/// A collection or view as a client of the cluster saw it.
#[derive(Clone, Debug)]
pub struct Routed {
    pub spec: CollectionSpec,
    pub sharding: Option<Sharding>,
    pub parts: Vec<Part>,
}

/// One shard's share of a collection.
#[derive(Clone, Debug)]
pub struct Part {
    /// A position in the list that was routed.
    pub held: usize,
    /// `None` where the shard owned every key, so that no document needs checking.
    pub ownership: Option<Arc<Ownership>>,
}

#[derive(Clone, Debug, Default)]
pub struct Routes {
    /// By name.
    pub collections: Vec<Routed>,
    /// What the shards disagreed on, and was left out.
    pub warnings: Vec<String>,
}

impl Routing {
    /// The selected collections, with the cluster's users and roles. `sets` names every saved set.
    pub fn route(&self, held: &[Held<'_>], sets: &[&str], selection: &Selection) -> Result<Routes> {
        let is_wanted = |name: &Namespace| name.purpose() == Purpose::Data && selection.contains(name);
        for (database, primary) in &self.primaries {
            if selection.touches_database(database) {
                require_saved(sets, primary, database)?;
            }
        }
        let copies = Copies::new(held);
        let mut routes = Routes::default();
        for (namespace, tracked) in self.tracked.iter().filter(|(name, _)| is_wanted(name)) {
            let layout = self.layout(namespace, tracked)?;
            for chunk in &layout.chunks {
                require_saved(sets, &chunk.shard, namespace)?;
            }
            let routed = copies.join(namespace, tracked, layout, &mut routes.warnings)?;
            routes.collections.extend(routed.filter(|routed| routed.spec.purpose() == Purpose::Data));
        }

        let tracked_ids: HashSet<_> = self.tracked.values().map(|tracked| tracked.id).collect();
        let mut strays = Vec::new();
        for (position, copy) in held.iter().enumerate() {
            let (namespace, purpose) = (&copy.spec.namespace, copy.spec.purpose());
            let is_tracked = self.tracked.contains_key(namespace)
                || copy.spec.id.is_some_and(|id| tracked_ids.contains(&id));
            let is_selected = purpose == Purpose::Data && selection.contains(namespace);
            if is_tracked || !(is_selected || purpose == Purpose::Auth) {
                continue;
            }
            if self.is_home(copy) {
                let parts = vec![Part { held: position, ownership: None }];
                routes.collections.push(Routed { spec: copy.spec.clone(), sharding: None, parts });
            } else if is_selected && copy.documents > 0 {
                strays.push(copy);
            }
        }
        routes.collections.sort_by(|a, b| a.spec.namespace.cmp(&b.spec.namespace));

        // `movePrimary` leaves a second copy for a moment. An only copy was written directly to the shard.
        for Held { set, spec, .. } in strays {
            if routes.collections.binary_search_by(|found| found.spec.namespace.cmp(&spec.namespace)).is_err()
            {
                routes.warnings.push(format!(
                    "{} is left out: it is on {set}, but the cluster does not route to it",
                    spec.namespace.logical()
                ));
            }
        }
        Ok(routes)
    }

    /// Whether mongos looks for an untracked collection on this copy's set.
    fn is_home(&self, copy: &Held<'_>) -> bool {
        match copy.spec.namespace.database() {
            "admin" => copy.set == CONFIG_SET,
            database => self.primaries.get(database).is_some_and(|primary| primary == copy.set),
        }
    }
}

fn require_saved(sets: &[&str], shard: &str, what: impl std::fmt::Display) -> Result<()> {
    if sets.contains(&shard) {
        return Ok(());
    }
    Err(Error::refused(format!(
        "at this point {what} is on the shard {shard}, which the backup does not hold"
    ))
    .with_hint("choose a point from before the shard was added, and take a new backup"))
}

struct Copies<'a> {
    held: &'a [Held<'a>],
    by_id: HashMap<(&'a str, CollectionId), usize>,
    by_name: HashMap<(&'a str, &'a Namespace), usize>,
}

impl<'a> Copies<'a> {
    fn new(held: &'a [Held<'a>]) -> Self {
        let (mut by_id, mut by_name) = (HashMap::new(), HashMap::new());
        for (position, copy) in held.iter().enumerate() {
            if let Some(id) = copy.spec.id {
                by_id.insert((copy.set, id), position);
                by_name.insert((copy.set, &copy.spec.namespace), position);
            }
        }
        Self { held, by_id, by_name }
    }

    /// Also matches by name: where a shard's UUID is not the config server's, mongos still
    /// serves its documents.
    fn find(&self, shard: &str, id: CollectionId, namespace: &Namespace) -> Option<usize> {
        self.by_id.get(&(shard, id)).or_else(|| self.by_name.get(&(shard, namespace))).copied()
    }

    /// `None` if no owner has the collection: a filtered backup left it out.
    fn join(
        &self,
        namespace: &Namespace,
        tracked: &Tracked,
        mut layout: Sharding,
        warnings: &mut Vec<String>,
    ) -> Result<Option<Routed>> {
        let mut chunk_counts = BTreeMap::<String, u64>::new();
        for chunk in &layout.chunks {
            *chunk_counts.entry(chunk.shard.clone()).or_default() += 1;
        }
        let mut parts = Vec::new();
        for (shard, count) in &chunk_counts {
            let Some(held) = self.find(shard, tracked.id, namespace) else { continue };
            let ownership = (chunk_counts.len() > 1).then(|| Ownership::new(&layout, shard)).transpose()?;
            parts.push(Part { held, ownership: ownership.map(Arc::new) });
            for chunk in layout.chunks.iter_mut().filter(|chunk| chunk.shard == *shard) {
                chunk.bytes = self.held[held].bytes / count;
            }
        }
        let owners: Vec<_> = parts.iter().map(|part| &self.held[part.held]).collect();
        let Some(first) = owners.first() else { return Ok(None) };
        let spec = CollectionSpec {
            namespace: namespace.clone(),
            id: Some(tracked.id),
            options: first.spec.options.clone(),
            indexes: common_indexes(namespace, &owners, warnings),
        };
        Ok(Some(Routed { spec, sharding: tracked.is_sharded.then_some(layout), parts }))
    }
}

/// The indexes that every owner has. One that a shard lacks may have failed there, on documents
/// that would fail a restore too.
fn common_indexes(
    namespace: &Namespace,
    owners: &[&Held<'_>],
    warnings: &mut Vec<String>,
) -> Vec<RawDocumentBuf> {
    let mut seen = HashSet::new();
    let mut common = Vec::new();
    for index in owners.iter().flat_map(|owner| &owner.spec.indexes) {
        let name = index.get_str("name").unwrap_or_default();
        if !seen.insert(name) {
            continue;
        }
        let is_same = |other: &RawDocumentBuf| other.get_str("name").unwrap_or_default() == name;
        match owners.iter().find(|owner| !owner.spec.indexes.iter().any(is_same)) {
            None => common.push(index.clone()),
            Some(owner) => warnings.push(format!(
                "the index {name} of {} is left out: the shard {} does not have it at this point",
                namespace.logical(),
                owner.set
            )),
        }
    }
    common
}
