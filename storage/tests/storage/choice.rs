//! Which state a request means, in the cases that the month's simulation has no model of.

use std::sync::Arc;
use std::time::Duration;

use tidemark_model::{Context, ErrorKind, Layout, Moment, Namespace, Point, Result, Selection};
use tidemark_storage::{
    BackupId, Consistency, Manifest, MemoryStore, Origin, Plan, PruneOptions, Repository, SetCopy, Store,
    Wanted,
};

use crate::rig::*;

const DAY: u32 = 86_400;

async fn latest(repository: &Repository) -> Result<Plan> {
    repository.timeline().await?.plan(&Wanted::default(), &Selection::default())
}

async fn ids(repository: &Repository) -> Vec<BackupId> {
    repository.timeline().await.unwrap().backups().iter().map(|backup| backup.id.clone()).collect()
}

fn now() -> u32 {
    jiff::Timestamp::now().as_second() as u32
}

fn without_a_point(manifest: &mut Manifest) {
    (manifest.point, manifest.head.consistency, manifest.sets[0].oplog) = (None, Consistency::None, None);
    manifest.head.layout = Layout::Standalone;
}

fn empty(manifest: &mut Manifest) {
    manifest.sets[0].collections.clear();
}

#[test]
fn selections_cover_by_what_they_match_and_not_by_their_spelling() {
    let of = |text: &str| {
        let (excludes, includes): (Vec<_>, Vec<_>) =
            text.split_whitespace().partition(|word| word.starts_with('-'));
        Selection::new(&includes, &excludes.iter().map(|word| &word[1..]).collect::<Vec<_>>()).unwrap()
    };
    for (wide, needed, covers) in [
        ("", &["shop -shop.log"][..], true),
        ("shop*", &["shop_eu.* shop_*.orders"], true),
        ("shop_*", &["shop*"], false),
        ("-logs", &["shop"], true),
        ("-logs", &[""], false),
        ("-logs", &["-log*"], true),
        ("-logs*", &["shop*"], true),
        ("-*.tmp", &["shop"], false),
        ("-*.tmp", &["shop -shop.tmp"], true),
        ("shop", &["shop billing", "-billing"], true),
        ("shop.orders", &["shop", "*.orders"], true),
        ("shop", &["shop billing", "-logs"], false),
    ] {
        let selections: Vec<_> = needed.iter().map(|text| of(text)).collect();
        assert_eq!(
            of(wide).covers_shared(&selections.iter().collect::<Vec<_>>()),
            covers,
            "{wide} and {needed:?}"
        );
    }
    assert!(
        of("a*").overlaps(&[&of("*b")])
            && !of("a*").overlaps(&[&of("b*")])
            && !of("logs.x").overlaps(&[&of("-logs")])
    );
}

#[tokio::test]
async fn a_shard_whose_oplog_stopped_or_is_lost_does_not_hold_latest_back_in_silence() {
    let (repository, store) = in_memory(None).await;
    backup_with(&repository, 10, |manifest| {
        manifest.sets.push(SetCopy { name: "config".into(), ..manifest.sets[0].clone() })
    })
    .await;
    follow(&repository, 10, 30).await;
    repository.append_segment(&group(), "config", span(10, 20), vec![]).await.unwrap();
    assert_eq!(latest(&repository).await.unwrap().point, Some(point(20)));

    let before = keys(&store, "oplog/").await;
    repository.append_segment(&group(), "config", span(20, 30), vec![]).await.unwrap();
    repository.note_oplog(&group(), "config", span(20, 30).last, None).await;
    let newest = keys(&store, "oplog/").await.into_iter().find(|key| !before.contains(key)).unwrap();
    store.delete(&newest).await.unwrap();
    assert!(latest(&repository).await.unwrap_err().hint().unwrap().ends_with("--to 20,1"));

    repository.append_segment(&group(), "config", span(20, 30), vec![]).await.unwrap();
    follow(&repository, 30, 1000).await;
    assert!(latest(&repository).await.unwrap_err().hint().unwrap().ends_with("--to 30,1"));
}

