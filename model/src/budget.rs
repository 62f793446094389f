//! The memory budget, from which buffers reserve bytes.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A semaphore counts in `u32`, which in bytes would stop at 4 GiB.
const UNIT_BYTES: usize = 1024;
/// A part gets at least one in this many of the bytes that it asks for, so that its stage can go on.
const SHORTFALL_MAX: usize = 8;

/// A number of bytes that buffers may hold at once. Clones share it.
///
/// A stage that waits for memory while it holds some from the same budget can wait for ever, so
/// each stage takes its own [`part`](Self::part).
#[derive(Clone, Debug)]
pub struct Budget(Arc<Node>);

#[derive(Debug)]
struct Node {
    parent: Option<Budget>,
    wanted_units: usize,
    /// Set on first use, so that work that is only queued takes nothing yet.
    grant: OnceLock<Grant>,
}

#[derive(Debug)]
struct Grant {
    units: usize,
    /// How many of `units` came out of the parent.
    taken: usize,
    free: Arc<Semaphore>,
    /// The units handed on to this budget's own parts.
    given: AtomicUsize,
}

/// Bytes taken from a [`Budget`], given back on drop.
#[derive(Debug)]
pub struct Reservation {
    permit: Option<OwnedSemaphorePermit>,
    /// The parent gets a part back only once its last buffer is gone.
    _budget: Budget,
}

impl Budget {
    pub fn new(bytes: usize) -> Self {
        Self::of(None, (bytes / UNIT_BYTES).min(u32::MAX as usize))
    }

    fn of(parent: Option<Self>, units: usize) -> Self {
        Self(Arc::new(Node { parent, wanted_units: units.max(1), grant: OnceLock::new() }))
    }

    /// The budget's size. The first use of a part takes that much from its parent, until the part is dropped.
    pub fn bytes(&self) -> usize {
        self.grant().units * UNIT_BYTES
    }

    /// A child budget of `share / of` of this one, or what is free of that at its first use. It never waits.
    #[must_use]
    pub fn part(&self, share: usize, of: usize) -> Self {
        Self::of(Some(self.clone()), self.grant().units * share / of.max(1))
    }

    /// Waits for `bytes`, first come first served. A request for more than the budget has, less its parts, is
    /// capped to that and so runs alone.
    pub async fn reserve(&self, bytes: usize) -> Reservation {
        let grant = self.grant();
        let units = bytes.div_ceil(UNIT_BYTES).min(grant.units - grant.given.load(Ordering::SeqCst));
        // The semaphore is never closed.
        let permit = Arc::clone(&grant.free).acquire_many_owned(units as u32).await.ok();
        Reservation { permit, _budget: self.clone() }
    }

    fn grant(&self) -> &Grant {
        self.0.grant.get_or_init(|| {
            let wanted = self.0.wanted_units;
            let taken = self.0.parent.as_ref().map_or(wanted, |parent| {
                let taken = parent.grant().free.forget_permits(wanted);
                parent.grant().given.fetch_add(taken, Ordering::SeqCst);
                taken
            });
            let units = taken.max(wanted.div_ceil(SHORTFALL_MAX));
            Grant { units, taken, free: Arc::new(Semaphore::new(units)), given: AtomicUsize::new(0) }
        })
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if let (Some(parent), Some(own)) = (&self.parent, self.grant.get()) {
            parent.grant().given.fetch_sub(own.taken, Ordering::SeqCst);
            parent.grant().free.add_permits(own.taken);
        }
    }
}

impl Reservation {
    /// Gives back all but `bytes`, once the real size of a buffer is known.
    pub fn shrink_to(&mut self, bytes: usize) {
        if let Some(permit) = &mut self.permit {
            drop(permit.split(permit.num_permits().saturating_sub(bytes.div_ceil(UNIT_BYTES))));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Poll, Waker};

    use super::*;

    const MIB: usize = 1 << 20;

    fn reserve_now(budget: &Budget, bytes: usize) -> Option<Reservation> {
        match pin!(budget.reserve(bytes)).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(reservation) => Some(reservation),
            Poll::Pending => None,
        }
    }

    #[test]
    fn parts_come_out_of_their_parent_and_go_back_with_their_last_buffer() {
        let budget = Budget::new(16 * MIB);
        let (queued, first, second) = (budget.part(1, 1), budget.part(3, 4), budget.part(1, 2));
        assert_eq!((first.bytes(), second.bytes()), (12 * MIB, 4 * MIB));
        assert_eq!(budget.part(1, 2).bytes(), MIB);

        let buffer = reserve_now(&first, 10 * MIB).unwrap();
        assert!(reserve_now(&first, 3 * MIB).is_none());
        drop((first, second));
        let own = reserve_now(&budget, 100 * MIB).unwrap();
        assert!(reserve_now(&budget, MIB).is_none());
        drop((buffer, own));
        assert_eq!(queued.bytes(), 16 * MIB);
    }
}
