//! The S3 store against a real server.

use std::sync::Arc;
use std::time::Duration;

use aws_sdk_s3::config::{Credentials, Region};
use futures::{StreamExt, TryStreamExt, stream};
use tidemark_model::{ErrorKind, Result};
use tidemark_storage::{BackupId, Repository, S3Store, Store};
use tidemark_testbed::{Direction, Fault, Link, Port, Proxy, S3Server};

use crate::rig::*;
use crate::scripted::Scripted;

fn settings(endpoint: &str, secret: &str) -> aws_config::ConfigLoader {
    let keys = Credentials::new(S3Server::KEY, secret, None, None, "test");
    let settings = aws_config::defaults(aws_config::BehaviorVersion::latest()).empty_test_environment();
    settings.credentials_provider(keys).region(Region::new(S3Server::REGION)).endpoint_url(endpoint)
}

async fn try_open(endpoint: &str, location: &str) -> Result<Arc<dyn Store>> {
    let endpoint = endpoint.to_owned();
    Ok(Arc::new(S3Store::open(location, move || settings(&endpoint, S3Server::SECRET)).await?))
}

pub async fn open(endpoint: &str, location: &str) -> Arc<dyn Store> {
    try_open(endpoint, location).await.unwrap()
}

pub async fn behind_proxy(server: &S3Server, location: &str) -> (Proxy, Arc<dyn Store>) {
    let (proxy, _) = server.behind_proxy().await;
    let store = open(&format!("http://{}", proxy.host()), location).await;
    (proxy, store)
}

pub async fn client(endpoint: &str) -> aws_sdk_s3::Client {
    aws_sdk_s3::Client::new(&settings(endpoint, S3Server::SECRET).load().await)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_real_server() {
    let server = S3Server::start().await;
    crate::contract::holds(open(&server.endpoint(), "backups/contract").await).await;
    prefixes_have_one_meaning(&server).await;
    options_reach_the_server(&server).await;
    mistakes_are_explained(&server).await;
    transfers_outlast_faults(&server).await;
    tokio::join!(
        a_slow_link_sends_each_byte_once(&server, 3, 1 << 20),
        a_dead_link_is_not_taken_for_a_slow_one(&server)
    );
    one_collection_is_read_alone(&server).await;
    only_our_old_uploads_are_cleared(&server).await;
    listings_go_past_one_page(&server).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "slow: sends for a minute"]
async fn whole_parts_go_once_over_a_slow_link() {
    a_slow_link_sends_each_byte_once(&S3Server::start().await, 1, 30 << 20).await;
}

async fn a_slow_link_sends_each_byte_once(server: &S3Server, objects: usize, bytes: usize) {
    let (proxy, store) = behind_proxy(server, "backups/slow?timeout=1s").await;
    proxy.set_upload_rate(4_000_000 / 8);
    let (content, store) = (&noise(1, bytes), &store);
    futures::future::join_all(
        (0..objects).map(|key| async move { replace(store, &key.to_string(), content).await }),
    )
    .await;
    let puts = proxy.take_requests().into_iter().filter(|request| request.starts_with("PUT"));
    assert_eq!(puts.count(), objects * bytes.div_ceil(8 << 20));
}

async fn a_dead_link_is_not_taken_for_a_slow_one(server: &S3Server) {
    let (proxy, store) = behind_proxy(server, "backups/dead?timeout=200ms&retry_for=0s").await;
    proxy.set_link(Link::Stalled);
    // A slow link would get more than four minutes for this.
    let put = tokio::time::timeout(Duration::from_secs(120), store.create("k", vec![0; 32 << 20].into()));
    assert_eq!(put.await.unwrap().unwrap_err().kind(), ErrorKind::Unavailable);
}

#[tokio::test]
async fn a_refused_token_is_not_blamed_on_rights() {
    let server = Scripted::start().await;
    let store = open(&server.url, "backups").await;
    let refusal = server.answer("403 Forbidden", "<Error><Code>InvalidTokenId</Code></Error>");
    let error = tokio::join!(store.read("k", None), refusal).0.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Denied && error.hint().unwrap().contains("AWS_SESSION_TOKEN"),
        "{error:?}"
    );
}

