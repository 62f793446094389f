//! Large buffers, used again so that their pages are not faulted in for every frame.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytes::Bytes;

/// The allocator reuses smaller buffers well by itself.
const POOLED_BYTES_MIN: usize = 128 << 10;
/// Idle buffers belong to no budget, so they count against the 64 MiB that a process may take beyond it.
const IDLE_BYTES_MAX: usize = 12 << 20;

static IDLE: Mutex<VecDeque<Vec<u8>>> = Mutex::new(VecDeque::new());

fn idle() -> MutexGuard<'static, VecDeque<Vec<u8>>> {
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A `Vec` that goes back to the process's pool when it is dropped.
pub struct Buffer(Vec<u8>);

impl Buffer {
    /// An empty buffer with room for `bytes`, and at most half as much again.
    pub fn with_capacity(bytes: usize) -> Self {
        if bytes < POOLED_BYTES_MIN {
            return Self(Vec::with_capacity(bytes));
        }
        let mut idle = idle();
        let fitting =
            idle.iter().rposition(|buffer| (bytes..=bytes + bytes / 2).contains(&buffer.capacity()));
        // The spare room lets the next, slightly larger frame use the same buffer.
        Self(fitting.and_then(|at| idle.remove(at)).unwrap_or_else(|| Vec::with_capacity(bytes + bytes / 8)))
    }

    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if !(POOLED_BYTES_MIN..=IDLE_BYTES_MAX).contains(&self.0.capacity()) {
            return;
        }
        self.0.clear();
        let mut idle = idle();
        idle.push_back(std::mem::take(&mut self.0));
        while idle.iter().map(Vec::capacity).sum::<usize>() > IDLE_BYTES_MAX {
            idle.pop_front();
        }
    }
}

impl Deref for Buffer {
    type Target = Vec<u8>;

    fn deref(&self) -> &Vec<u8> {
        &self.0
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.0
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// The same bytes, which keep `reservation` until the last slice of them is gone.
pub(crate) fn with_reservation(
    bytes: impl AsRef<[u8]> + Send + 'static,
    reservation: impl Send + 'static,
) -> Bytes {
    struct Reserved<B, P> {
        bytes: B,
        _reservation: P,
    }
    impl<B: AsRef<[u8]>, P> AsRef<[u8]> for Reserved<B, P> {
        fn as_ref(&self) -> &[u8] {
            self.bytes.as_ref()
        }
    }
    Bytes::from_owner(Reserved { bytes, _reservation: reservation })
}
