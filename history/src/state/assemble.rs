//! From what each replica set held to the collections that a client saw.

use std::sync::Arc;

use futures::TryStreamExt;
use tidemark_model::{CollectionSpec, Context, Purpose, Result, Selection, SetRole, Sharding};
use tidemark_oplog::FoldOutput;

use super::StateCollection;
use super::sets::{Place, Sets};
use crate::routing::{Held, Ownership, Routing};

/// One replica set's part of a collection.
#[derive(Clone)]
pub struct Share {
    pub place: Place,
    pub wanted: Option<FoldOutput>,
    pub ownership: Option<Arc<Ownership>>,
}

struct Found {
    spec: CollectionSpec,
    sharding: Option<Sharding>,
    shares: Vec<Share>,
}

pub async fn collections(
    sets: &Sets,
    selection: &Selection,
    omissions: &mut Vec<String>,
    context: &Context,
) -> Result<Vec<(StateCollection, Vec<Share>)>> {
    let is_sharded = sets.manifest.sets.iter().any(|set| set.role != SetRole::Whole);
    let mut all =
        if is_sharded { routed(sets, selection, omissions, context).await? } else { whole(sets, selection) };
    // The oplog of a filtered backup does not follow a collection that is renamed out of its selection.
    let saved = &sets.manifest.group.selection;
    all.retain(|found| sets.holds(&found.spec.namespace));
    all.sort_by(|a, b| a.spec.namespace.cmp(&b.spec.namespace));
    if !saved.covers(selection) {
        omissions.push(format!("any other collections: backup {} is only of {saved}", sets.manifest.id));
    }

    let mut collections = Vec::new();
    for found in all {
        let are_whole = found.shares.iter().map(|share| sets.is_whole(share.place, context));
        if are_whole.collect::<Result<Vec<_>>>()?.contains(&false) {
            omissions.push(format!("{}, which the backup does not hold whole", found.spec.namespace));
            continue;
        }
        collections.push(present(sets, found));
    }
    Ok(collections)
}

pub fn share(sets: &Sets, place: Place, ownership: Option<Arc<Ownership>>) -> Share {
    Share { place, wanted: sets.present(place), ownership }
}

fn whole(sets: &Sets, selection: &Selection) -> Vec<Found> {
    let find = |place: Place| {
        let spec = &sets.collection(place).spec;
        let is_wanted = match spec.purpose() {
            Purpose::Data => selection.contains(&spec.namespace),
            purpose => purpose == Purpose::Auth,
        };
        is_wanted.then(|| Found {
            spec: spec.clone(),
            sharding: sets.copy(place).and_then(|copy| copy.sharding.clone()),
            shares: vec![share(sets, place, None)],
        })
    };
    sets.places().into_iter().filter_map(find).collect()
}

async fn routed(
    sets: &Sets,
    selection: &Selection,
    omissions: &mut Vec<String>,
    context: &Context,
) -> Result<Vec<Found>> {
    let mut routing = Routing::default();
    let mut places = Vec::new();
    let mut held = Vec::new();
    for place in sets.places() {
        let (spec, set) = (&sets.collection(place).spec, sets.set(place));
        match spec.purpose() {
            Purpose::Routing if set.role == SetRole::Config && sets.is_whole(place, context)? => {
                let mut batches = sets.read(place, sets.present(place), context.budget().part(1, 2));
                while let Some(batch) = batches.try_next().await? {
                    batch
                        .documents()
                        .try_for_each(|document| routing.add(spec.namespace.collection(), document))?;
                }
            }
            // Oplog saved with a wider selection can show collections that the copy lacks.
            Purpose::Data if !sets.holds(&spec.namespace) && sets.copy(place).is_none() => {}
            Purpose::Data | Purpose::Auth | Purpose::Temporary => {
                let (documents, bytes) = sets.estimate(place);
                held.push(Held { set: &set.name, spec, documents, bytes });
                places.push(place);
            }
            _ => {}
        }
    }
    let names: Vec<&str> = sets.manifest.sets.iter().map(|set| set.name.as_str()).collect();
    let routes = routing.route(&held, &names, selection)?;
    routes.warnings.iter().for_each(|warning| context.warn(warning));
    omissions.extend(routes.warnings);
    let found = routes.collections.into_iter().map(|routed| {
        let shares =
            routed.parts.into_iter().map(|part| share(sets, places[part.held], part.ownership)).collect();
        Found { spec: routed.spec, sharding: routed.sharding, shares }
    });
    Ok(found.collect())
}

fn present(sets: &Sets, Found { spec, sharding, shares }: Found) -> (StateCollection, Vec<Share>) {
    let estimates = shares.iter().map(|share| sets.estimate(share.place));
    let (documents, bytes) = estimates.fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
    // A shard that got the collection after the backup began has no copy, and so no definitions.
    let mut saved = shares.iter().map(|share| sets.search_indexes(share.place));
    let search_indexes = saved.find(|indexes| !indexes.is_empty()).unwrap_or_default().to_vec();
    let is_count_exact = shares.iter().all(|share| share.wanted.is_none() && share.ownership.is_none());
    (StateCollection { spec, sharding, search_indexes, documents, bytes, is_count_exact }, shares)
}
