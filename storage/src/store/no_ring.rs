//! Stands in for io_uring on systems that have none.

use std::fs::File;
use std::io;

pub enum RingWriter {}

impl RingWriter {
    pub fn is_available() -> bool {
        false
    }

    pub fn new(_: &File) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn append(&mut self, _: &[u8]) -> io::Result<()> {
        match *self {}
    }

    pub fn finish(self) -> io::Result<()> {
        match self {}
    }
}
