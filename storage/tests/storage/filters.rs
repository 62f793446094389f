//! Frames' filters, the checksum of their content, and the versions of objects.

use std::sync::Arc;

use bson::{RawBson, rawdoc};
use tidemark_codec::{Filter, KeyNumber};
use tidemark_model::{Batch, Context, ErrorKind, push_key, raw};
use tidemark_storage::format::checksum;
use tidemark_storage::format::frame::{self, Place};
use tidemark_storage::{BackupId, MemoryStore, Store};

use crate::rig::*;

fn batch(ids: impl Iterator<Item = RawBson>) -> Batch {
    let documents = ids.flat_map(|id| rawdoc! { "note": "plain words", "_id": id }.into_bytes());
    Batch::from_stream(documents.collect::<Vec<u8>>()).unwrap()
}

fn key(id: impl Into<RawBson>) -> Vec<u8> {
    let (document, mut key) = (rawdoc! { "_id": id.into() }, Vec::new());
    push_key(raw::field(document.as_bytes(), "_id").unwrap().unwrap(), &mut key).unwrap();
    key
}

#[tokio::test]
async fn only_the_frames_that_may_hold_a_key_are_named() {
    for password in [None, Some("secret")] {
        let (repository, _) = in_memory(password).await;
        let batches = vec![
            batch((0..1000).map(RawBson::Int32)),
            batch((1000..2000).rev().map(RawBson::Int64)),
            batch((0..1000).map(|n| format!("user {n}").into())),
            batch((0..1000).map(|n| rawdoc! { "part": n }.into())),
            // Too small for a filter, and with no `_id`.
            batch((5000..5003).map(RawBson::Int32)),
            blob(1, 40_000),
        ];
        let frames = write(&repository, &BackupId::generate(), batches).await;
        let holding = async |keys: &[Vec<u8>]| {
            let held = repository.frames_holding(frames.clone(), keys).await.unwrap();
            held.iter().map(|held| frames.iter().position(|frame| frame == held).unwrap()).collect::<Vec<_>>()
        };
        assert_eq!(holding(&[]).await, [0; 0]);
        assert_eq!(holding(&[key(2000)]).await, [4, 5]);
        assert_eq!(holding(&[key(999.0)]).await, [0, 4, 5]);
        assert_eq!(holding(&[key("user 7"), key(1000)]).await, [1, 2, 4, 5]);
        assert_eq!(holding(&[key(rawdoc! { "part": 7_i64 })]).await, [3, 4, 5]);
    }
}

#[tokio::test]
async fn a_damaged_filter_loses_no_document_and_is_found_and_healed() {
    for password in [None, Some("secret")] {
        let (repository, store) = in_memory(password).await;
        let mirror: Arc<dyn Store> = Arc::new(MemoryStore::default());
        let mut manifest = manifest(&repository, 10).await;
        let context = Context::default();
        let frames = write(&repository, &manifest.id, vec![words(1000)]).await;
        manifest.sets[0].collections[0].frames = frames.clone();
        repository.publish(&manifest).await.unwrap();
        repository.copy(mirror.clone(), true, &context).await.unwrap();
        let packs = keys(&store, &format!("backups/{}/pack", manifest.id)).await;
        assert_eq!(store.read(&packs[0], None).await.unwrap().len() as u64, manifest.summary().stored_bytes);

        flip(&store, &packs[0], |length| length - 10).await;
        assert_eq!(repository.frames_holding(frames.clone(), [key(-1)]).await.unwrap(), frames);
        assert_eq!(read(&repository, &frames).await.unwrap(), [content(&words(1000))]);
        assert_eq!(repository.verify(None, &context).await.unwrap().problems.len(), 1);
        assert!(repository.repair(Some(mirror), &context).await.unwrap().ok);
        assert_eq!(repository.frames_holding(frames.clone(), [key(-1)]).await.unwrap(), []);
    }
}

#[test]
fn content_that_the_codec_gets_wrong_is_damage() {
    let place = Place { cipher: None, serial: 0 };
    let [first, second] = [0..1000, 1..1001]
        .map(|ids| frame::encode(&content(&batch(ids.map(RawBson::Int32))), place).unwrap());
    // The first one's checksum of its content, in a frame that is sound and decodes to the second.
    let mut wrong = [&second[..9], &first[9..17], &second[17..second.len() - 8]].concat();
    wrong.extend(checksum(&[&wrong]));
    let error = frame::decode(&wrong.into(), place).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Damaged && error.to_string().contains("content does not match"),
        "{error}"
    );
}

#[tokio::test]
async fn what_the_first_release_would_misread_has_version_2() {
    let (repository, store) = in_memory(None).await;
    for second in 1..10 {
        backup(&repository, 10 * second).await;
    }
    repository.save_checkpoint(&BackupId::generate(), "set", &1).await.unwrap();
    repository.save_restore_record("target", &1).await.unwrap();
    repository.append_segment(&group(), SET, span(10, 20), Vec::new()).await.unwrap();
    for prefix in
        ["tidemark", "backups/", "catalog/outcomes/", "catalog/index/", "checkpoints/", "restores/", "oplog/"]
    {
        let keys = keys(&store, if prefix == "tidemark" { "" } else { prefix }).await;
        let keys: Vec<_> =
            keys.iter().filter(|key| key.starts_with(prefix) && !key.contains("/pack-")).collect();
        assert!(!keys.is_empty(), "{prefix}");
        for key in keys {
            let version = if key == "tidemark" || key.contains("/start-") { 1 } else { 2 };
            assert_eq!(store.read(key, None).await.unwrap()[4], version, "{key}");
        }
    }
}

/// Stored filters would miss their documents if keys or their numbers changed.
#[test]
fn a_filter_is_as_the_format_says() {
    let keys = [
        key(-5),
        key(2.5),
        key("0.10".parse::<bson::Decimal128>().unwrap()),
        key("ab"),
        key(rawdoc! { "a": "x" }),
        key(bson::oid::ObjectId::from_bytes([1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12])),
        key(true),
    ];
    let filter = Filter::of(keys.iter().map(|key| KeyNumber::of(key)).collect());
    assert_eq!(filter.to_bytes(), [129, 224, 1, 205, 31, 248, 20, 202, 3, 156, 19, 236, 2, 193, 117, 163, 1]);
}