#[tokio::test]
async fn without_crc32_a_body_has_the_md5_that_object_lock_needs() {
    let server = Scripted::start().await;
    let store = open(&server.url, "backups?checksums=false").await;
    let (created, request) = tokio::join!(store.create("k", "abc".into()), server.answer("200 OK", ""));
    created.unwrap();
    assert!(
        request.contains("content-md5: kafqmdzst7dwlj99kof/cg==") && !request.contains("crc32"),
        "{request}"
    );
}

#[tokio::test]
async fn an_archived_pack_is_refused_until_it_is_brought_back() {
    let (origin, memory) = in_memory(None).await;
    let frames = write(&origin, &BackupId::generate(), vec![words(10)]).await;
    let server = Scripted::start().await;
    let (store, options) = (open(&server.url, "backups").await, options(None));
    let marker = server.answer("200 OK", memory.read("tidemark", None).await.unwrap());
    let repository = tokio::join!(Repository::on_store(store, &options), marker).0.unwrap();
    let listing = format!(
        "<ListBucketResult><Contents><Key>{}</Key><Size>99999</Size><StorageClass>GLACIER</StorageClass></Contents></ListBucketResult>",
        keys(&memory, "backups/").await[0]
    );
    for (status, body, expected) in [
        ("403 Forbidden", "<Error><Code>InvalidObjectState</Code></Error>", Err(ErrorKind::Refused)),
        ("206 Partial Content\r\nContent-Range: bytes 0-0/99999", "x", Ok(())),
    ] {
        let answers = async {
            server.answer("200 OK", &listing).await;
            server.answer(status, body).await
        };
        let present = tokio::join!(repository.check_present(&frames), answers).0;
        assert_eq!(present.map_err(|error| error.kind()), expected);
    }
}

async fn prefixes_have_one_meaning(server: &S3Server) {
    open(&server.endpoint(), "backups/p é+%").await.create("k", "x".into()).await.unwrap();
    for (location, expected) in
        [("backups//p é+%", 1), ("backups/p é+%//", 1), ("backups/p é+%2", 0), ("backups/p", 0)]
    {
        assert_eq!(keys(&open(&server.endpoint(), location).await, "").await.len(), expected, "{location}");
    }
}

async fn options_reach_the_server(server: &S3Server) {
    let location = "backups/options?storage_class=reduced_redundancy&checksums=false&conditional_writes=false&path_style=true";
    let store = open(&server.endpoint(), location).await;
    assert_eq!(store.location(), "s3://backups/options");
    let repository = Repository::on_store(store.clone(), &options(None)).await.unwrap();
    write(&repository, &BackupId::generate(), vec![blob(1, 9 << 20)]).await;
    assert_eq!(store.create("tidemark", "x".into()).await.unwrap_err().kind(), ErrorKind::AlreadyExists);
    let listed = client(&server.endpoint())
        .await
        .list_objects_v2()
        .bucket("backups")
        .prefix("options/")
        .send()
        .await
        .unwrap();
    let classes: Vec<_> =
        listed.contents().iter().map(|object| object.storage_class().unwrap().as_str()).collect();
    assert_eq!(classes, ["REDUCED_REDUNDANCY", "STANDARD"]);
    // This server has no key service, and says so only if it is asked to encrypt.
    let error = open(&server.endpoint(), "backups/options?sse=AES256")
        .await
        .create("k", "x".into())
        .await
        .unwrap_err();
    assert!(error.to_string().contains("encryption"), "{error}");
}

