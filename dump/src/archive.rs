//! mongodump's archive: a catalog, and then blocks of documents from several collections in turn.

use std::collections::HashMap;
use std::io::{self, Write};

use bson::{RawDocumentBuf, rawdoc};
use crc_fast::{CrcAlgorithm, Digest};
use tidemark_model::{Batch, Error, Namespace, Result, raw};

use super::input::{Codec, Input, Item, Stream, TERMINATOR, cannot_read};
use super::metadata::{Metadata, TextLimit};
use super::output::{Output, cannot_write};
use super::{ExportedCollection, Receiver, Slot, Writer};

const MAGIC: [u8; 4] = [0x6D, 0xE2, 0x99, 0x81];
const FORMAT_VERSION: &str = "0.1";
/// `mongodump --gzip | zstd` gives two layers of compression.
const COMPRESSION_LAYERS_MAX: usize = 2;

fn checksum() -> Digest {
    Digest::new(CrcAlgorithm::Crc64Xz)
}

/// A namespace of the catalog, until its last block.
struct Open {
    slot: Slot,
    checksum: Digest,
}

fn unpacked<'a>(mut stream: Stream<'a>, name: &str) -> Result<Input<'a>> {
    let mut is_compressed = false;
    for _ in 0..COMPRESSION_LAYERS_MAX {
        let (codec, sniffed) = Codec::sniff(stream)
            .map_err(|error| Input::new(Box::new(io::empty()), name, is_compressed).unreadable(&error))?;
        stream = codec.decode(sniffed).map_err(|error| cannot_read(name, &error))?;
        is_compressed |= codec != Codec::Plain;
    }
    Ok(Input::new(stream, name, is_compressed))
}

/// Whether the stream starts as an archive does, plain or compressed.
pub(super) fn is_archive(stream: Stream<'_>) -> bool {
    matches!(unpacked(stream, "").and_then(|mut input| input.word()), Ok(Some(MAGIC)))
}

/// Reads a whole archive, plain or compressed, and returns the version of the server it came from.
pub fn read(stream: Stream<'_>, name: &str, receiver: &mut dyn Receiver) -> Result<Option<String>> {
    let mut input = unpacked(stream, name)?;
    match input.word()? {
        Some(MAGIC) => {}
        None => return Err(input.damaged("it is empty")),
        Some(_) => {
            return Err(Error::refused(format!("{name} is not a mongodump archive")).with_hint(
                "give the file that `mongodump --archive` wrote, the folder that `mongodump --out` did, or a .bson file; \
                 unpack a tar or zip file first",
            ));
        }
    }
    let prelude = next_in_block(&mut input)?.ok_or_else(|| input.damaged("its prelude has no header"))?;
    match prelude.get_str("version") {
        Ok(FORMAT_VERSION) => {}
        Ok(other) => {
            return Err(Error::refused(format!("{name} is an archive of the unknown version {other:?}")));
        }
        Err(_) => return Err(input.damaged("its prelude names no version")),
    }
    let mut open = read_catalog(&mut input, receiver)?;
    while read_block(&mut input, &mut open, receiver)? {}
    match open.keys().min() {
        Some(unfinished) => {
            Err(input.damaged(format!("it is cut short, before the end of {}", show(unfinished))))
        }
        None => Ok(prelude.get_str("server_version").ok().map(Into::into)),
    }
}

fn next_in_block(input: &mut Input<'_>) -> Result<Option<RawDocumentBuf>> {
    match input.item()? {
        Item::Document(document) => raw::to_owned(document).map(Some),
        Item::Terminator => Ok(None),
        Item::End => Err(input.damaged("it is cut short")),
    }
}

fn namespace_of(header: &RawDocumentBuf) -> Option<Namespace> {
    Some(Namespace::new(header.get_str("db").ok()?, header.get_str("collection").ok()?))
}

fn is_oplog(namespace: &Namespace) -> bool {
    namespace.database().is_empty() && namespace.collection() == "oplog"
}

fn show(namespace: &Namespace) -> String {
    if is_oplog(namespace) { "the oplog".into() } else { namespace.to_string() }
}

