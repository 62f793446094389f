//! Stands in for io_uring on systems that have none.

use std::fs::File;
use std::io;

use bytes::Bytes;

pub const PIECES_AT_ONCE: usize = 32;

pub enum RingWriter {}

impl RingWriter {
    pub fn is_available() -> bool {
        false
    }

    pub fn new(_: &File) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn append(&mut self, _: Vec<Bytes>) -> io::Result<()> {
        match *self {}
    }
}
