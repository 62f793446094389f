//! Whether a collection still holds just what the stopped restore left in it.

use futures::TryStreamExt;
use tidemark_cluster::target::Target;
use tidemark_model::Result;
use xxhash_rust::xxh3::xxh3_64;

use super::documents::Documents;
use super::journal::Position;
use super::step::Step;
use super::tuning::{INSERT_DOCUMENTS_MAX, WRITERS_MAX};

/// Inserts end out of order, so a stored document can lie this far beyond the count of all stored ones.
const UNDER_WAY_MAX: u64 = (WRITERS_MAX * INSERT_DOCUMENTS_MAX) as u64;
/// Far more than a restore loads between two saves of its position. Each takes 8 bytes.
const UNRECORDED_MAX: u64 = 4_000_000;

/// An order-independent checksum of documents.
#[derive(Default, PartialEq)]
struct Sum {
    count: u64,
    hashes: u64,
}

impl Sum {
    fn add(&mut self, hash: u64) {
        self.count += 1;
        self.hashes = self.hashes.wrapping_add(hash);
    }
}

/// True if the target holds every document up to `position` unchanged, and otherwise only some that
/// follow them in the backup. `None` if the user may not read it.
pub(super) async fn is_untouched(
    target: &Target,
    documents: &Documents,
    step: &Step,
    position: Position,
) -> Result<Option<bool>> {
    let Some(estimate) = target.estimate(step.namespace()).await? else { return Ok(None) };
    let _memory = documents.reserve(step).await;
    let following_max = (estimate.saturating_sub(position.documents) + UNDER_WAY_MAX).min(UNRECORDED_MAX);
    let mut recorded = Sum::default();
    let mut following = Vec::new();
    let mut batches = documents.of(step);
    while (following.len() as u64) < following_max
        && let Some(batch) = batches.try_next().await?
    {
        for hash in batch.documents().map(xxh3_64) {
            if recorded.count < position.documents { recorded.add(hash) } else { following.push(hash) }
        }
    }
    drop(batches);
    following.sort_unstable();

    let scan = || async {
        let mut cursor = target.scan(step.namespace()).await?;
        let mut found = Sum::default();
        while let Some(batch) = cursor.next().await? {
            let hashes = batch.documents().map(xxh3_64);
            hashes.filter(|hash| following.binary_search(hash).is_err()).for_each(|hash| found.add(hash));
        }
        Ok(found)
    };
    Ok(Some(target.connection().backoff().retry(scan).await? == recorded))
}