#[tokio::test]
async fn a_base_that_failed_a_check_is_passed_over_if_another_gives_the_point() {
    let (repository, store) = in_memory(None).await;
    let (sound, damaged) = (backup(&repository, 10).await, backup(&repository, 20).await);
    flip(&store, &keys(&store, &format!("backups/{damaged}/pack")).await[0], |_| 20).await;
    repository.verify(None, &Context::default()).await.unwrap();
    assert_eq!(latest(&repository).await.unwrap().base.id, damaged);
    follow(&repository, 10, 30).await;
    assert_eq!(latest(&repository).await.unwrap().base.id, sound);
}

#[tokio::test]
async fn a_lost_outcome_is_refused_even_with_no_record_of_what_it_was() {
    let (repository, store) = in_memory(None).await;
    let (older, newest) = (backup(&repository, 10).await, backup(&repository, 20).await);
    flip(&store, &format!("catalog/outcomes/{newest}"), |length| length / 2).await;
    assert!(latest(&repository).await.unwrap_err().hint().unwrap().ends_with("--to 10,1"));
    store.delete(&format!("seen/backups/{newest}")).await.unwrap();
    let refusal = latest(&repository).await.unwrap_err();
    assert!(
        refusal.kind() == ErrorKind::Refused && refusal.hint().unwrap().contains(older.as_str()),
        "{refusal:?}"
    );
}

#[tokio::test]
async fn a_standalones_backups_keep_their_order_and_their_days_under_a_wrong_clock() {
    let ((repository, _), today) = (in_memory(None).await, now());
    let mut taken = Vec::new();
    for second in [today - 2 * DAY, today + 3000 * DAY, 1000, today] {
        let time = jiff::Timestamp::from_second(second.into()).unwrap();
        let order = Some(repository.timeline().await.unwrap().position_after(&group().deployment, time));
        let dated = |manifest: &mut Manifest| {
            without_a_point(manifest);
            (manifest.head.taken, manifest.head.order) = (Some(time), order);
        };
        taken.push(backup_with(&repository, second, dated).await);
        assert_eq!(Some(&latest(&repository).await.unwrap().base.id), taken.last());
    }
    prune(&repository, |options| options.keep_daily = Some(3)).await;
    let kept = ids(&repository).await;
    assert!(kept.contains(&taken[0]) && kept.contains(&taken[3]), "{kept:?} of {taken:?}");
}

#[tokio::test]
async fn a_first_release_backup_that_is_dated_in_the_future_is_not_the_latest_for_ever() {
    let (repository, _) = in_memory(None).await;
    backup_with(&repository, now() + 3000 * DAY, without_a_point).await;
    let newer = backup_with(&repository, now() + 5, without_a_point).await;
    assert_eq!(latest(&repository).await.unwrap().base.id, newer);
}

#[tokio::test]
async fn the_backup_before_a_shrunk_one_stays_for_30_days_and_no_longer() {
    for (days_ago, stays) in [(29, true), (31, false)] {
        let (repository, _) = in_memory(None).await;
        let full = backup(&repository, now() - 40 * DAY).await;
        for day in [days_ago, 20, 10] {
            backup_with(&repository, now() - day * DAY, empty).await;
        }
        for _ in 0..2 {
            prune(&repository, |options| options.keep_last = Some(1)).await;
            assert_eq!(ids(&repository).await.contains(&full), stays);
        }
    }
}

