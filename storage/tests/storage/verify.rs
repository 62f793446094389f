//! Finding damage, and healing it.

use std::sync::Arc;

use tidemark_model::{Break, Context, ErrorKind, Point};
use tidemark_storage::{BackupId, CheckKind, MemoryStore, Period, Problem, Repository, Store};

use crate::rig::*;

async fn problems(repository: &Repository) -> Vec<Problem> {
    repository.verify(None, &Context::default()).await.unwrap().problems
}

fn ends(periods: &[Period]) -> Vec<(Point, Point)> {
    periods.iter().map(|period| (period.from, period.to)).collect()
}

/// A repository with an object of every lasting kind, and its mirror.
async fn furnished(password: Option<&str>) -> (Repository, Arc<dyn Store>, Arc<dyn Store>) {
    let ((repository, store), context) = (in_memory(password).await, Context::default());
    let mut ids = Vec::new();
    for second in (10..100).step_by(10) {
        ids.push(backup(&repository, second).await);
    }
    follow(&repository, 10, 15).await;
    prune(&repository, |options| options.keep_last = Some(8)).await;
    for after in [30, 40, 50] {
        follow(&repository, after, after + 10).await;
    }
    repository.record_break(&group(), Break { at: point(55), reason: "a rename".into() }).await.unwrap();
    repository.set_pinned(&ids[2], true, &context).await.unwrap();
    repository.save_checkpoint(&manifest(&repository, 99).await.id, "rs0", &1).await.unwrap();
    repository.save_restore_record("target", &1).await.unwrap();
    assert!(problems(&repository).await.is_empty());
    let mirror: Arc<dyn Store> = Arc::new(MemoryStore::default());
    repository.copy(mirror.clone(), true, &context).await.unwrap();
    (repository, store, mirror)
}

#[tokio::test]
async fn a_flipped_bit_in_any_object_is_named_and_healed() {
    for password in [None, Some("secret")] {
        let (repository, store, mirror) = furnished(password).await;
        let (all, before) = (keys(&store, "").await, ranges(&repository).await);
        for kind in [
            "/pack-",
            "/manifest-",
            "/outcomes/",
            "/deleted/",
            "/pins/",
            "/breaks/",
            "/trims/",
            "/checks/",
            "/index/",
            "/start-",
            "checkpoints/",
            "restores/",
            "/deployments/",
            "/groups/",
            "seen/backups/",
            "seen/oplog/",
        ] {
            assert!(all.iter().any(|key| key.contains(kind)), "{kind} in {all:?}");
        }
        // An index gives way to a newer one, so it goes first.
        for key in all
            .iter()
            .filter(|key| key.contains("/index/"))
            .chain(all.iter().filter(|key| !key.contains("/index/")))
        {
            let sound = store.read(key, None).await.unwrap();
            flip(&store, key, |length| length / 2).await;
            let found = problems(&repository).await;
            assert!(
                matches!(&found[..], [only] if only.object == *key && only.message.contains(key)),
                "{key}: {found:?}"
            );
            let report = repository.repair(Some(mirror.clone()), &Context::default()).await.unwrap();
            assert!(report.ok, "{key}: {report:?}");
            if mirror.read(key, None).await.is_ok() {
                assert_eq!((report.healed, store.read(key, None).await.unwrap()), (vec![key.clone()], sound));
            }
        }
        assert!(problems(&repository).await.is_empty());
        assert_eq!(ranges(&repository).await, before);
    }
}

#[tokio::test]
async fn a_backup_that_lost_all_its_objects_but_one_is_healed_in_one_run() {
    let (repository, store, mirror) = furnished(Some("secret")).await;
    let id = repository.timeline().await.unwrap().backups()[0].id.clone();
    let mut own = keys(&store, &format!("backups/{id}/")).await;
    let outcome = format!("catalog/outcomes/{id}");
    own.push(outcome.clone());
    for key in &own {
        store.delete(key).await.unwrap();
        let found = problems(&repository).await;
        assert!(
            matches!(&found[..], [only] if only.object == *key && only.backups == [id.clone()]),
            "{key}: {found:?}"
        );
        assert!(repository.repair(Some(mirror.clone()), &Context::default()).await.unwrap().ok);
    }
    for key in &own[..2] {
        store.delete(key).await.unwrap();
    }
    flip(&store, &outcome, |_| 0).await;
    let report = repository.repair(Some(mirror), &Context::default()).await.unwrap();
    assert!(report.ok && report.healed.len() == 3, "{report:?}");
    assert!(repository.timeline().await.unwrap().last_check(&id, CheckKind::Verify).unwrap().ok);
}

