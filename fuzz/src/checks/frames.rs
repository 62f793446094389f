//! Frames, and the envelope that holds those of every object but a pack.

use bson::doc;
use bytes::Bytes;
use tidemark_model::Batch;
use tidemark_storage::format::{
    checksum,
    cipher::Cipher,
    frame::{self, Place},
    object,
};

use super::stream;

const KEY: &str = "some/key";
const PLAIN: Place<'static> = Place { cipher: None, serial: 0 };
const CHECKSUM_BYTES: usize = 8;
const ENVELOPE_HEADER_BYTES: usize = 26;

pub fn check(input: &[u8]) {
    let cipher = Cipher::new(&[7; 32]).unwrap();
    let secret = Place { cipher: Some(&cipher), serial: 1 };
    let _ = frame::decode(&Bytes::copy_from_slice(input), PLAIN);

    // With right lengths and checksums, the input reaches what lies behind them.
    let sealed = Bytes::from(seal(input));
    if let Ok(content) = frame::decode(&sealed, PLAIN) {
        assert!(content.len() <= frame::CONTENT_BYTES_MAX);
        Batch::from_stream(content)
            .iter()
            .for_each(|batch| assert_eq!(batch.documents().count(), batch.len()));
    }
    assert!(frame::decode(&sealed, secret).is_err(), "a frame was accepted that was never encrypted");
    let (header, rest) = input.split_at(input.len().min(ENVELOPE_HEADER_BYTES));
    for body in [input.to_vec(), [header, &seal(rest)].concat()] {
        let envelope = [&body[..], &checksum(&[KEY.as_bytes(), &body])].concat();
        let _ = object::decode_record(KEY, &envelope.into(), None);
    }

    for place in [PLAIN, secret] {
        let mut stored = frame::encode(input, place).unwrap().to_vec();
        assert_eq!(frame::decode(&stored.clone().into(), place).unwrap(), input);
        let flipped = usize::from(input.first().copied().unwrap_or(0)) * stored.len() / 256;
        stored[flipped] ^= 1;
        assert!(frame::decode(&stored.into(), place).is_err(), "a flipped bit went unnoticed");
    }
}

/// Makes a frame of all that lies between a frame's length and its checksum.
fn seal(middle: &[u8]) -> Vec<u8> {
    let checked = [&((4 + middle.len() + CHECKSUM_BYTES) as u32).to_le_bytes(), middle].concat();
    [&checked[..], &checksum(&[&checked])].concat()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let middle = |frame: &[u8]| frame[4..frame.len() - CHECKSUM_BYTES].to_vec();
    let contents =
        [1, 40].map(|count| stream((0..count).map(|n| doc! { "_id": n, "text": "the same again" })));
    let seeds = contents.iter().flat_map(|content| {
        let record = object::encode_record(KEY, content, None).unwrap();
        let (header, frame) = record[..record.len() - CHECKSUM_BYTES].split_at(ENVELOPE_HEADER_BYTES);
        [middle(frame), [header, &middle(frame)].concat()]
    });
    seeds.collect()
}
