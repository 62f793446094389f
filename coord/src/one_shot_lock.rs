//! A one-shot command that holds the lock which the agents' jobs take.

use std::time::Duration;

use tidemark_model::{Error, Result};

use crate::lock::Bid;
use crate::{ControlDb, Lock, Run, Write, unique_name};

const LEASE: Duration = Duration::from_secs(15);
const RENEW_INTERVAL: Duration = Duration::from_secs(2);
const WATCH_INTERVAL: Duration = Duration::from_millis(100);

pub struct OneShotLock {
    control_db: ControlDb,
    name: String,
    run: Run,
}

impl OneShotLock {
    /// Takes the lock `name`. If it is held, this waits to see the holder renew it, and is then
    /// refused; so the lock of a process that was killed only delays the next.
    pub async fn enter(control_db: ControlDb, name: &str, kind: &str) -> Result<Self> {
        let one_shot_lock =
            Self { control_db, name: name.into(), run: Run { job: unique_name(kind), attempt: 1 } };
        let mut first_seen: Option<Lock> = None;
        loop {
            let now = one_shot_lock.control_db.now().await?;
            let view = one_shot_lock.control_db.view().await?;
            let lock = view.locks.get(name);
            if lock.is_some_and(|lock| one_shot_lock.holds(lock)) {
                return Ok(one_shot_lock);
            }
            if let Some(holder) = view.obstacle(name, &one_shot_lock.run, now) {
                let seen = first_seen.take().filter(|seen| seen.replset == holder.replset);
                if seen.as_ref().is_some_and(|seen| seen.revision < holder.revision) {
                    return Err(held_by(holder));
                }
                first_seen = Some(holder.clone());
                tokio::time::sleep(WATCH_INTERVAL).await;
            } else {
                let agent = format!("one-shot-{}", std::process::id());
                let bid =
                    Bid { name, agent: &agent, kind, run: Some(one_shot_lock.run.clone()), lease: LEASE };
                one_shot_lock.control_db.write(&Write::Lock(Lock::take(lock, bid, Duration::ZERO))).await?;
            }
        }
    }

    /// Renews the lease, and ends only if another has taken the lock.
    pub async fn keep(&self) -> Error {
        loop {
            tokio::time::sleep(RENEW_INTERVAL).await;
            match self.change(|lock| lock.renew(Duration::ZERO)).await {
                Ok(None) => {}
                Ok(Some(other)) => {
                    return Error::failed(format!(
                        "the lock on {} lapsed, and a {} took it",
                        self.name, other.kind
                    ))
                    .with_hint("once that has ended, run this command again with --resume");
                }
                Err(error) => tracing::debug!(%error, "cannot renew the lock"),
            }
        }
    }

    /// A lock that cannot be released lapses.
    pub async fn leave(self) {
        // Try twice, since a renewal still in flight can win against the first release.
        for _ in 0..2 {
            if let Ok(Err(error)) = tokio::time::timeout(RENEW_INTERVAL, self.change(Lock::release)).await {
                tracing::debug!(%error, "cannot release the lock");
            }
        }
    }

    /// Writes the lock's next revision, or returns the lock if it is another's.
    async fn change(&self, next: impl FnOnce(&Lock) -> Lock) -> Result<Option<Lock>> {
        match self.control_db.view().await?.locks.remove(&self.name) {
            Some(lock) if self.holds(&lock) => {
                self.control_db.write(&Write::Lock(next(&lock))).await.map(|_| None)
            }
            other => Ok(other.filter(|lock| lock.run.as_ref() != Some(&self.run))),
        }
    }

    fn holds(&self, lock: &Lock) -> bool {
        !lock.released && lock.run.as_ref() == Some(&self.run)
    }
}

fn held_by(holder: &Lock) -> Error {
    let job = holder.run.as_ref().map_or("", |run| &run.job);
    Error::refused(format!(
        "a {} holds the lock on {} ({job}, run by {})",
        holder.kind, holder.replset, holder.agent
    ))
    .with_hint("wait for it, or queue this with `tidemark submit`; `tidemark cancel JOB` ends an agents' job")
}
