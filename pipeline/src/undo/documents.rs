//! Takes back the changes of one collection's documents.

use std::sync::Arc;

use futures::{FutureExt, TryStreamExt};
use tidemark_model::Result;

use super::batch::{Merger, Pass, Tally};
use crate::apply::{Kind, Spool, Spooled};

/// Adds a change to `spool`, under the kind of write that takes it back.
pub(super) fn push(
    spool: &mut Spool,
    collection: usize,
    before: Option<&[u8]>,
    after: Option<&[u8]>,
) -> Result<()> {
    let kind = match (before, after) {
        (None, _) => Kind::Delete,
        (_, None) => Kind::Insert,
        _ => Kind::Update,
    };
    spool.push_pair(collection, kind, after, before)
}

/// Finds what [`take_back`] would do, and writes nothing.
pub(super) async fn survey(merger: &Arc<Merger>, changes: &Spooled, collection: usize) -> Result<Tally> {
    let mut tally = Tally::default();
    run(merger, changes, collection, Pass::Survey, &mut tally).await?;
    Ok(tally)
}

/// A unique index can refuse a document until another has gone back. So those are tried again, alone and
/// together, for as long as that helps.
pub(super) async fn take_back(merger: &Arc<Merger>, changes: &Spooled, collection: usize) -> Result<Tally> {
    let mut tally = Tally::default();
    let mut clashes = run(merger, changes, collection, Pass::Write, &mut tally).await?;
    let mut earlier = u64::MAX;
    while (1..earlier).contains(&clashes.counts(0).total()) {
        earlier = clashes.counts(0).total();
        for pass in [Pass::Write, Pass::Together] {
            clashes = run(merger, &clashes, 0, pass, &mut tally).await?;
        }
    }
    run(merger, &clashes, 0, Pass::Last, &mut tally).await?;
    Ok(tally)
}

/// Returns the changes that a unique index refused, under the number 0.
async fn run(
    merger: &Arc<Merger>,
    changes: &Spooled,
    collection: usize,
    pass: Pass,
    tally: &mut Tally,
) -> Result<Spooled> {
    let mut refused = merger.writer.retries()?;
    for kind in [Kind::Delete, Kind::Update, Kind::Insert] {
        let own = Arc::clone(merger);
        let send = move |batch| Arc::clone(&own).take_back(batch, pass).boxed();
        let mut outcomes = merger.writer.each_batch(changes, collection, kind, send);
        while let Some((counted, clashes)) = outcomes.try_next().await? {
            tally.add(counted);
            clashes
                .iter()
                .try_for_each(|(after, before)| push(&mut refused, 0, before.as_deref(), after.as_deref()))?;
        }
    }
    refused.finish().await
}
