//! What every store must do.

use std::sync::Arc;

use bytes::Bytes;
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};
use tidemark_model::{Error, ErrorKind};
use tidemark_storage::{FolderStore, MemoryStore, Repository, Store};

use crate::rig::*;

/// `store` must be empty.
pub async fn holds(store: Arc<dyn Store>) {
    holds_with_one_writer(store.clone()).await;
    one_of_many_creators_wins(&store).await;
}

pub async fn holds_with_one_writer(store: Arc<dyn Store>) {
    assert_eq!(keys(&store, "").await, [""; 0]);
    a_repository_works(&store).await;
    reads_give_what_there_is(&store).await;
    uploads_are_whole_or_absent(&store).await;
    listings_and_deletes_keep_to_their_keys(&store).await;
}

async fn a_repository_works(store: &Arc<dyn Store>) {
    let repository = Repository::on_store(store.clone(), &options(Some("secret"))).await.unwrap();
    let id = backup(&repository, 100).await;
    follow(&repository, 100, 110).await;
    let reopened = Repository::on_store(store.clone(), &options(Some("secret"))).await.unwrap();
    assert_eq!(ranges(&reopened).await, [(100, 110)]);
    let frames = &reopened.manifest(&id).await.unwrap().sets[0].collections[0].frames;
    assert_eq!(read(&reopened, frames).await.unwrap(), [content(&words(50)), content(&blob(100, 300))]);
}

async fn one_of_many_creators_wins(store: &Arc<dyn Store>) {
    let results = join_all((0..8).map(|n| store.create("race/key", vec![n].into()))).await;
    let winners: Vec<u8> = (0..8).filter(|&n| results[usize::from(n)].is_ok()).collect();
    assert_eq!(winners.len(), 1, "{results:?}");
    assert!(
        results
            .iter()
            .filter_map(|result| result.as_ref().err())
            .all(|error| error.kind() == ErrorKind::AlreadyExists)
    );
    assert_eq!(store.read("race/key", None).await.unwrap(), winners);
}

async fn reads_give_what_there_is(store: &Arc<dyn Store>) {
    store.create("read/digits", "0123456789".into()).await.unwrap();
    for (range, expected) in [(0..10, "0123456789"), (3..5, "34"), (8..99, "89"), (10..11, ""), (50..60, "")]
    {
        assert_eq!(store.read("read/digits", Some(range)).await.unwrap(), expected);
    }
    store.create("read/empty", Bytes::new()).await.unwrap();
    assert_eq!(store.read("read/empty", None).await.unwrap(), "");
    for range in [None, Some(0..1)] {
        assert_eq!(store.read("read/absent", range).await.unwrap_err().kind(), ErrorKind::NotFound);
    }
}

async fn uploads_are_whole_or_absent(store: &Arc<dyn Store>) {
    let piece = store.piece_bytes().unwrap_or(5 << 20);
    for length in [0, 1000, piece, 2 * piece + 1] {
        let content = noise(length as u64, length);
        replace(store, "upload/object", &content).await;
        assert!(store.read("upload/object", None).await.unwrap() == content, "{length} bytes");
    }
    for key in ["upload/object", "upload/failed"] {
        let mut pieces = pieces(store, &noise(1, piece));
        *pieces.last_mut().unwrap() = Err(Error::failed("the source broke"));
        let error = store.upload(key, stream::iter(pieces).boxed()).await.unwrap_err();
        assert!(error.to_string().contains("the source broke"), "{error}");
    }
    let listed: Vec<_> =
        store.list("upload/").map_ok(|object| (object.key, object.bytes)).try_collect().await.unwrap();
    assert_eq!(listed, [("upload/object".to_owned(), 2 * piece as u64 + 1)]);
    assert_eq!(store.clear_uploads(jiff::Timestamp::MAX).await.unwrap(), 0);
}

async fn listings_and_deletes_keep_to_their_keys(store: &Arc<dyn Store>) {
    for key in ["p/a", "p/deep/er/b", "p2/a", "pa"] {
        store.create(key, "x".into()).await.unwrap();
    }
    assert_eq!(keys(store, "p/").await, ["p/a", "p/deep/er/b"]);
    assert_eq!(keys(store, "nowhere/").await, [""; 0]);
    let listed = store.list("p2/").try_next().await.unwrap().unwrap();
    assert!(listed.modified.duration_until(jiff::Timestamp::now()).abs().as_secs() < 3600);
    for _ in 0..2 {
        store.delete("p/deep/er/b").await.unwrap();
    }
    assert_eq!(keys(store, "p/").await, ["p/a"]);
    store.create("p/deep/er/b", "again".into()).await.unwrap();
    assert_eq!(store.locked_until("p/a").await.unwrap(), None);
}

#[tokio::test]
async fn memory() {
    holds(Arc::new(MemoryStore::default())).await;
}

#[tokio::test]
async fn folder_with_io_uring_where_it_is_allowed() {
    let folder = tempfile::tempdir().unwrap();
    let store = FolderStore::new(folder.path().join("new/repo")).unwrap();
    println!("io_uring: {}", store.uses_io_uring());
    holds(Arc::new(store)).await;
}

#[tokio::test]
async fn folder_with_plain_writes() {
    let folder = tempfile::tempdir().unwrap();
    let store = FolderStore::new(folder.path()).unwrap().without_io_uring();
    assert!(!store.uses_io_uring());
    holds(Arc::new(store)).await;
}
