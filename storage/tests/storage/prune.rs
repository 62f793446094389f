//! Retention, and what a prune clears away.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tidemark_model::{Context, ErrorKind, Selection};
use tidemark_storage::{Consistency, Origin, PruneOptions, Repository, Wanted};

use crate::rig::*;

fn second_of(time: &str) -> u32 {
    format!("{time}:00Z").parse::<jiff::Timestamp>().unwrap().as_second() as u32
}

fn now() -> u32 {
    jiff::Timestamp::now().as_second() as u32
}

async fn seconds(repository: &Repository) -> Vec<u32> {
    repository
        .timeline()
        .await
        .unwrap()
        .backups()
        .iter()
        .map(|backup| backup.time().as_second() as u32)
        .collect()
}

#[tokio::test]
async fn each_rule_keeps_the_last_backup_of_its_periods_and_says_so() {
    let (repository, store) = in_memory(None).await;
    let times = [
        "2019-06-01T10:00",
        "2019-12-31T23:59",
        "2020-11-30T00:00",
        "2020-12-27T23:59",
        "2020-12-28T00:00",
        "2021-01-03T08:10",
        "2021-01-03T09:10",
        "2021-01-03T09:20",
    ];
    for time in times {
        backup(&repository, second_of(time)).await;
    }
    let before = keys(&store, "").await;
    type Rule = fn(&mut PruneOptions);
    let rules: [(Rule, &[usize], &str); 9] = [
        (|_| (), &[0, 1, 2, 3, 4, 5, 6, 7], "no keep rule is given"),
        (|options| options.keep_last = Some(0), &[7], "the newest"),
        (|options| options.keep_last = Some(2), &[6, 7], "among the last 2"),
        (|options| options.keep_hourly = Some(2), &[5, 7], "hourly for 2021-01-03 08:00"),
        (|options| options.keep_daily = Some(3), &[3, 4, 7], "daily for 2020-12-27"),
        (|options| options.keep_weekly = Some(2), &[3, 7], "weekly for 2020-W52"),
        (|options| options.keep_monthly = Some(3), &[2, 4, 7], "monthly for 2020-11"),
        (
            |options| (options.keep_yearly, options.keep_last) = (Some(9), Some(2)),
            &[1, 4, 6, 7],
            "yearly for 2019",
        ),
        (
            |options| {
                options.keep_within =
                    Some(Duration::from_secs((now() - second_of("2020-12-27T12:00")).into()))
            },
            &[3, 4, 5, 6, 7],
            "within --keep-within",
        ),
    ];
    for (rule, kept, reason) in rules {
        let report = prune(&repository, |options| {
            rule(options);
            options.dry_run = true;
        })
        .await;
        let expected: Vec<_> = kept.iter().map(|&at| format!("{}:00Z", times[at])).collect();
        assert_eq!(report.kept.iter().map(|verdict| verdict.time.clone()).collect::<Vec<_>>(), expected);
        assert_eq!(
            (report.removed.len(), &report.kept[0].reasons[..]),
            (times.len() - kept.len(), &[reason.to_owned()][..])
        );
        assert_eq!(report.freed_bytes > 0, kept.len() < times.len());
    }
    assert_eq!(keys(&store, "").await, before);
}

#[tokio::test]
async fn nothing_stands_in_for_a_pinned_a_good_or_a_complete_backup() {
    let ((repository, store), context) = (in_memory(None).await, Context::default());
    let pinned = backup(&repository, 10).await;
    backup(&repository, 20).await;
    backup(&repository, 30).await;
    let damaged = backup(&repository, 40).await;
    backup_with(&repository, 50, |manifest| {
        manifest.head.group.selection = Selection::new(&["shop"], &[]).unwrap()
    })
    .await;
    backup_with(&repository, 60, |manifest| {
        (manifest.origin, manifest.head.group.deployment) = (Origin::Import, "dump".into())
    })
    .await;
    backup_with(&repository, 70, |manifest| {
        (manifest.point, manifest.head.consistency, manifest.sets[0].oplog) = (None, Consistency::None, None)
    })
    .await;
    backup_with(&repository, 80, |manifest| manifest.head.group.deployment = "d2".into()).await;
    repository.set_pinned(&pinned, true, &context).await.unwrap();
    flip(&store, &keys(&store, &format!("backups/{damaged}/")).await[1], |_| 20).await;
    repository.verify(None, &context).await.unwrap();

    prune(&repository, |options| options.keep_last = Some(1)).await;
    assert_eq!(seconds(&repository).await, [10, 30, 40, 50, 70, 80]);
    assert_eq!(
        repository.delete(&pinned, true, &Context::default()).await.unwrap_err().kind(),
        ErrorKind::Refused
    );
    repository.set_pinned(&pinned, false, &context).await.unwrap();
    prune(&repository, |options| options.keep_last = Some(1)).await;
    assert_eq!(seconds(&repository).await[0], 30);
    assert_eq!(
        keys(&store, "").await.into_iter().filter(|key| key.contains(pinned.as_str())).collect::<Vec<_>>(),
        [format!("catalog/deleted/{pinned}")]
    );
    assert_eq!(repository.set_pinned(&pinned, true, &context).await.unwrap_err().kind(), ErrorKind::NotFound);
}

