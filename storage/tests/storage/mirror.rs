//! Mirrors, and the passwords that they share.

use std::sync::Arc;

use tidemark_model::{Context, ErrorKind, Result};
use tidemark_storage::{CopyReport, MemoryStore, Password, Repository, Store};

use crate::rig::*;

async fn copy(from: &Repository, to: &Arc<dyn Store>) -> Result<CopyReport> {
    from.copy(to.clone(), true, &Context::default().with_memory(1 << 20)).await
}

fn empty() -> Arc<dyn Store> {
    Arc::new(MemoryStore::default())
}

#[tokio::test]
async fn a_mirror_gets_only_what_it_lacks_and_brings_nothing_back() {
    let ((repository, store), mirror) = (in_memory(Some("secret")).await, empty());
    let first = backup(&repository, 10).await;
    follow(&repository, 10, 20).await;
    assert_eq!(copy(&repository, &mirror).await.unwrap().copied, std::slice::from_ref(&first));
    assert_eq!(keys(&mirror, "").await, keys(&store, "").await);
    assert_eq!(copy(&repository, &mirror).await.unwrap().objects, 0);

    backup(&repository, 20).await;
    for after in [20, 30] {
        follow(&repository, after, after + 10).await;
    }
    assert_eq!(copy(&repository, &mirror).await.unwrap().objects, 6);
    prune(&repository, |options| options.keep_last = Some(1)).await;
    let (stale, pruned) = (open(&mirror, Some("secret")).await, keys(&store, "").await);
    assert_eq!(copy(&stale, &store).await.unwrap().objects, 0);
    assert_eq!(keys(&store, "").await, pruned);

    assert_eq!(copy(&repository, &mirror).await.unwrap().deleted, [first]);
    assert_eq!(ranges(&stale).await, [(20, 40)]);
    prune(&stale, |_| ()).await;
    // Each side has the result of its own reading back.
    let without_checks =
        |keys: Vec<String>| keys.into_iter().filter(|key| !key.contains("/checks/")).collect::<Vec<_>>();
    assert_eq!(without_checks(keys(&mirror, "").await), without_checks(pruned));
}

#[tokio::test]
async fn damage_is_not_copied_and_then_nothing_is_deleted() {
    let ((repository, store), mirror) = (in_memory(None).await, empty());
    let old = backup(&repository, 10).await;
    copy(&repository, &mirror).await.unwrap();
    let (damaged, _) = (backup(&repository, 20).await, backup(&repository, 30).await);
    repository.delete(&old, true, &Context::default()).await.unwrap();
    let pack = &keys(&store, &format!("backups/{damaged}/")).await[1];
    flip(&store, pack, |length| length - 20).await;
    let error = copy(&repository, &mirror).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Damaged && error.to_string().contains(pack), "{error}");
    assert_eq!(ranges(&open(&mirror, None).await).await, [(10, 10), (30, 30)]);
    assert!(mirror.read(pack, None).await.is_err());
}

#[tokio::test]
async fn a_copy_that_the_mirror_gave_up_is_finished_later() {
    let ((repository, _), mirror) = (in_memory(None).await, empty());
    let id = backup(&repository, 10).await;
    copy(&repository, &mirror).await.unwrap();
    mirror.delete(&format!("seen/backups/{id}")).await.unwrap();
    mirror.delete(&format!("catalog/outcomes/{id}")).await.unwrap();
    mirror.delete(&keys(&mirror, "backups/").await[0]).await.unwrap();
    let twin = open(&mirror, None).await;
    assert_eq!(prune(&twin, |_| ()).await.abandoned, std::slice::from_ref(&id));
    let pruning = twin.begin_activity("prune", vec![]).await;
    assert_eq!(copy(&repository, &mirror).await.unwrap_err().kind(), ErrorKind::Unavailable);
    pruning.end().await;
    assert_eq!(copy(&repository, &mirror).await.unwrap().copied, [id]);
    let verified = twin.verify(None, &Context::default()).await.unwrap();
    assert_eq!((verified.backups, verified.problems.len()), (1, 0));
}

#[tokio::test]
async fn a_pin_outweighs_a_deletion_from_elsewhere_and_a_stranger_is_no_mirror() {
    let ((repository, store), mirror) = (in_memory(None).await, empty());
    let id = backup(&repository, 10).await;
    copy(&repository, &mirror).await.unwrap();
    repository.set_pinned(&id, true, &Context::default()).await.unwrap();
    let twin = open(&mirror, None).await;
    twin.delete(&id, true, &Context::default()).await.unwrap();
    assert_eq!(copy(&twin, &store).await.unwrap().deleted, []);
    assert_eq!(ranges(&repository).await, [(10, 10)]);

    let (_, stranger) = in_memory(None).await;
    assert_eq!(copy(&repository, &stranger).await.unwrap_err().kind(), ErrorKind::Refused);
    assert_eq!(keys(&stranger, "").await, ["tidemark"]);
    assert_eq!(
        repository.copy(empty(), false, &Context::default()).await.unwrap_err().kind(),
        ErrorKind::NotFound
    );
}

#[tokio::test]
async fn passwords_change_without_touching_data_and_stay_changed() {
    let ((repository, store), mirror) = (in_memory(Some("old")).await, empty());
    let id = backup(&repository, 10).await;
    copy(&repository, &mirror).await.unwrap();
    let (data, stale) = (keys(&store, "backups/").await, open(&mirror, Some("old")).await);
    let spare = repository.add_password(&Password::new("spare")).await.unwrap();
    assert_eq!(repository.add_password(&Password::new("spare")).await.unwrap(), spare);
    assert_eq!(
        repository.change_password(&Password::new("old")).await.unwrap_err().kind(),
        ErrorKind::Refused
    );
    let new = repository.change_password(&Password::new("new")).await.unwrap();
    let reopened = open(&store, Some("new")).await;
    let listed: Vec<_> = reopened
        .passwords()
        .await
        .unwrap()
        .into_iter()
        .map(|password| (password.id, password.in_use))
        .collect();
    assert_eq!(listed, [(spare.clone(), false), (new.clone(), true)]);
    assert_eq!(reopened.remove_password(&new).await.unwrap_err().kind(), ErrorKind::Refused);
    reopened.remove_password(&spare).await.unwrap();

    copy(&stale, &store).await.unwrap();
    copy(&reopened, &mirror).await.unwrap();
    for place in [&store, &mirror] {
        for gone in ["old", "spare"] {
            assert_eq!(
                Repository::on_store(place.clone(), &options(Some(gone))).await.unwrap_err().kind(),
                ErrorKind::Refused
            );
        }
        open(place, Some("new")).await.manifest(&id).await.unwrap();
        assert_eq!((keys(place, "backups/").await, keys(place, "keys/").await.len()), (data.clone(), 3));
    }
}
