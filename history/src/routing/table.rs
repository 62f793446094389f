//! The config server's record of where each collection lives.

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap};

use bson::RawDocumentBuf;
use tidemark_model::raw::{self, Element, kind};
use tidemark_model::{Chunk, CollectionId, Error, Namespace, Result, Sharding, Zone, order};

/// The routing of a cluster at one point.
#[derive(Debug, Default)]
pub struct Routing {
    /// Each database's primary shard.
    pub(super) primaries: BTreeMap<String, String>,
    pub(super) tracked: BTreeMap<Namespace, Tracked>,
    chunks: HashMap<ChunkOwner, Vec<Chunk>>,
    zones: HashMap<Namespace, Vec<Zone>>,
}

/// An entry of `config.collections`.
#[derive(Debug)]
pub(super) struct Tracked {
    pub id: CollectionId,
    key: RawDocumentBuf,
    unique: bool,
    /// False for a collection that is tracked only because it left its database's primary shard.
    pub is_sharded: bool,
}

/// Chunks name their collection by UUID, unless the feature compatibility version is still 4.4.
#[derive(Debug, PartialEq, Eq, Hash)]
enum ChunkOwner {
    Id(CollectionId),
    Name(Namespace),
}

impl Routing {
    /// Takes one document of `config.<collection>`. Collections that say nothing of placement are ignored.
    pub fn add(&mut self, collection: &str, document: &[u8]) -> Result<()> {
        let entry = ConfigEntry { collection, document };
        match collection {
            "databases" => {
                self.primaries.insert(entry.text("_id")?.into(), entry.text("primary")?.into());
            }
            "collections" if !entry.flag("dropped")? => {
                let tracked = Tracked {
                    id: entry.get("uuid", CollectionId::from_element)?,
                    key: entry.document("key")?,
                    unique: entry.flag("unique")?,
                    is_sharded: !entry.flag("unsplittable")?,
                };
                let name = Namespace::parse(entry.text("_id")?);
                // From 9.0 a time series is tracked under the name that users know.
                let is_series = raw::field(document, "timeseriesFields")?.is_some()
                    && !name.collection().starts_with("system.");
                self.tracked.insert(if is_series { name.buckets() } else { name }, tracked);
            }
            "chunks" => {
                let owner = match raw::field(document, "uuid")?.and_then(CollectionId::from_element) {
                    Some(id) => ChunkOwner::Id(id),
                    None => ChunkOwner::Name(Namespace::parse(entry.text("ns")?)),
                };
                let (min, max) = (entry.document("min")?, entry.document("max")?);
                let chunk = Chunk { min, max, shard: entry.text("shard")?.into(), bytes: 0 };
                self.chunks.entry(owner).or_default().push(chunk);
            }
            "tags" => {
                let (min, max) = (entry.document("min")?, entry.document("max")?);
                let zone = Zone { name: entry.text("tag")?.into(), min, max };
                self.zones.entry(Namespace::parse(entry.text("ns")?).logical()).or_default().push(zone);
            }
            _ => {}
        }
        Ok(())
    }

    /// The layout of a sharded collection of `bytes` in all, divided evenly among its chunks.
    pub fn sharding(&self, namespace: &Namespace, bytes: u64) -> Result<Option<Sharding>> {
        let Some(tracked) = self.tracked.get(namespace).filter(|tracked| tracked.is_sharded) else {
            return Ok(None);
        };
        let mut layout = self.layout(namespace, tracked)?;
        let share = bytes / layout.chunks.len() as u64;
        layout.chunks.iter_mut().for_each(|chunk| chunk.bytes = share);
        Ok(Some(layout))
    }

    /// The chunks in key order, and as yet without sizes. They are checked to cover every key once.
    pub(super) fn layout(&self, namespace: &Namespace, tracked: &Tracked) -> Result<Sharding> {
        let chunks = self.chunks.get(&ChunkOwner::Id(tracked.id));
        let chunks = chunks.or_else(|| self.chunks.get(&ChunkOwner::Name(namespace.clone())));
        let chunks = sorted(chunks.cloned().unwrap_or_default(), |chunk| &chunk.min)?;
        if !covers_every_key(&chunks)? {
            return Err(Error::damaged(format!("the chunks of {namespace} leave a gap or overlap"))
                .with_hint(format!("the rest can be restored with --exclude {}", namespace.as_argument())));
        }
        let zones =
            sorted(self.zones.get(&namespace.logical()).cloned().unwrap_or_default(), |zone| &zone.min)?;
        Ok(Sharding { key: tracked.key.clone(), unique: tracked.unique, chunks, zones })
    }
}

fn sorted<T>(mut ranges: Vec<T>, min: impl Fn(&T) -> &RawDocumentBuf) -> Result<Vec<T>> {
    // Comparing a bound with itself validates all of it, so that the sort cannot fail.
    for range in &ranges {
        order::compare_documents(min(range).as_bytes(), min(range).as_bytes())?;
    }
    ranges.sort_by(|a, b| {
        order::compare_documents(min(a).as_bytes(), min(b).as_bytes()).unwrap_or(Ordering::Equal)
    });
    Ok(ranges)
}

fn covers_every_key(chunks: &[Chunk]) -> Result<bool> {
    let is_all = |bound: &RawDocumentBuf, wanted: u8| {
        raw::elements(bound.as_bytes()).all(|field| field.is_ok_and(|field| field.kind == wanted))
    };
    for (left, right) in chunks.iter().zip(chunks.iter().skip(1)) {
        if order::compare_documents(left.max.as_bytes(), right.min.as_bytes())?.is_ne() {
            return Ok(false);
        }
    }
    Ok(chunks.first().is_some_and(|first| is_all(&first.min, kind::MIN_KEY))
        && chunks.last().is_some_and(|last| is_all(&last.max, kind::MAX_KEY)))
}

struct ConfigEntry<'a> {
    collection: &'a str,
    document: &'a [u8],
}

impl<'a> ConfigEntry<'a> {
    fn get<T>(&self, name: &str, read: impl FnOnce(Element<'a>) -> Option<T>) -> Result<T> {
        raw::field(self.document, name)?.and_then(read).ok_or_else(|| {
            Error::damaged(format!("an entry of config.{} has no valid {name}", self.collection))
        })
    }

    fn text(&self, name: &str) -> Result<&'a str> {
        self.get(name, |field| field.as_str())
    }

    fn document(&self, name: &str) -> Result<RawDocumentBuf> {
        raw::to_owned(self.get(name, |field| field.as_document())?)
    }

    fn flag(&self, name: &str) -> Result<bool> {
        Ok(raw::field(self.document, name)?.is_some_and(|field| field.is_true()))
    }
}
