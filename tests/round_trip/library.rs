//! What a program can do through the library.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use bson::doc;
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tidemark::{
    BackupOptions, Context, Error, ErrorKind, Event, ObjectInfo, OpenOptions, Pieces, Renames, Repository,
    RestoreOptions, Result, Store, Transform, Transformed,
};
use tidemark_testbed::{Deployment, Folder, Process, assert_same, documents, format_point};

use crate::{count, load_orders};

async fn example(name: &str, arguments: &[&str]) -> String {
    let program = std::path::Path::new(env!("CARGO_BIN_EXE_tidemark")).with_file_name("examples").join(name);
    assert!(program.exists(), "run `cargo build --examples` first, as a whole `cargo test` does");
    let run = Process::start(program, |command| command.args(arguments)).wait().await;
    assert_eq!(run.status, Some(0), "{}", run.stderr);
    run.stdout
}

#[tokio::test]
async fn the_examples_work() {
    let (source, target) = tokio::join!(Deployment::replica_set(1), Deployment::standalone());
    load_orders(&source, 500).await;
    let folder = Folder::create();
    let repository = folder.path().to_str().unwrap();
    example("back_up_and_restore", &[repository, source.uri(), target.uri()]).await;
    assert_same(&source, &target).await;

    example("masked_staging_copy", &[repository, target.uri()]).await;
    let (real, masked) =
        (documents(&source, "shop.orders", None).await, documents(&target, "shop.orders", None).await);
    assert_eq!(masked.len(), 500);
    for (real, masked) in real.iter().zip(&masked) {
        assert_ne!(real.get_str("email").unwrap(), masked.get_str("email").unwrap());
        assert_eq!(real.get("items").unwrap(), masked.get("items").unwrap());
    }

    let mark = |status: &str| doc! { "update": "orders", "updates": [{ "q": {}, "u": { "$set": { "status": status } }, "multi": true }] };
    source.run("shop", mark("then")).await;
    let then = format_point(source.now().await);
    source.run("shop", mark("now")).await;
    crate::cli().text(&["follow", "--once", "--uri", source.uri(), "--repo", repository]).await;
    drop(source);
    assert_eq!(example("ask_the_past", &[repository, &then]).await, "then: 500\n");
}

#[derive(Default)]
struct OwnStore(Mutex<BTreeMap<String, Bytes>>);

#[async_trait::async_trait]
impl Store for OwnStore {
    fn location(&self) -> &str {
        "the caller's map"
    }

    async fn create(&self, key: &str, content: Bytes) -> Result<()> {
        let mut objects = self.0.lock().unwrap();
        if objects.contains_key(key) {
            return Err(Error::new(ErrorKind::AlreadyExists, key));
        }
        objects.insert(key.into(), content);
        Ok(())
    }

    async fn upload(&self, key: &str, pieces: Pieces) -> Result<()> {
        let content: Vec<u8> = pieces.map_ok(|piece| piece.to_vec()).try_concat().await?;
        self.0.lock().unwrap().insert(key.into(), content.into());
        Ok(())
    }

    async fn read(&self, key: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        let content =
            self.0.lock().unwrap().get(key).cloned().ok_or_else(|| Error::new(ErrorKind::NotFound, key))?;
        let (range, within) = (range.unwrap_or(0..u64::MAX), |at: u64| content.len().min(at as usize));
        Ok(content.slice(within(range.start)..within(range.end)))
    }

    fn list<'a>(&'a self, prefix: &'a str) -> BoxStream<'a, Result<ObjectInfo>> {
        let objects =
            self.0.lock().unwrap().clone().into_iter().filter(move |(key, _)| key.starts_with(prefix));
        stream::iter(
            objects
                .map(|(key, content)| Ok(ObjectInfo::new(key, content.len() as u64, jiff::Timestamp::now()))),
        )
        .boxed()
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.0.lock().unwrap().remove(key);
        Ok(())
    }
}

#[tokio::test]
async fn a_caller_brings_a_store_hears_progress_cancels_and_drops_documents() {
    let server = Deployment::standalone().await;
    load_orders(&server, 3000).await;
    let deployment = tidemark::Deployment::connect(server.uri()).await.unwrap();
    let mut open = OpenOptions::default();
    open.create = true;
    let repository = Repository::on_store(Arc::new(OwnStore::default()), &open).await.unwrap();

    let stop = Context::default();
    let stopping = stop.clone().with_listener(move |event| {
        if matches!(event, Event::Progress { .. }) {
            stop.cancel();
        }
    });
    let mut slow = BackupOptions::default();
    slow.limit_rate = Some(200_000);
    assert_eq!(
        repository.backup(&deployment, &slow, &stopping).await.unwrap_err().kind(),
        ErrorKind::Interrupted
    );

    let heard = Arc::new(AtomicU64::new(0));
    let counter = Arc::clone(&heard);
    let context = Context::default().with_listener(move |event| {
        if let Event::Progress { documents, .. } = event {
            counter.fetch_add(documents, Ordering::Relaxed);
        }
    });
    repository.backup(&deployment, &BackupOptions::default(), &context).await.unwrap();
    assert_eq!(
        (heard.load(Ordering::Relaxed), repository.list(&context).await.unwrap().backups.len()),
        (3000, 1)
    );

    let mut options = RestoreOptions::default();
    assert_eq!(
        repository.restore(&deployment, &options, &context).await.unwrap_err().kind(),
        ErrorKind::Refused
    );
    options.renames = Renames::new(&["shop=even"]).unwrap();
    options.transform = Some(Transform::new(|_, order| {
        Ok(if order.get_i64("_id")? % 2 == 0 { Transformed::Keep } else { Transformed::Skip })
    }));
    assert_eq!(repository.restore(&deployment, &options, &context).await.unwrap().documents, 1500);
    assert_eq!(count(&server, "even.orders").await, 1500);
}
