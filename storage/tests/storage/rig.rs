//! Repositories, backups and oplog made without a server.

use std::sync::Arc;
use std::time::Duration;

use bson::rawdoc;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tidemark_model::{
    Batch, Budget, CollectionSpec, Context, Layout, Namespace, OpTime, OplogSpan, Point, Result, Selection,
    SetRole,
};
use tidemark_storage::*;

pub const SET: &str = "rs0";

pub fn budget() -> Budget {
    Budget::new(64 << 20)
}

pub fn noise(seed: u64, bytes: usize) -> Vec<u8> {
    // One random block, shifted: quick without optimisation, and zstd's window cannot see a repeat.
    let mut block = vec![0; bytes.min((1 << 20) + 7)];
    StdRng::seed_from_u64(seed).fill_bytes(&mut block);
    let mut noise = block.repeat(bytes.div_ceil(block.len().max(1)));
    noise.truncate(bytes);
    noise
}

pub fn options(password: Option<&str>) -> OpenOptions {
    let mut options = OpenOptions::default();
    options.create = true;
    options.password = password.map(Password::new);
    options
}

pub async fn in_memory(password: Option<&str>) -> (Repository, Arc<dyn Store>) {
    let store: Arc<dyn Store> = Arc::new(MemoryStore::default());
    (Repository::on_store(store.clone(), &options(password)).await.unwrap(), store)
}

pub async fn keys(store: &Arc<dyn Store>, prefix: &str) -> Vec<String> {
    let mut keys: Vec<_> = store.list(prefix).map_ok(|object| object.key).try_collect().await.unwrap();
    keys.sort();
    keys
}

/// `content` in the pieces that `store` asks for.
pub fn pieces(store: &Arc<dyn Store>, content: &[u8]) -> Vec<Result<Bytes>> {
    let length = store.piece_bytes().unwrap_or(300_001);
    let whole = content.chunks_exact(length);
    whole.clone().chain([whole.remainder()]).map(|piece| Ok(Bytes::copy_from_slice(piece))).collect()
}

pub async fn replace(store: &Arc<dyn Store>, key: &str, content: &[u8]) {
    store.upload(key, stream::iter(pieces(store, content)).boxed()).await.unwrap();
}

pub async fn flip(store: &Arc<dyn Store>, key: &str, at: impl FnOnce(usize) -> usize) {
    let mut content = store.read(key, None).await.unwrap().to_vec();
    let at = at(content.len());
    content[at] ^= 1;
    replace(store, key, &content).await;
}

pub fn words(count: i32) -> Batch {
    let documents = (0..count).flat_map(|n| rawdoc! { "_id": n, "note": "plain words" }.into_bytes());
    Batch::from_stream(documents.collect::<Vec<u8>>()).unwrap()
}

pub fn blob(seed: u64, bytes: usize) -> Batch {
    let data = bson::Binary { subtype: bson::spec::BinarySubtype::Generic, bytes: noise(seed, bytes) };
    Batch::from_stream(rawdoc! { "data": data }.into_bytes()).unwrap()
}

pub fn content(batch: &Batch) -> Vec<u8> {
    let mut content = Vec::new();
    batch.append_to(&mut content);
    content
}

pub async fn write(repository: &Repository, id: &BackupId, batches: Vec<Batch>) -> Vec<FrameRef> {
    let (writer, mut pending) = (repository.frame_writer(id, budget()), Vec::new());
    for batch in batches {
        pending.push(writer.write(batch).await.unwrap());
    }
    let frames = futures::future::try_join_all(pending).await.unwrap();
    writer.flush().await.unwrap();
    frames
}

pub async fn read(repository: &Repository, frames: &[FrameRef]) -> Result<Vec<Vec<u8>>> {
    repository.read_frames(frames.to_vec(), budget()).map_ok(|batch| content(&batch)).try_collect().await
}

