//! Running work records in the repository what it uses, so that a prune leaves that alone.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::format::keys::Key;
use crate::id::random_name;
use crate::{BackupId, Repository, background};

pub(crate) const BEAT: Duration = Duration::from_secs(5 * 60);

/// Keeps its backups, and the oplog after them, from being removed. Dropping it ends that.
pub struct Activity {
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Running {
    pub work: String,
    /// Empty for work that may use anything.
    pub backups: Vec<BackupId>,
}

impl Repository {
    /// Records that `work`, such as "restore", reads or writes `backups`; with none, anything.
    ///
    /// Where nothing can be written, only a prune's grace period protects the work.
    pub async fn begin_activity(&self, work: &str, backups: Vec<BackupId>) -> Activity {
        let repository = self.clone();
        let running = Running { work: work.into(), backups };
        let ((stop, mut stopped), (began, beginning)) = (oneshot::channel(), oneshot::channel());
        let task = background::spawn(async move {
            let name = random_name();
            let mut began = Some(began);
            let mut written = Vec::new();
            for beat in 0.. {
                let key = Key::Running { name: name.clone(), beat };
                match repository.create(&key, &running).await {
                    Ok(_) => repository.tidy(std::mem::replace(&mut written, vec![key])).await,
                    Err(error) => tracing::debug!(%error, "cannot record running work"),
                }
                began.take().map(|began| began.send(()));
                if tokio::time::timeout(BEAT, &mut stopped).await.is_ok() {
                    break;
                }
            }
            repository.tidy(written).await;
        });
        let _ = beginning.await;
        Activity { stop, task }
    }
}

impl Activity {
    /// Ends it, and waits until the repository shows that.
    pub async fn end(self) {
        drop(self.stop);
        let _ = self.task.await;
    }
}