#[tokio::test]
async fn a_newest_backup_that_lost_a_pack_is_not_trusted_though_nobody_verified_it() {
    let (repository, store) = in_memory(None).await;
    for second in [10, 20, 30] {
        backup(&repository, second).await;
    }
    store.delete(&keys(&store, "backups/").await.pop().unwrap()).await.unwrap();
    prune(&repository, |options| options.keep_last = Some(1)).await;
    assert_eq!(seconds(&repository).await, [20, 30]);
}

#[tokio::test]
async fn every_point_that_is_to_be_kept_reads_the_same_entries_afterwards() {
    const HOUR: u32 = 3600;
    for seed in 0..40 {
        let mut random = StdRng::seed_from_u64(seed);
        let ((repository, store), zero) = (in_memory(None).await, now() - 100 * HOUR);
        let at = |hour: u32| zero + hour * HOUR;
        for _ in 0..6 {
            backup(&repository, at(random.random_range(1..90))).await;
        }
        let mut hour = 0;
        while hour < 90 {
            let last = hour + random.random_range(2..7);
            follow(&repository, at(hour), at(last)).await;
            // Mostly it goes on where it was; else it repeats itself, or leaves a gap.
            hour = last + [0, 1, 1, 1, 1, 1, 1, 3][random.random_range(0..8)] - 1;
        }
        let (window, last) =
            (random.random_bool(0.6).then(|| random.random_range(0..99)), random.random_range(1..4));
        let (before, backups) = (repository.timeline().await.unwrap(), seconds(&repository).await);
        let start = window
            .map_or(backups[backups.len() - last], |hours| at(100 - hours))
            .min(backups[backups.len() - 1]);
        let plan = |timeline: &tidemark_storage::Timeline, second| {
            timeline.plan(&Wanted::at(point(second)), &Selection::default())
        };
        let mut expected = Vec::new();
        for second in (0..100).map(at).filter(|&second| second >= start) {
            // A backup that no oplog follows is no range: the rules for backups decide on it.
            if let Ok(plan) = plan(&before, second)
                && plan.range.as_ref().is_some_and(|range| range.to > range.from)
            {
                expected.push((second, entries(&repository, &plan).await));
            }
        }
        let rule = |options: &mut PruneOptions| {
            options.keep_last = Some(last as u32);
            options.keep_oplog = window.map(|hours| Duration::from_secs((hours * HOUR + HOUR / 2).into()));
        };
        prune(&repository, rule).await;
        let after = repository.timeline().await.unwrap();
        for (second, old) in expected {
            let new = entries(
                &repository,
                &plan(&after, second).unwrap_or_else(|error| panic!("seed {seed}: {error}")),
            )
            .await;
            let base = plan(&before, second).unwrap().base.point.unwrap().seconds();
            assert!(
                old.iter().filter(|&&entry| base < entry && entry <= second).all(|entry| new.contains(entry)),
                "seed {seed}"
            );
        }
        let left = keys(&store, "").await;
        let again = prune(&repository, rule).await;
        assert!(
            again.removed.is_empty() && keys(&store, "oplog/").await.iter().all(|key| left.contains(key)),
            "seed {seed}: {again:?}"
        );
        let problems = repository.verify(None, &Context::default()).await.unwrap().problems;
        assert!(problems.is_empty(), "seed {seed}: {problems:?}");
    }
}

#[tokio::test]
async fn old_oplog_goes_and_the_base_of_the_rest_stays() {
    const DAY: u32 = 86_400;
    let ((repository, store), zero) = (in_memory(None).await, now() - 10 * DAY);
    for day in 0..10 {
        follow(&repository, zero + day * DAY, zero + (day + 1) * DAY).await;
    }
    for day in [0, 3, 6, 9] {
        backup(&repository, zero + day * DAY).await;
    }
    let report = prune(&repository, |options| {
        (options.keep_last, options.keep_oplog) = (Some(1), Some(Duration::from_secs((5 * DAY).into())))
    })
    .await;
    assert_eq!(
        (&report.kept[0].reasons[..], report.expired_segments),
        (&["the base of kept oplog".to_owned()][..], 3)
    );
    assert_eq!(seconds(&repository).await, [zero + 3 * DAY, zero + 9 * DAY]);
    assert_eq!(ranges(&repository).await, [(zero + 3 * DAY, zero + 10 * DAY)]);
    assert_eq!(keys(&store, "oplog/").await.len(), 7);
}

#[tokio::test]
async fn a_compaction_of_all_saved_oplog_frees_its_base() {
    let (repository, store) = in_memory(None).await;
    backup(&repository, 10).await;
    follow(&repository, 10, 20).await;
    backup_with(&repository, 20, |manifest| manifest.origin = Origin::Compaction).await;
    prune(&repository, |options| options.keep_last = Some(1)).await;
    assert_eq!((ranges(&repository).await, keys(&store, "oplog/").await.len()), (vec![(20, 20)], 0));
    follow(&repository, 20, 30).await;
    assert_eq!(ranges(&repository).await, [(20, 30)]);
    assert!(repository.verify(None, &Context::default()).await.unwrap().problems.is_empty());
}

