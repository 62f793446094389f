//! Keeps the memory that is freed, and not yet returned to the system, from taking the process past `--memory`.

use std::time::Duration;

/// glibc's allocator keeps freed buffers for each thread, which takes a long fold far past `--memory`.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const POLL: Duration = Duration::from_millis(10);

/// mimalloc keeps freed pages for a few seconds, which spares the commands many page
/// faults. Once the process reaches `memory_bytes`, this makes it return them at once.
pub fn watch(memory_bytes: usize) -> std::io::Result<()> {
    let watch = move || {
        while resident_bytes().is_some_and(|bytes| bytes < memory_bytes) {
            std::thread::sleep(POLL);
        }
        mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 0);
        mimalloc::collect(true);
    };
    std::thread::Builder::new().name("tidemark-memory".into()).spawn(watch).map(drop)
}

/// `None` where there is no `/proc`.
fn resident_bytes() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes: usize = status.split_once("VmRSS:")?.1.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes << 10)
}
