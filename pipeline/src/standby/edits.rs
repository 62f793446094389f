//! What turns the target's collections and views at one point into those at the next.

use std::collections::{BTreeSet, HashMap, HashSet};

use bson::rawdoc;
use tidemark_cluster::target::{Alteration, Target};
use tidemark_history::encrypted;
use tidemark_history::masking::Rules;
use tidemark_model::{CollectionId, CollectionSpec, Definition, Error, Namespace, Result};

use super::catalog::{Changed, Kept};
use crate::apply::renames;

/// Numbers are positions in the new catalog.
#[derive(Default)]
pub(super) struct Edits {
    drops: BTreeSet<Namespace>,
    /// In an order in which each new name is free.
    renames: Vec<(Namespace, Namespace)>,
    creations: Vec<usize>,
    redefined: Vec<usize>,
    /// Loaded whole from the repository, once all else is done.
    pub reloads: BTreeSet<usize>,
}

#[derive(PartialEq, Eq, Hash)]
enum Identity<'a> {
    Collection(CollectionId),
    View(&'a Namespace),
}

fn identity(kept: &Kept) -> Identity<'_> {
    kept.source.id.map_or(Identity::View(&kept.source.namespace), Identity::Collection)
}

impl Edits {
    /// A round that `is_repeated` cannot know which renames were done, and loads those collections.
    pub fn between(
        old: &[Kept],
        new: &[Kept],
        changed: &Changed,
        rules: &Rules,
        is_repeated: bool,
    ) -> Result<Self> {
        let mut left: HashMap<_, _> = old.iter().map(|kept| (identity(kept), kept)).collect();
        let mut edits = Self::default();
        let mut waiting = Vec::new();
        for (position, now) in new.iter().enumerate() {
            let is_in = |ids: &HashSet<CollectionId>| now.source.id.is_some_and(|id| ids.contains(&id));
            let has_rules = rules.of(&now.source)?.is_some();
            let before = left.remove(&identity(now));
            if now.source.is_view() {
                if before.is_none_or(|before| before.target != now.target) {
                    edits.creations.push(position);
                }
                continue;
            }
            let Some(before) = before else {
                if is_in(&changed.new) && !is_in(&changed.unexplained) {
                    edits.creations.push(position);
                } else {
                    edits.reloads.insert(position);
                }
                continue;
            };
            let (from, to) = (&before.target.namespace, &now.target.namespace);
            let is_renamed = before.source.namespace != now.source.namespace;
            let is_plain =
                from.database() == to.database() && !to.is_buckets() && !encrypted::is_encrypted(&now.source);
            let has_other_rules = is_renamed && (has_rules || rules.of(&before.source)?.is_some());
            if is_in(&changed.unexplained) || has_other_rules || (from != to && (is_repeated || !is_plain)) {
                edits.drops.insert(from.clone());
                edits.reloads.insert(position);
                continue;
            }
            if from != to {
                waiting.push((from.clone(), to.clone()));
            }
            if before.target.options != now.target.options || before.target.indexes != now.target.indexes {
                edits.redefined.push(position);
            }
        }
        edits.drops.extend(left.into_values().map(|gone| gone.target.namespace.clone()));
        edits.drops.extend(edits.creations.iter().map(|&position| new[position].target.namespace.clone()));
        edits.renames = renames::take_in_order(&mut waiting);
        // Collections that trade names are loaded instead.
        for (from, to) in waiting {
            edits.drops.insert(from);
            edits.reloads.extend(new.iter().position(|kept| kept.target.namespace == to));
        }
        // A restore drops these itself, once it has read what replaces them.
        for &position in &edits.reloads {
            edits.drops.remove(&new[position].target.namespace);
        }
        // Do not drop a new collection's name while a collection that is to be renamed still has it.
        edits.drops.retain(|name| edits.renames.iter().all(|(from, _)| from != name));
        Ok(edits)
    }

    /// The names, as users know them, whose definitions the round may change.
    pub fn names(&self, new: &[Kept]) -> HashSet<Namespace> {
        let positions = self.creations.iter().chain(&self.redefined).chain(&self.reloads);
        let renamed = self.renames.iter().flat_map(|(from, to)| [from, to]);
        let changed = positions.map(|&position| &new[position].target.namespace);
        changed.chain(renamed).chain(&self.drops).map(Namespace::logical).collect()
    }

    /// Refuses to replace a collection that is not the standby's.
    pub async fn check_names_are_free(
        &self,
        target: &Target,
        old: &[Kept],
        new: &[Kept],
        database: Option<&str>,
    ) -> Result<()> {
        let mut names = self.names(new);
        for kept in old {
            names.remove(&kept.target.namespace.logical());
        }
        for name in names {
            let why = if database.is_some_and(|only| only != name.database()) {
                "is outside the database that the URI names"
            } else if find(target, &name).await?.is_some() {
                "the target has already"
            } else {
                continue;
            };
            return Err(Error::refused(format!("the source now has {name}, which {why}")).with_hint(
                "drop or rename the target's own collection, or leave the database out of the URI",
            ));
        }
        Ok(())
    }

    /// Runs the edits that come before the documents. Returns the alterations to finish afterwards.
    pub async fn begin(&mut self, target: &Target, new: &[Kept]) -> Result<Vec<Alteration>> {
        for name in &self.drops {
            target.drop_collection(name).await?;
        }
        for (from, to) in &self.renames {
            target.rename(from, to).await?;
        }
        for &position in &self.creations {
            let definition = new[position].without_expiry()?;
            target.create(&definition, &Vec::from_iter(&definition.indexes)).await?;
        }
        let mut alterations = Vec::new();
        for &position in
            self.redefined.iter().filter(|position| !self.reloads.contains(position)).collect::<Vec<_>>()
        {
            let alteration = alteration_to(target, &new[position].without_expiry()?).await?;
            match alteration.filter(|alteration| alteration.fixed_option.is_none()) {
                Some(alteration) => {
                    target.begin_alteration(&alteration).await?;
                    alterations.push(alteration);
                }
                None => drop(self.reloads.insert(position)),
            }
        }
        Ok(alterations)
    }
}

/// What turns the target's collection into `wanted`. `None` if it has no such collection.
pub(super) async fn alteration_to(target: &Target, wanted: &Definition) -> Result<Option<Alteration>> {
    let name = &wanted.namespace;
    let Some(found) = find(target, name).await? else { return Ok(None) };
    let live = target.with_indexes(&found).await?.ok_or_else(|| {
        Error::refused(format!("this user may not list the indexes of {}", name.logical()))
            .with_hint("grant the role readWriteAnyDatabase")
    })?;
    let shard_key = target.shard_key(name).await?;
    Alteration::between(&Definition::new(&live)?, wanted, shard_key.as_ref()).map(Some)
}

async fn find(target: &Target, name: &Namespace) -> Result<Option<CollectionSpec>> {
    let (logical, buckets) = (name.logical(), name.buckets());
    let filter = rawdoc! { "name": { "$in": [logical.collection(), buckets.collection()] } };
    Ok(target.collections(name.database(), filter).await?.pop())
}
