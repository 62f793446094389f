//! What a server held after each step, and the copies that a slow reader could have made of that.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use bson::{Document, RawDocumentBuf, doc};
use rand::RngExt;
use rand::rngs::StdRng;
use tidemark_model::{CollectionId, CollectionSpec, Namespace, Point, key_of, raw};
use tidemark_testbed::{Deployment, documents};

use crate::workload::DATABASES;

#[derive(Clone)]
pub struct Collection {
    pub spec: CollectionSpec,
    pub documents: Vec<RawDocumentBuf>,
}

pub struct Snapshot {
    pub point: Point,
    pub collections: Vec<Collection>,
}

async fn listing(server: &Deployment, database: &str, command: Document) -> Vec<RawDocumentBuf> {
    let reply = server.client().database(database).run_command(command).as_raw().await.unwrap();
    let items = raw::path(reply.as_bytes(), "cursor.firstBatch").unwrap().unwrap();
    raw::elements(items.value).map(|item| raw::to_owned(item.unwrap().value).unwrap()).collect()
}

impl Snapshot {
    /// Nothing else may write meanwhile.
    pub async fn take(server: &Deployment) -> Self {
        let mut collections = Vec::new();
        for database in DATABASES {
            for entry in listing(server, database, doc! { "listCollections": 1 }).await {
                let name = entry.get_str("name").unwrap();
                if name == "system.views" || entry.get_str("type").unwrap() == "timeseries" {
                    continue;
                }
                let spec = CollectionSpec {
                    namespace: Namespace::new(database, name),
                    id: raw::path(entry.as_bytes(), "info.uuid")
                        .unwrap()
                        .and_then(CollectionId::from_element),
                    options: entry.get_document("options").unwrap().to_owned(),
                    indexes: Vec::new(),
                };
                let mut collection = Collection { spec, documents: Vec::new() };
                if let Some(id) = collection.spec.id {
                    collection.spec.indexes =
                        listing(server, database, doc! { "listIndexes": id.to_binary() }).await;
                    collection.documents = documents(server, &format!("{database}.{name}"), None).await;
                }
                collections.push(collection);
            }
        }
        Self { point: server.now().await.into(), collections }
    }

    fn find(&self, id: CollectionId) -> Option<&Collection> {
        self.collections.iter().find(|collection| collection.spec.id == Some(id))
    }
}

/// A copy whose catalog, index lists and documents each come from their own moment of `during`.
pub fn smeared_copy(
    history: &[Snapshot],
    during: RangeInclusive<usize>,
    random: &mut StdRng,
) -> Vec<Collection> {
    let listed = random.random_range(during.clone());
    let mut copy = history[listed].collections.clone();
    for collection in &mut copy {
        let Some(id) = collection.spec.id else { continue };
        let later = history[random.random_range(listed..=*during.end())].find(id);
        collection.spec.indexes = later.map(|later| later.spec.indexes.clone()).unwrap_or_default();
        let versions: Vec<&[RawDocumentBuf]> = history[during.clone()]
            .iter()
            .map(|then| then.find(id).map_or(&[][..], |it| &it.documents))
            .collect();
        let (mut seen, mut found) = (BTreeSet::new(), Vec::new());
        for id in versions.iter().copied().flatten().map(key).filter(|id| seen.insert(id.clone())) {
            let at = |moment: usize| versions[moment].iter().find(|document| key(document) == id);
            let moment = random.random_range(0..versions.len());
            found.extend(at(moment).cloned());
            // Deleted and inserted again, a document can lie in the path of the scan once more.
            found.extend((moment..versions.len()).skip_while(|&m| at(m).is_some()).find_map(at).cloned());
        }
        collection.documents = found;
    }
    copy
}

/// A replacement can give a document an equal `_id` of another type, and it stays the same record.
fn key(document: &RawDocumentBuf) -> Vec<u8> {
    key_of(raw::id(document.as_bytes()).unwrap()).unwrap()
}
