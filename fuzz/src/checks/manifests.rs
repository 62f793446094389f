//! A manifest's document, and the keys of objects, which say much of what a repository holds.

use bson::{Bson, doc, rawdoc};
use tidemark_model::{
    Chunk, CollectionId, CollectionSpec, Layout, Namespace, OpTime, OplogSpan, Point, Selection, SetRole,
    Sharding,
};
use tidemark_storage::{
    BackupHead, CollectionCopy, Consistency, FrameRef, Group, Manifest, Origin, SetCopy, SetOplog,
    format::{keys::Key, object},
};

pub fn check(input: &[u8]) {
    if let Ok(manifest) = object::from_bson::<Manifest>(input) {
        assert_eq!(object::from_bson::<Manifest>(&object::to_bson(&manifest).unwrap()).unwrap(), manifest);
    }
    if let Some(key) = str::from_utf8(input).ok().and_then(Key::parse) {
        assert_eq!(key.to_string().as_bytes(), input, "two names are one key");
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (id, token) = ("20260131-120000-0a1b2c3d4e", "0123456789abcdef01234567");
    let frame = doc! { "pack": "pack", "offset": 0, "serial": 0, "checksum": -1, "documents": 1, "bytes": 5, "stored_bytes": 22 };
    let frames: Vec<FrameRef> = vec![bson::deserialize_from_document(frame).unwrap()];
    let spec = CollectionSpec {
        namespace: Namespace::new("d", "c"),
        id: Some(CollectionId([1; 16])),
        options: rawdoc! { "capped": true },
        indexes: vec![rawdoc! { "name": "_id_", "key": { "_id": 1 } }],
    };
    let [min, max] = [Bson::MinKey, Bson::MaxKey].map(|end| (&doc! { "k": end }).try_into().unwrap());
    let chunks = vec![Chunk { min, max, shard: "a".into(), bytes: 5 }];
    let sharding = Some(Sharding { key: rawdoc! { "k": 1 }, unique: false, chunks, zones: Vec::new() });
    let point = Point::new(9, 1);
    let time = OpTime::default();
    let span = OplogSpan { after: time, last: time, settled: time };
    let manifest = Manifest {
        head: BackupHead {
            id: id.parse().unwrap(),
            group: Group { deployment: token.into(), selection: Selection::new(&["d.*"], &["d.x"]).unwrap() },
            label: "rs0".into(),
            layout: Layout::Sharded,
            consistency: Consistency::Oplog,
            server_version: "8.0.0".into(),
            started: Default::default(),
            taken: None,
            order: None,
            note: None,
        },
        origin: Origin::Server,
        point: Some(point),
        finished: Default::default(),
        sets: vec![SetCopy {
            name: "a".into(),
            role: SetRole::Shard,
            collections: vec![CollectionCopy { sharding, ..CollectionCopy::new(spec, frames.clone()) }],
            oplog: Some(SetOplog { copy_start: point, span, frames }),
        }],
        omissions: vec!["a search index".into()],
        layer: None,
    };
    let keys = [
        Key::Segment { group: token.into(), set: token.into(), span },
        Key::Break { group: token.into(), at: point },
        Key::Pack { backup: manifest.id.clone(), writer: token.into(), number: 1 },
        Key::Pin { backup: manifest.id.clone(), serial: 1, pinned: true },
    ];
    keys.iter().map(|key| key.to_string().into()).chain([object::to_bson(&manifest).unwrap()]).collect()
}
