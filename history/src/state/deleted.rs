//! The documents that users deleted after the mark: of all that were written since, those that are gone.

use std::future::ready;
use std::sync::Arc;

use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use tidemark_model::{Batch, Budget, Context, Purpose, Result};

use super::StateCollection;
use super::assemble::{Share, share};
use super::sets::Sets;
use super::walk::{self, Source, Walk, Written};
use crate::routing::Ownership;

/// `None` if the collection has nothing to bring back. A capped collection's deletes are evictions:
/// to undo them would evict what is newer.
pub fn narrow(
    sets: &Sets,
    collection: StateCollection,
    mut shares: Vec<Share>,
) -> Option<(StateCollection, Vec<Share>)> {
    let StateCollection { spec, sharding, .. } = collection;
    let written = sets.written_after_mark(spec.id, shares.iter().map(|share| share.place));
    let documents = written.iter().map(|&place| sets.collection(place).tally.deletes).sum();
    if documents == 0 || spec.is_capped() || spec.purpose() != Purpose::Data {
        return None;
    }
    // A user's delete is logged on the shard that owned the document then, which may not own it at the point.
    for place in written {
        if !shares.iter().any(|share| share.place == place) {
            shares.push(share(sets, place, Some(Arc::new(Ownership::nothing()))));
        }
    }
    let search_indexes = Vec::new();
    Some((
        StateCollection { spec, sharding, search_indexes, documents, bytes: 0, is_count_exact: false },
        shares,
    ))
}

/// The last version of each deleted document. An update of the shard key also logs a delete, but leaves the
/// `_id` on another shard.
pub fn read(
    sources: Vec<Source>,
    written: Written,
    context: &Context,
    budget: Budget,
) -> BoxStream<'static, Result<Batch>> {
    let open = Walk::of_written(written, Vec::new(), sources, context.clone(), budget.clone());
    let pieces = walk::pieces(open, push_next, budget.part(1, 8));
    pieces
        .and_then(|(piece, reservation)| {
            ready(Batch::from_stream(piece).map(|batch| batch.with_reservation(reservation)))
        })
        .boxed()
}

fn push_next(walk: &mut Walk, out: &mut Vec<u8>) -> Result<bool> {
    let is_found = walk.advance()?;
    if is_found && walk.later()?.is_empty() {
        out.extend_from_slice(walk.last_deleted().unwrap_or_default());
    }
    Ok(is_found)
}
