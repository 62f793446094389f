//! Runs an [`Agent`] against a real control database, a real clock and a real [`Worker`].

mod tasks;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bson::DateTime;
use futures::future::join_all;
use tidemark_model::{Context, Error, Result};

use self::tasks::Tasks;
pub use self::tasks::{Assignment, Worker};
use crate::{Agent, Clocks, Command, ControlDb, Job, Presence, Registration, View, Write};

/// After this long, an agent that is shutting down lets its remaining leases expire.
const LEAVE_LIMIT: Duration = Duration::from_secs(8);
/// The pause after a lost race, so that the winner's write can be read.
const PAUSE_AFTER_LOSS: Duration = Duration::from_millis(25);

/// When a running agent last finished a round, and which jobs it has ended. Clones share it.
#[derive(Clone)]
pub struct Heartbeat {
    rounds: Arc<Mutex<Rounds>>,
    on_job_end: Option<Arc<dyn Fn(Job) + Send + Sync>>,
}

struct Rounds {
    last_tried: Instant,
    last_answered: Option<Instant>,
}

impl Default for Heartbeat {
    fn default() -> Self {
        let rounds = Rounds { last_tried: Instant::now(), last_answered: None };
        Self { rounds: Arc::new(Mutex::new(rounds)), on_job_end: None }
    }
}

impl Heartbeat {
    pub fn on_job_end(&mut self, listener: impl Fn(Job) + Send + Sync + 'static) {
        self.on_job_end = Some(Arc::new(listener));
    }

    pub fn was_answered_within(&self, limit: Duration) -> bool {
        self.rounds().last_answered.is_some_and(|last| last.elapsed() < limit)
    }

    pub fn has_tried_within(&self, limit: Duration) -> bool {
        self.rounds().last_tried.elapsed() < limit
    }

    fn rounds(&self) -> MutexGuard<'_, Rounds> {
        self.rounds.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One agent's connection to the control database.
struct Link {
    control_db: ControlDb,
    me: Presence,
    /// The server's time at the last heartbeat, and when that reply came.
    announced: Option<(DateTime, Instant)>,
}

impl Link {
    /// Writes, then reads. Returns the view and a time that the server had reached before it.
    async fn round(&mut self, writes: Vec<Write>, heartbeat: &Heartbeat) -> Result<(View, DateTime)> {
        let outcomes = join_all(writes.iter().map(|write| self.control_db.write(write))).await;
        for (write, outcome) in writes.into_iter().zip(&outcomes) {
            if let (Write::Job(job), Ok(true), Some(listener)) = (write, outcome, &heartbeat.on_job_end)
                && job.state.has_ended()
            {
                listener(job);
            }
        }
        if outcomes.into_iter().collect::<Result<Vec<_>>>()?.contains(&false) {
            tokio::time::sleep(PAUSE_AFTER_LOSS).await;
        }
        // A view is read only after a recent heartbeat write, so an agent with no majority gets none.
        let (seen, heard) = match self.announced.filter(|(_, heard)| heard.elapsed() < self.me.lease() / 4) {
            Some(recent) => recent,
            None => *self.announced.insert((self.control_db.announce(&self.me).await?, Instant::now())),
        };
        let now = seen.saturating_add_duration(heard.elapsed());
        Ok((self.control_db.view().await?, now))
    }
}

struct Service {
    agent: Agent,
    tasks: Tasks,
    context: Context,
    started: Instant,
    leaving_since: Option<Instant>,
    /// Something has happened that the next step should act on.
    has_event: bool,
}

impl Service {
    /// Waits for `future`, and meanwhile handles task events and stops tasks whose lease runs out. If
    /// `stops_at_event`, it returns `None` at the first event.
    async fn attend<T>(&mut self, future: impl Future<Output = T>, stops_at_event: bool) -> Option<T> {
        let mut future = std::pin::pin!(future);
        while !(stops_at_event && self.has_event) {
            let deadline = self.agent.deadline().map(|deadline| self.started + deadline);
            tokio::select! {
                biased;
                () = tokio::time::sleep_until(deadline.unwrap_or(self.started).into()), if deadline.is_some() => {
                    let commands = self.agent.expire(self.started.elapsed());
                    self.obey(commands);
                }
                () = self.context.cancelled(), if self.leaving_since.is_none() => {
                    tracing::info!("handing every lock over");
                    self.agent.leave();
                    (self.leaving_since, self.has_event) = (Some(Instant::now()), true);
                }
                event = self.tasks.next_event() => {
                    self.agent.hear(event, self.started.elapsed());
                    self.has_event = true;
                }
                output = &mut future => return Some(output),
            }
        }
        None
    }

    /// Returns the writes, which go out with the next round.
    fn obey(&mut self, commands: Vec<Command>) -> Vec<Write> {
        commands.into_iter().filter_map(|command| self.tasks.obey(command)).collect()
    }

    fn step(&mut self, view: &View, server: DateTime) -> Vec<Write> {
        let local = self.started.elapsed();
        self.tasks.progress().for_each(|event| self.agent.hear(event, local));
        self.has_event = false;
        let commands = self.agent.step(view, Clocks { server, local });
        self.obey(commands)
    }
}

/// Works as the agent `me` until `context` is cancelled, and then hands its locks over.
///
/// `work` is what tasks run under. It must not be cancelled with `context`: a task that ended
/// without being told to would count as failed.
pub async fn serve(
    control_db: ControlDb,
    me: Presence,
    registration: &Registration,
    worker: Arc<dyn Worker>,
    heartbeat: Heartbeat,
    context: &Context,
    work: Context,
) -> Result<()> {
    let round_limit = me.lease() / 2;
    let mut service = Service {
        agent: Agent::new(me.clone()),
        tasks: Tasks::new(worker, work),
        context: context.clone(),
        started: Instant::now(),
        leaving_since: None,
        has_event: false,
    };
    let mut link = Link { control_db, me, announced: None };
    let mut writes = Vec::new();
    let mut is_cut_off = false;
    while service.leaving_since.is_none_or(|since| since.elapsed() < LEAVE_LIMIT) {
        heartbeat.rounds().last_tried = Instant::now();
        let round = tokio::time::timeout(round_limit, link.round(std::mem::take(&mut writes), &heartbeat));
        let outcome = service.attend(round, false).await.and_then(Result::ok);
        let late = || Err(Error::unavailable(format!("no answer in {round_limit:?}")));
        match outcome.unwrap_or_else(late) {
            Ok((view, _)) if !view.registration.as_ref().is_some_and(|theirs| theirs.is_of(registration)) => {
                return Err(Error::refused("the cluster's registered repository was removed or changed")
                    .with_hint("start the agent again"));
            }
            Ok((view, now)) => {
                if std::mem::take(&mut is_cut_off) {
                    tracing::info!("the control collections answer again");
                }
                let was_leaving = service.leaving_since.is_some();
                writes = service.step(&view, now);
                heartbeat.rounds().last_answered = Some(Instant::now());
                if was_leaving && writes.is_empty() && service.agent.holds_nothing() {
                    return tokio::time::timeout(round_limit, link.control_db.withdraw(&link.me))
                        .await
                        .unwrap_or(Ok(()));
                }
            }
            Err(error) => {
                if !std::mem::replace(&mut is_cut_off, true) {
                    tracing::warn!(%error, "cannot use the control collections; trying on");
                }
                service.has_event = false;
            }
        }
        if writes.is_empty() {
            service.attend(tokio::time::sleep(service.agent.poll()), true).await;
        }
    }
    tracing::warn!("could not hand over in time; the leases will lapse");
    Ok(())
}