#[tokio::test]
async fn a_compaction_that_holds_kept_oplog_stays() {
    let ((repository, _), zero) = (in_memory(None).await, now() - 100);
    for (second, origin) in
        [(zero, Origin::Compaction), (zero + 20, Origin::Server), (zero + 40, Origin::Server)]
    {
        backup_with(&repository, second, |manifest| {
            manifest.origin = origin;
            manifest.sets[0].oplog.as_mut().unwrap().span = span(second - 1, second + 10);
        })
        .await;
    }
    prune(&repository, |options| {
        (options.keep_last, options.keep_oplog) = (Some(1), Some(Duration::from_secs(3600)))
    })
    .await;
    assert_eq!(seconds(&repository).await, [zero, zero + 40]);
}

#[tokio::test]
async fn data_outlasts_the_grace_period_and_the_work_that_reads_it() {
    let (repository, store) = in_memory(None).await;
    let (deleted, read) = (backup(&repository, 10).await, backup(&repository, 20).await);
    backup(&repository, 40).await;
    for after in [10, 20, 30] {
        follow(&repository, after, after + 10).await;
    }
    let plan = repository
        .timeline()
        .await
        .unwrap()
        .plan(
            &Wanted::new(Some(deleted.clone()), Some(tidemark_model::Moment::Latest)),
            &Selection::default(),
        )
        .unwrap();
    let frames = repository.manifest(&deleted).await.unwrap().sets.remove(0).collections.remove(0).frames;
    let reading = repository.begin_activity("read", vec![read.clone()]).await;
    let mut patient = PruneOptions::default();
    patient.keep_last = Some(1);
    let report = repository.prune(&patient, &Context::default()).await.unwrap();
    assert_eq!((report.removed[0].id.clone(), &report.kept[0].reasons[0][..]), (deleted.clone(), "in use"));
    assert!(report.waiting_bytes > 0);
    assert_eq!(
        (
            crate::rig::read(&repository, &frames).await.unwrap().len(),
            entries(&repository, &plan).await.len()
        ),
        (2, 30)
    );

    repository.delete(&read, true, &Context::default()).await.unwrap();
    let hasty = |options: &mut PruneOptions| options.abandon_after = Duration::from_secs(3600);
    prune(&repository, hasty).await;
    assert_eq!(keys(&store, &format!("backups/{deleted}/")).await.len(), 0);
    assert_eq!(
        (keys(&store, &format!("backups/{read}/")).await.len(), entries(&repository, &plan).await.len()),
        (2, 30)
    );
    reading.end().await;
    assert_eq!(prune(&repository, hasty).await.waiting_bytes, 0);
    assert_eq!((keys(&store, "backups/").await.len(), keys(&store, "oplog/").await.len()), (2, 0));
}

#[tokio::test]
async fn an_unfinished_backup_is_given_up_only_when_it_is_silent() {
    let (repository, store) = in_memory(None).await;
    let (running, silent) = (manifest(&repository, 10).await, manifest(&repository, 20).await);
    repository.save_checkpoint(&silent.id, "rs0", &1).await.unwrap();
    assert_eq!(repository.prune(&PruneOptions::default(), &Context::default()).await.unwrap().abandoned, []);
    write(&repository, &running.id, vec![words(1)]).await;
    repository.publish(&running).await.unwrap();
    assert_eq!(prune(&repository, |_| ()).await.abandoned, std::slice::from_ref(&silent.id));
    assert_eq!((keys(&store, "backups/").await.len(), keys(&store, "checkpoints/").await.len()), (2, 0));
    assert_eq!(repository.publish(&silent).await.unwrap_err().kind(), ErrorKind::Refused);
}

#[tokio::test]
async fn small_segments_are_merged_and_go_only_once_the_merged_one_reads_back() {
    let (repository, store) = in_memory(Some("secret")).await;
    backup(&repository, 10).await;
    for after in 10..60 {
        follow(&repository, after, after + 2).await;
    }
    follow(&repository, 70, 80).await;
    assert_eq!(
        repository.prune(&PruneOptions::default(), &Context::default()).await.unwrap().merged_segments,
        50
    );
    let all = keys(&store, "oplog/").await;
    flip(&store, &all[1], |_| 30).await;
    assert_eq!(
        (prune(&repository, |_| ()).await.merged_segments, keys(&store, "oplog/").await.len()),
        (0, 54)
    );
    flip(&store, &all[1], |_| 30).await;
    prune(&repository, |_| ()).await;
    assert_eq!(keys(&store, "oplog/").await.len(), 4);
    let plan =
        repository.timeline().await.unwrap().plan(&Wanted::at(point(61)), &Selection::default()).unwrap();
    assert_eq!(entries(&repository, &plan).await, (11..=61).collect::<Vec<_>>());
}
