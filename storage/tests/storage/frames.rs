//! Frames, packs, publishing, checkpoints and opening.

use bson::rawdoc;
use futures::TryStreamExt;
use tidemark_model::{Batch, Budget, ErrorKind};
use tidemark_storage::{BackupId, OpenOptions, Repository};

use crate::rig::*;

#[tokio::test]
async fn batches_come_back_in_order_under_the_smallest_budget() {
    for password in [None, Some("secret")] {
        let (repository, store) = in_memory(password).await;
        let reply = rawdoc! { "0": { "a": 1 }, "1": { "b": "two" } };
        let keyed = Batch::from_array(reply.into_bytes().into()).unwrap();
        let batches = vec![words(20_000), blob(1, 16 << 20), keyed, Batch::default(), words(1)];
        let expected: Vec<_> = batches.iter().map(content).collect();
        let (writer, mut frames) =
            (repository.frame_writer(&BackupId::generate(), Budget::new(1)), Vec::new());
        for batch in batches {
            frames.push(writer.write(batch).await.unwrap().await.unwrap());
            if frames.len() == 2 {
                writer.flush().await.unwrap();
            }
        }
        writer.flush().await.unwrap();
        assert!(frames[0].stored_bytes < frames[0].bytes / 5);
        assert!(frames[1].stored_bytes - frames[1].bytes < 40);
        assert_eq!(keys(&store, "backups/").await.len(), 2);
        let read = repository.read_frames(frames, Budget::new(1)).map_ok(|batch| content(&batch));
        assert!(read.try_collect::<Vec<_>>().await.unwrap() == expected);
    }
}

#[tokio::test]
async fn a_thousand_small_frames_share_a_pack_and_a_long_stream_does_not() {
    let (repository, store) = in_memory(None).await;
    let frames =
        write(&repository, &BackupId::generate(), (1..=1000).map(|n| words(n % 7 + 1)).collect()).await;
    assert_eq!(keys(&store, "backups/").await.len(), 1);
    assert_eq!(read(&repository, &frames[499..500]).await.unwrap(), [content(&words(500 % 7 + 1))]);
    let frames = write(&repository, &BackupId::generate(), vec![blob(1, 15 << 20); 10]).await;
    assert_eq!(keys(&store, "backups/").await.len(), 3);
    repository.check_present(&frames).await.unwrap();
}

#[tokio::test]
async fn every_flipped_bit_and_every_cut_in_a_pack_is_damage() {
    for password in [None, Some("secret")] {
        let (repository, store) = in_memory(password).await;
        let frames = write(&repository, &BackupId::generate(), vec![words(30), blob(1, 40)]).await;
        let pack = &keys(&store, "backups/").await[0];
        let sound = store.read(pack, None).await.unwrap();
        for at in 0..sound.len() {
            flip(&store, pack, |_| at).await;
            let error = read(&repository, &frames).await.unwrap_err();
            assert!(error.kind() == ErrorKind::Damaged && error.to_string().contains(pack), "{error}");
            replace(&store, pack, &sound[..at]).await;
            assert_eq!(read(&repository, &frames).await.unwrap_err().kind(), ErrorKind::Damaged);
            assert_eq!(repository.check_present(&frames).await.unwrap_err().kind(), ErrorKind::Damaged);
            replace(&store, pack, &sound).await;
        }
    }
}

#[tokio::test]
async fn a_sound_object_in_another_place_is_damage() {
    for password in [None, Some("secret")] {
        let (repository, store) = in_memory(password).await;
        let (first, second) = (backup(&repository, 10).await, backup(&repository, 20).await);
        let manifest = repository.manifest(&second).await.unwrap();
        let (from, to) = (
            keys(&store, &format!("backups/{first}/")).await,
            keys(&store, &format!("backups/{second}/")).await,
        );
        for (from, to) in from.iter().zip(&to) {
            replace(&store, to, &store.read(from, None).await.unwrap()).await;
        }
        assert_eq!(repository.manifest(&second).await.unwrap_err().kind(), ErrorKind::Damaged);
        assert_eq!(
            read(&repository, &manifest.sets[0].collections[0].frames).await.unwrap_err().kind(),
            ErrorKind::Damaged
        );
    }
}

