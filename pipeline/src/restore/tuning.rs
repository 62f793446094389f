//! How much a restore does at once. The server is the bottleneck, so these keep it busy.

use std::time::Duration;

use tidemark_cluster::target::Insert;
use tidemark_history::state::StateCollection;
use tidemark_model::Budget;

/// Small collections spend their time waiting for the majority, and waits that overlap share a flush.
pub const COLLECTIONS_AT_ONCE: usize = 16;
const JOURNAL_INTERVAL_MIN: Duration = Duration::from_secs(5);
const JOURNAL_INTERVAL_PER_COLLECTION: Duration = Duration::from_millis(1);
/// Keeps the command that looks collections up below the server's limit on size.
pub const NAMES_PER_LISTING: usize = 10_000;

/// Low enough that a reply in which every document is a duplicate stays below the server's limit on size.
pub const INSERT_DOCUMENTS_MAX: usize = 10_000;
const INSERT_BYTES_MAX: usize = 4 << 20;
const INSERT_BYTES_MIN: usize = 64 << 10;
/// While one insert waits for the majority, another uses the core.
const WRITERS_PER_CORE: usize = 2;
const WRITERS_MIN: usize = 4;
const WRITERS_DEFAULT_MAX: usize = 16;
pub const WRITERS_MAX: usize = 64;

/// An index on an empty collection skips the temporary tables and the commit quorum of a real build. Up to
/// about this many documents, that saves more than maintaining it during the inserts costs.
pub const INDEXES_FIRST_DOCUMENTS_MAX: u64 = 10_000;
/// A build uses one core. From this many documents, separate builds are worth their extra scans.
pub const SEPARATE_BUILDS_DOCUMENTS_MIN: u64 = 100_000;
/// The server's default limit on concurrent index builds.
pub const BUILDS_AT_ONCE: usize = 3;

const READER_BYTES_MIN: usize = 1 << 20;
/// Each large collection takes the readers' memory divided by this.
const LARGE_READERS_AT_ONCE: usize = 4;

/// How many of `collections` new ones are looked up and written to the journal at once.
///
/// Each group saves the whole journal, so with a fixed group size the cost would be quadratic.
pub fn creations_per_record(collections: usize) -> usize {
    (collections / 32).max(64)
}

/// The journal is saved whole, so a longer one is saved less often, and costs the same each second.
pub fn journal_interval(collections: usize) -> Duration {
    JOURNAL_INTERVAL_PER_COLLECTION
        .saturating_mul(u32::try_from(collections).unwrap_or(u32::MAX))
        .max(JOURNAL_INTERVAL_MIN)
}

/// The division of the memory budget. The state keeps up to a quarter.
pub struct Limits {
    pub reading: Budget,
    pub inserting: Budget,
    pub insert_bytes: usize,
    /// Inserts under way for one collection.
    pub writers: usize,
    reader_bytes_max: usize,
}

impl Limits {
    pub fn new(memory: &Budget, writers: Option<usize>, collections: &[StateCollection]) -> Self {
        let means = collections.iter().map(|collection| collection.bytes / collection.documents.max(1));
        Self::for_documents_of(means.max().unwrap_or(0), memory, writers)
    }

    fn for_documents_of(document_bytes: u64, memory: &Budget, writers: Option<usize>) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let writers = writers.unwrap_or((cores * WRITERS_PER_CORE).clamp(WRITERS_MIN, WRITERS_DEFAULT_MAX));
        // A document larger than an insert is in memory four times, so its inserts get all
        // memory that reading can spare.
        let is_huge = document_bytes > INSERT_BYTES_MAX as u64;
        let reading = if is_huge { memory.part(1, 4) } else { memory.part(3, 8) };
        let reader_bytes_max = reading.bytes() / LARGE_READERS_AT_ONCE;
        let inserting = if is_huge { memory.part(3, 4) } else { memory.part(3, 8) };
        let insert_bytes =
            (inserting.bytes() / Insert::COPIES / writers).clamp(INSERT_BYTES_MIN, INSERT_BYTES_MAX);
        Self { reading, inserting, insert_bytes, writers, reader_bytes_max }
    }

    /// The memory for reading a collection of about `bytes`, stored and decompressed.
    pub fn reader_bytes(&self, bytes: usize) -> usize {
        bytes.saturating_mul(3).max(READER_BYTES_MIN).min(self.reader_bytes_max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_memory_holds_three_inserts_of_huge_documents() {
        let memory = Budget::new(256 << 20);
        let document_bytes = 15 << 20;
        let state = memory.part(1, 256);
        let state_bytes = state.bytes();
        let limits = Limits::for_documents_of(document_bytes, &memory, None);
        assert_eq!(limits.inserting.bytes() / Insert::COPIES / document_bytes as usize, 3);
        assert!(state_bytes + limits.reading.bytes() + limits.inserting.bytes() <= memory.bytes());
    }

    #[test]
    fn the_entries_written_to_the_journal_grow_linearly() {
        // A restore takes about this long for each small collection.
        let each = Duration::from_millis(20);
        for collections in [100, 10_000, 1_000_000] {
            let regular =
                (each * collections as u32).div_duration_f64(journal_interval(collections)) as usize;
            assert!(collections.div_ceil(creations_per_record(collections)) + regular <= 60, "{collections}");
        }
    }
}
