//! Appending to a file through io_uring, past the page cache.
//!
//! Cached, a pack would cost a fresh page for every 4 KiB and push a database on the same machine
//! out of memory. So the disk reads one block straight from here while the next one is filled.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use io_uring::{IoUring, Probe, opcode, types};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};

use crate::buffers::Buffer;

const BLOCK_BYTES: usize = 4 << 20;
/// What direct I/O asks of a block's address, length and place in the file.
const ALIGNMENT: usize = 4 << 10;

pub struct RingWriter<'a> {
    ring: IoUring,
    file: &'a File,
    filling: Block,
    /// The block that the kernel is reading.
    in_flight: Option<Block>,
    /// How much of the file is written.
    length: u64,
}

/// Up to [`BLOCK_BYTES`] at an aligned address.
struct Block {
    buffer: Buffer,
    start: usize,
}

impl Block {
    fn new() -> Self {
        let mut buffer = Buffer::with_capacity(BLOCK_BYTES + ALIGNMENT);
        let start = buffer.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        buffer.resize(start, 0);
        Self { buffer, start }
    }

    fn bytes(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    /// Returns what it has no room for.
    fn take<'b>(&mut self, bytes: &'b [u8]) -> &'b [u8] {
        let (taken, rest) = bytes.split_at(bytes.len().min(BLOCK_BYTES - self.bytes().len()));
        self.buffer.extend_from_slice(taken);
        rest
    }
}

impl<'a> RingWriter<'a> {
    pub fn is_available() -> bool {
        open_ring().is_ok()
    }

    /// Fails where the kernel has no ring that can write, a container forbids one, or the file
    /// system has no direct I/O.
    pub fn new(file: &'a File) -> io::Result<Self> {
        let ring = open_ring()?;
        fcntl_setfl(file, fcntl_getfl(file)? | OFlags::DIRECT)?;
        Ok(Self { ring, file, filling: Block::new(), in_flight: None, length: 0 })
    }

    pub fn append(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        loop {
            bytes = self.filling.take(bytes);
            if bytes.is_empty() {
                return Ok(());
            }
            let mut next = self.settle()?.unwrap_or_else(Block::new);
            next.buffer.truncate(next.start);
            let full = std::mem::replace(&mut self.filling, next);
            self.submit(full)?;
        }
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.settle()?;
        let last = self.filling.bytes();
        self.write_cached(last, self.length)
    }

    /// Call [`settle`](Self::settle) first.
    #[expect(unsafe_code)]
    fn submit(&mut self, block: Block) -> io::Result<()> {
        let (file, bytes) = (types::Fd(self.file.as_raw_fd()), block.bytes());
        let write = opcode::Write::new(file, bytes.as_ptr(), bytes.len() as u32).offset(self.length).build();
        // SAFETY: the file outlives `self`. The block's memory stays in `in_flight`, untouched, until
        // `wait` has seen the write end, and is leaked if it never does.
        unsafe { self.ring.submission().push(&write) }.map_err(io::Error::other)?;
        self.in_flight = Some(block);
        self.ring.submit().map(drop)
    }

    /// Waits for the block in flight, and returns it with the kernel's result.
    fn wait(&mut self) -> io::Result<Option<(Block, i32)>> {
        while self.in_flight.is_some() {
            if let Some(done) = self.ring.completion().next() {
                return Ok(self.in_flight.take().map(|block| (block, done.result())));
            }
            match self.ring.submit_and_wait(1) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => (),
            }
        }
        Ok(None)
    }

    /// Returns the block that was in flight, once all of it is written.
    fn settle(&mut self) -> io::Result<Option<Block>> {
        let Some((block, result)) = self.wait()? else { return Ok(None) };
        let written = match usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result)) {
            Ok(written) => written,
            // A file system may want another alignment.
            Err(error)
                if matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Interrupted) =>
            {
                0
            }
            Err(error) => return Err(error),
        };
        if written < BLOCK_BYTES {
            self.write_cached(&block.bytes()[written..], self.length + written as u64)?;
        }
        self.length += BLOCK_BYTES as u64;
        Ok(Some(block))
    }

    /// Writes what is not aligned, and ends direct I/O for this file.
    fn write_cached(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        fcntl_setfl(self.file, fcntl_getfl(self.file)? - OFlags::DIRECT)?;
        self.file.write_all_at(bytes, offset)
    }
}

impl Drop for RingWriter<'_> {
    fn drop(&mut self) {
        if self.wait().is_err() {
            // The kernel may still be reading it.
            std::mem::forget(self.in_flight.take());
        }
    }
}

fn open_ring() -> io::Result<IoUring> {
    let (ring, mut probe) = (IoUring::new(2)?, Probe::new());
    ring.submitter().register_probe(&mut probe)?;
    if probe.is_supported(opcode::Write::CODE) { Ok(ring) } else { Err(io::ErrorKind::Unsupported.into()) }
}
