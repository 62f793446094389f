//! Incremental backups, which name frames in the packs of earlier ones.

use std::sync::Arc;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tidemark_model::{Batch, Context, ErrorKind};
use tidemark_storage::*;

use crate::rig::{self, words};

/// A backup at `second` that has the frames of `parent` beside its own.
async fn layer(repository: &Repository, parent: &BackupId, second: u32) -> BackupId {
    let parent = repository.manifest(parent).await.unwrap();
    rig::backup_with(repository, second, |manifest| {
        manifest.layer = Some(parent.next_layer().unwrap());
        manifest.sets[0].collections[0].frames.extend(parent.sets[0].collections[0].frames.clone());
    })
    .await
}

/// A full backup and two layers.
async fn chain() -> (Repository, Arc<dyn Store>, [BackupId; 3]) {
    let (repository, store) = rig::in_memory(None).await;
    let full = rig::backup(&repository, 10).await;
    let first = layer(&repository, &full, 20).await;
    let second = layer(&repository, &first, 30).await;
    (repository, store, [full, first, second])
}

async fn packs(store: &Arc<dyn Store>, of: &BackupId) -> Vec<String> {
    rig::keys(store, &format!("backups/{of}/"))
        .await
        .into_iter()
        .filter(|key| key.contains("/pack-"))
        .collect()
}

async fn documents(repository: &Repository, frames: &[FrameRef]) -> Vec<Vec<u8>> {
    let batch = Batch::from_stream(rig::read(repository, frames).await.unwrap().concat()).unwrap();
    batch.documents().map(<[u8]>::to_vec).collect()
}

async fn restored(repository: &Repository, id: &BackupId) -> usize {
    documents(repository, &repository.manifest(id).await.unwrap().sets[0].collections[0].frames).await.len()
}

#[tokio::test]
async fn a_frame_gives_just_the_documents_that_no_layer_took_out() {
    let (repository, _) = rig::in_memory(None).await;
    let whole = rig::write(&repository, &BackupId::generate(), vec![words(1000)]).await;
    for seed in 0..20 {
        let (mut random, mut frames) = (StdRng::seed_from_u64(seed), whole.clone());
        let mut expected = documents(&repository, &whole).await;
        for share in [0.002, 0.05, 0.5, 0.0, 0.98, 1.0] {
            let (mut gone, mut positions) = (Vec::new(), 0..);
            expected.retain(|document| {
                let (position, goes) = (positions.next().unwrap(), random.random_bool(share));
                gone.extend(goes.then_some((position, document.len() as u64)));
                !goes
            });
            frames = frames.iter().filter_map(|frame| frame.without(&gone)).collect();
            assert_eq!(documents(&repository, &frames).await, expected, "seed {seed}");
            assert_eq!(frames.iter().map(|frame| frame.bytes).sum::<u64>(), expected.concat().len() as u64);
        }
        assert!(frames.is_empty());
    }
    let wrong = Vec::from_iter(whole[0].without(&[(3, 5)]));
    assert_eq!(rig::read(&repository, &wrong).await.unwrap_err().kind(), ErrorKind::Damaged);
}

