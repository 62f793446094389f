//! Collections that were dropped, renamed or replaced during a copy that has no oplog to say so.

use std::collections::{BTreeSet, HashMap, HashSet};

use tidemark_cluster::{Connection, catalog};
use tidemark_model::{CollectionId, CollectionSpec, Error, Namespace, Purpose, Result, Selection};

use super::checkpoint::{Checkpoint, Copying};

/// The copies that cannot be trusted, and what has taken their place.
#[derive(Default)]
pub(super) struct Replaced {
    spoiled: Vec<CollectionSpec>,
    /// The collections that now have the name or the UUID of an untrusted copy.
    successors: Vec<CollectionSpec>,
    unfinished_indexes: Vec<String>,
}

impl Replaced {
    /// The collections of `copy` whose scan may have been cut short. Where reads go by name, that is all of
    /// them, since neither a drop nor a replacement causes an error.
    pub fn suspects(connection: &Connection, copy: &Checkpoint) -> Vec<CollectionSpec> {
        let suspects = copy.collections.iter().filter(|copy| copy.is_dropped || connection.reads_by_name());
        suspects.map(|copy| copy.spec.clone()).collect()
    }

    pub async fn find(
        connection: &Connection,
        suspects: &[CollectionSpec],
        selection: &Selection,
    ) -> Result<Self> {
        let databases: BTreeSet<_> =
            suspects.iter().map(|spec| spec.namespace.database().to_owned()).collect();
        let mut now = catalog::collections(connection, &Vec::from_iter(databases)).await?;
        // An upgrade keeps the UUID of a time series, and leaves nothing under the name of its buckets.
        let identity = |spec: &CollectionSpec| (spec.id, spec.is_viewless());
        let ids: HashMap<_, _> = now.iter().map(|spec| (&spec.namespace, identity(spec))).collect();
        let spoiled: Vec<_> = suspects
            .iter()
            .filter(|spec| ids.get(&spec.namespace) != Some(&identity(spec)))
            .cloned()
            .collect();
        let old = Identities::of(&spoiled);
        now.retain(|spec| {
            old.include(spec)
                && matches!(spec.purpose(), Purpose::Data | Purpose::Auth)
                && selection.contains(&spec.namespace)
        });
        let unfinished_indexes = catalog::add_indexes(connection, &mut now).await?;
        Ok(Self { spoiled, successors: now, unfinished_indexes })
    }

    /// Fails if any was replaced, since a snapshot cannot include a collection that was created later.
    pub fn require_none(&self) -> Result<()> {
        self.spoiled.first().map_or(Ok(()), |CollectionSpec { namespace, .. }| {
            Err(Error::failed(format!("{namespace} was dropped or replaced during the snapshot read"))
                .with_hint("take a new backup"))
        })
    }

    /// Replaces the untrusted copies with their successors, and returns their names.
    pub fn apply(self, copy: &mut Checkpoint) -> Vec<Namespace> {
        let Self { spoiled, successors, unfinished_indexes } = self;
        let (old, new) = (Identities::of(&spoiled), Identities::of(&successors));
        copy.collections.retain(|copy| !old.include(&copy.spec) && !new.include(&copy.spec));
        let dropped = spoiled.iter().filter(|old| !new.include(old));
        copy.omissions.extend(
            dropped.map(|old| format!("{}, which was dropped during the copy", old.namespace.logical())),
        );
        copy.omissions
            .extend(unfinished_indexes.iter().map(|name| format!("the index {name}, still being built")));
        let names = successors.iter().map(|spec| spec.namespace.logical()).collect();
        copy.collections.extend(successors.into_iter().map(Copying::new));
        copy.collections.sort_by(|a, b| a.spec.namespace.cmp(&b.spec.namespace));
        names
    }
}

/// The names and the UUIDs of some collections.
struct Identities {
    names: HashSet<Namespace>,
    ids: HashSet<CollectionId>,
}

impl Identities {
    fn of(specs: &[CollectionSpec]) -> Self {
        Self {
            names: specs.iter().map(|spec| spec.namespace.logical()).collect(),
            ids: specs.iter().filter_map(|spec| spec.id).collect(),
        }
    }

    fn include(&self, spec: &CollectionSpec) -> bool {
        self.names.contains(&spec.namespace.logical()) || spec.id.is_some_and(|id| self.ids.contains(&id))
    }
}
