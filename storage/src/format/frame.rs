//! A frame: some bytes, compressed if that pays, encrypted if asked, under a checksum.

use std::cell::RefCell;
use std::io::Cursor;

use bytes::Bytes;
use tidemark_model::{Batch, Error, Result};
use zstd::bulk::{Compressor, Decompressor};

use super::cipher::{Cipher, TAG_BYTES};
use super::{CHECKSUM_BYTES, checksum};
use crate::buffers::Buffer;

const ZSTD_LEVEL: i32 = 1;
/// Up to this size, zstd's next level is as simple a search, and stores a twentieth less.
const SMALL_BYTES_MAX: usize = 128 << 10;
const ZSTD_LEVEL_SMALL: i32 = 2;

/// The most that one frame may hold, and so the most that a length field can make a reader allocate.
pub const CONTENT_BYTES_MAX: usize = 64 << 20;
/// The frame's length, its content's length, and the codec.
pub const HEADER_BYTES: usize = 9;
pub const FRAME_BYTES_MAX: usize = HEADER_BYTES + CONTENT_BYTES_MAX + TAG_BYTES + CHECKSUM_BYTES;

const CODEC_NONE: u8 = 0;
const CODEC_ZSTD: u8 = 1;

const SAMPLES: usize = 16;
const SAMPLE_BYTES: usize = 2 << 10;

thread_local! {
    static COMPRESSOR: RefCell<Compressor<'static>> = RefCell::default();
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

/// A frame's key, if it has one, and its number under that key.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub cipher: Option<&'a Cipher>,
    pub serial: u64,
}

/// The most that a frame of `content_bytes` takes while it is made.
pub fn bound(content_bytes: usize) -> usize {
    HEADER_BYTES + zstd::zstd_safe::compress_bound(content_bytes) + TAG_BYTES + CHECKSUM_BYTES
}

pub fn encode(content: &[u8], place: Place<'_>) -> Result<Buffer> {
    match compress(content)? {
        Some(frame) => finish(frame, CODEC_ZSTD, content.len(), place),
        None => {
            let mut frame = begin(content.len())?;
            frame.extend_from_slice(content);
            finish(frame, CODEC_NONE, content.len(), place)
        }
    }
}

/// Encodes the documents back to back.
pub fn encode_batch(batch: Batch, place: Place<'_>) -> Result<Buffer> {
    if let Some(content) = batch.as_stream() {
        return encode(content, place);
    }
    // Gathered behind a header, so that what does not compress needs no second copy.
    let content_bytes = batch.document_bytes();
    let mut gathered = begin(content_bytes)?;
    batch.append_to(&mut gathered);
    drop(batch);
    match compress(&gathered[HEADER_BYTES..])? {
        Some(frame) => finish(frame, CODEC_ZSTD, content_bytes, place),
        None => finish(gathered, CODEC_NONE, content_bytes, place),
    }
}

/// Moves a frame that was encoded with no key to `place`, without compressing it again.
pub fn seal(plain: &[u8], place: Place<'_>) -> Result<Buffer> {
    check(plain)?;
    let mut frame = Buffer::with_capacity(plain.len() + TAG_BYTES);
    frame.extend_from_slice(&plain[..plain.len() - CHECKSUM_BYTES]);
    finish(frame, plain[8], content_length(plain)?, place)
}

fn begin(content_bytes: usize) -> Result<Buffer> {
    if content_bytes > CONTENT_BYTES_MAX {
        return Err(Error::failed(format!(
            "a frame of {content_bytes} bytes is over the limit of {CONTENT_BYTES_MAX}"
        )));
    }
    let mut frame = Buffer::with_capacity(bound(content_bytes));
    frame.resize(HEADER_BYTES, 0);
    Ok(frame)
}

