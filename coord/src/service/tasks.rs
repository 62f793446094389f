//! The tasks that an agent has running.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use tidemark_model::{Context, Error, Event, Point, Result};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tracing::Instrument;

use crate::{Command, Done, Fitness, LockKey, Progress, Proposal, Task, TaskEvent, Write};

/// A task that has not ended this long after it was told to stop is dropped.
const STOP_LIMIT: Duration = Duration::from_secs(5);

/// Does what an agent has decided on.
#[async_trait]
pub trait Worker: Send + Sync + 'static {
    async fn probe(&self, set: &str) -> Fitness;
    /// The names of the deployment's replica sets.
    async fn sets(&self) -> Result<Vec<String>>;
    async fn perform(&self, task: Task, assignment: Assignment) -> Result<Done>;
}

/// What a task gets from its agent, and its channels to it.
pub struct Assignment {
    /// The epoch of the lock under which the task runs.
    pub epoch: u64,
    /// Cancelled when the task must stop.
    pub context: Context,
    key: LockKey,
    candidates: UnboundedReceiver<Point>,
    event: UnboundedSender<TaskEvent>,
}

impl Assignment {
    /// Makes a proposal, and waits for the next candidate to answer. `None` means stop.
    pub async fn propose(&mut self, proposal: Proposal, receipt: Option<String>) -> Option<Point> {
        self.event.send(TaskEvent::Proposed(self.key.clone(), proposal, receipt)).ok()?;
        self.candidates.recv().await
    }
}

/// Dropping it stops the task.
struct Running {
    context: Context,
    candidates: UnboundedSender<Point>,
    progress: Arc<Mutex<Progress>>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.context.cancel();
    }
}

pub(super) struct Tasks {
    worker: Arc<dyn Worker>,
    context: Context,
    running: BTreeMap<LockKey, Running>,
    event: UnboundedSender<TaskEvent>,
    inbox: UnboundedReceiver<TaskEvent>,
}

impl Tasks {
    pub fn new(worker: Arc<dyn Worker>, context: Context) -> Self {
        let (event, inbox) = unbounded_channel();
        Self { worker, context, running: BTreeMap::new(), event, inbox }
    }

    /// Carries out any command but a write, which it hands back.
    pub fn obey(&mut self, command: Command) -> Option<Write> {
        let worker = Arc::clone(&self.worker);
        let event = self.event.clone();
        match command {
            Command::Write(write) => return Some(*write),
            Command::Probe(set) => {
                tokio::spawn(async move {
                    let fitness = worker.probe(&set).await;
                    event.send(TaskEvent::Probed(set, fitness)).ok();
                });
            }
            Command::Discover => {
                tokio::spawn(async move {
                    match worker.sets().await {
                        Ok(sets) => drop(event.send(TaskEvent::Discovered(sets))),
                        Err(error) => tracing::warn!(%error, "cannot list the replica sets"),
                    }
                });
            }
            Command::Start(key, epoch, task) => self.start(key, epoch, task),
            Command::SaveThrough(key, point) => {
                // A failed send is ignored, since a task that has ended reports that itself.
                self.running.get(&key)?.candidates.send(point).ok();
            }
            Command::Stop(key) => drop(self.running.remove(&key)),
        }
        None
    }

    fn start(&mut self, key: LockKey, epoch: u64, task: Task) {
        let span = tracing::info_span!("task", task = task.name(), lock = key.name, epoch);
        let progress = Arc::<Mutex<Progress>>::default();
        let heard = Arc::clone(&progress);
        let heard_in = span.clone();
        // `--memory` is for each task.
        let context = self
            .context
            .child()
            .with_memory(self.context.budget().bytes())
            .with_listener(move |event| heard_in.in_scope(|| hear(event, &heard)));
        let (sender, candidates) = unbounded_channel();
        self.running.insert(key.clone(), Running { context: context.clone(), candidates: sender, progress });

        let worker = Arc::clone(&self.worker);
        let event = self.event.clone();
        let assignment = Assignment {
            epoch,
            context: context.clone(),
            key: key.clone(),
            candidates,
            event: event.clone(),
        };
        let run = async move {
            tracing::info!("began");
            let overdue = async {
                context.cancelled().await;
                tokio::time::sleep(STOP_LIMIT).await;
            };
            let outcome = tokio::select! {
                outcome = AssertUnwindSafe(worker.perform(task, assignment)).catch_unwind() => {
                    outcome.unwrap_or_else(|_| Err(Error::failed("the task panicked; the agent's log has the place")))
                }
                () = overdue => Err(Error::failed("the task did not stop when told to")),
            };
            match &outcome {
                Err(error) if !context.is_cancelled() => {
                    tracing::error!(%error, hint = error.hint(), "failed")
                }
                _ => tracing::info!("ended"),
            }
            event.send(TaskEvent::Ended(key, outcome.map_err(Into::into))).ok();
        };
        tokio::spawn(run.instrument(span));
    }

    pub async fn next_event(&mut self) -> TaskEvent {
        let event = self.inbox.recv().await.expect("a sender is kept beside the receiver");
        if let TaskEvent::Ended(key, _) = &event {
            self.running.remove(key);
        }
        event
    }

    pub fn progress(&self) -> impl Iterator<Item = TaskEvent> {
        self.running.iter().map(|(key, task)| {
            TaskEvent::Progressed(
                key.clone(),
                task.progress.lock().unwrap_or_else(PoisonError::into_inner).clone(),
            )
        })
    }
}

fn hear(event: Event, progress: &Mutex<Progress>) {
    let progress = || progress.lock().unwrap_or_else(PoisonError::into_inner);
    match event {
        Event::Phase { name, total_bytes, .. } => {
            *progress() = Progress { phase: name.into(), total_bytes, ..Progress::default() };
        }
        Event::Progress { documents, bytes, .. } => {
            let mut progress = progress();
            progress.documents += documents;
            progress.bytes += bytes;
        }
        Event::Notice(text) => tracing::info!("{text}"),
        Event::Warning(text) => tracing::warn!("{text}"),
        _ => {}
    }
}