#[tokio::test]
async fn imports_and_retired_deployments_age_out_and_take_no_place() {
    let ((repository, _), today) = (in_memory(None).await, now());
    let of = |name: &'static str| move |manifest: &mut Manifest| manifest.head.group.deployment = name.into();
    let import = |name| {
        move |manifest: &mut Manifest| {
            of(name)(manifest);
            manifest.origin = Origin::Import;
        }
    };
    let old_import = backup_with(&repository, today - 50 * DAY, import("i1")).await;
    assert_eq!(latest(&repository).await.unwrap().base.id, old_import);
    let new_import = backup_with(&repository, today - DAY, import("i2")).await;
    assert_eq!(latest(&repository).await.unwrap().base.id, new_import);
    backup_with(&repository, today - 60 * DAY, |manifest| {
        import("undated")(manifest);
        without_a_point(manifest);
    })
    .await;
    assert!(latest(&repository).await.unwrap_err().hint().unwrap().contains(new_import.as_str()));
    let dead = backup(&repository, today - 40 * DAY).await;
    follow(&repository, today - 40 * DAY, today - 39 * DAY).await;
    let live = backup_with(&repository, today - 10 * DAY, of("d2")).await;

    prune(&repository, |options| options.keep_last = Some(1)).await;
    assert_eq!(ids(&repository).await, [dead, live.clone(), new_import]);
    assert!(latest(&repository).await.unwrap_err().hint().unwrap().contains("--deployment rs0-2"));
    repository.set_retired("rs0", true).await.unwrap();
    let report = prune(&repository, |options| options.keep_within = Some(Duration::from_secs(3600))).await;
    assert_eq!((report.removed.len(), report.expired_segments), (1, 1));
    // The names outlast the backups that they were worked out from.
    let plan = latest(&repository).await.unwrap();
    assert_eq!((plan.base.head.id, &*plan.deployment), (live, "rs0-2"));
}

#[tokio::test]
async fn a_backup_stays_if_the_one_before_it_cannot_be_continued() {
    let ((repository, _), context) = (in_memory(None).await, Context::default());
    let (oldest, refuses) = (backup(&repository, 10).await, async |id| {
        let refusal = repository.delete(id, false, &context).await.unwrap_err();
        assert!(refusal.to_string().contains("no other base"), "{refusal}");
    });
    follow(&repository, 10, 20).await;
    let spare = backup(&repository, 25).await;
    repository.delete(&spare, false, &context).await.unwrap();

    // The oplog after the oldest backup is pruned.
    let newest = backup(&repository, 30).await;
    let report = prune(&repository, |options| options.keep_oplog = Some(Duration::ZERO)).await;
    assert_eq!(report.expired_segments, 1);
    refuses(&newest).await;

    // The oplog before the newest backup has lost its base.
    follow(&repository, 30, 40).await;
    let last = backup(&repository, 50).await;
    repository.delete(&newest, false, &context).await.unwrap();
    refuses(&last).await;
    repository.delete(&oldest, false, &context).await.unwrap();
}

#[tokio::test]
async fn the_only_base_of_the_newest_oplog_and_of_an_unfinished_restore_are_not_deleted() {
    let ((repository, _), context) = (in_memory(None).await, Context::default());
    let (before_gap, base) = (backup(&repository, 10).await, backup(&repository, 20).await);
    follow(&repository, 20, 30).await;
    let refusal = repository.delete(&base, false, &context).await.unwrap_err();
    assert!(refusal.to_string().contains("no other base"), "{refusal}");

    repository.save_restore_record("target", &bson::doc! { "backup": before_gap.as_str() }).await.unwrap();
    assert_eq!(repository.delete(&before_gap, false, &context).await.unwrap_err().kind(), ErrorKind::Refused);
    assert_eq!(prune(&repository, |options| options.keep_last = Some(1)).await.removed.len(), 0);
    repository.remove_restore_record("target").await.unwrap();
    repository.delete(&before_gap, false, &context).await.unwrap();
}

#[tokio::test]
async fn a_time_that_a_listing_prints_means_its_backup_and_a_point_only_itself() {
    let (repository, _) = in_memory(None).await;
    let (exact, loose) = (backup(&repository, 10).await, backup_with(&repository, 20, without_a_point).await);
    let timeline = repository.timeline().await.unwrap();
    let base = |to| {
        timeline.plan(&Wanted::new(None, Some(to)), &Selection::default()).ok().map(|plan| plan.base.head.id)
    };
    assert_eq!([Moment::Second(10), Moment::Second(20)].map(base), [Some(exact), Some(loose)]);
    assert_eq!([Moment::Second(9), Moment::At(Point::new(10, 0))].map(base), [None, None]);
}