/// An unfinished frame, or `None` if compression does not pay.
fn compress(content: &[u8]) -> Result<Option<Buffer>> {
    let failed = |error| Error::failed(format!("cannot compress: {error}"));
    COMPRESSOR.with_borrow_mut(|compressor| {
        let level = if content.len() <= SMALL_BYTES_MAX { ZSTD_LEVEL_SMALL } else { ZSTD_LEVEL };
        compressor.set_compression_level(level).map_err(failed)?;
        if content.len() >= 8 * SAMPLES * SAMPLE_BYTES {
            let stretches = content.chunks_exact(content.len() / SAMPLES);
            let sample = stretches.map(|stretch| &stretch[..SAMPLE_BYTES]).collect::<Vec<_>>().concat();
            if compressor.compress(&sample).map_err(failed)?.len() * 100 > sample.len() * 97 {
                return Ok(None);
            }
        }
        let mut frame = begin(content.len())?;
        let mut body = Cursor::new(&mut *frame);
        body.set_position(HEADER_BYTES as u64);
        let compressed_bytes = compressor.compress_to_buffer(content, &mut body).map_err(failed)?;
        Ok((compressed_bytes < content.len()).then_some(frame))
    })
}

fn finish(mut frame: Buffer, codec: u8, content_bytes: usize, place: Place<'_>) -> Result<Buffer> {
    let frame_bytes = frame.len() + place.cipher.map_or(0, |_| TAG_BYTES) + CHECKSUM_BYTES;
    frame[..4].copy_from_slice(&(frame_bytes as u32).to_le_bytes());
    frame[4..8].copy_from_slice(&(content_bytes as u32).to_le_bytes());
    frame[8] = codec;
    if let Some(cipher) = place.cipher {
        cipher.seal(place.serial, &mut frame, HEADER_BYTES)?;
    }
    let checksum = checksum(&[&frame]);
    frame.extend_from_slice(&checksum);
    Ok(frame)
}

fn length_at(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

/// The length of the frame that `bytes` start with, if it is one that a frame can have.
pub fn length(bytes: &[u8]) -> Result<usize> {
    length_at(bytes, 0)
        .filter(|length| (HEADER_BYTES + CHECKSUM_BYTES..=FRAME_BYTES_MAX).contains(length))
        .ok_or_else(|| Error::damaged("a frame has an impossible length"))
}

pub fn content_length(frame: &[u8]) -> Result<usize> {
    length_at(frame, 4)
        .filter(|&length| length <= CONTENT_BYTES_MAX)
        .ok_or_else(|| Error::damaged("a frame's content has an impossible length"))
}

/// The checksum that ends `frame`, signed as BSON needs it.
pub fn stated_checksum(frame: &[u8]) -> i64 {
    frame.last_chunk().map_or(0, |bytes| i64::from_le_bytes(*bytes))
}

/// Checks a whole frame as far as that can be done without its key.
pub fn check(frame: &[u8]) -> Result<()> {
    let (checked, stated) = frame.split_at(frame.len().saturating_sub(CHECKSUM_BYTES));
    if checksum(&[checked]) != stated || length(frame)? != frame.len() {
        return Err(Error::damaged("a frame's checksum does not match"));
    }
    Ok(())
}

/// Checks a whole frame and gives its content.
pub fn decode(frame: &Bytes, place: Place<'_>) -> Result<Bytes> {
    check(frame)?;
    let (content_bytes, codec) = (content_length(frame)?, frame[8]);
    let mut body = frame.slice(HEADER_BYTES..frame.len() - CHECKSUM_BYTES);
    if let Some(cipher) = place.cipher {
        let mut opened = Buffer::with_capacity(body.len());
        opened.extend_from_slice(&body);
        cipher.open(place.serial, &frame[..HEADER_BYTES], &mut opened)?;
        body = opened.freeze();
    }
    let content = match codec {
        CODEC_NONE => body,
        CODEC_ZSTD => {
            let mut content = Buffer::with_capacity(content_bytes);
            DECOMPRESSOR
                .with_borrow_mut(|decompressor| decompressor.decompress_to_buffer(&body, &mut *content))
                .map_err(|error| Error::damaged(format!("a frame does not decompress: {error}")))?;
            content.freeze()
        }
        _ => return Err(Error::damaged(format!("a frame has the unknown codec {codec}"))),
    };
    if content.len() != content_bytes {
        return Err(Error::damaged("a frame's content is not as long as it says"));
    }
    Ok(content)
}