#[tokio::test]
async fn a_deleted_parents_packs_go_with_the_last_layer_that_needs_them() {
    let (repository, store, [full, first, second]) = chain().await;
    let report = rig::prune(&repository, |options| options.keep_last = Some(1)).await;
    assert_eq!(report.removed.len(), 2);
    assert_eq!(repository.manifest(&full).await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(restored(&repository, &second).await, 3 * 51);
    assert!(repository.verify(None, &Context::default()).await.unwrap().problems.is_empty());

    // A reader of the layer holds back the whole chain, and so does the layer's own grace period.
    rig::backup_with(&repository, 40, |manifest| {
        let frames = &mut manifest.sets[0].collections[0].frames;
        frames.extend(frames.clone());
    })
    .await;
    let reading = repository.begin_activity("read", vec![second.clone()]).await;
    repository.delete(&second, true, &Context::default()).await.unwrap();
    rig::prune(&repository, |options| options.abandon_after = Duration::from_secs(3600)).await;
    reading.end().await;
    rig::prune(&repository, |options| options.grace = Duration::from_secs(3600)).await;
    for id in [&full, &first, &second] {
        assert_eq!(packs(&store, id).await.len(), 1);
    }
    rig::prune(&repository, |_| ()).await;
    for id in [&full, &first, &second] {
        assert!(packs(&store, id).await.is_empty());
    }
}

#[tokio::test]
async fn damage_counts_against_each_backup_that_names_the_pack_until_a_mirror_heals_it() {
    let (repository, store, ids) = chain().await;
    let (context, mirror): (_, Arc<dyn Store>) = (Context::default(), Arc::new(MemoryStore::default()));
    repository.copy(mirror.clone(), true, &context).await.unwrap();
    let pack = packs(&store, &ids[1]).await.remove(0);
    rig::flip(&store, &pack, |_| 12).await;
    for only in [Some(&ids[1]), Some(&ids[2]), None] {
        let problems = repository.verify(only, &context).await.unwrap().problems;
        assert_eq!(problems.len(), 1, "{problems:?}");
        assert_eq!((&problems[0].object, problems[0].backups.len()), (&pack, 2));
        let timeline = repository.timeline().await.unwrap();
        assert!(ids[1..].iter().all(|id| !timeline.last_check(id, CheckKind::Verify).unwrap().ok));
        assert!(
            timeline.plan_layer(&rig::group(), &[rig::SET.into()]).unwrap_err().contains("failed a check")
        );
    }
    let report = rig::prune(&repository, |options| options.keep_last = Some(1)).await;
    assert!(report.kept.iter().any(|verdict| verdict.id == ids[0]), "{report:?}");
    assert_eq!(repository.manifest(&ids[1]).await.unwrap_err().kind(), ErrorKind::NotFound);

    assert!(!repository.repair(None, &context).await.unwrap().ok);
    let report = repository.repair(Some(mirror), &context).await.unwrap();
    assert_eq!((report.ok, report.healed), (true, vec![pack]));
    assert_eq!(restored(&repository, &ids[2]).await, 3 * 51);
}

#[tokio::test]
async fn a_mirror_gets_each_pack_of_a_deleted_parent_once() {
    let (repository, store, [full, first, second]) = chain().await;
    rig::prune(&repository, |options| options.keep_last = Some(2)).await;
    let (context, place): (_, Arc<dyn Store>) = (Context::default(), Arc::new(MemoryStore::default()));
    let report = repository.copy(place.clone(), true, &context).await.unwrap();
    assert_eq!(report.copied.len(), 2);
    // The marker is not counted, and results of checks are not copied.
    let copied = rig::keys(&place, "").await.into_iter().filter(|key| !key.starts_with("catalog/checks/"));
    assert_eq!(
        report.objects as usize,
        copied.filter(|key| key != "tidemark" && !key.contains("/index/")).count()
    );
    assert_eq!(repository.copy(place.clone(), true, &context).await.unwrap().objects, 0);

    let mirror = rig::open(&place, None).await;
    rig::prune(&mirror, |_| ()).await;
    assert_eq!(packs(&place, &full).await, packs(&store, &full).await);
    assert_eq!((restored(&mirror, &first).await, restored(&mirror, &second).await), (2 * 51, 3 * 51));
}

#[tokio::test]
async fn a_chain_ends_when_it_is_deep_or_mostly_superseded() {
    let (repository, _, [full, first, second]) = chain().await;
    let mut manifest = repository.manifest(&second).await.unwrap();
    let summary = manifest.summary();
    let own: u64 = manifest.frames().take(2).map(|frame| frame.stored_bytes).sum();
    assert_eq!((summary.stored_bytes, summary.needs), (own, [full, first].into()));
    assert_eq!(manifest.next_layer().unwrap().depth, 3);
    manifest.layer.as_mut().unwrap().earlier_bytes = 2 << 20;
    assert!(manifest.next_layer().unwrap_err().contains("changed or deleted"));
    manifest.layer.as_mut().unwrap().depth = 60;
    assert!(manifest.next_layer().unwrap_err().contains("limit of 60"));

    let mut borrower = Manifest { layer: None, ..manifest };
    borrower.head.id = BackupId::generate();
    assert!(repository.publish(&borrower).await.unwrap_err().to_string().contains("a frame of another"));
}
