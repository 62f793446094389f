//! mongodump's archives and their metadata, and the Extended JSON that is made of documents.

use bson::doc;
use tidemark_dump::{Metadata, Receiver, Slot, archive};
use tidemark_model::json::JsonWriter;
use tidemark_model::{Namespace, Result};

use super::{documents, every_type, stream};

const MAGIC: &[u8] = &[0x6D, 0xE2, 0x99, 0x81];
const TERMINATOR: &[u8] = &[0xFF; 4];
const EMPTY_DOCUMENT_BYTES: usize = 5;

struct Reader;

impl Receiver for Reader {
    fn collection(&mut self, namespace: &Namespace, metadata: Option<Metadata>) -> Result<Slot> {
        if let Some(metadata) = metadata {
            Metadata::of(&metadata.into_spec(namespace.clone())?)?.to_json()?;
        }
        Ok(Slot::Collection(0))
    }

    fn document(&mut self, _: Slot, document: &[u8]) -> Result<()> {
        assert_eq!(documents(document), [document], "a reader passed on what is not one document");
        JsonWriter::default().document(document)
    }

    fn end(&mut self, _: Slot) -> Result<()> {
        Ok(())
    }
}

pub fn check(input: &[u8]) {
    // An empty document stands for a terminator, so that the input is BSON throughout and mutates well.
    let items = documents(input)
        .into_iter()
        .map(|item| if item.len() == EMPTY_DOCUMENT_BYTES { TERMINATOR } else { item });
    for bytes in [
        input.to_vec(),
        [MAGIC, input].concat(),
        [MAGIC].into_iter().chain(items).collect::<Vec<_>>().concat(),
    ] {
        let _ = archive::read(Box::new(&bytes[..]), "input", &mut Reader);
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let metadata = [
        r#"{"options": {"capped": true, "size": {"$numberLong": "4096"}}, "uuid": "01010101010101010101010101010101",
            "indexes": [{"v": {"$numberInt": "2"}, "key": {"_id": 1.0}, "name": "_id_", "ns": "d.c"}], "type": "collection"}"#,
        r#"{"options": {"timeseries": {"timeField": "t", "metaField": "m", "granularity": "hours"}},
            "indexes": [{"key": {"m.a": 1, "t": -1}, "name": "i"}], "type": "timeseries"}"#,
        r#"{"options": {"viewOn": "e", "pipeline": [{"$match": {"a": {"$regex": "^a", "$options": "i"}}}]}, "type": "view"}"#,
    ];
    let header = |is_last: bool| doc! { "db": "d", "collection": "c", "EOF": is_last, "CRC": 0_i64 };
    let archives = metadata.map(|metadata| {
        let prelude = [
            doc! { "version": "0.1", "server_version": "8.0.0" },
            doc! { "db": "d", "collection": "c", "metadata": metadata },
        ];
        stream(prelude.into_iter().chain([
            doc! {},
            header(false),
            every_type(),
            doc! {},
            header(true),
            doc! {},
        ]))
    });
    // The starts of gzip and of zstd.
    archives
        .into_iter()
        .chain([b"\x1f\x8b\x08\0\0\0\0\0\0\x03".into(), b"\x28\xb5\x2f\xfd\x20\0\x01\0\0".into()])
        .collect()
}
