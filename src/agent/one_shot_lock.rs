//! Keeps a one-shot backup or restore from overlapping with the agents' jobs, or with another.

use std::time::Duration;

use tidemark_coord::{ControlDb, OneShotLock};
use tidemark_model::Backoff;

use crate::{Context, Deployment, ErrorKind, Result};

/// Long enough for most elections, and only a short delay for the backup of a set that has lost its majority.
const BACKUP_RETRY_LIMIT: Duration = Duration::from_secs(10);

/// Runs `work` under the deployment's lock, if agents have run there and the user may write it.
pub(crate) async fn exclusively<T, F: Future<Output = Result<T>>>(
    deployment: &Deployment,
    kind: &str,
    context: &Context,
    work: impl FnOnce(Context) -> F,
) -> Result<T> {
    let Some(one_shot_lock) = context.interruptible(Box::pin(enter(deployment, kind, context))).await? else {
        return Box::pin(work(context.clone())).await;
    };
    let inner = context.child();
    let mut work = Box::pin(work(inner.clone()));
    let outcome = tokio::select! {
        outcome = &mut work => outcome,
        lost = one_shot_lock.keep() => {
            inner.cancel();
            work.await.map_err(|_| lost)
        }
    };
    one_shot_lock.leave().await;
    outcome
}

async fn enter(deployment: &Deployment, kind: &str, context: &Context) -> Result<Option<OneShotLock>> {
    let Some(database) = &deployment.control_database else { return Ok(None) };
    let any_member = ControlDb::new(deployment.connection.preferring_primary(), database);
    match any_member.with_retry(|| any_member.exists()).await {
        Ok(true) => {}
        Err(error) if error.kind() != ErrorKind::Denied => return Err(error),
        _ => return Ok(None),
    }
    // A backup without the lock harms nothing, and is needed most when the deployment is unhealthy.
    let only_reads = kind == "backup";
    let mut retries = deployment.connection.backoff();
    if only_reads {
        retries = Backoff::for_up_to(BACKUP_RETRY_LIMIT.min(retries.limit() / 4));
    }
    let lock = deployment.leading_lock();
    match retries.retry(|| OneShotLock::enter(deployment.control_db(), &lock, kind)).await {
        Err(error) if error.kind() == ErrorKind::Denied => {
            context.notice(format!(
                "this user may not take the agents' lock, so the {kind} can overlap with their jobs"
            ));
            Ok(None)
        }
        Err(error) if error.kind() == ErrorKind::Unavailable && only_reads => {
            context.warn(format!("going on without the agents' lock: {error}"));
            Ok(None)
        }
        entered => entered.map(Some),
    }
}