#[tokio::test]
async fn damage_costs_only_the_time_that_nothing_else_gives() {
    let (repository, store) = in_memory(None).await;
    let (first, second) = (backup(&repository, 10).await, backup(&repository, 30).await);
    for after in [10, 20, 30] {
        follow(&repository, after, after + 10).await;
    }
    let pack = async |id: &BackupId| keys(&store, &format!("backups/{id}/")).await.pop().unwrap();
    let segments = keys(&store, "oplog/").await;
    for (key, backups, lost) in [
        (pack(&second).await, vec![second.clone()], vec![]),
        (pack(&first).await, vec![first.clone()], vec![(point(10), point(30).previous())]),
        (segments[0].clone(), vec![], vec![(point(10).next(), point(30).previous())]),
        (segments[1].clone(), vec![], vec![(point(20).next(), point(30).previous())]),
    ] {
        let sound = store.read(&key, None).await.unwrap();
        flip(&store, &key, |length| length / 2).await;
        let damaged = problems(&repository).await;
        store.delete(&key).await.unwrap();
        for found in [damaged, problems(&repository).await] {
            assert_eq!(found.len(), 1, "{found:?}");
            assert_eq!(
                (&found[0].object, &found[0].backups, ends(&found[0].ranges)),
                (&key, &backups, lost.clone())
            );
        }
        let timeline = repository.timeline().await.unwrap();
        assert_eq!(timeline.last_check(&first, CheckKind::Verify).unwrap().ok, !backups.contains(&first));
        let alone = repository.verify(Some(&second), &Context::default()).await.unwrap();
        assert_eq!(alone.problems.is_empty(), !backups.contains(&second));
        replace(&store, &key, &sound).await;
    }
    follow(&repository, 50, 60).await;
    let verified = repository.verify(None, &Context::default()).await.unwrap();
    assert!(verified.problems.is_empty());
    assert_eq!(ends(&verified.gaps), [(point(40).next(), point(50))]);
}

#[tokio::test]
async fn frames_that_no_manifest_names_are_checked_too() {
    let (repository, store) = in_memory(None).await;
    let id =
        backup_with(&repository, 10, |manifest| drop(manifest.sets[0].collections[0].frames.remove(0))).await;
    assert!(problems(&repository).await.is_empty());
    let pack = keys(&store, &format!("backups/{id}/")).await.pop().unwrap();
    for at in [0, 3, 20] {
        flip(&store, &pack, |_| at).await;
        assert_eq!(problems(&repository).await[0].object, pack);
        flip(&store, &pack, |_| at).await;
    }
}

#[tokio::test]
async fn a_lost_outcome_stops_a_prune_and_is_made_again_from_the_manifest() {
    let (repository, store) = in_memory(Some("secret")).await;
    let id = backup(&repository, 10).await;
    store.delete(&format!("catalog/outcomes/{id}")).await.unwrap();
    let refusal = repository.prune(&at_once(), &Context::default()).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Damaged);
    assert!(repository.repair(None, &Context::default()).await.unwrap().ok);
    assert_eq!(ranges(&repository).await, [(10, 10)]);

    store.delete(&keys(&store, "backups/").await[1]).await.unwrap();
    assert!(!repository.repair(None, &Context::default()).await.unwrap().ok);
    repository.delete(&id, true, &Context::default()).await.unwrap();
    assert!(problems(&repository).await.is_empty());
}

#[tokio::test]
async fn oplog_is_healed_from_a_mirror_that_merged_it_otherwise() {
    for is_lost in [false, true] {
        let (repository, store, mirror) = furnished(None).await;
        prune(&open(&mirror, None).await, |_| ()).await;
        let (before, middle) = (ranges(&repository).await, &keys(&store, "oplog/").await[1]);
        assert!(mirror.read(middle, None).await.is_err());
        if is_lost {
            store.delete(middle).await.unwrap()
        } else {
            flip(&store, middle, |_| 30).await
        }
        assert!(!repository.repair(None, &Context::default()).await.unwrap().ok);
        assert!(repository.repair(Some(mirror), &Context::default()).await.unwrap().ok);
        assert!(problems(&repository).await.is_empty());
        assert_eq!(ranges(&repository).await, before);
    }
}

#[tokio::test]
async fn only_its_own_mirror_opens_a_repository_with_a_damaged_marker() {
    for password in [None, Some("secret")] {
        let ((_, store, mirror), (_, _, stranger)) = (furnished(password).await, furnished(password).await);
        flip(&store, "tidemark", |_| 40).await;
        let refusal =
            Repository::on_damaged_store(store.clone(), stranger, &options(password)).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Refused);
        for key in keys(&store, "keys/").await {
            store.delete(&key).await.unwrap();
        }
        let repository =
            Repository::on_damaged_store(store.clone(), mirror.clone(), &options(password)).await.unwrap();
        assert!(repository.repair(Some(mirror), &Context::default()).await.unwrap().ok);
        assert!(problems(&open(&store, password).await).await.is_empty());
    }
}
