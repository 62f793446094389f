//! Clients that do no work of their own: what the server alone costs.

use std::time::Instant;

use bson::{Document, RawArray, RawArrayBuf, RawDocumentBuf, doc, rawdoc};
use futures::{StreamExt, TryStreamExt, future::join_all, stream};
use tidemark_model::Batch;
use tidemark_storage::format::frame::{self, Place};
use tidemark_testbed::{Deployment, namespaces, orders::order};

const BATCH_DOCUMENTS: u32 = 10_000;

/// Enough to keep every core of the server busy while replies travel.
fn connections() -> usize {
    2 * std::thread::available_parallelism().unwrap().get()
}

/// Reads each collection through one cursor, and throws the replies away.
pub async fn drain(source: &Deployment, namespaces: &[String]) {
    // With no size given, the first batch would hold 101 documents.
    stream::iter(namespaces)
        .for_each_concurrent(connections(), |name| scan(source, name, 1 << 30, |_| ()))
        .await;
}

/// How long one thread takes to make frames of every document, and nothing else.
pub async fn compression_seconds(source: &Deployment, namespaces: &[String]) -> f64 {
    let mut seconds = 0.0;
    for namespace in namespaces {
        let compress = |documents: &RawArray| {
            let mut content = Vec::new();
            Batch::from_array(documents.as_bytes().to_vec().into()).unwrap().append_to(&mut content);
            let started = Instant::now();
            frame::encode(&content, Place { cipher: None, serial: 0 }).unwrap();
            seconds += started.elapsed().as_secs_f64();
        };
        scan(source, namespace, BATCH_DOCUMENTS, compress).await;
    }
    seconds
}

async fn scan(source: &Deployment, namespace: &str, batch_size: u32, mut take: impl FnMut(&RawArray)) {
    let (database, name) = namespace.split_once('.').unwrap();
    let collection = source.client().database(database).collection::<Document>(name);
    let mut batches = collection.find(doc! {}).batch_size(batch_size).batch().await.unwrap();
    while let Some(batch) = batches.try_next().await.unwrap() {
        take(batch.doc_slices().unwrap());
    }
}

/// The commands that rebuild one collection.
pub struct ReadyMade {
    database: String,
    inserts: Vec<RawDocumentBuf>,
    indexes: Vec<RawDocumentBuf>,
}

impl ReadyMade {
    /// Holds all of `source` in memory.
    pub async fn copy_of(source: &Deployment) -> Vec<Self> {
        let collections = stream::iter(namespaces(source).await).map(|name| Self::collection(source, name));
        collections.buffered(connections()).collect().await
    }

    async fn collection(source: &Deployment, namespace: String) -> Self {
        let (database, name) = namespace.split_once('.').unwrap();
        let mut inserts = Vec::new();
        let keep = |documents: &RawArray| {
            if !documents.is_empty() {
                inserts.push(insert(name, documents.to_owned()));
            }
        };
        scan(source, &namespace, BATCH_DOCUMENTS, keep).await;
        let listed = source.run(database, doc! { "listIndexes": name }).await;
        let specs = listed.get_document("cursor").unwrap().get_array("firstBatch").unwrap().iter().skip(1);
        let indexes =
            specs.map(|spec| doc! { "createIndexes": name, "indexes": [spec], "writeConcern": { "w": 1 } });
        let indexes = indexes.map(|command| RawDocumentBuf::try_from(&command).unwrap()).collect();
        Self { database: database.into(), inserts, indexes }
    }

    /// Inserts, then builds the indexes side by side. A collection of one batch gets them first, which is cheaper.
    async fn send(self, target: &Deployment) {
        let write = |command| target.write(&self.database, command);
        let (first, last) =
            if self.inserts.len() > 1 { (vec![], self.indexes) } else { (self.indexes, vec![]) };
        stream::iter(first).for_each(write).await;
        stream::iter(self.inserts).for_each_concurrent(connections(), write).await;
        join_all(last.into_iter().map(write)).await;
    }

    pub async fn send_all(collections: Vec<Self>, target: &Deployment) {
        stream::iter(collections)
            .for_each_concurrent(connections(), |collection| collection.send(target))
            .await;
    }

    /// Inserts of `count` orders into `shop.orders`, with no indexes.
    pub fn orders(count: usize) -> Self {
        let inserts = (0..count).step_by(BATCH_DOCUMENTS as usize).map(|start| {
            let documents = (start..count.min(start + BATCH_DOCUMENTS as usize)).map(order);
            insert("orders", documents.collect())
        });
        Self { database: "shop".into(), inserts: inserts.collect(), indexes: Vec::new() }
    }
}

fn insert(collection: &str, documents: RawArrayBuf) -> RawDocumentBuf {
    rawdoc! { "insert": collection, "documents": documents, "ordered": false, "writeConcern": { "w": 1 } }
}
