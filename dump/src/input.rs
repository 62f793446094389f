//! Documents read one at a time from a stream that may be compressed, cut short or damaged.

use std::fmt::Display;
use std::io::{self, BufRead, BufReader, Cursor, Read};

use flate2::read::MultiGzDecoder;
use tidemark_model::raw::{self, kind};
use tidemark_model::{Error, Result};

const BUFFER_BYTES: usize = 256 << 10;
/// The longest window that `zstd --long` writes. A decoder takes only what its stream asks for.
const ZSTD_WINDOW_LOG_MAX: u32 = 31;
/// The value in place of a document's length that ends an archive's block.
pub const TERMINATOR: [u8; 4] = [0xFF; 4];
pub const DAMAGE_HINT: &str = "nothing was imported; copy the dump again, or take a new one";

pub type Stream<'a> = Box<dyn Read + 'a>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    Plain,
    Gzip,
    Zstd,
}

impl Codec {
    /// Judges by the first bytes, and returns the stream with them put back.
    pub fn sniff(mut stream: Stream<'_>) -> io::Result<(Self, Stream<'_>)> {
        let mut start = Vec::new();
        stream.by_ref().take(4).read_to_end(&mut start)?;
        let codec = match start[..] {
            [0x1F, 0x8B, 0x08, _] => Self::Gzip,
            // The second magic number is a skippable frame, with which pzstd begins.
            [0x28, 0xB5, 0x2F, 0xFD] | [0x50..=0x5F, 0x2A, 0x4D, 0x18] => Self::Zstd,
            _ => Self::Plain,
        };
        Ok((codec, Box::new(Cursor::new(start).chain(stream))))
    }

    pub fn decode(self, stream: Stream<'_>) -> io::Result<Stream<'_>> {
        Ok(match self {
            Self::Plain => stream,
            Self::Gzip => Box::new(MultiGzDecoder::new(stream)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::new(stream)?;
                decoder.window_log_max(ZSTD_WINDOW_LOG_MAX)?;
                Box::new(decoder)
            }
        })
    }
}

pub enum Item<'a> {
    Document(&'a [u8]),
    Terminator,
    End,
}

pub struct Input<'a> {
    reader: BufReader<Stream<'a>>,
    name: String,
    is_compressed: bool,
    /// Where the last item began, and where the next one does.
    offset: u64,
    next_offset: u64,
    document: Vec<u8>,
}

impl<'a> Input<'a> {
    /// `stream` is already decoded.
    pub fn new(stream: Stream<'a>, name: impl Display, is_compressed: bool) -> Self {
        let reader = BufReader::with_capacity(BUFFER_BYTES, stream);
        Self {
            reader,
            name: name.to_string(),
            is_compressed,
            offset: 0,
            next_offset: 0,
            document: Vec::new(),
        }
    }

    /// The next four bytes, or `None` at the end.
    pub fn word(&mut self) -> Result<Option<[u8; 4]>> {
        self.offset = self.next_offset;
        match self.reader.fill_buf().map(<[u8]>::is_empty) {
            Ok(true) => return Ok(None),
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(self.unreadable(&error)),
            _ => {}
        }
        let mut word = [0; 4];
        self.reader.read_exact(&mut word).map_err(|error| self.unreadable(&error))?;
        self.next_offset += 4;
        Ok(Some(word))
    }

    pub fn item(&mut self) -> Result<Item<'_>> {
        let word = match self.word()? {
            None => return Ok(Item::End),
            Some(TERMINATOR) => return Ok(Item::Terminator),
            Some(word) => word,
        };
        let length = u32::from_le_bytes(word) as usize;
        if !(5..=raw::DOCUMENT_BYTES_MAX).contains(&length) {
            return Err(self.damaged(format!("a document claims a length of {length} bytes")));
        }
        if self.document.len() < length {
            self.document.resize(length, 0);
        }
        self.document[..4].copy_from_slice(&word);
        self.reader.read_exact(&mut self.document[4..length]).map_err(|error| self.unreadable(&error))?;
        self.next_offset += length as u64 - 4;
        if self.document[length - 1] != 0 {
            return Err(self.damaged("a document does not end where its length says"));
        }
        Ok(Item::Document(&self.document[..length]))
    }

    /// An error that names the place of the last item.
    pub fn damaged(&self, what: impl Display) -> Error {
        let unpacked = if self.is_compressed { " of its uncompressed content" } else { "" };
        Error::damaged(format!("{} is damaged at byte {}{unpacked}: {what}", self.name, self.offset))
            .with_hint(DAMAGE_HINT)
    }

    /// A decompression error is damage, and an operating system error is not.
    pub fn unreadable(&self, error: &io::Error) -> Error {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => self.damaged("it is cut short"),
            _ if error.raw_os_error().is_some() => cannot_read(&self.name, error),
            _ => self.damaged(error),
        }
    }
}

pub fn cannot_read(name: impl Display, error: &io::Error) -> Error {
    Error::failed(format!("cannot read {name}: {error}"))
}

/// Whether every length inside `document` fits. For dumps that carry no checksum.
pub fn is_well_formed(document: &[u8], depth: usize) -> bool {
    depth <= raw::NESTING_MAX
        && raw::elements(document).all(|element| {
            element.is_ok_and(|element| match element.kind {
                kind::DOCUMENT | kind::ARRAY => is_well_formed(element.value, depth + 1),
                kind::STRING | kind::CODE | kind::SYMBOL => element.value.ends_with(&[0]),
                kind::BOOLEAN => matches!(element.value, [0 | 1]),
                _ => true,
            })
        })
}
