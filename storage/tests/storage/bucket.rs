//! Whole repositories on a real S3 server: locks, encryption by the server, and the cost of a listing.

use std::sync::Arc;

use aws_sdk_s3::types::{
    DefaultRetention, ObjectLockConfiguration, ObjectLockEnabled, ObjectLockRetentionMode, ObjectLockRule,
    ServerSideEncryption,
};
use futures::{StreamExt, stream};
use tidemark_model::{Context, ErrorKind};
use tidemark_storage::{BackupId, Password, Repository, Store};
use tidemark_testbed::{Folder, Port, Process, S3Server, wait_until};

use crate::rig::{self, *};
use crate::s3::{behind_proxy, client, open};

#[tokio::test(flavor = "multi_thread")]
async fn a_real_server() {
    let server = S3Server::start().await;
    locked_objects_stay_and_are_reported(&server).await;
    keys_are_locked_as_long_as_any_backup_and_come_back_from_a_delete(&server).await;
    a_reader_without_other_rights_can_list_verify_and_read(&server).await;
    // The marker, three listings, the catalog's index, and up to seven records that are newer than that.
    assert!(requests_to_list(&server, 100, 1).await <= 5 + 7);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "slow"]
async fn ten_thousand_backups_and_a_month_of_oplog_are_listed_in_few_requests() {
    let requests = requests_to_list(&S3Server::start().await, 10_000, 30).await;
    println!("{requests} requests");
    // The marker, the index, the oplog, and eleven pages each of the catalog and of `seen/`.
    assert!(requests <= 3 + 2 * 11);
}

async fn locked_objects_stay_and_are_reported(server: &S3Server) {
    let client = client(&server.endpoint()).await;
    client.create_bucket().bucket("locked").object_lock_enabled_for_bucket(true).send().await.unwrap();
    let retention = DefaultRetention::builder().mode(ObjectLockRetentionMode::Compliance).days(1).build();
    let lock = ObjectLockConfiguration::builder().object_lock_enabled(ObjectLockEnabled::Enabled);
    let lock = lock.rule(ObjectLockRule::builder().default_retention(retention).build()).build();
    client
        .put_object_lock_configuration()
        .bucket("locked")
        .object_lock_configuration(lock)
        .send()
        .await
        .unwrap();

    let store = open(&server.endpoint(), "locked/p").await;
    let repository = rig::open(&store, None).await;
    let mut large = manifest(&repository, 10).await;
    large.sets[0].collections[0].frames = write(&repository, &large.id, vec![blob(1, 9 << 20)]).await;
    repository.publish(&large).await.unwrap();
    backup(&repository, 20).await;
    let report = prune(&repository, |options| options.keep_last = Some(1)).await;
    let mut held = keys(&store, &format!("backups/{}/", large.id)).await;
    held.extend(["catalog/outcomes", "seen/backups"].map(|folder| format!("{folder}/{}", large.id)));
    assert_eq!((held.len(), report.freed_bytes), (4, 0));
    assert_eq!(report.locked.iter().map(|locked| locked.object.clone()).collect::<Vec<_>>(), held);
    let until: jiff::Timestamp = report.locked[0].until.as_ref().unwrap().parse().unwrap();
    assert!((23..=24).contains(&jiff::Timestamp::now().duration_until(until).as_hours()));
    assert_eq!(ranges(&repository).await, [(20, 20)]);
    assert!(repository.verify(None, &Context::default()).await.unwrap().problems.is_empty());
}

