//! Allocations grow with batches, not with documents. Alone in its process, since it counts all of them.

use std::alloc::System;

use bson::rawdoc;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use tidemark::{BackupOptions, Context, OpenOptions, Renames, Repository, RestoreOptions, Selection};
use tidemark_testbed::{Deployment, Folder};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const FEW: usize = 2000;
const MANY: usize = 300_000;

#[tokio::test]
async fn no_document_is_allocated_for() {
    let (server, folder, context) = (Deployment::replica_set(1).await, Folder::create(), Context::default());
    let mut open = OpenOptions::default();
    open.create = true;
    let repository = Repository::open(folder.path().join("repo").to_str().unwrap(), &open).await.unwrap();
    let deployment = tidemark::Deployment::connect(server.uri()).await.unwrap();

    let mut counts = Vec::new();
    for (name, documents) in [("few", FEW), ("many", MANY)] {
        let document =
            |n: usize| rawdoc! { "_id": n as i64, "tags": ["a", "b"], "inner": { "text": "words" } };
        server.insert(&format!("{name}.rows"), (0..documents).map(document)).await;
        let mut backup = BackupOptions::default();
        backup.selection = Selection::new(&[name], &[]).unwrap();
        let mut restore = RestoreOptions::default();
        restore.renames = Renames::new(&[format!("{name}=copy_{name}")]).unwrap();

        let mut region = Region::new(ALLOCATOR);
        restore.backup = Some(repository.backup(&deployment, &backup, &context).await.unwrap().id);
        let saving = region.change_and_reset();
        let restored = repository.restore(&deployment, &restore, &context).await.unwrap();
        assert_eq!(restored.documents, documents as u64);
        counts.push([saving, region.change()].map(|stats| stats.allocations + stats.reallocations));
    }
    for (few, many) in counts[0].into_iter().zip(counts[1]) {
        assert!(many < few + MANY / 10, "{few} allocations for {FEW} documents, and {many} for {MANY}");
    }
}
