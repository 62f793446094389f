//! A store that lasts as long as the process.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use jiff::Timestamp;
use tidemark_model::Result;

use super::{ObjectInfo, Pieces, Store, already_exists, not_found};

type Objects = BTreeMap<String, (Bytes, Timestamp)>;

/// Keeps objects in memory.
#[derive(Default)]
pub struct MemoryStore(Mutex<Objects>);

impl MemoryStore {
    fn objects(&self) -> MutexGuard<'_, Objects> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[async_trait]
impl Store for MemoryStore {
    fn location(&self) -> &str {
        "memory"
    }

    async fn create(&self, key: &str, content: Bytes) -> Result<()> {
        let mut objects = self.objects();
        let Entry::Vacant(entry) = objects.entry(key.into()) else {
            return Err(already_exists(key));
        };
        entry.insert((content, Timestamp::now()));
        Ok(())
    }

    async fn upload(&self, key: &str, mut pieces: Pieces) -> Result<()> {
        let mut content = Vec::new();
        while let Some(piece) = pieces.try_next().await? {
            content.extend_from_slice(&piece);
        }
        self.objects().insert(key.into(), (content.into(), Timestamp::now()));
        Ok(())
    }

    async fn read(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        let content = self.objects().get(key).ok_or_else(|| not_found(key))?.0.clone();
        let within = |offset: u64| offset.min(content.len() as u64) as usize;
        let range = range.unwrap_or(0..u64::MAX);
        Ok(content.slice(within(range.start)..within(range.end)))
    }

    fn list<'a>(&'a self, prefix: &'a str) -> BoxStream<'a, Result<ObjectInfo>> {
        let objects = self.objects();
        let listed = objects.range(prefix.to_owned()..).take_while(|(key, _)| key.starts_with(prefix));
        let listed = listed.map(|(key, (content, at))| Ok(ObjectInfo::new(key, content.len() as u64, *at)));
        stream::iter(listed.collect::<Vec<_>>()).boxed()
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.objects().remove(key);
        Ok(())
    }
}
