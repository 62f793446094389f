//! Memory, handed out in bytes.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A semaphore counts in `u32`, which in bytes would stop at 4 GiB.
const UNIT_BYTES: usize = 1024;

/// A number of bytes that buffers may hold at once. Clones share it.
///
/// A stage that waits for memory while it holds some from the same budget can wait for ever, so
/// each stage takes its own [`part`](Self::part).
#[derive(Clone, Debug)]
pub struct Budget {
    units: Arc<Semaphore>,
    total_units: u32,
}

/// Bytes taken from a [`Budget`], given back on drop.
#[derive(Debug)]
pub struct Reservation(Option<OwnedSemaphorePermit>);

impl Budget {
    pub fn new(bytes: usize) -> Self {
        let total_units = u32::try_from(bytes / UNIT_BYTES).unwrap_or(u32::MAX).max(1);
        Self { units: Arc::new(Semaphore::new(total_units as usize)), total_units }
    }

    pub fn bytes(&self) -> usize {
        self.total_units as usize * UNIT_BYTES
    }

    /// A separate budget of `share` parts in `of`. The caller sees to it that its parts add up to one.
    #[must_use]
    pub fn part(&self, share: usize, of: usize) -> Self {
        Self::new(self.bytes() / of.max(1) * share)
    }

    /// Waits for `bytes`, in turn. A request above the whole budget gets all of it and runs alone.
    pub async fn reserve(&self, bytes: usize) -> Reservation {
        // The semaphore is never closed.
        Reservation(Arc::clone(&self.units).acquire_many_owned(self.units_for(bytes)).await.ok())
    }

    fn units_for(&self, bytes: usize) -> u32 {
        bytes.div_ceil(UNIT_BYTES).min(self.total_units as usize) as u32
    }
}

impl Reservation {
    /// Gives back all but `bytes`, once the real size of a buffer is known.
    pub fn shrink_to(&mut self, bytes: usize) {
        if let Some(permit) = &mut self.0 {
            drop(permit.split(permit.num_permits().saturating_sub(bytes.div_ceil(UNIT_BYTES))));
        }
    }
}
