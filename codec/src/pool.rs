//! Working memory, kept between calls. It is not kept by each thread, since idle threads would hoard it.

use std::sync::{Mutex, PoisonError};

const IDLE_MAX: usize = 4;
/// Working memory that an unusual block has grown past this size is freed.
pub const HELD_BYTES_MAX: usize = 4 << 20;

pub struct Pool<T>(Mutex<Vec<T>>);

impl<T: Default> Pool<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let idle = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let taken = idle().pop();
        let mut memory = taken.unwrap_or_default();
        let result = work(&mut memory);
        let mut idle = idle();
        if idle.len() < IDLE_MAX {
            idle.push(memory);
        }
        result
    }
}
