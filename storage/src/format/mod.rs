//! The stored bytes and their names, as `docs/format.md` specifies them. Nothing here does I/O.

pub mod cipher;
pub mod frame;
pub mod keys;
pub mod object;
pub(crate) mod slot;

/// CRC-64/NVME of `parts` in a row.
pub fn checksum(parts: &[&[u8]]) -> [u8; CHECKSUM_BYTES] {
    let mut digest = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc64Nvme);
    parts.iter().for_each(|part| digest.update(part));
    digest.finalize().to_le_bytes()
}

const CHECKSUM_BYTES: usize = 8;
