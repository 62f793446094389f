//! The stages between a collection's frames and its documents. Their work runs on threads that may block.

use std::future::ready;
use std::sync::Arc;

use futures::stream::{self, BoxStream, Stream, StreamExt, TryStreamExt};
use tidemark_model::{Batch, Budget, Result};
use tidemark_oplog::{Fold, FoldOutput, Folded, MergedDocuments, retain};

use super::entries::blocking;
use crate::routing::Ownership;

type Batches = BoxStream<'static, Result<Batch>>;

enum Phase {
    Waiting(Batches, Arc<Folded>),
    Copying(Batches, Box<Fold>),
    Joining(MergedDocuments),
}

/// Takes half of `budget` for sorting, and a quarter for what it yields.
pub fn folded(
    copy: Batches,
    folded: Arc<Folded>,
    position: usize,
    wanted: FoldOutput,
    budget: &Budget,
) -> Batches {
    let sorting = budget.part(1, 2);
    let advance = move |phase, memory_bytes| async move {
        match phase {
            Phase::Waiting(copy, folded) => {
                let fold = blocking(move || folded.fold(position, wanted, memory_bytes)).await?;
                Ok(Some((Batch::default(), Phase::Copying(copy, Box::new(fold)))))
            }
            Phase::Copying(mut copy, mut fold) => match copy.try_next().await? {
                Some(batch) => {
                    blocking(move || Ok(Some((fold.pass_untouched(batch)?, Phase::Copying(copy, fold)))))
                        .await
                }
                None => blocking(move || Ok(Some((Batch::default(), Phase::Joining(fold.finish()?))))).await,
            },
            Phase::Joining(mut rest) => {
                blocking(move || Ok(rest.next_batch()?.map(|batch| (batch, Phase::Joining(rest))))).await
            }
        }
    };
    let step = move |phase| advance(phase, sorting.bytes());
    with_reservations(filled(stream::try_unfold(Phase::Waiting(copy, folded), step)), budget.part(1, 4))
}

/// Filters out orphans.
pub fn owned(batches: Batches, ownership: Arc<Ownership>, budget: Budget) -> Batches {
    let keep = move |batch| {
        let ownership = Arc::clone(&ownership);
        blocking(move || retain(batch, |document| ownership.owns(document)))
    };
    with_reservations(filled(batches.and_then(keep)), budget)
}

/// Filters out empty batches.
pub fn filled(batches: impl Stream<Item = Result<Batch>> + Send + 'static) -> Batches {
    batches.try_filter(|batch| ready(!batch.is_empty())).boxed()
}

fn with_reservations(batches: Batches, budget: Budget) -> Batches {
    let reserve = move |batch: Batch| {
        let budget = budget.clone();
        async move {
            let reservation = budget.reserve(batch.document_bytes()).await;
            Ok(batch.with_reservation(reservation))
        }
    };
    batches.and_then(reserve).boxed()
}
