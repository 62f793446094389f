//! Appending to a file through io_uring.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use bytes::{Buf, Bytes};
use io_uring::{IoUring, Probe, opcode, squeue, types};

/// The most writes in one round.
pub const PIECES_AT_ONCE: usize = 32;

/// The disk is told to start on this much at a time, so that little is left for the final sync.
const WRITEBACK_BYTES: u64 = 4 << 20;
const SYNC_FILE_RANGE_WRITE: u32 = 2;
const WRITEBACK_TAG: u64 = u64::MAX;

pub struct RingWriter<'a> {
    ring: IoUring,
    file: &'a File,
    length: u64,
    written_back: u64,
}

impl<'a> RingWriter<'a> {
    pub fn is_available() -> bool {
        open_ring().is_ok()
    }

    /// Fails where the kernel has no ring that can write, or a container forbids one.
    pub fn new(file: &'a File) -> io::Result<Self> {
        Ok(Self { ring: open_ring()?, file, length: 0, written_back: 0 })
    }

    /// Writes up to [`PIECES_AT_ONCE`] pieces with one system call, and more only after a short write.
    pub fn append(&mut self, pieces: Vec<Bytes>) -> io::Result<()> {
        let file = types::Fd(self.file.as_raw_fd());
        let mut entries = Vec::new();
        if self.length - self.written_back >= WRITEBACK_BYTES {
            let writeback = opcode::SyncFileRange::new(file, 0).offset(self.written_back);
            entries.push(writeback.flags(SYNC_FILE_RANGE_WRITE).build().user_data(WRITEBACK_TAG));
            self.written_back = self.length;
        }
        let mut writes = Vec::new();
        for piece in pieces.into_iter().filter(|piece| !piece.is_empty()) {
            let offset = self.length;
            self.length += piece.len() as u64;
            writes.push((offset, piece));
        }
        while !writes.is_empty() {
            entries.extend(writes.iter().enumerate().map(|(at, (offset, piece))| {
                let length = u32::try_from(piece.len()).unwrap_or(u32::MAX);
                opcode::Write::new(file, piece.as_ptr(), length).offset(*offset).build().user_data(at as u64)
            }));
            if let Err(error) = self.run(&std::mem::take(&mut entries)) {
                // The kernel may still be reading them.
                std::mem::forget(writes);
                return Err(error);
            }
            // A writeback that failed shows again in the final sync.
            for done in self.ring.completion().filter(|done| done.user_data() != WRITEBACK_TAG) {
                let (offset, piece) = &mut writes[done.user_data() as usize];
                match usize::try_from(done.result()).map_err(|_| io::Error::from_raw_os_error(-done.result()))
                {
                    Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                    Ok(written) => {
                        piece.advance(written);
                        *offset += written as u64;
                    }
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => (),
                    Err(error) => return Err(error),
                }
            }
            writes.retain(|(_, piece)| !piece.is_empty());
        }
        Ok(())
    }

    /// Returns `Ok` only once every entry has completed.
    #[expect(unsafe_code)]
    fn run(&mut self, entries: &[squeue::Entry]) -> io::Result<()> {
        // SAFETY: the file outlives `self`. `append` keeps each buffer until this returns `Ok`, when
        // the kernel is done with it, and leaks it otherwise.
        unsafe { self.ring.submission().push_multiple(entries) }.map_err(io::Error::other)?;
        while self.ring.completion().len() < entries.len() {
            match self.ring.submit_and_wait(entries.len()) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => (),
            }
        }
        Ok(())
    }
}

fn open_ring() -> io::Result<IoUring> {
    let ring = IoUring::new(2 * PIECES_AT_ONCE as u32)?;
    let mut probe = Probe::new();
    ring.submitter().register_probe(&mut probe)?;
    if probe.is_supported(opcode::Write::CODE) { Ok(ring) } else { Err(io::ErrorKind::Unsupported.into()) }
}
