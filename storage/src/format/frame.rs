//! A frame: some bytes, compressed if that saves space, encrypted if asked, under a checksum.

use std::cell::RefCell;

use bytes::Bytes;
use tidemark_codec as codec;
use tidemark_model::{Batch, Error, Result};
use zstd::bulk::Decompressor;

use super::cipher::{Cipher, TAG_BYTES};
use super::{CHECKSUM_BYTES, checksum};
use crate::buffers::Buffer;

/// The most that one frame may hold, and so the most that a length field can make a reader allocate.
pub const CONTENT_BYTES_MAX: usize = 64 << 20;
/// The frame's length, its content's length, and the codec.
pub const HEADER_BYTES: usize = 9;
pub const FRAME_BYTES_MAX: usize = HEADER_BYTES + CONTENT_BYTES_MAX + TAG_BYTES + CHECKSUM_BYTES;

const CODEC_NONE: u8 = 0;
/// Only format 1 wrote this.
const CODEC_ZSTD: u8 = 1;
const CODEC_COLUMNS: u8 = 2;

thread_local! {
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
    HEADER_BYTES + CHECKSUM_BYTES + codec::bound(content_bytes) + TAG_BYTES + CHECKSUM_BYTES
}

pub fn encode(content: &[u8], place: Place<'_>) -> Result<Buffer> {
    match compress(content)? {
        Some(frame) => finish(frame, CODEC_COLUMNS, content.len(), place),
        None => encode_uncompressed(content, place),
    }
}

/// A frame that readers of every format know.
pub fn encode_uncompressed(content: &[u8], place: Place<'_>) -> Result<Buffer> {
    let mut frame = begin(content.len())?;
    frame.extend_from_slice(content);
    finish(frame, CODEC_NONE, content.len(), place)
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
        Some(frame) => finish(frame, CODEC_COLUMNS, content_bytes, place),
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

/// An unfinished frame, or `None` if compression saves nothing.
fn compress(content: &[u8]) -> Result<Option<Buffer>> {
    let mut frame = begin(content.len())?;
    frame.resize(HEADER_BYTES + CHECKSUM_BYTES, 0);
    let is_smaller = codec::encode(content, &mut frame)
        .map_err(|error| Error::failed(format!("cannot compress: {error}")))?;
    if !is_smaller || frame.len() >= HEADER_BYTES + content.len() {
        return Ok(None);
    }
    frame[HEADER_BYTES..][..CHECKSUM_BYTES].copy_from_slice(&checksum(&[content]));
    Ok(Some(frame))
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
    let content_bytes = content_length(frame)?;
    let codec = frame[8];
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
        CODEC_COLUMNS => decompress(&body, content_bytes)?,
        _ => return Err(Error::damaged(format!("a frame has the unknown codec {codec}"))),
    };
    if content.len() != content_bytes {
        return Err(Error::damaged("a frame's content is not as long as it says"));
    }
    Ok(content)
}

fn decompress(body: &[u8], content_bytes: usize) -> Result<Bytes> {
    let (stated, stored) = body.split_at(body.len().min(CHECKSUM_BYTES));
    let mut content = Buffer::with_capacity(content_bytes + codec::SPARE_BYTES);
    codec::decode(stored, content_bytes, &mut content)
        .map_err(|error| Error::damaged(format!("a frame does not decompress: {error}")))?;
    // The frame's checksum detects damage in the store. This one detects a fault of the codec.
    if checksum(&[&content]) != stated {
        return Err(Error::damaged("a frame's content does not match its checksum"));
    }
    Ok(content.freeze())
}