async fn mistakes_are_explained(server: &S3Server) {
    for location in [
        "",
        "key:hunter2@backups/p",
        "backups/../p",
        "backups?secret=hunter2",
        "backups?storage_class=GLACIER",
    ] {
        let error = try_open(&server.endpoint(), location).await.err().unwrap();
        assert!(error.kind() == ErrorKind::Usage && !format!("{error:?}").contains("hunter2"), "{error:?}");
    }
    let unused = Port::reserve();
    let endpoint = server.endpoint();
    let wrong_key = S3Store::open("backups", move || settings(&endpoint, "hunter2")).await.unwrap();
    for (store, kind, hint) in [
        (open(&server.endpoint(), "absent/p").await, ErrorKind::Failed, "bucket's name"),
        (Arc::new(wrong_key), ErrorKind::Denied, "AWS_SECRET_ACCESS_KEY"),
        (
            open(&format!("http://{}", unused.host()), "backups?retry_for=0s").await,
            ErrorKind::Unavailable,
            "AWS_ENDPOINT_URL",
        ),
    ] {
        let error = Repository::on_store(store, &options(None)).await.unwrap_err();
        assert!(error.kind() == kind && error.hint().unwrap().contains(hint), "{error:?}");
    }
}

async fn transfers_outlast_faults(server: &S3Server) {
    let (proxy, store) = behind_proxy(server, "backups/faults?timeout=3s").await;
    let content = noise(1, 17 << 20);
    proxy.inject([Fault::Status(500), Fault::Status(503), Fault::Cut(Direction::ToServer, 1 << 20)]);
    replace(&store, "object", &content).await;
    assert_eq!(proxy.pending(), []);

    proxy.take_requests();
    proxy.inject([Fault::Cut(Direction::ToClient, 8 << 20), Fault::Stall(Direction::ToClient, 8 << 20)]);
    // A download that began again each time would meet this one too.
    proxy.inject([Fault::Cut(Direction::ToClient, 12 << 20)]);
    assert!(store.read("object", None).await.unwrap() == content);
    assert_eq!((proxy.take_requests().len(), proxy.pending().len()), (3, 1));

    let (proxy, store) = behind_proxy(server, "backups/faults?retry_for=200ms").await;
    store.read("object", Some(0..1)).await.unwrap();
    proxy.set_link(Link::Down);
    assert_eq!(store.read("object", Some(0..1)).await.unwrap_err().kind(), ErrorKind::Unavailable);
}

async fn one_collection_is_read_alone(server: &S3Server) {
    let (proxy, store) = behind_proxy(server, "backups/ranges").await;
    let repository = Repository::on_store(store, &options(None)).await.unwrap();
    let (writer, mut frames) = (repository.frame_writer(&BackupId::generate(), budget()), Vec::new());
    for batch in [blob(1, 1 << 20), words(10), words(20), blob(2, 1 << 20)] {
        frames.push(writer.write(batch).await.unwrap().await.unwrap());
    }
    writer.flush().await.unwrap();
    proxy.take_requests();
    proxy.inject([Fault::Cut(Direction::ToClient, 4096)]);
    assert_eq!(read(&repository, &frames[1..3]).await.unwrap(), [content(&words(10)), content(&words(20))]);
    let reads = proxy.take_requests().into_iter().filter(|request| request.starts_with("GET"));
    assert_eq!((reads.count(), proxy.pending().len()), (1, 1));
}

async fn only_our_old_uploads_are_cleared(server: &S3Server) {
    let (client, store) = (client(&server.endpoint()).await, open(&server.endpoint(), "backups/left").await);
    let pack = format!("backups/{}/pack-0a-000000", BackupId::generate());
    for key in [format!("left/{pack}"), format!("left2/{pack}"), "left/video.mp4".into()] {
        client.create_multipart_upload().bucket("backups").key(key).send().await.unwrap();
    }
    assert_eq!(store.clear_uploads(jiff::Timestamp::UNIX_EPOCH).await.unwrap(), 0);
    assert_eq!(store.clear_uploads(jiff::Timestamp::MAX).await.unwrap(), 1);
    assert_eq!(client.list_multipart_uploads().bucket("backups").send().await.unwrap().uploads().len(), 2);
}

async fn listings_go_past_one_page(server: &S3Server) {
    let store = open(&server.endpoint(), "backups/pages").await;
    let names: Vec<_> = (0..1005).map(|n| format!("{n:04}")).collect();
    let creating = stream::iter(&names).map(|name| store.create(name, "x".into())).buffer_unordered(8);
    creating.try_collect::<()>().await.unwrap();
    assert_eq!(keys(&store, "").await, names);
}
