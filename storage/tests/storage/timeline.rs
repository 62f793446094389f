//! Ranges and plans.

use std::collections::BTreeSet;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tidemark_model::{Break, ErrorKind, Moment, OplogSpan, Result, Selection};
use tidemark_storage::{Plan, Repository, Unsaved, Wanted};

use crate::rig::*;

async fn plan(repository: &Repository, wanted: Wanted) -> Result<Plan> {
    repository.timeline().await?.plan(&wanted, &Selection::default())
}

#[tokio::test]
async fn a_point_is_planned_exactly_when_oplog_reaches_it_from_a_backup() {
    for seed in 0..40 {
        let mut random = StdRng::seed_from_u64(seed);
        let (repository, _) = in_memory(None).await;
        let bases: BTreeSet<u32> = (0..3).map(|_| random.random_range(10..60)).collect();
        for &second in &bases {
            backup(&repository, second).await;
        }
        let mut saved = BTreeSet::new();
        for _ in 0..12 {
            let after = random.random_range(5..60);
            let last = after + random.random_range(1..9);
            follow(&repository, after, last).await;
            saved.extend(after + 1..=last);
        }
        let (timeline, ranges) = (repository.timeline().await.unwrap(), ranges(&repository).await);
        for second in 5..70 {
            let base = bases
                .range(..=second)
                .next_back()
                .filter(|&base| (base + 1..=second).all(|at| saved.contains(&at)));
            assert_eq!(
                ranges.iter().any(|&(from, to)| (from..=to).contains(&second)),
                base.is_some(),
                "seed {seed} at {second}"
            );
            match (timeline.plan(&Wanted::at(point(second)), &Selection::default()), base) {
                (Ok(plan), Some(&base)) => {
                    assert_eq!(plan.base.point, Some(point(base)));
                    let (mut newest, mut read) = (base, Vec::new());
                    for entry in entries(&repository, &plan).await {
                        read.extend((entry > newest && entry <= second).then_some(entry));
                        newest = newest.max(entry);
                    }
                    assert_eq!(read, (base + 1..=second).collect::<Vec<_>>(), "seed {seed}");
                }
                (Err(error), None) => assert_eq!(error.kind(), ErrorKind::Refused),
                (plan, base) => panic!("seed {seed} at {second}: {plan:?} from {base:?}"),
            }
        }
    }
}

#[tokio::test]
async fn an_undecided_transaction_a_break_and_another_term_each_end_a_range() {
    let (repository, _) = in_memory(None).await;
    let first = backup(&repository, 10).await;
    let undecided = OplogSpan { settled: span(0, 15).last, ..span(10, 20) };
    repository.append_segment(&group(), SET, undecided, vec![]).await.unwrap();
    assert_eq!(ranges(&repository).await, [(10, 15)]);
    let unsaved = repository.timeline().await.unwrap().unsaved(&group(), SET);
    assert_eq!(unsaved, [Unsaved { after: undecided.settled, until: None }]);

    follow(&repository, 15, 30).await;
    let mut other_history = span(30, 40);
    other_history.after.term = 2;
    repository.append_segment(&group(), SET, other_history, vec![]).await.unwrap();
    assert_eq!(ranges(&repository).await, [(10, 30)]);

    repository
        .record_break(&group(), Break { at: point(25), reason: "a.b was renamed".into() })
        .await
        .unwrap();
    let refusal = plan(&repository, Wanted::at(point(25))).await.unwrap_err();
    assert!(refusal.to_string().contains("a.b was renamed"), "{refusal}");
    backup(&repository, 27).await;
    assert_eq!(ranges(&repository).await, [(10, 25), (27, 30)]);
    let refusal = plan(&repository, Wanted::new(Some(first), Some(Moment::Latest))).await.unwrap_err();
    assert!(refusal.hint().unwrap().contains(&format!("--to {}", point(25).previous())), "{refusal:?}");
}

#[tokio::test]
async fn a_cluster_reaches_only_as_far_as_its_slowest_set() {
    let (repository, _) = in_memory(None).await;
    backup_with(&repository, 10, |manifest| {
        manifest.sets.push(tidemark_storage::SetCopy { name: "config".into(), ..manifest.sets[0].clone() });
    })
    .await;
    follow(&repository, 10, 30).await;
    assert_eq!(ranges(&repository).await, [(10, 10)]);
    repository.append_segment(&group(), "config", span(10, 20), vec![]).await.unwrap();
    assert_eq!(ranges(&repository).await, [(10, 20)]);
}
