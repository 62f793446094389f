//! The codec's decoder and the filters, on anything that a store can hold.

use tidemark_codec::{Filter, KeyNumber, decode, encode_as_columns};

/// An input is the sizes of the content and of the head in two bytes each, the head, and the body.
/// The head is compressed here, since few mutations of compressed bytes would get past zstd.
pub fn check(input: &[u8]) {
    let Some((&[a, b, c, d], rest)) = input.split_first_chunk() else { return };
    let content_bytes = usize::from(u16::from_le_bytes([a, b]));
    let (head, body) = rest.split_at(rest.len().min(u16::from_le_bytes([c, d]).into()));
    let stored_head = zstd::bulk::compress(head, -9).unwrap();
    let sizes = [content_bytes, head.len(), stored_head.len()].map(varint);
    let block = [sizes.as_flattened(), &stored_head, &varint(body.len()), body].concat();
    for stored in [&block, rest] {
        let mut content = Vec::new();
        if decode(stored, content_bytes, &mut content).is_ok() {
            assert_eq!(content.len(), content_bytes);
        }
    }
    if let Ok(filter) = Filter::from_bytes(rest, content_bytes) {
        filter.may_hold(KeyNumber::of(head));
    }
}

fn varint(number: usize) -> [u8; 3] {
    [number as u8 | 0x80, (number >> 7) as u8 | 0x80, (number >> 14) as u8]
}

fn take_varint(rest: &mut &[u8]) -> usize {
    let bytes = rest.split_off(..=rest.iter().position(|&byte| byte < 0x80).unwrap()).unwrap();
    bytes.iter().rev().fold(0, |number, &byte| number << 7 | usize::from(byte & 0x7f))
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |content: Vec<u8>| {
        let stored = encode_as_columns(&content).unwrap();
        let mut rest = &stored[..];
        let [content_bytes, head_bytes, stored_head_bytes] = [(); 3].map(|()| take_varint(&mut rest));
        let head = zstd::bulk::decompress(rest.split_off(..stored_head_bytes).unwrap(), head_bytes).unwrap();
        take_varint(&mut rest);
        let sizes = [content_bytes, head_bytes].map(|size| (size as u16).to_le_bytes());
        [sizes.as_flattened(), &head, rest].concat()
    };
    super::codec_round_trip::seeds()
        .into_iter()
        .flat_map(|content| [content.repeat(12), content])
        .map(seed)
        .collect()
}
