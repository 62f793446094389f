//! Blocks back into content.

use std::io::Cursor;

use zstd::bulk::Decompressor;

use crate::input::{Input, Malformed, require};
use crate::join::{Joiner, SPARE_BYTES};
use crate::kinds::{BLOCK_BYTES_MAX, head_bytes_max};
use crate::pool::{HELD_BYTES_MAX, Pool};
use crate::streams::Reader;

/// Replaces `out` with the content, which must have `content_bytes`.
///
/// `out` needs room for [`SPARE_BYTES`] more than that, or it grows. Whatever `stored` says, the memory
/// used besides is bounded by the size of one block.
pub fn decode(stored: &[u8], content_bytes: usize, out: &mut Vec<u8>) -> Result<(), Malformed> {
    static DECODERS: Pool<Decoder> = Pool::new();
    DECODERS.with(|decoder| {
        let decoded = decoder.decode(Input(stored), content_bytes, out);
        if decoder.joiner.held_bytes() + decoder.head.capacity() > HELD_BYTES_MAX {
            *decoder = Decoder::default();
        }
        decoded
    })
}

#[derive(Default)]
struct Decoder {
    joiner: Joiner,
    head: Vec<u8>,
    zstd: Decompressor<'static>,
}

impl Decoder {
    fn decode(
        &mut self,
        mut input: Input<'_>,
        content_bytes: usize,
        out: &mut Vec<u8>,
    ) -> Result<(), Malformed> {
        out.clear();
        out.reserve_exact(content_bytes + SPARE_BYTES);
        while out.len() < content_bytes {
            let block_bytes = input.size(BLOCK_BYTES_MAX.min(content_bytes - out.len()))?;
            if block_bytes == 0 {
                let mut end = Cursor::new(&mut *out);
                end.set_position(end.get_ref().len() as u64);
                self.zstd.decompress_to_buffer(input.0, &mut end).map_err(|_| Malformed)?;
                return require(out.len() == content_bytes);
            }
            self.head.resize(input.size(head_bytes_max(block_bytes))?, 0);
            let head_bytes = self.zstd.decompress_to_buffer(input.sized()?, &mut self.head[..]);
            require(head_bytes.ok() == Some(self.head.len()))?;
            let reader =
                Reader { head: Input(&self.head), body: Input(input.sized()?), zstd: &mut self.zstd };
            self.joiner.join(reader, block_bytes, out)?;
        }
        require(input.0.is_empty())
    }
}