pub fn group() -> Group {
    Group { deployment: "d1".into(), selection: Selection::default() }
}

pub fn point(second: u32) -> Point {
    Point::new(second, 1)
}

pub fn span(after: u32, last: u32) -> OplogSpan {
    let time = |second| OpTime { point: point(second), term: 1 };
    OplogSpan { after: time(after), last: time(last), settled: time(last) }
}

/// A backup at `second` whose frames are stored, and which is not published yet.
pub async fn manifest(repository: &Repository, second: u32) -> Manifest {
    let id = BackupId::generate();
    let frames = write(repository, &id, vec![words(50), blob(second.into(), 300)]).await;
    let spec = CollectionSpec {
        namespace: Namespace::parse("payroll.salaries"),
        id: None,
        options: rawdoc! {},
        indexes: vec![],
    };
    let time = jiff::Timestamp::from_second(second.into()).unwrap();
    Manifest {
        head: BackupHead {
            id,
            group: group(),
            label: SET.into(),
            layout: Layout::ReplicaSet,
            consistency: Consistency::Oplog,
            server_version: "8.0.0".into(),
            started: time,
            taken: None,
            order: None,
            note: None,
        },
        origin: Origin::Server,
        point: Some(point(second)),
        finished: time,
        sets: vec![SetCopy {
            name: SET.into(),
            role: SetRole::Whole,
            collections: vec![CollectionCopy::new(spec, frames)],
            oplog: Some(SetOplog {
                copy_start: point(second - 1),
                span: span(second - 1, second),
                frames: vec![],
            }),
        }],
        omissions: vec![],
        layer: None,
    }
}

pub async fn backup_with(
    repository: &Repository,
    second: u32,
    change: impl FnOnce(&mut Manifest),
) -> BackupId {
    let mut manifest = manifest(repository, second).await;
    change(&mut manifest);
    repository.publish(&manifest).await.unwrap();
    manifest.head.id
}

pub async fn backup(repository: &Repository, second: u32) -> BackupId {
    backup_with(repository, second, |_| ()).await
}

/// Saves a segment with an entry for each of its last 100 seconds.
pub async fn follow(repository: &Repository, after: u32, last: u32) {
    let entry = |second| rawdoc! { "ts": bson::Timestamp::from(point(second)), "t": 1_i64 }.into_bytes();
    let entries: Vec<u8> = (after.max(last.saturating_sub(100)) + 1..=last).flat_map(entry).collect();
    repository
        .append_segment(&group(), SET, span(after, last), vec![Batch::from_stream(entries).unwrap()])
        .await
        .unwrap();
}

/// The seconds of the entries that a plan reads, repeats included.
pub async fn entries(repository: &Repository, plan: &Plan) -> Vec<u32> {
    let batches = repository.read_segments(plan.segments(SET).to_vec(), budget());
    let seconds = |batch: Batch| {
        batch.documents().map(|entry| OpTime::of(entry).unwrap().point.seconds()).collect::<Vec<_>>()
    };
    batches.map_ok(seconds).try_concat().await.unwrap()
}

pub async fn ranges(repository: &Repository) -> Vec<(u32, u32)> {
    let ranges = repository.timeline().await.unwrap().ranges();
    ranges.iter().map(|range| (range.from.seconds(), range.to.seconds())).collect()
}

pub async fn open(store: &Arc<dyn Store>, password: Option<&str>) -> Repository {
    Repository::on_store(store.clone(), &options(password)).await.unwrap()
}

/// For a prune that waits for nothing.
pub fn at_once() -> PruneOptions {
    let mut options = PruneOptions::default();
    (options.grace, options.abandon_after) = (Duration::ZERO, Duration::ZERO);
    options
}

pub async fn prune(repository: &Repository, change: impl FnOnce(&mut PruneOptions)) -> PruneReport {
    let mut options = at_once();
    change(&mut options);
    repository.prune(&options, &Context::default()).await.unwrap()
}