#[tokio::test]
async fn a_backup_is_published_or_abandoned_and_never_both() {
    let (repository, store) = in_memory(None).await;
    let (kept, lost) = (manifest(&repository, 10).await, manifest(&repository, 20).await);
    for manifest in [&kept, &lost] {
        repository.save_checkpoint(&manifest.id, "rs0/é", &1).await.unwrap();
        repository.save_checkpoint(&manifest.id, "rs0/é", &2).await.unwrap();
    }
    assert_eq!(repository.checkpoint::<i32>(&kept.id, "rs0/é").await.unwrap(), Some(2));
    assert_eq!(repository.checkpoint::<i32>(&kept.id, "other").await.unwrap(), None);
    assert_eq!(repository.checkpoint_names(&kept.id).await.unwrap(), ["rs0/é"]);
    assert_eq!(repository.unfinished().await.unwrap(), [kept.id.clone(), lost.id.clone()]);

    repository.publish(&kept).await.unwrap();
    assert!(!repository.abandon(&kept.id).await.unwrap());
    assert_eq!(repository.publish(&kept).await.unwrap_err().kind(), ErrorKind::AlreadyExists);
    assert_eq!(repository.manifest(&kept.id).await.unwrap(), kept);
    assert_eq!(keys(&store, &format!("checkpoints/{}/", kept.id)).await, [""; 0]);

    assert!(repository.abandon(&lost.id).await.unwrap());
    assert_eq!(repository.publish(&lost).await.unwrap_err().kind(), ErrorKind::Refused);
    assert_eq!(repository.manifest(&lost.id).await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(repository.unfinished().await.unwrap(), []);
}

#[tokio::test]
async fn a_manifest_that_names_a_lost_pack_is_not_published() {
    let (repository, store) = in_memory(None).await;
    let manifest = manifest(&repository, 10).await;
    store.delete(&keys(&store, "backups/").await[0]).await.unwrap();
    assert_eq!(repository.publish(&manifest).await.unwrap_err().kind(), ErrorKind::Damaged);
    assert_eq!(repository.timeline().await.unwrap().backups(), []);
}

#[tokio::test]
async fn a_restore_record_is_replaced_and_removed() {
    let (repository, _) = in_memory(None).await;
    for step in 1..=3 {
        repository.save_restore_record("target", &step).await.unwrap();
    }
    assert_eq!(repository.restore_record::<i32>("target").await.unwrap(), Some(3));
    repository.remove_restore_record("target").await.unwrap();
    assert_eq!(repository.restore_record::<i32>("target").await.unwrap(), None);
}

#[tokio::test]
async fn opening_tells_a_wrong_password_from_damage_and_from_a_wrong_place() {
    let (_, store) = in_memory(Some("right")).await;
    let kind =
        async |options: OpenOptions| Repository::on_store(store.clone(), &options).await.unwrap_err().kind();
    assert_eq!(kind(options(Some("wrong"))).await, ErrorKind::Refused);
    assert_eq!(kind(options(None)).await, ErrorKind::Refused);
    flip(&store, &keys(&store, "keys/").await[0], |length| length / 2).await;
    assert_eq!(kind(options(Some("right"))).await, ErrorKind::Damaged);

    let folder = tempfile::tempdir().unwrap();
    let location = folder.path().to_str().unwrap();
    assert_eq!(
        Repository::open(location, &OpenOptions::default()).await.unwrap_err().kind(),
        ErrorKind::NotFound
    );
    assert_eq!(Repository::open(location, &options(Some(""))).await.unwrap_err().kind(), ErrorKind::Usage);
    std::fs::write(folder.path().join("thesis.txt"), "mine").unwrap();
    assert_eq!(Repository::open(location, &options(None)).await.unwrap_err().kind(), ErrorKind::Refused);
}

#[tokio::test(flavor = "multi_thread")]
async fn of_many_who_create_a_repository_at_once_all_get_the_same() {
    let folder = tempfile::tempdir().unwrap();
    let (location, options) = (folder.path().to_str().unwrap(), options(Some("secret")));
    let opened =
        futures::future::try_join_all((0..4).map(|_| Repository::open(location, &options))).await.unwrap();
    assert_eq!(opened.iter().filter(|repository| repository.was_created()).count(), 1);
    let id = backup(&opened[0], 10).await;
    for repository in &opened {
        repository.manifest(&id).await.unwrap();
    }
}