#[tokio::test]
async fn nothing_relies_on_a_damaged_segment() {
    let ((repository, store), zero, context) = (in_memory(None).await, now() - 1000, Context::default());
    let (first, second) = (backup(&repository, zero).await, backup(&repository, zero + 20).await);
    for after in [0, 10, 20] {
        follow(&repository, zero + after, zero + after + 10).await;
    }
    let mirror: Arc<dyn Store> = Arc::new(MemoryStore::default());
    repository.copy(mirror.clone(), true, &context).await.unwrap();
    let segment = keys(&store, "oplog/").await.remove(1);
    for place in [&store, &mirror] {
        flip(place, &segment, |length| length / 2).await;
    }
    // Nothing has read the segment yet.
    assert_eq!(repository.delete(&second, false, &context).await.unwrap_err().kind(), ErrorKind::Refused);
    assert_eq!(ranges(&repository).await, [(zero, zero + 10), (zero + 20, zero + 30)]);
    let third = backup(&repository, zero + 30).await;
    let week = |options: &mut PruneOptions| {
        (options.keep_last, options.keep_oplog) = (Some(1), Some(Duration::from_secs((7 * DAY).into())));
    };
    assert_eq!(prune(&repository, week).await.removed.len(), 0);

    let hole = repository.timeline().await.unwrap().unsaved(&group(), SET)[0];
    assert_eq!((hole.after.point, hole.until), (point(zero + 10), Some(point(zero + 20))));
    follow(&repository, zero + 10, zero + 20).await;
    assert!(repository.verify(None, &context).await.unwrap().problems.is_empty());
    repository.delete(&second, false, &context).await.unwrap();
    assert_eq!(repository.copy(mirror.clone(), true, &context).await.unwrap_err().kind(), ErrorKind::Damaged);
    assert_eq!(repository.copy(mirror.clone(), true, &context).await.unwrap().deleted, [second]);
    assert_eq!(ranges(&open(&mirror, None).await).await, [(zero, zero + 30)]);
    assert_eq!(ids(&repository).await, [first, third]);
}

#[tokio::test]
async fn a_prune_keeps_the_base_of_a_hole_that_can_still_be_filled() {
    let ((repository, store), zero) = (in_memory(None).await, now() - 1000);
    backup(&repository, zero).await;
    follow(&repository, zero, zero + 10).await;
    follow(&repository, zero + 10, zero + 20).await;
    backup(&repository, zero + 20).await;
    store.delete(&keys(&store, "oplog/").await[0]).await.unwrap();
    prune(&repository, |options| {
        (options.keep_last, options.keep_oplog) = (Some(1), Some(Duration::from_secs(DAY.into())))
    })
    .await;
    follow(&repository, zero, zero + 10).await;
    assert_eq!(ranges(&repository).await, [(zero, zero + 20)]);
}

#[tokio::test]
async fn a_mirror_that_could_not_get_the_newest_backup_knows_of_it() {
    let (repository, store) = in_memory(None).await;
    backup(&repository, 10).await;
    let newest = backup(&repository, 20).await;
    flip(&store, &keys(&store, &format!("backups/{newest}/pack")).await[0], |_| 20).await;
    let mirror: Arc<dyn Store> = Arc::new(MemoryStore::default());
    repository.copy(mirror.clone(), true, &Context::default()).await.unwrap_err();
    let twin = open(&mirror, None).await;
    assert!(latest(&twin).await.unwrap_err().to_string().contains(newest.as_str()));
    let timeline = twin.timeline().await.unwrap();
    assert_eq!(timeline.alarms(&timeline.deployments()[0]).len(), 1);
}

#[tokio::test]
async fn an_import_gives_way_only_to_one_with_its_databases() {
    let (repository, _) = in_memory(None).await;
    for (second, database) in [(10, "billing"), (20, "crm"), (30, "crm")] {
        backup_with(&repository, second, |manifest| {
            (manifest.origin, manifest.head.group.deployment) = (Origin::Import, format!("dump{second}"));
            manifest.sets[0].collections[0].spec.namespace = Namespace::new(database, "c");
        })
        .await;
    }
    prune(&repository, |options| options.keep_last = Some(1)).await;
    assert_eq!(ranges(&repository).await, [(10, 10), (30, 30)]);
}