fn read_catalog(input: &mut Input<'_>, receiver: &mut dyn Receiver) -> Result<HashMap<Namespace, Open>> {
    let mut open = HashMap::new();
    while let Some(listed) = next_in_block(input)? {
        let namespace = namespace_of(&listed).ok_or_else(|| input.damaged("its catalog lacks a name"))?;
        if open.contains_key(&namespace.logical()) {
            return Err(input.damaged(format!("its catalog lists {} twice", show(&namespace))));
        }
        let metadata = match listed.get_str("metadata") {
            Ok("") => Ok(None),
            Ok(text) => {
                TextLimit::within(receiver.memory_bytes())
                    .check(text.as_bytes(), format_args!("the metadata of {namespace}"))?;
                Metadata::parse(text.as_bytes()).map(Some)
            }
            Err(_) => Err(Error::damaged("it is not text")),
        };
        let metadata =
            metadata.map_err(|error| input.damaged(format!("the metadata of {namespace}: {error}")))?;
        let slot =
            if is_oplog(&namespace) { Slot::Oplog } else { receiver.collection(&namespace, metadata)? };
        open.insert(namespace.logical(), Open { slot, checksum: checksum() });
    }
    Ok(open)
}

/// Returns whether there was a block.
fn read_block(
    input: &mut Input<'_>,
    open: &mut HashMap<Namespace, Open>,
    receiver: &mut dyn Receiver,
) -> Result<bool> {
    let header = match input.item()? {
        Item::End => return Ok(false),
        Item::Terminator => return Err(input.damaged("a block has no header")),
        Item::Document(header) => raw::to_owned(header)?,
    };
    let (Some(namespace), Ok(is_last), Ok(expected)) =
        (namespace_of(&header), header.get_bool("EOF"), header.get_i64("CRC"))
    else {
        return Err(input.damaged("a block's header is malformed"));
    };
    // The blocks of a time series go by its own name or by its buckets', depending on the tool.
    let namespace = namespace.logical();
    let name = show(&namespace);
    let Some(current) = open.get_mut(&namespace) else {
        return Err(input.damaged(format!("a block belongs to {name}, which is not listed or has ended")));
    };
    if is_last {
        if current.checksum.finalize() != expected as u64 {
            return Err(
                input.damaged(format!("the documents of {name}, which end here, fail their checksum"))
            );
        }
        if next_in_block(input)?.is_some() {
            return Err(input.damaged(format!("documents follow the end of {name}")));
        }
        receiver.end(current.slot)?;
        open.remove(&namespace);
        return Ok(true);
    }
    loop {
        match input.item().map_err(|error| error.context(format!("cannot read {name}")))? {
            Item::Document(document) => {
                current.checksum.update(document);
                receiver.document(current.slot, document)?;
            }
            Item::Terminator => return Ok(true),
            Item::End => return Err(input.damaged(format!("it is cut short, before the end of {name}"))),
        }
    }
}

/// Writes the collections one after another, each as one block.
pub struct ArchiveWriter {
    output: Output,
    checksum: Digest,
}

impl ArchiveWriter {
    pub(super) fn new(
        mut output: Output,
        server_version: &str,
        entries: &[ExportedCollection],
    ) -> Result<Self> {
        let prelude = rawdoc! {
            "concurrent_collections": 1,
            "version": FORMAT_VERSION,
            "server_version": server_version,
            "tool_version": super::TOOL_VERSION,
        };
        let mut bytes = [&MAGIC, prelude.as_bytes()].concat();
        for ExportedCollection { namespace, metadata } in entries {
            let listed = rawdoc! {
                "db": namespace.database(),
                "collection": namespace.logical().collection(),
                "metadata": metadata.to_json()?,
                "size": 0,
                "type": metadata.kind(),
            };
            bytes.extend_from_slice(listed.as_bytes());
        }
        // Each block is ended by the start of the next, so that what has been written never stops
        // between two blocks, where a reader could take it for a whole archive.
        output.write_all(&bytes).map_err(cannot_write)?;
        Ok(Self { output, checksum: checksum() })
    }

    fn start_block(
        &mut self,
        ExportedCollection { namespace, .. }: &ExportedCollection,
        checksum: Option<u64>,
    ) -> io::Result<()> {
        let header = rawdoc! {
            "db": namespace.database(),
            "collection": namespace.collection(),
            "EOF": checksum.is_some(),
            "CRC": checksum.unwrap_or(0) as i64,
        };
        self.output.write_all(&[&TERMINATOR, header.as_bytes()].concat())
    }
}

impl Writer for ArchiveWriter {
    fn begin(&mut self, entry: &ExportedCollection) -> Result<()> {
        self.start_block(entry, None).map_err(cannot_write)
    }

    fn documents(&mut self, batch: &Batch) -> Result<()> {
        super::runs(batch).try_for_each(|run| {
            self.checksum.update(run);
            self.output.write_all(run).map_err(cannot_write)
        })
    }

    fn end(&mut self, entry: &ExportedCollection) -> Result<()> {
        let checksum = self.checksum.finalize_reset();
        self.start_block(entry, Some(checksum)).map_err(cannot_write)
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.output.write_all(&TERMINATOR).map_err(cannot_write)?;
        self.output.finish()
    }
}
