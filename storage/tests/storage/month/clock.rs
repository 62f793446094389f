//! A store whose clock the simulation moves.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use jiff::Timestamp;
use tidemark_model::Result;
use tidemark_storage::{MemoryStore, ObjectInfo, Pieces, Store};

/// The start of 2020, so that the real clock is always ahead.
const START: u32 = 1_577_836_800;

pub struct ClockedStore {
    name: &'static str,
    objects: MemoryStore,
    now: AtomicU32,
    written: Mutex<HashMap<String, u32>>,
}

pub fn time(second: u32) -> Timestamp {
    Timestamp::from_second(second.into()).unwrap()
}

impl ClockedStore {
    pub fn new(name: &'static str) -> Self {
        Self { name, objects: MemoryStore::default(), now: START.into(), written: Mutex::default() }
    }

    pub fn now(&self) -> u32 {
        self.now.load(Ordering::Relaxed)
    }

    pub fn set(&self, second: u32) {
        self.now.store(second, Ordering::Relaxed);
    }

    fn date(&self, key: &str) {
        self.written.lock().unwrap().insert(key.into(), self.now());
    }
}

#[async_trait]
impl Store for ClockedStore {
    fn location(&self) -> &str {
        self.name
    }

    async fn create(&self, key: &str, content: Bytes) -> Result<()> {
        self.objects.create(key, content).await.map(|()| self.date(key))
    }

    async fn upload(&self, key: &str, pieces: Pieces) -> Result<()> {
        self.objects.upload(key, pieces).await.map(|()| self.date(key))
    }

    async fn read(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        self.objects.read(key, range).await
    }

    fn list<'a>(&'a self, prefix: &'a str) -> BoxStream<'a, Result<ObjectInfo>> {
        let dated = |object: ObjectInfo| {
            let written = self.written.lock().unwrap()[&object.key];
            ObjectInfo::new(&object.key, object.bytes, time(written))
        };
        self.objects.list(prefix).map_ok(dated).boxed()
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.objects.delete(key).await
    }
}
