//! The envelope of every object but a pack: a header, frames, and a checksum that covers its key.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tidemark_model::{Error, Result, raw};

use super::cipher::{Cipher, Secrets};
use super::frame::{self, Place};
use super::keys::Key;
use super::{CHECKSUM_BYTES, checksum};

const MAGIC: &[u8; 4] = b"TDMK";
const VERSION: u8 = 2;
/// The magic, the version, whether it is encrypted, the number of frames, and a salt.
const HEADER_BYTES: usize = 4 + 1 + 1 + 4 + 16;
const RECORD_FRAME_BYTES: usize = 4 << 20;
const RECORD_BYTES_MAX: usize = 1 << 30;

/// The header of one object, and the cipher of its frames.
pub struct Envelope {
    header: Vec<u8>,
    cipher: Option<Cipher>,
}

impl Envelope {
    /// For a new object of `frames` frames. With no `secrets`, anyone can read it.
    pub fn new(key: &str, frames: usize, secrets: Option<&Secrets>) -> Result<Self> {
        let salt: [u8; 16] = rand::random();
        let flags = [version_of(key), is_encrypted(secrets).into()];
        Self::with_header([&MAGIC[..], &flags, &(frames as u32).to_le_bytes(), &salt].concat(), key, secrets)
    }

    fn with_header(header: Vec<u8>, key: &str, secrets: Option<&Secrets>) -> Result<Self> {
        let scope = [&header, key.as_bytes()].concat();
        Ok(Self { header, cipher: secrets.map(|secrets| secrets.cipher(&scope)).transpose()?.flatten() })
    }

    pub fn place(&self, frame: usize) -> Place<'_> {
        Place { cipher: self.cipher.as_ref(), serial: frame as u64 }
    }

    pub fn wrap(&self, key: &str, frames: &[impl AsRef<[u8]>]) -> Bytes {
        let frame_bytes: usize = frames.iter().map(|frame| frame.as_ref().len()).sum();
        let mut object = Vec::with_capacity(HEADER_BYTES + frame_bytes + CHECKSUM_BYTES);
        object.extend_from_slice(&self.header);
        frames.iter().for_each(|frame| object.extend_from_slice(frame.as_ref()));
        let checksum = checksum(&[key.as_bytes(), &object]);
        object.extend_from_slice(&checksum);
        object.into()
    }

    /// Checks a stored object, and gives its frames, still encoded.
    pub fn unwrap(key: &str, object: &Bytes, secrets: Option<&Secrets>) -> Result<(Self, Vec<Bytes>)> {
        let (checked, stated) = object.split_at(object.len().saturating_sub(CHECKSUM_BYTES));
        // The checksum comes first, so that a flipped bit is never taken for a newer version.
        if checksum(&[key.as_bytes(), checked]) != stated || !checked.starts_with(MAGIC) {
            return Err(Error::damaged("its checksum does not match"));
        }
        let header = checked.get(..HEADER_BYTES).ok_or_else(|| Error::damaged("it is cut short"))?;
        if !(1..=VERSION).contains(&header[4]) {
            return Err(Error::refused(format!(
                "{key} has format version {}, and this program reads up to {VERSION}",
                header[4]
            ))
            .with_hint("use a newer version of Tidemark"));
        }
        if header[5] != u8::from(is_encrypted(secrets)) {
            return Err(Error::damaged("it is not encrypted as its repository is"));
        }
        let mut rest = object.slice(HEADER_BYTES..checked.len());
        let mut frames = Vec::new();
        while !rest.is_empty() {
            let length = frame::length(&rest)?.min(rest.len());
            frames.push(rest.split_to(length));
        }
        if frames.is_empty() || header[6..10] != (frames.len() as u32).to_le_bytes() {
            return Err(Error::damaged("it does not have as many frames as it says"));
        }
        Ok((Self::with_header(header.to_vec(), key, secrets)?, frames))
    }
}

/// Readers of format 1 ignore unknown fields, so only objects that they cannot misread are written as version
/// 1. The index is not one, since it would show them backups whose outcomes they refuse.
fn version_of(key: &str) -> u8 {
    match Key::parse(key) {
        Some(
            Key::Marker
            | Key::Password(_)
            | Key::RemovedPassword(_)
            | Key::Tombstone(_)
            | Key::Pin { .. }
            | Key::Break { .. }
            | Key::Trim { .. }
            | Key::Check(_)
            | Key::Start { .. }
            | Key::Running { .. },
        ) => 1,
        _ => VERSION,
    }
}

fn is_encrypted(secrets: Option<&Secrets>) -> bool {
    secrets.is_some_and(|secrets| secrets.master().is_some())
}

pub fn to_bson(value: &impl Serialize) -> Result<Vec<u8>> {
    let document = bson::serialize_to_vec(value)?;
    if document.len() > RECORD_BYTES_MAX {
        return Err(Error::failed(format!("a record is over the limit of {RECORD_BYTES_MAX} bytes")));
    }
    Ok(document)
}

pub fn from_bson<T: DeserializeOwned>(document: &[u8]) -> Result<T> {
    check_nesting(document, 0)?;
    bson::deserialize_from_slice(document)
        .map_err(|error| Error::damaged(format!("it does not hold what its name says: {error}")))
}

/// The deserializer recurses without a limit of its own.
fn check_nesting(document: &[u8], depth: usize) -> Result<()> {
    if depth > raw::NESTING_MAX {
        return Err(Error::damaged(format!("it nests deeper than {} levels", raw::NESTING_MAX)));
    }
    for element in raw::elements(document) {
        let element = element.map_err(Error::damaged)?;
        match element.kind {
            raw::kind::DOCUMENT | raw::kind::ARRAY => check_nesting(element.value, depth + 1)?,
            raw::kind::CODE_WITH_SCOPE => return Err(Error::damaged("it holds code")),
            _ => (),
        }
    }
    Ok(())
}

/// A record is an object that holds one BSON document.
pub fn encode_record(key: &str, document: &[u8], secrets: Option<&Secrets>) -> Result<Bytes> {
    let contents = document.chunks(RECORD_FRAME_BYTES);
    let envelope = Envelope::new(key, contents.len(), secrets)?;
    let encode = if version_of(key) == 1 { frame::encode_uncompressed } else { frame::encode };
    let frames = contents.enumerate().map(|(at, content)| encode(content, envelope.place(at)));
    Ok(envelope.wrap(key, &frames.collect::<Result<Vec<_>>>()?))
}

pub fn decode_record(key: &str, object: &Bytes, secrets: Option<&Secrets>) -> Result<Vec<u8>> {
    let (envelope, frames) = Envelope::unwrap(key, object, secrets)?;
    let mut document = Vec::new();
    for (at, frame) in frames.iter().enumerate() {
        if document.len() + frame::content_length(frame)? > RECORD_BYTES_MAX {
            return Err(Error::damaged(format!("it is over the limit of {RECORD_BYTES_MAX} bytes")));
        }
        document.extend_from_slice(&frame::decode(frame, envelope.place(at))?);
    }
    Ok(document)
}