async fn keys_are_locked_as_long_as_any_backup_and_come_back_from_a_delete(server: &S3Server) {
    let store = open(&server.endpoint(), "locked/keys?checksums=false").await;
    let repository = rig::open(&store, Some("removed")).await;
    repository.change_password(&Password::new("secret")).await.unwrap();
    let needed = [keys(&store, "keys/").await, vec!["tidemark".into()]].concat();
    let until = async |key: &str| store.locked_until(key).await.unwrap().unwrap();
    let first_lock = until("tidemark").await;
    // Locks end on a whole second.
    wait_until("a later lock", || async {
        replace(&store, "clock", b"").await;
        until("clock").await.as_second() > first_lock.as_second() + 1
    })
    .await;
    store.delete("clock").await.unwrap();
    let id = backup(&repository, 10).await;
    for key in &needed {
        assert!(until(key).await >= until(&format!("catalog/outcomes/{id}")).await, "{key}");
        store.delete(key).await.unwrap();
    }

    let mut options = options(Some("secret"));
    let lost = Repository::on_store(store.clone(), &options).await.unwrap_err();
    assert!(lost.kind() == ErrorKind::Damaged && lost.hint().unwrap().contains("repair"), "{lost:?}");
    options.undelete_keys = true;
    assert_eq!(ranges(&Repository::on_store(store.clone(), &options).await.unwrap()).await, [(10, 10)]);
    // The removed password's file stays deleted.
    assert_eq!([keys(&store, "keys/").await, vec!["tidemark".into()]].concat(), needed);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_with_a_key_service_encrypts_every_object() {
    let (port, folder) = (Port::reserve(), Folder::create());
    let _server = Process::start("minio", |command| {
        command.args(["server", "--quiet", "--address", &port.host()]).arg(folder.path().join("data"));
        command.envs([("MINIO_ROOT_USER", S3Server::KEY), ("MINIO_ROOT_PASSWORD", S3Server::SECRET)]);
        command.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")]).env("HOME", folder.path());
        command.env("MINIO_KMS_SECRET_KEY", format!("test-key:{}=", "A".repeat(43)))
    });
    let endpoint = format!("http://{}", port.host());
    let client = client(&endpoint).await;
    wait_until("a bucket", || async { client.create_bucket().bucket("backups").send().await.is_ok() }).await;
    for (prefix, option, expected) in [
        ("s3", "sse=AES256", ServerSideEncryption::Aes256),
        ("kms", "sse_kms_key_id=test-key", ServerSideEncryption::AwsKms),
    ] {
        let store = open(&endpoint, &format!("backups/{prefix}?{option}")).await;
        let repository = rig::open(&store, None).await;
        backup(&repository, 10).await;
        let frames = write(&repository, &BackupId::generate(), vec![words(9), blob(1, 9 << 20)]).await;
        assert!(read(&repository, &frames[1..]).await.unwrap() == [content(&blob(1, 9 << 20))]);
        for key in keys(&store, "").await {
            let head =
                client.head_object().bucket("backups").key(format!("{prefix}/{key}")).send().await.unwrap();
            assert_eq!(head.server_side_encryption.as_ref(), Some(&expected), "{key}");
        }
    }
}

async fn a_reader_without_other_rights_can_list_verify_and_read(server: &S3Server) {
    let ((origin, _), (proxy, store)) =
        (in_memory(Some("secret")).await, behind_proxy(server, "backups/reader").await);
    let mut large = manifest(&origin, 10).await;
    large.sets[0].collections[0].frames = write(&origin, &large.id, vec![blob(1, 5 << 20); 4]).await;
    origin.publish(&large).await.unwrap();
    follow(&origin, 10, 20).await;
    origin.copy(store.clone(), true, &Context::default().with_memory(1 << 20)).await.unwrap();

    proxy.set_read_only(true);
    let reader = rig::open(&store, Some("secret")).await;
    assert_eq!(ranges(&reader).await, [(10, 20)]);
    let verified = reader.verify(None, &Context::default()).await.unwrap();
    assert!(verified.problems.is_empty() && verified.bytes > 20 << 20);
    assert_eq!(
        reader.delete(&large.id, true, &Context::default()).await.unwrap_err().kind(),
        ErrorKind::Denied
    );
}

/// Makes the repository in memory, with a segment for every ten seconds and a prune every day.
async fn requests_to_list(server: &S3Server, backups: u32, days: u32) -> usize {
    const DAY: u32 = 86_400;
    let (repository, memory) = in_memory(None).await;
    let step = if days > 1 { 10 } else { 600 };
    for day in 1..=days {
        for after in (day * DAY..(day + 1) * DAY).step_by(step) {
            repository.append_segment(&group(), SET, span(after, after + step as u32), vec![]).await.unwrap();
        }
        prune(&repository, |_| ()).await;
    }
    // Each in a twin of its own: publishing reads the catalog, which would make this quadratic.
    let marker = memory.read("tidemark", None).await.unwrap();
    for number in 0..backups {
        let twin: Arc<dyn Store> = Arc::new(tidemark_storage::MemoryStore::default());
        twin.create("tidemark", marker.clone()).await.unwrap();
        backup(&rig::open(&twin, None).await, DAY + number * (days * DAY / backups)).await;
        for key in [keys(&twin, "catalog/").await, keys(&twin, "seen/").await].concat() {
            memory.create(&key, twin.read(&key, None).await.unwrap()).await.unwrap();
        }
    }
    prune(&repository, |_| ()).await;

    // Packs and manifests are left out: a listing that asked for one would fail.
    let store = open(&server.endpoint(), "backups/many").await;
    let uploads = stream::iter(keys(&memory, "").await).for_each_concurrent(8, async |key| {
        store.create(&key, memory.read(&key, None).await.unwrap()).await.unwrap();
    });
    uploads.await;
    let (proxy, store) = behind_proxy(server, "backups/many").await;
    let timeline = Repository::on_store(store, &options(None)).await.unwrap().timeline().await.unwrap();
    assert_eq!((timeline.backups().len(), timeline.ranges().len()), (backups as usize, 1));
    assert_eq!(timeline.ranges()[0].to, point((days + 1) * DAY));
    proxy.take_requests().len()
}
