//! Finds the writes of other clients, in the saved oplog.

use std::collections::BTreeMap;

use futures::TryStreamExt;
use tidemark_history::log::ChangeKind;
use tidemark_model::{Context, Namespace, Point, Purpose, Result, Selection};

use crate::apply::{Counts, Kind};
use crate::in_place::InPlace;

/// What was done to one collection or view.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Writes {
    pub documents: Counts,
    pub changes_definition: bool,
}

/// Saves the oplog. Returns what was written to `selection` since `after`.
pub(super) async fn writes_since(
    place: &InPlace,
    after: Point,
    selection: &Selection,
    context: &Context,
) -> Result<BTreeMap<Namespace, Writes>> {
    let mut writes = BTreeMap::<Namespace, Writes>::new();
    if place.now().await? <= after {
        return Ok(writes);
    }
    let now = place.save_oplog(context).await?;
    let mut changes = place.search(after, now, Vec::new(), context).await?;
    while let Some(change) = changes.try_next().await? {
        let names = [Some(change.namespace), change.renamed_to].into_iter().flatten().map(Namespace::from);
        // Skip database drops: their collections' drops are logged first, and a trial of
        // definitions ends with one.
        let names = names.filter(|name| !name.collection().is_empty());
        for name in names.filter(|name| name.purpose() == Purpose::Data && selection.contains(name)) {
            let writes = writes.entry(name).or_default();
            match change.op {
                ChangeKind::Insert => writes.documents.count(Kind::Insert),
                ChangeKind::Update => writes.documents.count(Kind::Update),
                ChangeKind::Delete => writes.documents.count(Kind::Delete),
                _ => writes.changes_definition = true,
            }
        }
    }
    Ok(writes)
}

/// One sentence for each collection where the oplog shows more or less than the rewind did.
pub(super) fn unexplained(
    own: &BTreeMap<Namespace, Writes>,
    seen: &BTreeMap<Namespace, Writes>,
) -> Vec<String> {
    let only_own = own.keys().filter(|name| !seen.contains_key(name));
    let describe = |name: &Namespace| {
        let [own, seen] = [own, seen].map(|writes| writes.get(name).copied().unwrap_or_default());
        let [own_counts, seen_counts] = [own, seen].map(|Writes { documents, .. }| {
            format!(
                "inserts: {}, updates: {}, deletes: {}",
                documents.inserted, documents.updated, documents.deleted
            )
        });
        if seen.documents != own.documents {
            return Some(format!(
                "{name}: another client or an expiry (TTL) wrote to it during the rewind. The oplog shows {seen_counts}, and the rewind made {own_counts}"
            ));
        }
        (seen.changes_definition && !own.changes_definition)
            .then(|| format!("{name}: another client created, changed or dropped it during the rewind"))
    };
    seen.keys().chain(only_own).filter_map(describe).collect()
}
