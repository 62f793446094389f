//! The law of changes: the server's snapshot at one point, with the changes applied, is its snapshot at the other.

use std::collections::{BTreeMap, BTreeSet};

use bson::{RawDocumentBuf, Timestamp};
use futures::TryStreamExt;
use tidemark_history::between::{Between, End};
use tidemark_model::{Context, Selection};
use tidemark_storage::{OpenOptions, Repository, Wanted};
use tidemark_testbed::{Cli, Deployment, documents};

/// Small enough that the writes and the changed documents spill.
const MEMORY_BYTES: usize = 2 << 20;

/// The documents of the judged collections at one point.
#[derive(Clone)]
pub struct Snapshot {
    pub wanted: Wanted,
    documents: BTreeMap<String, BTreeSet<Vec<u8>>>,
}

impl Snapshot {
    /// As the server says they were `at` a point.
    pub async fn at(source: &Deployment, names: &[&str], at: Timestamp) -> Self {
        Self { wanted: Wanted::at(at.into()), documents: read(source, names, Some(at)).await }
    }

    /// For a time when nothing writes.
    pub async fn now(source: &Deployment, names: &[&str]) -> Self {
        let documents = read(source, names, None).await;
        Self { wanted: Wanted::at(source.now().await.into()), documents }
    }
}

async fn read(
    source: &Deployment,
    names: &[&str],
    at: Option<Timestamp>,
) -> BTreeMap<String, BTreeSet<Vec<u8>>> {
    let mut all = BTreeMap::new();
    for &name in names {
        let found = documents(source, name, at).await;
        all.insert(name.to_owned(), found.into_iter().map(RawDocumentBuf::into_bytes).collect());
    }
    all
}

/// Holds the law from `one` to `other`, and back. Returns the number of changes.
pub async fn assert_law(cli: &Cli, one: &Snapshot, other: &Snapshot) -> usize {
    let count = assert_leads_to(cli, one, other).await;
    assert_eq!(assert_leads_to(cli, other, one).await, count);
    count
}

async fn assert_leads_to(cli: &Cli, from: &Snapshot, to: &Snapshot) -> usize {
    let case = format!("from {:?} to {:?}", from.wanted, to.wanted);
    let repository = Repository::open(cli.repo().to_str().unwrap(), &OpenOptions::default()).await.unwrap();
    let context = Context::default().with_memory(MEMORY_BYTES);
    let everything = Selection::default();
    let between = Between::open(&repository, from.wanted.clone(), to.wanted.clone(), &everything, &context);
    let between = between.await.expect(&case);

    let name_of = |end: &Option<End>| end.as_ref().map(|end| end.collection.spec.namespace.to_string());
    let mut state = from.documents.clone();
    let mut results = Vec::new();
    let mut count = 0;
    for (index, changed) in between.collections().iter().enumerate() {
        if !from.documents.contains_key(&changed.namespace().to_string()) {
            continue;
        }
        let mut held = name_of(&changed.before)
            .map(|name| std::mem::take(state.get_mut(&name).unwrap()))
            .unwrap_or_default();
        let (mut removed, mut added) = (BTreeSet::new(), BTreeSet::new());
        let mut batches = between.read(index, context.budget().part(1, 2));
        while let Some(batch) = batches.try_next().await.expect(&case) {
            for change in batch.changes() {
                assert!(
                    change.before.is_none_or(|old| removed.insert(old.to_vec())),
                    "{case}: {change:?} repeats"
                );
                assert!(
                    change.after.is_none_or(|new| added.insert(new.to_vec())),
                    "{case}: {change:?} repeats"
                );
                count += 1;
            }
        }
        let name = changed.namespace();
        assert!(removed.is_subset(&held), "{case}: {name} did not hold what a change starts from");
        assert!(added.is_disjoint(&held), "{case}: an unchanged document of {name} is among the changes");
        held.retain(|document| !removed.contains(document));
        held.extend(added);
        match name_of(&changed.after) {
            Some(name) => results.push((name, held)),
            None => assert!(held.is_empty(), "{case}: documents of the dropped {name} are left"),
        }
    }
    state.extend(results);
    for (name, expected) in &to.documents {
        assert!(
            state[name] == *expected,
            "{case}: {name} has {} documents for {}, or other ones",
            state[name].len(),
            expected.len()
        );
    }
    count
}
